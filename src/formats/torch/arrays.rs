//! The calls in a pickle that would make a torch tensor or a numpy array.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use super::pickle::{Id, Pickle, Value, damaged};
use crate::error::{Error, Result, refuse};
use crate::formats::{LEAVE_OUT, check_rank, npy};
use crate::limits;
use crate::tensor::{DType, Loader, Storage, Tensor};

/// Some of a file's bytes.
#[derive(Clone)]
pub struct Span(Storage, Range<usize>);

pub type Opener = Arc<dyn Fn() -> Result<Span> + Send + Sync>;
/// By the key that the pickle knows each by.
pub type Storages = HashMap<String, Opener>;

const STORAGE_CLASSES: [(&str, DType); 13] = [
    ("torch.FloatStorage", DType::F32),
    ("torch.BFloat16Storage", DType::Bf16),
    ("torch.HalfStorage", DType::F16),
    ("torch.DoubleStorage", DType::F64),
    ("torch.LongStorage", DType::I64),
    ("torch.IntStorage", DType::I32),
    ("torch.ShortStorage", DType::I16),
    ("torch.CharStorage", DType::I8),
    ("torch.ByteStorage", DType::U8),
    ("torch.BoolStorage", DType::Bool),
    ("torch.ComplexFloatStorage", DType::C64),
    ("torch.ComplexDoubleStorage", DType::C128),
    ("torch.storage.UntypedStorage", DType::U8),
];

impl Span {
    pub fn of((storage, range): (Storage, Range<usize>)) -> Self {
        Self(storage, range)
    }

    pub fn bytes(&self) -> &[u8] {
        &(*self.0).as_ref()[self.1.clone()]
    }
}

/// A view of a storage, in elements.
struct Strided {
    dtype: DType,
    offset: usize,
    shape: Vec<usize>,
    strides: Vec<usize>,
}

impl Strided {
    fn of(&self, span: &Span) -> Result<Tensor> {
        let Self { dtype, offset, shape, strides } = self;
        check_rank(shape.len())?;
        let size = dtype.size() << usize::from(dtype.is_complex());
        let length =
            shape.iter().try_fold(size, |length, &dim| length.checked_mul(dim)).ok_or_else(damaged)?;
        if length == 0 {
            return Tensor::stored(*dtype, shape, span.0.clone(), 0..0);
        }
        let mut axes = shape.iter().copied().zip(strides.iter().copied()).filter(|axis| axis.0 > 1);
        let last = axes
            .clone()
            .try_fold(*offset, |last, (dim, stride)| last.checked_add((dim - 1).checked_mul(stride)?));
        if last.is_none_or(|last| last >= span.1.len() / size) {
            return Err(damaged());
        }
        // The last axes that lie in order are copied as one run.
        let (mut run, mut outer) = (1, Vec::new());
        while let Some((dim, stride)) = axes.next_back() {
            if outer.is_empty() && stride == run { run *= dim } else { outer.push((dim, stride)) }
        }
        if outer.is_empty() {
            let start = span.1.start + offset * size;
            return Tensor::stored(*dtype, shape, span.0.clone(), start..start + length);
        }
        if length as u64 > limits::UNPACKED_TENSOR_BYTES {
            refuse!(
                "it is a view of {length} bytes; the limit is {}. Save a smaller one.",
                limits::UNPACKED_TENSOR_BYTES
            );
        }
        let (source, mut bytes) = (span.bytes(), Vec::with_capacity(length));
        for index in 0..length / size / run {
            let place = |(start, rest): (usize, usize), &(dim, stride): &(usize, usize)| {
                (start + rest % dim * stride, rest / dim)
            };
            let (start, _) = outer.iter().fold((*offset, index), place);
            bytes.extend_from_slice(&source[start * size..(start + run) * size]);
        }
        Tensor::stored(*dtype, shape, Arc::new(bytes), 0..length)
    }
}

/// The key and the dtype, if the value refers to a storage.
pub fn storage<'p>(pickle: &'p Pickle<'_>, id: Id) -> Option<(&'p str, DType)> {
    let Value::Outside(reference) = pickle.values[id] else { return None };
    let &[_, class, key, ..] = pickle.sequence(reference)? else { return None };
    let class = pickle.text(class)?;
    pickle.text(key).zip(STORAGE_CLASSES.iter().find(|known| known.0 == class).map(|known| known.1))
}

fn sizes(pickle: &Pickle<'_>, id: Id) -> Option<Vec<usize>> {
    pickle.sequence(id)?.iter().take(limits::TENSOR_RANK + 1).map(|&size| pickle.size(size)).collect()
}

fn tensor(pickle: &Pickle<'_>, function: &str, arguments: &[Id], storages: &Storages) -> Option<Loader> {
    let &[stored, offset, shape, strides, ref rest @ ..] = arguments else { return None };
    let (key, mut dtype) = storage(pickle, stored)?;
    let mut flags = rest.get(2);
    if function.ends_with("_v3") {
        dtype = DType::parse(pickle.text(*rest.get(2)?)?.strip_prefix("torch.")?)?;
        flags = rest.get(3);
    }
    // Such a flag says that the values are the stored ones negated, or conjugated.
    let has_flags =
        flags.and_then(|&flags| pickle.object(flags)).is_some_and(|flags| !flags.pairs.is_empty());
    let (offset, shape, strides) = (pickle.size(offset)?, sizes(pickle, shape)?, sizes(pickle, strides)?);
    let (is_plain, open) = (!has_flags && shape.len() == strides.len(), storages.get(key)?.clone());
    let view = Strided { dtype, offset, shape, strides };
    is_plain.then(|| Arc::new(move || view.of(&open()?)) as Loader)
}

/// Where a numpy array's elements lie in the pickle, and whether as the Latin-1 text of protocol 2.
fn numpy_elements(pickle: &Pickle<'_>, id: Id) -> Option<(Range<usize>, bool)> {
    let elements = *pickle.sequence(pickle.object(id)?.state?)?.get(4)?;
    let inner = pickle.call(elements).map_or(Some(&elements), |(_, arguments)| arguments.first());
    match inner.map(|&inner| &pickle.values[inner]) {
        Some(Value::Text(range)) => Some((range.clone(), true)),
        Some(Value::Bytes(range)) => Some((range.clone(), false)),
        Some(_) => None,
        None => Some((0..0, false)),
    }
}

/// What [`loader`] copies at once.
pub fn copied_bytes(pickle: &Pickle<'_>, id: Id) -> usize {
    numpy_elements(pickle, id).map_or(0, |(range, _)| range.len())
}

fn numpy_array(pickle: &Pickle<'_>, id: Id) -> Option<Loader> {
    let &[_, shape, dtype, order, _] = pickle.sequence(pickle.object(id)?.state?)? else { return None };
    let byte_order = pickle.text(*pickle.sequence(pickle.object(dtype)?.state?)?.get(1)?)?;
    let described = format!("{byte_order:.1}{:.16}", pickle.text(*pickle.call(dtype)?.1.first()?)?);
    let (range, is_text) = numpy_elements(pickle, id)?;
    let bytes: Vec<u8> = match is_text {
        true => str::from_utf8(&pickle.bytes[range]).ok()?.chars().map(|one| one as u8).collect(),
        false => pickle.bytes[range].to_vec(),
    };
    let is_fortran_order = matches!(pickle.values[order], Value::Bool(true));
    let array = npy::Header::new(&described, sizes(pickle, shape)?, is_fortran_order, 0)
        .and_then(|header| header.array(&(Arc::new(bytes.clone()) as Storage), 0..bytes.len()));
    Some(Arc::new(move || array.clone()))
}

/// `None` if the value is no array. One of a kind that is not read fails when it is asked for.
pub fn loader(pickle: &Pickle<'_>, id: Id, storages: &Storages) -> Option<Loader> {
    let (mut function, mut arguments) = pickle.call(id)?;
    // A subclass's call, or a parameter's, holds the plain tensor's.
    if let ("torch._tensor._rebuild_from_type_v2", &[inner, _, given, ..]) = (function, arguments) {
        (function, arguments) = (pickle.text(inner)?, pickle.sequence(given)?);
    }
    if function.starts_with("torch._utils._rebuild_parameter") {
        (function, arguments) = pickle.call(*arguments.first()?)?;
    }
    let read = if function.starts_with("torch._utils._rebuild_tensor") {
        tensor(pickle, function, arguments, storages)
    } else if function.starts_with("numpy.") && function.ends_with("._reconstruct") {
        numpy_array(pickle, id)
    } else if function.starts_with("torch._utils._rebuild") || function.ends_with("._frombuffer") {
        None
    } else {
        return None;
    };
    let problem = Error::Input(format!(
        "it is a kind of array that parity does not read, such as a sparse, quantised or conjugated one. Save a plain \
         tensor, or {LEAVE_OUT}."
    ));
    Some(read.unwrap_or_else(|| Arc::new(move || Err(problem.clone()))))
}
