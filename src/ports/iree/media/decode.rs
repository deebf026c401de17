//! Picture files to RGB pixels, as Pillow's `convert("RGB")` gives them after the EXIF turn.

use std::io::Cursor;

use image::codecs::{gif::GifDecoder, png::PngDecoder, webp::WebPDecoder};
use image::metadata::Orientation;
use image::{AnimationDecoder, DynamicImage, Frames, ImageDecoder, ImageFormat, ImageReader, RgbImage};

use super::Size;
use crate::error::{Error, Result, refuse};
use crate::limits;
use crate::plan::request::Picture;
use crate::tensor::Tensor;

mod jpeg;
mod tiff;
mod transparency;

pub struct Header {
    /// As it is shown, after any turn.
    pub size: Size,
    format: ImageFormat,
    orientation: Orientation,
}

fn unreadable(cause: impl std::fmt::Display) -> Error {
    Error::Input(format!("the picture is cut off or damaged ({cause}). Export or download it again."))
}

fn decoder(bytes: &[u8], format: ImageFormat) -> Result<impl ImageDecoder> {
    let mut reader = ImageReader::with_format(Cursor::new(bytes), format);
    let mut allowance = image::Limits::default();
    allowance.max_alloc = Some(limits::PICTURE_PIXELS as u64 * 16);
    reader.limits(allowance);
    reader.into_decoder().map_err(unreadable)
}

fn read_header(bytes: &[u8], apply_exif: bool) -> Result<Header> {
    use ImageFormat::{Bmp, Gif, Jpeg, Png, Tiff, WebP};
    let Ok(format @ (Bmp | Gif | Jpeg | Png | Tiff | WebP)) = image::guess_format(bytes) else {
        refuse!(
            "this is {} a picture. Give a PNG, JPEG, WebP, GIF, BMP or TIFF file.",
            if bytes.is_empty() { "empty, not" } else { "not" }
        );
    };
    let ((width, height), orientation) = match format {
        Jpeg => jpeg::header(bytes)?,
        _ => {
            let relabelled = (format == Tiff).then(|| tiff::relabel(bytes)).flatten();
            let mut decoder = decoder(relabelled.as_ref().map_or(bytes, |file| &file.bytes), format)?;
            (decoder.dimensions(), decoder.orientation().ok())
        }
    };
    let orientation = orientation.filter(|_| apply_exif).unwrap_or(Orientation::NoTransforms);
    let on_its_side = orientation.to_exif() >= 5;
    let [height, width] =
        if on_its_side { [width, height] } else { [height, width] }.map(|edge| edge as usize);
    let size = Size { height, width };
    if !(1..=limits::PICTURE_PIXELS).contains(&size.area()) {
        refuse!(
            "the picture is {height}x{width}; the limit is {} pixels. Scale it down.",
            limits::PICTURE_PIXELS
        );
    }
    Ok(Header { size, format, orientation })
}

/// Reads no pixel, so that a picture can be refused before anything is allocated for it.
pub fn header(picture: &Picture, apply_exif: bool) -> Result<Header> {
    read_header(&picture.bytes, apply_exif).map_err(|error| error.about(&picture.name))
}

/// Refuses a file that is no whole picture, for a caller that hands it on undecoded.
pub fn check(picture: &Picture) -> Result<()> {
    header(picture, true)?.pixels(picture, false).map(drop)
}

/// One channel of RGB from an ink and the black, where 255 is no ink.
fn mix_inks(ink: u8, black: u8) -> u8 {
    ((u32::from(ink) * u32::from(black) + 127) / 255) as u8
}

/// Pillow drops alpha, keeps the high byte of 16-bit colour, and clips 16-bit grey.
fn to_rgb(picture: DynamicImage) -> RgbImage {
    let (width, height) = (picture.width(), picture.height());
    let levels: Vec<u8> = match &picture {
        DynamicImage::ImageLuma16(grey) => grey.iter().flat_map(|&level| [level.min(255) as u8; 3]).collect(),
        DynamicImage::ImageLumaA16(_) | DynamicImage::ImageRgb16(_) | DynamicImage::ImageRgba16(_) => {
            picture.to_rgb16().iter().map(|level| (level >> 8) as u8).collect()
        }
        _ => return picture.into_rgb8(),
    };
    RgbImage::from_vec(width, height, levels).unwrap_or_default()
}

impl Header {
    fn upright(&self, picture: DynamicImage) -> Result<Tensor> {
        let mut picture = DynamicImage::from(to_rgb(picture));
        picture.apply_orientation(self.orientation);
        let Size { height, width } = self.size;
        if (picture.height() as usize, picture.width() as usize) != (height, width) {
            return Err(unreadable("its pixels are not the size that its header gives"));
        }
        Ok(Tensor::new(&[height, width, 3], picture.into_bytes()))
    }

    fn first_frame(&self, bytes: &[u8]) -> Result<DynamicImage> {
        let decode =
            |bytes: &[u8]| DynamicImage::from_decoder(decoder(bytes, self.format)?).map_err(unreadable);
        match (self.format, (self.format == ImageFormat::Tiff).then(|| tiff::relabel(bytes)).flatten()) {
            (ImageFormat::Jpeg, _) => jpeg::decode(bytes).map(DynamicImage::from),
            (_, None) => decode(bytes),
            (_, Some(file)) => Ok(file.colour(decode(&file.bytes)?).into()),
        }
    }

    /// `[height, width, 3]`: the first frame, if there are several. `on_white` paints a
    /// transparent colour white.
    pub fn pixels(&self, picture: &Picture, on_white: bool) -> Result<Tensor> {
        let decoded = self.first_frame(&picture.bytes).map_err(|error| error.about(&picture.name))?;
        let key = transparency::transparent_colour(&picture.bytes, self.format, decoded.as_rgba8())
            .filter(|_| on_white);
        let mut rgb = to_rgb(decoded);
        if let Some(key) = key {
            rgb.pixels_mut().filter(|pixel| pixel.0 == key).for_each(|pixel| pixel.0 = [255; 3]);
        }
        self.upright(rgb.into()).map_err(|error| error.about(&picture.name))
    }

    fn animation<'a>(&self, picture: &'a Picture) -> Option<Frames<'a>> {
        let bytes = Cursor::new(&picture.bytes[..]);
        match self.format {
            ImageFormat::Gif => GifDecoder::new(bytes).ok().map(AnimationDecoder::into_frames),
            ImageFormat::WebP => WebPDecoder::new(bytes)
                .ok()
                .filter(WebPDecoder::has_animation)
                .map(AnimationDecoder::into_frames),
            ImageFormat::Png => {
                let decoder =
                    PngDecoder::new(bytes).ok().filter(|decoder| decoder.is_apng().unwrap_or(false))?;
                decoder.apng().ok().map(AnimationDecoder::into_frames)
            }
            _ => None,
        }
    }

    /// How many frames there are, counting no further than `limit`.
    pub fn frame_count(&self, picture: &Picture, limit: usize) -> usize {
        self.animation(picture)
            .map_or(1, |frames| frames.take(limit).take_while(Result::is_ok).count().max(1))
    }

    /// Every frame, one at a time.
    pub fn frames<'a>(&'a self, picture: &'a Picture) -> Box<dyn Iterator<Item = Result<Tensor>> + 'a> {
        let Some(frames) = self.animation(picture) else {
            return Box::new(std::iter::once(self.pixels(picture, false)));
        };
        let frames = frames.map(|frame| {
            frame.map_err(unreadable).and_then(|frame| self.upright(frame.into_buffer().into()))
        });
        Box::new(frames.map(|frame| frame.map_err(|error| error.about(&picture.name))))
    }
}
