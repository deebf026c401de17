//! The TIFFs that the `image` crate refuses (a palette) or rounds unlike Pillow (CMYK). They are
//! relabelled so that it hands over their samples as stored, and coloured here.

use image::{DynamicImage, Rgb, RgbImage};

const BITS_PER_SAMPLE: usize = 258;
const PHOTOMETRIC: usize = 262;
const COLOUR_MAP: usize = 320;
const GREY: u8 = 1;
const RGB: u8 = 2;
const PALETTE: usize = 3;
const CMYK: usize = 5;

pub struct Relabelled {
    pub bytes: Vec<u8>,
    /// The colour of each level of grey. Without one, the four channels are inks.
    palette: Option<Vec<[u8; 3]>>,
}

impl Relabelled {
    pub fn colour(&self, samples: DynamicImage) -> RgbImage {
        let samples = samples.into_rgba8();
        RgbImage::from_fn(samples.width(), samples.height(), |x, y| {
            let [first, second, third, black] = samples[(x, y)].0;
            Rgb(match &self.palette {
                Some(palette) => palette[usize::from(first)],
                None => [first, second, third].map(|ink| super::mix_inks(!ink, !black)),
            })
        })
    }
}

/// `None` for any other kind of TIFF.
pub fn relabel(bytes: &[u8]) -> Option<Relabelled> {
    let is_little_endian = bytes.starts_with(b"II*\0");
    let number = |at: usize, length: usize| {
        let (digits, push) =
            (bytes.get(at..at + length)?.iter(), |number, &digit| number << 8 | usize::from(digit));
        Some(if is_little_endian { digits.rev().fold(0, push) } else { digits.fold(0, push) })
    };
    let directory = number(4, 4)?;
    let entries = (0..number(directory, 2)?).map(|entry| directory + 2 + 12 * entry);
    let value_at = |tag| entries.clone().find(|&entry| number(entry, 2) == Some(tag)).map(|entry| entry + 8);

    let photometric = value_at(PHOTOMETRIC)?;
    let labelled = |label: u8, palette| {
        let mut bytes = bytes.to_vec();
        bytes[photometric + usize::from(!is_little_endian)] = label;
        Some(Relabelled { bytes, palette })
    };
    match number(photometric, 2)? {
        CMYK => return labelled(RGB, None),
        PALETTE => {}
        _ => return None,
    }
    let colours = value_at(BITS_PER_SAMPLE)
        .and_then(|at| number(at, 2))
        .filter(|bits| (1..=8).contains(bits))
        .map(|bits| 1 << bits)?;
    let map = number(value_at(COLOUR_MAP)?, 4)?;
    // The decoder stretches fewer bits over all 256 levels.
    let channel = |level: usize, channel: usize| {
        Some((number(map + 2 * (channel * colours + level * colours / 256), 2)? >> 8) as u8)
    };
    let palette = (0..256)
        .map(|level| Some([channel(level, 0)?, channel(level, 1)?, channel(level, 2)?]))
        .collect::<Option<_>>()?;
    labelled(GREY, Some(palette))
}
