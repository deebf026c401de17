//! The KV cache. Inference reads and writes it on the device; only checks bring it to the host.

use super::Model;
use super::decoder::CacheShape;
use super::executor::Executor;
use super::runtime::Buffer;
use crate::error::Result;
use crate::tensor::Tensor;

/// For each layer that has run, its two `[slots, heads, context, width]` tensors.
#[derive(Default)]
pub(super) struct Cache(Vec<[Buffer; 2]>);

/// Consecutive tokens of one slot.
#[derive(Clone, Copy)]
pub(super) struct Place {
    pub slot: usize,
    pub offset: usize,
    pub tokens: usize,
}

impl Cache {
    pub fn layer(
        &mut self,
        layer: usize,
        model: &Model,
        executor: &Executor<'_>,
        shape: CacheShape,
    ) -> Result<&mut [Buffer; 2]> {
        while self.0.len() <= layer {
            let shapes = model.spec.decoder.cache_shapes(shape);
            let [key, value] = shapes.map(|shape| executor.upload(&Tensor::zeros(model.dtype, &shape)));
            self.0.push([key?, value?]);
        }
        Ok(&mut self.0[layer])
    }

    /// Fills a slot with NaN.
    pub fn poison(&mut self, executor: &Executor<'_>, slot: usize) -> Result<()> {
        for buffer in self.0.iter_mut().flatten() {
            let shape = buffer.shape();
            let (tokens, row) = (shape[2], shape[1] * shape[3]);
            let rows = Tensor::new(&[tokens, row], vec![f32::NAN; tokens * row]);
            *buffer =
                executor.upload(&Place { slot, offset: 0, tokens }.write(&buffer.download()?, &rows)?)?;
        }
        Ok(())
    }
}

impl Place {
    /// `[tokens, heads * width]`, from one tensor of the cache.
    pub fn read(self, whole: &Tensor) -> Tensor {
        let (heads, width) = (whole.shape()[1], whole.shape()[3]);
        let held = whole.slice(0, self.slot..self.slot + 1).slice(2, self.offset..self.offset + self.tokens);
        held.permute(&[0, 2, 1, 3]).reshape(&[self.tokens, heads * width])
    }

    /// That tensor, with these `[tokens, heads * width]` rows in this place.
    pub fn write(self, whole: &Tensor, rows: &Tensor) -> Result<Tensor> {
        let (dtype, shape) = (whole.dtype(), whole.shape());
        let (heads, context, width) = (shape[1], shape[2], shape[3] * dtype.size());
        let mut bytes = whole.bytes().to_vec();
        for (at, piece) in rows.cast(dtype).bytes().chunks(width).enumerate() {
            let (token, head) = (self.offset + at / heads, at % heads);
            bytes[((self.slot * heads + head) * context + token) * width..][..width].copy_from_slice(piece);
        }
        Tensor::from_bytes(dtype, shape, bytes)
    }
}
