//! The one place where text files are decoded, however an editor saved them.

use std::cmp::Ordering;
use std::fs;
use std::path::Path;

use serde::de::DeserializeOwned;

use crate::error::{Error, Result, refuse};
use crate::limits;

/// A whole file, refused before it is read if it is over `limit` bytes.
pub fn read_bytes(path: &Path, limit: u64) -> Result<Vec<u8>> {
    let metadata = fs::metadata(path).map_err(|cause| Error::reading(path, cause))?;
    if !metadata.is_file() {
        refuse!("{} is not a regular file. Name a file.", path.display());
    }
    if metadata.len() > limit {
        refuse!(
            "{} has {} bytes; the limit is {limit}. Check that it is the right file.",
            path.display(),
            metadata.len()
        );
    }
    fs::read(path).map_err(|cause| Error::reading(path, cause))
}

pub fn refuse_lfs_pointer(bytes: &[u8]) -> Result<()> {
    if bytes.starts_with(b"version https://git-lfs") {
        refuse!("this is a Git LFS pointer, not the file itself. Run `git lfs pull` in its repository.");
    }
    Ok(())
}

/// UTF-8, or UTF-16 with its byte-order mark, and any line ends.
pub fn decode(bytes: &[u8]) -> Result<String> {
    refuse_lfs_pointer(bytes)?;
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    // No text holds a NUL, and UTF-16 without its mark is full of them.
    if is_malformed || text.contains('\0') {
        let sound = text.split(['\0', char::REPLACEMENT_CHARACTER]).next().unwrap_or_default();
        let line = sound.matches('\n').count() + 1;
        refuse!("line {line} is not UTF-8, and guessing an encoding could change a name. Save it as UTF-8.");
    }
    let text = text.trim_start_matches('\u{feff}');
    Ok(if text.contains('\r') { text.replace("\r\n", "\n").replace('\r', "\n") } else { text.to_owned() })
}

pub fn read(path: &Path) -> Result<String> {
    decode(&read_bytes(path, limits::TEXT_FILE_BYTES)?).map_err(|error| error.about(path.display()))
}

/// Python writes bare `Infinity` and `NaN`. Stand-ins of the same length keep error columns true.
fn without_bare_constants(text: &str) -> Vec<u8> {
    let mut bytes = text.as_bytes().to_vec();
    let (mut at, mut in_string) = (0, false);
    while at < bytes.len() {
        match bytes[at] {
            b'\\' if in_string => at += 1,
            b'"' => in_string = !in_string,
            b'I' if !in_string && bytes[at..].starts_with(b"Infinity") => {
                bytes[at..at + 8].copy_from_slice(b"1.00e308");
            }
            b'N' if !in_string && bytes[at..].starts_with(b"NaN") => {
                bytes[at..at + 3].copy_from_slice(b"[ ]")
            }
            _ => {}
        }
        at += 1;
    }
    bytes
}

pub fn parse_json<T: DeserializeOwned>(text: &str) -> Result<T> {
    serde_json::from_slice(&without_bare_constants(text)).map_err(|cause| {
        Error::Input(format!("invalid JSON: {cause}. Mend the file there, or fetch it again."))
    })
}

pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    parse_json(&read(path)?).map_err(|error| error.about(path.display()))
}

/// Reads a format of parity's own, and refuses one that a later release wrote.
pub fn read_versioned<T: DeserializeOwned>(path: &Path, known: u32) -> Result<T> {
    let value: serde_json::Value = read_json(path)?;
    check_schema(value["schema"].as_u64(), known)
        .and_then(|()| {
            T::deserialize(value).map_err(|cause| Error::Input(format!("{cause}. Write it again.")))
        })
        .map_err(|error| error.about(path.display()))
}

pub fn check_schema(found: Option<u64>, known: u32) -> Result<()> {
    match found {
        Some(schema) if (1..=u64::from(known)).contains(&schema) => Ok(()),
        Some(schema) => {
            refuse!("this is schema {schema}, and this release reads 1 to {known}. Upgrade parity.")
        }
        None => refuse!(
            "there is no `schema` number. Check the path; in a file of your own, write `schema = {known}`."
        ),
    }
}

/// An unknown key is an error that names the nearest known one.
pub fn parse_toml<T: DeserializeOwned>(text: &str) -> Result<T> {
    toml::from_str(text).map_err(|cause| {
        let offset = cause.span().map_or(0, |span| span.start);
        let line = text.as_bytes().iter().take(offset).filter(|&&byte| byte == b'\n').count() + 1;
        let quoted: Vec<&str> = cause.message().split('`').skip(1).step_by(2).collect();
        let error = match quoted.split_first() {
            Some((key, known)) if cause.message().starts_with("unknown field") => {
                Error::unknown("key", key, known)
            }
            _ => Error::Input(format!("{}. Mend that line.", cause.message())),
        };
        error.about(format_args!("line {line}"))
    })
}

/// `*` stands for any run of characters; nothing else is special.
pub fn wildcard_matches(pattern: &str, name: &str) -> Option<Vec<String>> {
    let mut literals = pattern.split('*');
    let mut rest = name.strip_prefix(literals.next()?)?;
    let mut captures = Vec::new();
    let mut literals = literals.peekable();
    while let Some(literal) = literals.next() {
        let at = match literals.peek() {
            Some(_) => rest.find(literal)?,
            None => rest.strip_suffix(literal)?.len(),
        };
        captures.push(rest[..at].to_owned());
        rest = &rest[at + literal.len()..];
    }
    rest.is_empty().then_some(captures)
}

/// Sorts `layer.2` before `layer.10`.
pub fn natural_order(a: &str, b: &str) -> Ordering {
    alphanumeric_sort::compare_str(a, b).then_with(|| a.cmp(b))
}

/// The first few names, and how many more there are.
pub fn some_of(names: &[impl AsRef<str>]) -> String {
    const SHOWN: usize = 5;
    let shown: Vec<&str> = names.iter().take(SHOWN).map(AsRef::as_ref).collect();
    match names.len().saturating_sub(SHOWN) {
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}

/// A file name for any text: other characters are escaped, so that no name can steer a path.
pub fn file_name_for(name: &str) -> String {
    let escape = |(at, byte): (usize, u8)| match byte {
        b'.' | b'-' if at > 0 => char::from(byte).to_string(),
        b'_' | b'@' | b'0'..=b'9' | b'a'..=b'z' | b'A'..=b'Z' => char::from(byte).to_string(),
        _ => format!("%{byte:02X}"),
    };
    let escaped: String = name.bytes().enumerate().map(escape).collect();
    match escaped.len() {
        1..=180 => escaped,
        length => format!("{}%%{}", &escaped[..length.min(160)], &super::sha256::of(name)[..16]),
    }
}

/// A word that the shell takes as it is.
pub fn shell_word(word: &str) -> String {
    // A NUL is all that quoting can fail on.
    let quote = |part| shlex::Quoter::new().allow_nul(true).quote(part).unwrap_or_default();
    // In an argument `=` is not special, and `--flag=value` reads better bare.
    word.split('=').map(quote).collect::<Vec<_>>().join("=")
}
