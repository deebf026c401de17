//! TIFF with a palette, which the `image` crate refuses. It is read as grey, and then looked up.

const BITS_PER_SAMPLE: usize = 258;
const PHOTOMETRIC: usize = 262;
const COLOUR_MAP: usize = 320;
const PALETTE: usize = 3;

/// The file relabelled as grey, and the colour of each level. `None` for any other kind of TIFF.
pub fn as_grey(bytes: &[u8]) -> Option<(Vec<u8>, Vec<[u8; 3]>)> {
    let is_little_endian = bytes.starts_with(b"II*\0");
    let number = |at: usize, length: usize| {
        let (digits, push) =
            (bytes.get(at..at + length)?.iter(), |number, &digit| number << 8 | usize::from(digit));
        Some(if is_little_endian { digits.rev().fold(0, push) } else { digits.fold(0, push) })
    };
    let directory = number(4, 4)?;
    let entries = (0..number(directory, 2)?).map(|entry| directory + 2 + 12 * entry);
    let value_at = |tag| entries.clone().find(|&entry| number(entry, 2) == Some(tag)).map(|entry| entry + 8);

    let photometric = value_at(PHOTOMETRIC).filter(|&at| number(at, 2) == Some(PALETTE))?;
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
    let mut grey = bytes.to_vec();
    grey[photometric + usize::from(!is_little_endian)] = 1;
    Some((grey, palette))
}
