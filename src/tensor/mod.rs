//! Host tensors: a dtype, a shape, and row-major little-endian bytes that clones share.

mod dtype;
#[cfg(feature = "harness")]
mod float8;
#[cfg(feature = "harness")]
mod layout;

use std::borrow::Cow;
use std::ops::Range;
use std::sync::Arc;

pub use dtype::{DType, Element};

use crate::error::{Result, refuse};

/// Whatever owns a tensor's bytes: a vector or a mapped file.
pub type Storage = Arc<dyn AsRef<[u8]> + Send + Sync>;

/// Reads a tensor when it is wanted, as often as it is wanted.
pub type Loader = Arc<dyn Fn() -> Result<Tensor> + Send + Sync>;

struct Elements<T>(Vec<T>);

impl<T: Element> AsRef<[u8]> for Elements<T> {
    fn as_ref(&self) -> &[u8] {
        bytemuck::cast_slice(&self.0)
    }
}

#[derive(Clone)]
pub struct Tensor {
    dtype: DType,
    shape: Vec<usize>,
    storage: Storage,
    range: Range<usize>,
}

impl Tensor {
    /// For shapes that the caller computed itself. Sizes read from a file go through [`Self::view`].
    pub fn new<T: Element>(shape: &[usize], values: Vec<T>) -> Self {
        assert_eq!(shape.iter().product::<usize>(), values.len(), "shape {shape:?} does not fit its values");
        let range = 0..values.len() * T::DTYPE.size();
        Self { dtype: T::DTYPE, shape: shape.to_vec(), storage: Arc::new(Elements(values)), range }
    }

    /// A tensor over a range of shared bytes, which must be exactly as long as the shape needs.
    pub fn view(dtype: DType, shape: &[usize], storage: Storage, range: Range<usize>) -> Result<Self> {
        let held = (*storage).as_ref().get(range.clone()).map(<[u8]>::len);
        if held.is_none() || dtype.byte_count(shape) != held {
            refuse!(
                "a {dtype} tensor of shape {shape:?} does not fit the {} bytes that hold it. The data is \
                 cut off or damaged: write it again.",
                held.unwrap_or((*storage).as_ref().len().saturating_sub(range.start))
            );
        }
        Ok(Self { dtype, shape: shape.to_vec(), storage, range })
    }

    /// As [`Self::view`], from the shape that a file or Python gives, where a complex number is one element.
    pub fn stored(dtype: DType, shape: &[usize], storage: Storage, range: Range<usize>) -> Result<Self> {
        let parts: &[usize] = if dtype.is_complex() { &[2] } else { &[] };
        Self::view(dtype, &[shape, parts].concat(), storage, range)
    }

    /// The dtype and shape that files and Python know it by. Once a map has moved the axis of a
    /// complex tensor's parts, they are plain real numbers.
    pub fn as_stored(&self) -> (DType, &[usize]) {
        match self.shape.split_last() {
            Some((2, numbers)) if self.dtype.is_complex() => (self.dtype, numbers),
            _ => (self.dtype.real(), &self.shape),
        }
    }

    pub fn from_bytes(dtype: DType, shape: &[usize], bytes: Vec<u8>) -> Result<Self> {
        let range = 0..bytes.len();
        Self::view(dtype, shape, Arc::new(bytes), range)
    }

    pub fn dtype(&self) -> DType {
        self.dtype
    }

    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    pub fn bytes(&self) -> &[u8] {
        &(*self.storage).as_ref()[self.range.clone()]
    }

    /// The elements as stored. Copies only when a file left them unaligned.
    pub fn values<T: Element>(&self) -> Cow<'_, [T]> {
        assert_eq!(T::DTYPE, self.dtype, "a tensor was read as another dtype");
        dtype::aligned(self.bytes())
    }
}

impl PartialEq for Tensor {
    /// Bit for bit, so a NaN equals itself.
    fn eq(&self, other: &Self) -> bool {
        self.dtype == other.dtype && self.shape == other.shape && self.bytes() == other.bytes()
    }
}

impl std::fmt::Debug for Tensor {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}{:?}", self.dtype, self.shape)
    }
}
