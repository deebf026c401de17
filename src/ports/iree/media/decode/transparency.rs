//! `load_image` drops an alpha channel, but one transparent colour outlives it, and the processor
//! then paints every pixel of that colour white.

use image::{ImageFormat, RgbaImage};

fn png_chunk<'a>(bytes: &'a [u8], kind: &[u8; 4]) -> Option<&'a [u8]> {
    let mut rest = bytes.get(8..)?;
    loop {
        let length = u32::from_be_bytes(*rest.first_chunk()?) as usize;
        if rest.get(4..8)? == kind {
            return rest.get(8..8 + length);
        }
        rest = rest.get(12 + length..)?;
    }
}

fn of_png(bytes: &[u8]) -> Option<[u8; 3]> {
    let (header, key) = (png_chunk(bytes, b"IHDR")?, png_chunk(bytes, b"tRNS")?);
    match (*header.get(8)?, *header.get(9)?, key) {
        (1, 0, &[high, low]) => Some([if high | low == 0 { 0 } else { 255 }; 3]),
        (_, 0, &[high, low]) => Some([if high == 0 { low } else { 255 }; 3]),
        (_, 2, &[_, red, _, green, _, blue]) => Some([red, green, blue]),
        // A palette with any other degree of transparency counts as an alpha channel.
        (_, 3, alphas) if alphas.iter().filter(|&&alpha| alpha != 255).eq(&[0]) => png_chunk(bytes, b"PLTE")?
            .as_chunks()
            .0
            .get(alphas.iter().position(|&alpha| alpha == 0)?)
            .copied(),
        _ => None,
    }
}

/// `decoded` is the picture, where it has an alpha channel.
pub fn transparent_colour(bytes: &[u8], format: ImageFormat, decoded: Option<&RgbaImage>) -> Option<[u8; 3]> {
    match format {
        ImageFormat::Png => of_png(bytes),
        ImageFormat::Gif => {
            decoded?.pixels().find(|pixel| pixel[3] == 0).map(|pixel| [pixel[0], pixel[1], pixel[2]])
        }
        _ => None,
    }
}
