//! Reads a pickle as plain data. Where Python would import a name or call it, this keeps the name and the
//! arguments, so nothing in a file can run.

use std::collections::HashMap;
use std::ops::Range;

use crate::error::{Error, Result, refuse};
use crate::limits;

/// A value's place in [`Pickle::values`]. Values may refer to each other in a loop.
pub type Id = usize;

pub enum Value {
    /// `None`, or an integer beyond 64 bits.
    Nothing,
    Bool(bool),
    Integer(i64),
    Float(f64),
    /// Both are places in the pickle's bytes.
    Text(Range<usize>),
    Bytes(Range<usize>),
    /// What Python would import: `module.name`.
    Name(String),
    /// A tuple, a list or a set.
    Sequence(Vec<Id>),
    Object(Box<Object>),
    /// What the file keeps outside the pickle.
    Outside(Id),
}

/// A dictionary, or the result of a call with all that was put into it afterwards.
#[derive(Default)]
pub struct Object {
    pub call: Option<(Id, Id)>,
    pub state: Option<Id>,
    pub items: Vec<Id>,
    /// Keys and values in turn.
    pub pairs: Vec<Id>,
}

pub struct Pickle<'b> {
    pub bytes: &'b [u8],
    pub values: Vec<Value>,
    pub root: Id,
    /// Where it ends in `bytes`.
    pub end: usize,
}

struct Machine<'b> {
    pickle: Pickle<'b>,
    stack: Vec<Id>,
    marks: Vec<usize>,
    memo: HashMap<usize, Id>,
}

pub fn damaged() -> Error {
    Error::Input("the torch file is cut off or damaged. Write it again with torch.save.".into())
}

impl<'b> Pickle<'b> {
    pub fn read(bytes: &'b [u8], start: usize) -> Result<Self> {
        let pickle = Self { bytes, values: Vec::new(), root: 0, end: start };
        let mut machine = Machine { pickle, stack: Vec::new(), marks: Vec::new(), memo: HashMap::new() };
        for _ in 0..limits::PICKLE_STEPS {
            match machine.number(1).ok_or_else(damaged)? as u8 {
                b'.' => return Ok(Self { root: machine.stack.pop().ok_or_else(damaged)?, ..machine.pickle }),
                opcode => machine.run(opcode).ok_or_else(damaged)?,
            }
        }
        refuse!(
            "the torch file's pickle has over {} steps. Save tensors, and not long lists.",
            limits::PICKLE_STEPS
        )
    }

    pub fn text(&self, id: Id) -> Option<&str> {
        match &self.values[id] {
            Value::Text(range) => str::from_utf8(&self.bytes[range.clone()]).ok(),
            Value::Name(name) => Some(name),
            _ => None,
        }
    }

    pub fn size(&self, id: Id) -> Option<usize> {
        if let Value::Integer(number) = self.values[id] { number.try_into().ok() } else { None }
    }

    pub fn sequence(&self, id: Id) -> Option<&[Id]> {
        if let Value::Sequence(members) = &self.values[id] { Some(members) } else { None }
    }

    pub fn object(&self, id: Id) -> Option<&Object> {
        if let Value::Object(object) = &self.values[id] { Some(object) } else { None }
    }

    /// The name that would be called, and its arguments.
    pub fn call(&self, id: Id) -> Option<(&str, &[Id])> {
        let (callee, arguments) = self.object(id)?.call?;
        self.text(callee).zip(self.sequence(arguments))
    }
}

impl Machine<'_> {
    fn take(&mut self, count: usize) -> Option<Range<usize>> {
        let range = self.pickle.end..self.pickle.end.checked_add(count)?;
        self.pickle.end = range.end;
        (range.end <= self.pickle.bytes.len()).then_some(range)
    }

    fn number(&mut self, width: usize) -> Option<usize> {
        let bytes = &self.pickle.bytes[self.take(width)?];
        Some(bytes.iter().rev().fold(0, |number, &byte| number << 8 | usize::from(byte)))
    }

    fn counted(&mut self, width: usize) -> Option<Range<usize>> {
        self.number(width).and_then(|count| self.take(count))
    }

    fn line(&mut self) -> Option<String> {
        let rest = &self.pickle.bytes[self.pickle.end..];
        let line = &rest[..rest.iter().position(|&byte| byte == b'\n')?];
        self.pickle.end += line.len() + 1;
        Some(String::from_utf8_lossy(line).into_owned())
    }

    fn long(&mut self, width: usize) -> Option<Value> {
        let bytes = &self.pickle.bytes[self.counted(width)?];
        let sign = if bytes.last().is_some_and(|last| *last > 0x7f) { -1 } else { 0 };
        let number = || bytes.iter().rev().fold(sign, |number, &byte| number << 8 | i64::from(byte));
        Some(if bytes.len() > 8 { Value::Nothing } else { Value::Integer(number()) })
    }

    fn last(&mut self, count: usize) -> Option<Vec<Id>> {
        Some(self.stack.split_off(self.stack.len().checked_sub(count)?))
    }

    fn marked(&mut self) -> Option<Vec<Id>> {
        let mark = self.marks.pop()?;
        self.last(self.stack.len().checked_sub(mark)?)
    }

    fn called(&mut self, operands: usize) -> Option<Value> {
        let given = self.last(operands)?;
        Some(Value::Object(Box::new(Object { call: Some((given[0], given[1])), ..Object::default() })))
    }

    fn top(&mut self) -> Option<&mut Value> {
        self.stack.last().map(|&id| &mut self.pickle.values[id])
    }

    /// The binary opcodes of protocols 2 to 5, by `pickletools`' description.
    fn run(&mut self, opcode: u8) -> Option<()> {
        let value = match opcode {
            b'N' => Value::Nothing,
            0x88 | 0x89 => Value::Bool(opcode == 0x88),
            b'K' => Value::Integer(self.number(1)? as i64),
            b'M' => Value::Integer(self.number(2)? as i64),
            b'J' => Value::Integer((self.number(4)? as i32).into()),
            0x8a => self.long(1)?,
            0x8b => self.long(4)?,
            b'G' => Value::Float(f64::from_bits((self.number(8)? as u64).swap_bytes())),
            0x8c | b'U' => Value::Text(self.counted(1)?),
            b'X' | b'T' => Value::Text(self.counted(4)?),
            0x8d => Value::Text(self.counted(8)?),
            b'C' => Value::Bytes(self.counted(1)?),
            b'B' => Value::Bytes(self.counted(4)?),
            0x8e | 0x96 => Value::Bytes(self.counted(8)?),
            b'c' => Value::Name(format!("{}.{}", self.line()?, self.line()?)),
            0x93 => {
                // The same long text could be named again and again.
                let (parts, pickle) = (self.last(2)?, &self.pickle);
                let part = |id| match &pickle.values[id] {
                    Value::Text(range) if range.len() <= limits::TENSOR_NAME_BYTES => pickle.text(id),
                    _ => None,
                };
                Value::Name(format!("{:.48}.{:.48}", part(parts[0])?, part(parts[1])?))
            }
            b')' | b']' | 0x8f => Value::Sequence(Vec::new()),
            0x85..=0x87 => Value::Sequence(self.last(usize::from(opcode - 0x84))?),
            b't' | b'l' | 0x91 => Value::Sequence(self.marked()?),
            b'}' => Value::Object(Box::default()),
            b'R' | 0x81 => self.called(2)?,
            0x92 => self.called(3)?,
            b'Q' => Value::Outside(self.stack.pop()?),
            _ => return self.change(opcode),
        };
        self.stack.push(self.pickle.values.len());
        self.pickle.values.push(value);
        Some(())
    }

    /// The opcodes that make no new value.
    fn change(&mut self, opcode: u8) -> Option<()> {
        match opcode {
            0x80 => _ = self.take(1)?,
            0x95 => _ = self.take(8)?,
            b'(' => self.marks.push(self.stack.len()),
            b'0' => drop(self.last(1)?),
            b'1' => drop(self.marked()?),
            b'q' | b'r' | 0x94 => {
                let key = match opcode {
                    0x94 => self.memo.len(),
                    _ => self.number(if opcode == b'q' { 1 } else { 4 })?,
                };
                self.memo.insert(key, *self.stack.last()?);
            }
            b'h' | b'j' => {
                let key = self.number(if opcode == b'h' { 1 } else { 4 })?;
                self.stack.push(*self.memo.get(&key)?);
            }
            b'a' | b'e' | 0x90 | b's' | b'u' | b'b' => {
                let given = match opcode {
                    b'a' | b'b' => self.last(1)?,
                    b's' => self.last(2)?,
                    _ => self.marked()?,
                };
                match (opcode, self.top()?) {
                    (b'b', Value::Object(object)) => object.state = Some(given[0]),
                    (b's' | b'u', Value::Object(object)) => object.pairs.extend(given),
                    (_, Value::Object(object)) => object.items.extend(given),
                    (b'a' | b'e' | 0x90, Value::Sequence(members)) => members.extend(given),
                    _ => return None,
                }
            }
            _ => return None,
        }
        Some(())
    }
}
