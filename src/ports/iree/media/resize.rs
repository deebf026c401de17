//! Antialiased resizing of u8 pixels, bit for bit as torchvision does it.

use fast_image_resize::images::{Image, ImageRef};
use fast_image_resize::{FilterType, PixelType, ResizeAlg, ResizeOptions, Resizer};

use super::Size;
use crate::checkpoint::Section;
use crate::error::{Error, Result};
use crate::tensor::Tensor;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Filter {
    Bilinear,
    Bicubic,
    Lanczos,
}

impl Filter {
    /// Configs name a filter by Pillow's number for it.
    pub(super) fn read(config: &Section, default: Self) -> Result<Self> {
        match config.get("resample")? {
            None => Ok(default),
            Some(1) => Ok(Self::Lanczos),
            Some(2) => Ok(Self::Bilinear),
            Some(3) => Ok(Self::Bicubic),
            Some(_) => {
                Err(config.invalid("resample", "the port has 1 (Lanczos), 2 (bilinear) and 3 (bicubic)"))
            }
        }
    }
}

/// Width first, then height. In one call the library takes the other order, which rounds differently.
pub fn resize(pixels: &Tensor, to: Size, filter: Filter) -> Result<Tensor> {
    let across = along_one_axis(pixels, Size { height: Size::of(pixels).height, ..to }, filter)?;
    along_one_axis(&across, to, filter)
}

fn along_one_axis(pixels: &Tensor, to: Size, filter: Filter) -> Result<Tensor> {
    let from = Size::of(pixels);
    if from == to {
        return Ok(pixels.clone());
    }
    let failed =
        |cause: &dyn std::fmt::Display| Error::Input(format!("cannot resize {from:?} to {to:?}: {cause}."));
    let kernel = match filter {
        Filter::Bilinear => FilterType::Bilinear,
        Filter::Bicubic => FilterType::CatmullRom,
        Filter::Lanczos => FilterType::Lanczos3,
    };
    let source = ImageRef::new(from.width as u32, from.height as u32, pixels.bytes(), PixelType::U8x3)
        .map_err(|cause| failed(&cause))?;
    let mut target = Image::new(to.width as u32, to.height as u32, PixelType::U8x3);
    let options = ResizeOptions::new().resize_alg(ResizeAlg::Convolution(kernel));
    Resizer::new().resize(&source, &mut target, &options).map_err(|cause| failed(&cause))?;
    Ok(Tensor::new(&[to.height, to.width, 3], target.into_vec()))
}
