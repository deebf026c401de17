use std::collections::BTreeMap;
use std::io::{self, Write};
use std::path::Path;

use safetensors::Dtype;
use serde_json::{Map, json};

use crate::error::Result;
use crate::files;
use crate::tensor::{DType, Tensor};

/// Metadata of a trace that parity wrote: the format's version, and the names in recorded order.
pub const SCHEMA_KEY: &str = "parity.schema";
pub const ORDER_KEY: &str = "parity.order";
pub const TRACE_SCHEMA: u32 = 1;

const DTYPES: [(DType, Dtype); 19] = [
    (DType::Bool, Dtype::BOOL),
    (DType::U8, Dtype::U8),
    (DType::I8, Dtype::I8),
    (DType::U16, Dtype::U16),
    (DType::I16, Dtype::I16),
    (DType::U32, Dtype::U32),
    (DType::I32, Dtype::I32),
    (DType::U64, Dtype::U64),
    (DType::I64, Dtype::I64),
    (DType::F16, Dtype::F16),
    (DType::Bf16, Dtype::BF16),
    (DType::F32, Dtype::F32),
    (DType::F64, Dtype::F64),
    (DType::F8E4M3, Dtype::F8_E4M3),
    (DType::F8E4M3Fnuz, Dtype::F8_E4M3FNUZ),
    (DType::F8E5M2, Dtype::F8_E5M2),
    (DType::F8E5M2Fnuz, Dtype::F8_E5M2FNUZ),
    (DType::F8E8M0, Dtype::F8_E8M0),
    (DType::C64, Dtype::C64),
];

/// Writes the header for tensors that will follow in this order. The library's writer sorts its
/// metadata by chance and needs every tensor's bytes up front; fixtures need neither.
pub fn write_header<'a>(
    out: &mut dyn Write,
    tensors: impl Iterator<Item = (&'a str, DType, &'a [usize])>,
    metadata: &BTreeMap<&str, String>,
) -> io::Result<()> {
    let mut header = Map::from_iter([("__metadata__".to_owned(), json!(metadata))]);
    let mut offset = 0;
    for (name, dtype, shape) in tensors {
        let end = offset + shape.iter().product::<usize>() * dtype.size();
        // The format has no complex128, so its parts are written as the real numbers that they are.
        let (dtype, shape) = match (dtype, shape.split_last()) {
            (DType::C64, Some((2, numbers))) => (dtype, numbers),
            _ => (dtype.real(), shape),
        };
        let entry = json!({"dtype": DTYPES[dtype as usize].1, "shape": shape, "data_offsets": [offset, end]});
        header.insert(name.to_owned(), entry);
        offset = end;
    }
    let mut header = serde_json::to_vec(&header)?;
    header.resize(header.len().next_multiple_of(8), b' ');
    out.write_all(&(header.len() as u64).to_le_bytes())?;
    out.write_all(&header)
}

pub fn write<S: AsRef<str>>(path: &Path, tensors: &[(S, Tensor)]) -> Result<()> {
    files::write_with(path, |out| write_to(out, tensors))
}

/// Writes tensors with their order, which the format alone does not keep.
pub fn write_to<S: AsRef<str>>(out: &mut dyn Write, tensors: &[(S, Tensor)]) -> io::Result<()> {
    write_marked(out, tensors, [])
}

/// As [`write_to`], with further metadata.
pub fn write_marked<S: AsRef<str>>(
    out: &mut dyn Write,
    tensors: &[(S, Tensor)],
    marks: impl IntoIterator<Item = (&'static str, String)>,
) -> io::Result<()> {
    let order: Vec<&str> = tensors.iter().map(|(name, _)| name.as_ref()).collect();
    let mut metadata =
        BTreeMap::from([(SCHEMA_KEY, TRACE_SCHEMA.to_string()), (ORDER_KEY, json!(order).to_string())]);
    metadata.extend(marks);
    // Widest first keeps every tensor aligned.
    let mut sorted: Vec<_> = tensors.iter().collect();
    sorted.sort_by_key(|(_, tensor)| {
        let dtype = tensor.dtype();
        std::cmp::Reverse(if dtype.is_complex() { 8 } else { dtype.size() })
    });
    write_header(
        out,
        sorted.iter().map(|(name, tensor)| (name.as_ref(), tensor.dtype(), tensor.shape())),
        &metadata,
    )?;
    sorted.iter().try_for_each(|(_, tensor)| out.write_all(tensor.bytes()))
}

#[cfg(feature = "harness")]
pub use reading::*;

#[cfg(feature = "harness")]
mod reading {
    use safetensors::SafeTensors;

    use super::*;
    use crate::error::{Error, refuse};
    use crate::files::text;
    use crate::formats::{LEAVE_OUT, check_count, check_rank, map_file};
    use crate::limits;
    use crate::tensor::Storage;

    /// A file's tensors in recorded order, or else in natural order. A dtype that parity cannot
    /// read is an error only for whoever asks for that tensor.
    pub type Entries = Vec<(String, Result<Tensor>)>;

    pub fn parse(storage: &Storage) -> Result<Entries> {
        let bytes = (**storage).as_ref();
        text::refuse_lfs_pointer(bytes)?;
        let claimed = bytes.first_chunk().map_or(0, |length| u64::from_le_bytes(*length));
        if claimed > limits::SAFETENSORS_HEADER_BYTES as u64 {
            refuse!(
                "the header claims {claimed} bytes; the limit is {}. This is not a safetensors file, or it \
                 is damaged: write or download it again.",
                limits::SAFETENSORS_HEADER_BYTES
            );
        }
        let (header, metadata) = SafeTensors::read_metadata(bytes).map_err(|cause| {
            Error::Input(format!("the file is cut off or damaged ({cause}). Write or download it again."))
        })?;
        let notes = metadata.metadata().clone().unwrap_or_default();
        if let Some(schema) = notes.get(SCHEMA_KEY) {
            text::check_schema(schema.parse().ok(), TRACE_SCHEMA)?;
        }
        let infos = metadata.tensors();
        check_count(infos.len())?;
        let mut entries = Entries::new();
        for (name, info) in infos {
            check_rank(info.shape.len())?;
            let range = 8 + header + info.data_offsets.0..8 + header + info.data_offsets.1;
            let tensor = match DTYPES.iter().find(|(_, stored)| *stored == info.dtype) {
                Some((dtype, _)) => Tensor::stored(*dtype, &info.shape, storage.clone(), range),
                None => Err(Error::Input(format!(
                    "`{name}` is {:?}. Store it as f32, f16 or bf16, or {LEAVE_OUT}.",
                    info.dtype
                ))),
            };
            entries.push((name, tensor));
        }
        let order: Vec<String> =
            notes.get(ORDER_KEY).and_then(|order| text::parse_json(order).ok()).unwrap_or_default();
        let rank: BTreeMap<&String, usize> = order.iter().zip(0..).collect();
        entries.sort_unstable_by(|(a, _), (b, _)| text::natural_order(a, b));
        entries.sort_by_cached_key(|(name, _)| rank.get(name).copied().unwrap_or(usize::MAX));
        Ok(entries)
    }

    pub fn entries(path: &Path) -> Result<Entries> {
        parse(&map_file(path)?).map_err(|error| error.about(path.display()))
    }

    pub fn read(path: &Path) -> Result<Vec<(String, Tensor)>> {
        let readable = |(name, tensor): (String, Result<Tensor>)| {
            Ok((name, tensor.map_err(|e| e.about(path.display()))?))
        };
        entries(path)?.into_iter().map(readable).collect()
    }
}
