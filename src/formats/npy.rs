//! numpy's `.npy`. Read here because the libraries for it do not take bf16 or map the file.

use std::ops::Range;
use std::path::Path;

use super::check_rank;
use crate::error::{Error, Result, refuse};
use crate::files;
use crate::limits;
use crate::tensor::{DType, Storage, Tensor};

pub const MAGIC: &[u8] = b"\x93NUMPY";

const CODES: [(&str, DType); 19] = [
    ("b1", DType::Bool),
    ("u1", DType::U8),
    ("i1", DType::I8),
    ("u2", DType::U16),
    ("i2", DType::I16),
    ("u4", DType::U32),
    ("i4", DType::I32),
    ("u8", DType::U64),
    ("i8", DType::I64),
    ("f2", DType::F16),
    ("f4", DType::F32),
    ("f8", DType::F64),
    ("c8", DType::C64),
    ("c16", DType::C128),
    ("f1", DType::F8E5M2),
    ("V1", DType::F8E4M3),
    ("V2", DType::Bf16),
    ("bfloat16", DType::Bf16),
    ("?", DType::Bool),
];

pub struct Header {
    pub dtype: DType,
    pub shape: Vec<usize>,
    big_endian: bool,
    fortran_order: bool,
    /// Where the elements start.
    pub length: usize,
}

fn damaged(what: &str) -> Error {
    Error::Input(format!("this is not a whole .npy file: {what}. Write it again."))
}

/// The text that follows a key of the header's dictionary.
fn field<'a>(dictionary: &'a str, key: &str) -> Result<&'a str> {
    let after = ['\'', '"'].iter().find_map(|quote| dictionary.split_once(&format!("{quote}{key}{quote}")));
    let value = after.and_then(|(_, rest)| rest.trim_start().strip_prefix(':'));
    value.map(str::trim_start).ok_or_else(|| damaged(&format!("its header has no `{key}`")))
}

pub fn parse_header(bytes: &[u8]) -> Result<Header> {
    files::text::refuse_lfs_pointer(bytes)?;
    let (start, size) = match bytes.strip_prefix(MAGIC) {
        Some([1, _, a, b, ..]) => (10, usize::from(u16::from_le_bytes([*a, *b]))),
        Some([2 | 3, _, a, b, c, d, ..]) => (12, u32::from_le_bytes([*a, *b, *c, *d]) as usize),
        _ => return Err(damaged("it does not start as versions 1 to 3 do")),
    };
    if size > limits::NPY_HEADER_BYTES {
        refuse!(
            "the header claims {size} bytes; the limit is {}. Write the file again.",
            limits::NPY_HEADER_BYTES
        );
    }
    let dictionary = bytes.get(start..start + size).ok_or_else(|| damaged("its header is cut off"))?;
    let dictionary = String::from_utf8_lossy(dictionary);

    let descr = field(&dictionary, "descr")?
        .strip_prefix(['\'', '"'])
        .and_then(|rest| rest.split(['\'', '"']).next());
    let descr = descr.unwrap_or("a structured type");
    let code = descr.trim_start_matches(['<', '>', '|', '=']);
    let dtype = match CODES.iter().find(|(known, _)| *known == code) {
        Some((_, dtype)) => *dtype,
        None if code.starts_with('O') => {
            refuse!("it holds pickled objects, which parity never loads. Save a numeric array.")
        }
        None => refuse!("its dtype is {descr}. Save it as an integer or float array."),
    };

    let dims = field(&dictionary, "shape")?.strip_prefix('(').and_then(|rest| rest.split_once(')'));
    let dims = dims.ok_or_else(|| damaged("its shape is not a tuple"))?.0.split(',').map(str::trim);
    let shape: Vec<usize> = dims
        .filter(|dim| !dim.is_empty())
        .map(|dim| dim.trim_end_matches('L').parse().map_err(|_| damaged("its shape is not whole numbers")))
        .collect::<Result<_>>()?;
    check_rank(shape.len())?;

    let fortran_order = match field(&dictionary, "fortran_order")? {
        order if order.starts_with("True") => true,
        order if order.starts_with("False") => false,
        _ => return Err(damaged("its `fortran_order` is neither True nor False")),
    };
    Ok(Header { dtype, shape, big_endian: descr.starts_with('>'), fortran_order, length: start + size })
}

/// The array in `range` of `storage`. It shares those bytes unless they need reordering.
pub fn parse(storage: &Storage, range: Range<usize>) -> Result<Tensor> {
    let bytes = (**storage).as_ref().get(range.clone()).ok_or_else(|| damaged("it is cut off"))?;
    let Header { dtype, mut shape, big_endian, fortran_order, length } = parse_header(bytes)?;
    if fortran_order {
        shape.reverse();
    }
    let mut tensor = Tensor::stored(dtype, &shape, storage.clone(), range.start + length..range.end)?;
    if big_endian {
        let mut swapped = tensor.bytes().to_vec();
        swapped.chunks_exact_mut(dtype.size()).for_each(<[u8]>::reverse);
        tensor = Tensor::from_bytes(dtype, tensor.shape(), swapped)?;
    }
    if fortran_order {
        let parts = shape.len()..tensor.shape().len();
        tensor = tensor.permute(&(0..shape.len()).rev().chain(parts).collect::<Vec<_>>());
    }
    Ok(tensor)
}

pub fn read(path: &Path) -> Result<Tensor> {
    let storage = super::map_file(path)?;
    parse(&storage, 0..(*storage).as_ref().len()).map_err(|error| error.about(path.display()))
}
