//! What `torch.save` writes: a pickle that describes tensors, and their storages beside it.

mod arrays;
mod pickle;

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, LazyLock};

use arrays::{Span, Storages};
use pickle::{Id, Pickle, Value, damaged};

use super::archive::{self, Member};
use super::check_count;
use super::dump::Entry;
use crate::error::{Result, refuse};
use crate::limits;
use crate::tensor::{DType, Storage, Tensor};

pub const EXTENSIONS: [&str; 2] = ["pt", "pth"];
const PICKLE: &str = "/data.pkl";
/// The number that opens the form from before torch 1.6, which some still ask for.
const OLDER_MAGIC: &[u8] = b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19";

/// A file's contents, each named by the keys and places that lead to it. A lone tensor's name is empty.
#[derive(Default)]
pub struct Saved {
    pub entries: Vec<Entry>,
    pub texts: Vec<(String, String)>,
}

fn is_older(bytes: &[u8]) -> bool {
    bytes.starts_with(b"\x80") && bytes.windows(OLDER_MAGIC.len()).take(16).any(|start| start == OLDER_MAGIC)
}

/// `None` if the bytes are of another format.
pub fn parse(file: &Storage) -> Result<Option<Saved>> {
    let bytes = (**file).as_ref();
    if is_older(bytes) {
        return older(file).map(Some);
    }
    let mut members = if archive::is_one(bytes) { archive::members(file)? } else { Vec::new() };
    members.iter_mut().for_each(|member| member.checksum = member.checksum.filter(|checksum| *checksum != 0));
    let Some(described) = members.iter().find(|member| member.name.ends_with(PICKLE)) else {
        return Ok(None);
    };
    let folder = described.name.strip_suffix(PICKLE).unwrap_or_default();
    let mut storages = Storages::new();
    for member in &members {
        match member.name.strip_prefix(folder).and_then(|name| name.strip_prefix('/')).unwrap_or_default() {
            "byteorder" if Span::of(member.open()?).bytes() == b"big" => {
                refuse!("it was saved on a big-endian machine. Load and save it again on this one.")
            }
            "constants.pkl" => {
                refuse!("it is a TorchScript model. Save the tensors themselves with torch.save.")
            }
            name => {
                storages.extend(name.strip_prefix("data/").map(|key| (key.to_owned(), once(member.clone()))))
            }
        }
    }
    let described = Span::of(described.open()?);
    Walk::whole(&Pickle::read(described.bytes(), 0)?, &storages).map(Some)
}

/// Many tensors may be views of one storage, whose checksum is then read once.
fn once(member: Member) -> arrays::Opener {
    let opened = LazyLock::new(move || member.open().map(Span::of));
    Arc::new(move || (*opened).clone())
}

/// Five pickles, of which the fourth is the object and the last lists the storages that follow.
fn older(file: &Storage) -> Result<Saved> {
    let bytes = (**file).as_ref();
    let start = (0..3).try_fold(0, |start, _| Pickle::read(bytes, start).map(|pickle| pickle.end))?;
    let object = Pickle::read(bytes, start)?;
    let keys = Pickle::read(bytes, object.end)?;
    let dtypes: HashMap<&str, DType> =
        (0..object.values.len()).filter_map(|id| arrays::storage(&object, id)).collect();
    let (mut storages, mut start) = (Storages::new(), keys.end);
    for &key in keys.sequence(keys.root).ok_or_else(damaged)? {
        let located = || -> Option<(&str, Range<usize>)> {
            let (key, count) = (keys.text(key)?, u64::from_le_bytes(*bytes.get(start..)?.first_chunk()?));
            let dtype = dtypes.get(key)?;
            let length = dtype.byte_count(&[count as usize, 1 + usize::from(dtype.is_complex())])?;
            Some((key, start + 8..(start + 8).checked_add(length).filter(|end| *end <= bytes.len())?))
        };
        let (key, range) = located().ok_or_else(damaged)?;
        start = range.end;
        let span = Span::of((file.clone(), range));
        storages.insert(key.to_owned(), Arc::new(move || Ok(span.clone())));
    }
    Walk::whole(&object, &storages)
}

struct Walk<'p> {
    pickle: &'p Pickle<'p>,
    storages: &'p Storages,
    saved: Saved,
    /// The containers that lead to the current value.
    path: Vec<Id>,
    /// A value can be reached by very many paths, so this counts the visits and the text that they copy.
    work: usize,
}

impl<'p> Walk<'p> {
    fn whole(pickle: &'p Pickle<'p>, storages: &'p Storages) -> Result<Saved> {
        let mut walk = Self { pickle, storages, saved: Saved::default(), path: Vec::new(), work: 0 };
        walk.value(pickle.root, "", true)?;
        Ok(walk.saved)
    }

    fn spend(&mut self, work: usize) -> Result<()> {
        self.work += work;
        if self.work > 4 * limits::PICKLE_STEPS {
            refuse!("the torch file refers to its own contents too often. Save a dictionary of tensors.");
        }
        Ok(())
    }

    /// Python's own numbers count only with `is_plain`, since those within other objects are settings.
    fn value(&mut self, id: Id, name: &str, is_plain: bool) -> Result<()> {
        self.spend(1 + name.len())?;
        check_count(self.saved.entries.len())?;
        if name.len() > limits::TENSOR_NAME_BYTES || self.path.len() > limits::PICKLE_DEPTH {
            refuse!(
                "the torch file is nested too deeply, or has too long a key. Save a dictionary of tensors."
            );
        }
        let pickle = self.pickle;
        if let Some(load) = arrays::loader(pickle, id, self.storages) {
            self.spend(arrays::copied_bytes(pickle, id) / 1024)?;
            self.saved.entries.push(Entry { name: name.to_owned(), load });
        } else if let Some(tensor) = if is_plain { self.numbers(id)? } else { None } {
            self.saved.entries.push(Entry::lazy(name, move || Ok(tensor.clone())));
        } else if let (Value::Text(range), true) = (&pickle.values[id], is_plain) {
            self.spend(range.len())?;
            self.saved.texts.push((name.to_owned(), pickle.text(id).unwrap_or_default().to_owned()));
        } else if !self.path.contains(&id) {
            self.path.push(id);
            self.members(id, name, is_plain)?;
            self.path.pop();
        }
        Ok(())
    }

    fn members(&mut self, id: Id, name: &str, is_plain: bool) -> Result<()> {
        let pickle = self.pickle;
        let within = |key: &str| if name.is_empty() { key.to_owned() } else { format!("{name}.{key}") };
        let listed = match &pickle.values[id] {
            Value::Object(object) if !object.pairs.is_empty() => {
                return object.pairs.chunks_exact(2).enumerate().try_for_each(|(place, pair)| {
                    let number = || pickle.size(pair[0]).unwrap_or(place).to_string();
                    self.value(
                        pair[1],
                        &within(&pickle.text(pair[0]).map_or_else(number, str::to_owned)),
                        is_plain,
                    )
                });
            }
            Value::Object(object) if object.items.is_empty() => {
                let inner = object.state.or(object.call.map(|(_, arguments)| arguments));
                return inner.map_or(Ok(()), |inner| self.value(inner, name, false));
            }
            Value::Object(object) => &object.items,
            Value::Sequence(members) => members,
            _ => return Ok(()),
        };
        // A module's output is often `(tensor,)` or `(tensor, None)`.
        let is_lone = listed.iter().skip(1).all(|&member| matches!(pickle.values[member], Value::Nothing));
        listed.iter().enumerate().try_for_each(|(place, &member)| {
            self.value(member, &if is_lone { name.to_owned() } else { within(&place.to_string()) }, is_plain)
        })
    }

    /// A number, or even lists of them.
    fn numbers(&mut self, id: Id) -> Result<Option<Tensor>> {
        let (pickle, mut level, mut shape) = (self.pickle, vec![id], Vec::new());
        while let Some(length) = pickle.sequence(level[0]).map(<[Id]>::len) {
            self.spend(level.len().saturating_mul(length))?;
            let rows = level.iter().map(|&id| pickle.sequence(id).filter(|row| row.len() == length));
            match rows.collect::<Option<Vec<_>>>() {
                Some(rows) if length > 0 && shape.len() < limits::TENSOR_RANK => level = rows.concat(),
                _ => return Ok(None),
            }
            shape.push(length);
        }
        let integer = |&id: &Id| match pickle.values[id] {
            Value::Integer(number) => Some(number),
            Value::Bool(flag) => Some(flag.into()),
            _ => None,
        };
        let float = |id: &Id| match pickle.values[*id] {
            Value::Float(number) => Some(number),
            _ => integer(id).map(|number| number as f64),
        };
        let integers = level.iter().map(integer).collect::<Option<_>>().map(|all| Tensor::new(&shape, all));
        Ok(integers
            .or_else(|| level.iter().map(float).collect::<Option<_>>().map(|all| Tensor::new(&shape, all))))
    }
}
