//! Conversions and rearrangements of host tensors.

use std::ops::Range;

use half::{bf16, f16};
use ndarray::{ArrayViewD, Axis, IxDyn, Slice};

use super::{DType, Tensor, dtype::aligned, float8};

impl Tensor {
    pub fn indexes(shape: &[usize], values: impl IntoIterator<Item = usize>) -> Self {
        Self::new(shape, values.into_iter().map(|value| value as i64).collect())
    }

    pub fn index_vector(values: Vec<usize>) -> Self {
        Self::indexes(&[values.len()], values)
    }

    /// The elements of an integer tensor that holds no negative number.
    pub fn to_indexes(&self) -> Vec<usize> {
        self.to_f64().into_iter().map(|value| value as usize).collect()
    }

    pub fn zeros(dtype: DType, shape: &[usize]) -> Self {
        Self::sized(dtype, shape, vec![0; shape.iter().product::<usize>() * dtype.size()])
    }

    fn sized(dtype: DType, shape: &[usize], bytes: Vec<u8>) -> Self {
        Self::from_bytes(dtype, shape, bytes).expect("the bytes were sized from the shape")
    }

    pub fn len(&self) -> usize {
        self.range.len() / self.dtype.size()
    }

    /// The length of a row: the last axis, with both parts of each complex number.
    pub fn width(&self) -> usize {
        let (dtype, shape) = self.as_stored();
        shape.last().copied().unwrap_or(1).max(1) * if dtype.is_complex() { 2 } else { 1 }
    }

    pub fn coordinates(&self, mut flat: usize) -> Vec<usize> {
        let mut coordinates = vec![0; self.shape.len()];
        for (coordinate, &dim) in coordinates.iter_mut().zip(&self.shape).rev() {
            (*coordinate, flat) = (flat % dim.max(1), flat / dim.max(1));
        }
        coordinates
    }

    /// Fills `out` with the elements from `start` on. Inlined so that callers' CPU features apply.
    #[inline(always)]
    pub fn widen_into(&self, start: usize, out: &mut [f64]) {
        let size = self.dtype.size();
        let bytes = &self.bytes()[start * size..(start + out.len()) * size];
        macro_rules! widen {
            ($type:ty, $convert:expr) => {
                for (wide, raw) in out.iter_mut().zip(bytes.as_chunks().0) {
                    *wide = $convert(<$type>::from_le_bytes(*raw));
                }
            };
        }
        match self.dtype {
            DType::Bool | DType::U8 => widen!(u8, f64::from),
            DType::I8 => widen!(i8, f64::from),
            DType::U16 => widen!(u16, f64::from),
            DType::I16 => widen!(i16, f64::from),
            DType::U32 => widen!(u32, f64::from),
            DType::I32 => widen!(i32, f64::from),
            DType::U64 => widen!(u64, |value| value as f64),
            DType::I64 => widen!(i64, |value| value as f64),
            DType::F16 => half::slice::HalfFloatSliceExt::convert_to_f64_slice(&*aligned::<f16>(bytes), out),
            DType::Bf16 => widen!(u16, |bits| f64::from(f32::from_bits(u32::from(bits) << 16))),
            DType::F32 | DType::C64 => widen!(f32, f64::from),
            DType::F64 | DType::C128 => widen!(f64, |value| value),
            DType::F8E4M3 | DType::F8E4M3Fnuz | DType::F8E5M2 | DType::F8E5M2Fnuz | DType::F8E8M0 => {
                let table = float8::table(self.dtype);
                widen!(u8, |bits| table[usize::from(bits)])
            }
        }
    }

    pub fn at(&self, flat: usize) -> f64 {
        let mut value = [0.0];
        self.widen_into(flat, &mut value);
        value[0]
    }

    /// An integer element without the loss that f64 has above 2^53.
    pub fn integer_at(&self, flat: usize) -> i128 {
        let raw = || self.bytes().as_chunks::<8>().0[flat];
        match self.dtype {
            DType::I64 => i64::from_le_bytes(raw()).into(),
            DType::U64 => u64::from_le_bytes(raw()).into(),
            _ => self.at(flat) as i128,
        }
    }

    pub fn to_f64(&self) -> Vec<f64> {
        let mut values = vec![0.0; self.len()];
        self.widen_into(0, &mut values);
        values
    }

    /// Rounds to a float dtype, to nearest even.
    pub fn cast(&self, dtype: DType) -> Self {
        if dtype == self.dtype {
            return self.clone();
        }
        let wide = self.to_f64().into_iter();
        match dtype {
            DType::F16 => Self::new(&self.shape, wide.map(|value| f16::from_f32(value as f32)).collect()),
            DType::Bf16 => Self::new(&self.shape, wide.map(|value| bf16::from_f32(value as f32)).collect()),
            DType::F32 => Self::new(&self.shape, wide.map(|value| value as f32).collect()),
            DType::F64 => Self::new(&self.shape, wide.collect()),
            DType::C64 | DType::C128 => Self { dtype, ..self.cast(dtype.real()) },
            _ if dtype.is_float() => Self::sized(dtype, &self.shape, float8::round(dtype, wide)),
            _ => unreachable!("only floats are cast"),
        }
    }

    pub fn reshape(&self, shape: &[usize]) -> Self {
        assert_eq!(shape.iter().product::<usize>(), self.len(), "cannot reshape {self:?} to {shape:?}");
        Self { shape: shape.to_vec(), ..self.clone() }
    }

    /// The shape without its leading axes of 1, so that a batch of one matches no batch at all.
    pub fn unbatched_shape(&self) -> &[usize] {
        &self.shape[self.shape.iter().take_while(|&&dim| dim == 1).count()..]
    }

    /// The bytes as an array with one more axis, along each element.
    fn byte_array(&self) -> ArrayViewD<'_, u8> {
        let shape = [&self.shape[..], &[self.dtype.size()]].concat();
        ArrayViewD::from_shape(IxDyn(&shape), self.bytes()).expect("a tensor's bytes fit its shape")
    }

    fn gathered(&self, array: ArrayViewD<'_, u8>) -> Self {
        let shape = array.shape()[..array.ndim() - 1].to_vec();
        let mut bytes = Vec::with_capacity(array.len());
        // Copy the longest runs that are still contiguous, not byte by byte.
        let mut array = array;
        let last = array.ndim() - 1;
        for axis in (0..last).rev() {
            if !array.merge_axes(Axis(axis), Axis(last)) {
                break;
            }
        }
        for run in array.rows() {
            match run.as_slice() {
                Some(run) => bytes.extend_from_slice(run),
                None => bytes.extend(run),
            }
        }
        Self::sized(self.dtype, &shape, bytes)
    }

    pub fn permute(&self, axes: &[usize]) -> Self {
        self.gathered(self.byte_array().permuted_axes([axes, &[axes.len()]].concat()))
    }

    /// Part of an axis. Shares the bytes when no earlier axis is longer than 1.
    pub fn slice(&self, axis: usize, range: Range<usize>) -> Self {
        if self.shape[..axis].iter().any(|&dim| dim != 1) {
            return self.gathered(self.byte_array().slice_axis(Axis(axis), Slice::from(range)));
        }
        assert!(range.end <= self.shape[axis], "cannot take {range:?} of axis {axis} of {self:?}");
        let stride = self.shape[axis + 1..].iter().product::<usize>() * self.dtype.size();
        let mut part = self.clone();
        part.shape[axis] = range.len();
        part.range = self.range.start + range.start * stride..self.range.start + range.end * stride;
        part
    }

    /// Joins tensors of one dtype along their first axis.
    pub fn concat(parts: &[Self]) -> Self {
        let first = &parts[0];
        if parts.len() == 1 {
            return first.clone();
        }
        let shape = [&[parts.iter().map(|part| part.shape[0]).sum()], &first.shape[1..]].concat();
        Self::sized(first.dtype, &shape, parts.iter().map(Self::bytes).collect::<Vec<_>>().concat())
    }

    /// Rows of the first axis, in the order given.
    pub fn take(&self, rows: &[usize]) -> Self {
        let stride = self.range.len() / self.shape[0].max(1);
        let picked: Vec<&[u8]> = rows.iter().map(|row| &self.bytes()[row * stride..][..stride]).collect();
        Self::sized(self.dtype, &[&[rows.len()], &self.shape[1..]].concat(), picked.concat())
    }

    /// Grows the first axis to `rows` with zeros.
    pub fn pad_rows(&self, rows: usize) -> Self {
        let padding = [&[rows - self.shape[0]], &self.shape[1..]].concat();
        if padding[0] == 0 {
            self.clone()
        } else {
            Self::concat(&[self.clone(), Self::zeros(self.dtype, &padding)])
        }
    }
}
