//! numpy's `.npy`. The libraries for whole files take neither bf16 nor a mapping, so only the header goes to one.

use std::ops::Range;
use std::path::Path;

use py_literal::Value;

use super::{LEAVE_OUT, check_rank};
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

/// The parser's time doubles with each level of nesting. A plain array's header opens two brackets.
const MOST_BRACKETS: usize = 4;

fn dictionary(bytes: &[u8]) -> Result<Vec<(Value, Value)>> {
    if bytes.iter().filter(|byte| b"([{".contains(byte)).count() > MOST_BRACKETS {
        return Err(not_numeric("records"));
    }
    // Python 2 wrote an `L` after each number.
    let text = String::from_utf8_lossy(bytes).replace("L,", ",").replace("L)", ")");
    match text.trim_matches(|c: char| c.is_whitespace() || c == '\0').parse() {
        Ok(Value::Dict(fields)) => Ok(fields),
        _ => Err(damaged("its header is not a Python dictionary")),
    }
}

fn not_numeric(what: &str) -> Error {
    Error::Input(format!("it holds {what}. Save a numeric array, or {LEAVE_OUT}."))
}

fn dtype(descr: &str) -> Result<DType> {
    let code = descr.trim_start_matches(['<', '>', '|', '=']);
    match CODES.iter().find(|(known, _)| *known == code) {
        Some((_, dtype)) => Ok(*dtype),
        None if code.starts_with('O') => Err(not_numeric("pickled objects, which parity never loads")),
        None if code.starts_with(['U', 'S']) => Err(not_numeric(&format!("strings ({descr})"))),
        None => Err(not_numeric(&format!("elements of the dtype {descr}"))),
    }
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
    let fields = dictionary(bytes.get(start..start + size).ok_or_else(|| damaged("its header is cut off"))?)?;
    let field = |key: &str| {
        let found = fields.iter().find(|(name, _)| name.as_string().is_some_and(|name| name == key));
        found.map(|(_, value)| value).ok_or_else(|| damaged(&format!("its header has no `{key}`")))
    };

    let descr = field("descr")?.as_string().ok_or_else(|| not_numeric("records"))?;
    let length = |dim: &Value| usize::try_from(dim.as_integer()?).ok();
    let shape: Option<Vec<usize>> = match field("shape")? {
        Value::Tuple(dims) => dims.iter().map(length).collect(),
        _ => None,
    };
    let shape = shape.ok_or_else(|| damaged("its shape is not a tuple of whole numbers"))?;
    let fortran_order = field("fortran_order")?
        .as_boolean()
        .ok_or_else(|| damaged("its `fortran_order` is neither True nor False"))?;
    Header::new(descr, shape, fortran_order, start + size)
}

impl Header {
    pub(super) fn new(descr: &str, shape: Vec<usize>, fortran_order: bool, length: usize) -> Result<Self> {
        check_rank(shape.len())?;
        Ok(Self { dtype: dtype(descr)?, shape, big_endian: descr.starts_with('>'), fortran_order, length })
    }

    /// `range` has the header and then the elements. It shares those bytes unless they need reordering.
    pub(super) fn array(self, storage: &Storage, range: Range<usize>) -> Result<Tensor> {
        let Self { dtype, mut shape, big_endian, fortran_order, length } = self;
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
}

/// The array in `range` of `storage`.
pub fn parse(storage: &Storage, range: Range<usize>) -> Result<Tensor> {
    let bytes = (**storage).as_ref().get(range.clone()).ok_or_else(|| damaged("it is cut off"))?;
    parse_header(bytes)?.array(storage, range)
}

/// The array that fills the file at `path`.
pub fn whole(storage: &Storage, path: &Path) -> Result<Tensor> {
    parse(storage, 0..(**storage).as_ref().len()).map_err(|error| error.about(path.display()))
}

pub fn read(path: &Path) -> Result<Tensor> {
    whole(&super::map_file(path)?, path)
}
