//! numpy's `.npz`: a zip of `.npy` files, kept in the order that they were saved.

use std::io::{Cursor, Read};
use std::sync::Arc;

use zip::{CompressionMethod, ZipArchive};

use super::dump::Entry;
use super::{check_count, npy};
use crate::error::{Error, Result, refuse};
use crate::limits;
use crate::tensor::{Storage, Tensor};

/// Deflate cannot shrink data by more than this, so a larger claim is a lie.
const BEST_DEFLATE_RATIO: u64 = 1032;

fn damaged(cause: impl std::fmt::Display) -> Error {
    Error::Input(format!("the archive is cut off or damaged ({cause}). Write it again."))
}

fn inflate(packed: &[u8], size: u64, checksum: u32) -> Result<Tensor> {
    if size > limits::UNPACKED_TENSOR_BYTES {
        refuse!(
            "it unpacks to {size} bytes; the limit is {}. Save it uncompressed.",
            limits::UNPACKED_TENSOR_BYTES
        );
    }
    if size > (packed.len() as u64 + 1) * BEST_DEFLATE_RATIO {
        return Err(damaged("a member claims more than it can hold"));
    }
    let mut bytes = Vec::new();
    flate2::read::DeflateDecoder::new(packed).take(size).read_to_end(&mut bytes).map_err(damaged)?;
    verify(&bytes, checksum)?;
    let range = 0..bytes.len();
    npy::parse(&(Arc::new(bytes) as Storage), range)
}

pub fn parse(storage: &Storage) -> Result<Vec<Entry>> {
    let bytes = (**storage).as_ref();
    let mut archive = ZipArchive::new(Cursor::new(bytes)).map_err(damaged)?;
    check_count(archive.len())?;
    let mut entries = Vec::new();
    for index in 0..archive.len() {
        let member = archive.by_index_raw(index).map_err(damaged)?;
        let member_name = String::from_utf8_lossy(member.name_raw()).into_owned();
        let Some(name) = member_name.strip_suffix(".npy") else {
            refuse!(
                "the archive holds `{member_name}`, which is not an array. Parity never loads pickles, as in \
                 torch.save's files: save with numpy.savez or safetensors."
            );
        };
        let start = member.data_start().unwrap_or_default() as usize;
        let range = start..start.saturating_add(member.compressed_size() as usize);
        if bytes.get(range.clone()).is_none() {
            return Err(damaged("a member runs past its end"));
        }
        let (storage, size, method, checksum) =
            (storage.clone(), member.size(), member.compression(), member.crc32());
        entries.push(Entry::lazy(name, move || {
            let packed = &(*storage).as_ref()[range.clone()];
            match method {
                CompressionMethod::Stored => {
                    verify(packed, checksum).and_then(|()| npy::parse(&storage, range.clone()))
                }
                CompressionMethod::Deflated => inflate(packed, size, checksum),
                _ => refuse!("it is packed by a method that numpy does not use. Save it with numpy.savez."),
            }
        }));
    }
    Ok(entries)
}

fn verify(bytes: &[u8], checksum: u32) -> Result<()> {
    let mut crc = flate2::Crc::new();
    crc.update(bytes);
    if crc.sum() == checksum { Ok(()) } else { Err(damaged("a member's checksum is wrong")) }
}
