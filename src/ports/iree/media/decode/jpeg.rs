//! JPEG through libjpeg-turbo's decoder, which is Pillow's. Others upsample chroma differently.

use std::io::{self, BufReader, Read};

use image::RgbImage;
use image::metadata::Orientation;
use mozjpeg::{ColorSpace, Decompress, Marker};

use super::unreadable;
use crate::error::Result;

/// libjpeg reports a fatal error by unwinding.
fn guarded<T>(work: impl FnOnce() -> io::Result<T>) -> Result<T> {
    let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(work));
    outcome
        .map_err(|cause| {
            unreadable(cause.downcast_ref::<String>().map_or("libjpeg gave up", String::as_str))
        })?
        .map_err(unreadable)
}

/// Width and height as stored, and the EXIF orientation.
pub fn header(bytes: &[u8]) -> Result<((u32, u32), Option<Orientation>)> {
    guarded(|| {
        let jpeg = Decompress::with_markers(&[Marker::APP(1)]).from_mem(bytes)?;
        let exif = jpeg.markers().find_map(|marker| marker.data.strip_prefix(b"Exif\0\0"));
        Ok(((jpeg.width() as u32, jpeg.height() as u32), exif.and_then(Orientation::from_exif_chunk)))
    })
}

/// At the end of a cut-off file libjpeg would paint the rest grey. This makes it an error.
struct PastTheEnd;

impl Read for PastTheEnd {
    fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
        Err(io::ErrorKind::InvalidData.into())
    }
}

pub fn decode(bytes: &[u8]) -> Result<RgbImage> {
    guarded(|| {
        let jpeg = Decompress::new_reader(BufReader::new(bytes.chain(PastTheEnd)))?;
        let (width, height) = (jpeg.width() as u32, jpeg.height() as u32);
        let levels = match jpeg.color_space() {
            ColorSpace::JCS_CMYK | ColorSpace::JCS_YCCK => {
                // Stored inverted, as Adobe does: 255 is no ink.
                let inks = jpeg.to_colorspace(ColorSpace::JCS_CMYK)?.read_scanlines::<u8>()?;

                inks.as_chunks()
                    .0
                    .iter()
                    .flat_map(|&[c, m, y, k]| [c, m, y].map(|ink| super::mix_inks(ink, k)))
                    .collect()
            }
            _ => jpeg.rgb()?.read_scanlines::<u8>()?,
        };
        RgbImage::from_vec(width, height, levels).ok_or_else(|| io::ErrorKind::InvalidData.into())
    })
}
