//! The members of a zip file, as numpy and torch write them. One that is stored as it is stays where it lies.

use std::io::{Cursor, Read};
use std::ops::Range;
use std::sync::Arc;

use zip::read::{ArchiveOffset, Config};
use zip::{CompressionMethod, ZipArchive};

use super::check_count;
use crate::error::{Error, Result, refuse};
use crate::limits;
use crate::tensor::Storage;

/// Deflate cannot shrink data by more than this, so a larger claim is a lie.
const BEST_DEFLATE_RATIO: u64 = 1032;

#[derive(Clone)]
pub struct Member {
    pub name: String,
    file: Storage,
    range: Range<usize>,
    size: u64,
    method: CompressionMethod,
    /// torch can be told to write none.
    pub checksum: Option<u32>,
}

fn damaged(cause: impl std::fmt::Display) -> Error {
    Error::Input(format!("the archive is cut off or damaged ({cause}). Write it again."))
}

pub fn is_one(bytes: &[u8]) -> bool {
    bytes.starts_with(b"PK\x03\x04") || bytes.starts_with(b"PK\x05\x06")
}

pub fn members(file: &Storage) -> Result<Vec<Member>> {
    let bytes = (**file).as_ref();
    // Left to detect where the archive starts, the library misreads torch's files for some lengths of their names.
    let from_the_start = Config { archive_offset: ArchiveOffset::Known(0) };
    let mut archive = ZipArchive::with_config(from_the_start, Cursor::new(bytes)).map_err(damaged)?;
    check_count(archive.len())?;
    let count = archive.len();
    let member = |index| {
        let member = archive.by_index_raw(index).map_err(damaged)?;
        let start = member.data_start().unwrap_or_default() as usize;
        let range = start..start.saturating_add(member.compressed_size() as usize);
        bytes.get(range.clone()).ok_or_else(|| damaged("a member runs past its end"))?;
        let name = String::from_utf8_lossy(member.name_raw()).into_owned();
        let (size, method, checksum) = (member.size(), member.compression(), Some(member.crc32()));
        Ok(Member { name, file: file.clone(), range, size, method, checksum })
    };
    (0..count).map(member).collect()
}

impl Member {
    fn inflated(&self) -> Result<Vec<u8>> {
        let (packed, size) = (&(*self.file).as_ref()[self.range.clone()], self.size);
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
        Ok(bytes)
    }

    /// Its contents, which are that range of those bytes.
    pub fn open(&self) -> Result<(Storage, Range<usize>)> {
        let (storage, range): (Storage, _) = match self.method {
            CompressionMethod::Stored => (self.file.clone(), self.range.clone()),
            CompressionMethod::Deflated => {
                let bytes = self.inflated()?;
                let range = 0..bytes.len();
                (Arc::new(bytes), range)
            }
            _ => refuse!("it is packed by a method that numpy does not use. Save it with numpy.savez."),
        };
        let mut crc = flate2::Crc::new();
        crc.update(&(*storage).as_ref()[range.clone()]);
        if self.checksum.is_some_and(|checksum| checksum != crc.sum()) {
            return Err(damaged("a member's checksum is wrong"));
        }
        Ok((storage, range))
    }
}
