//! The numbers in an input that can be turned, each without moving another.

use super::input::Pin;
use super::{Input, Space};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Knob {
    Sequences,
    Pictures,
    Decode,
    Chunk(usize),
    /// Of one sequence.
    Padding(usize),
    /// Of one picture: its height, or its width.
    Edge(usize, usize),
    /// Of one pin.
    Place(usize),
    Id(usize),
}

impl Knob {
    /// Those that save the most work come first.
    pub fn all_of(input: &Input) -> Vec<Self> {
        let each = |count: usize, knob: fn(usize) -> Self| (0..count).map(knob);
        [Self::Decode, Self::Sequences, Self::Pictures]
            .into_iter()
            .chain(each(input.padding.len(), Self::Padding))
            .chain(each(input.pins.len(), Self::Place))
            .chain(each(input.chunks.len(), Self::Chunk))
            .chain(each(2 * input.pictures.len(), |at| Self::Edge(at / 2, at % 2)))
            .chain(each(input.pins.len(), Self::Id))
            .collect()
    }

    /// `None` once the input has no such part.
    pub fn value(self, input: &Input) -> Option<usize> {
        match self {
            Self::Sequences => Some(input.padding.len()),
            Self::Pictures => Some(input.pictures.len()),
            Self::Decode => Some(input.decode),
            Self::Chunk(at) => input.chunks.get(at).copied(),
            Self::Padding(at) => input.padding.get(at).copied(),
            Self::Edge(at, axis) => input.pictures.get(at).map(|picture| picture[axis]),
            Self::Place(at) => input.pins.get(at).map(|pin| pin.at),
            Self::Id(at) => input.pins.get(at).map(|pin| pin.id as usize),
        }
    }

    /// The lowest value that leaves the rest of the input as it is.
    pub fn least(self, input: &Input, space: &Space) -> usize {
        let spare = |pin: &Pin| input.length(pin.sequence) - 1 - pin.at;
        let keeping_pins =
            |value: usize| input.pins.iter().map(|pin| value.saturating_sub(spare(pin))).max().unwrap_or(0);
        let most_padding = input.padding.iter().copied().max().unwrap_or(0);
        match self {
            Self::Sequences => 1,
            Self::Pictures | Self::Decode | Self::Padding(_) | Self::Id(_) => 0,
            Self::Chunk(0) => (most_padding + space.least_tokens).max(keeping_pins(input.chunks[0])),
            // A last chunk of one token is a decode step.
            Self::Chunk(at) => {
                (1 + usize::from(at + 1 == input.chunks.len())).max(keeping_pins(input.chunks[at]))
            }
            Self::Edge(..) => space.least_pixels(),
            Self::Place(at) => {
                let before = input.pins[..at].last().filter(|pin| pin.sequence == input.pins[at].sequence);
                before.map_or(0, |pin| pin.at + 1)
            }
        }
    }

    /// `None` if the input cannot have that value.
    pub fn set(self, input: &Input, value: usize, space: &Space) -> Option<Input> {
        let mut changed = input.clone();
        match self {
            Self::Sequences => changed.padding.resize(value, 0),
            Self::Pictures => changed.pictures.resize(value, input.pictures.last().copied()?),
            Self::Decode => changed.decode = value,
            Self::Chunk(at) => changed.chunks[at] = value,
            Self::Padding(at) => {
                // More padding than the batch has room for makes the other sequences longer.
                changed.chunks[0] = input.chunks[0].max(value + space.least_tokens);
                changed.padding[at] = value;
            }
            Self::Edge(at, axis) => changed.pictures[at][axis] = value,
            Self::Place(at) => changed.pins[at].at = value,
            Self::Id(at) => changed.pins[at].id = u32::try_from(value).ok()?,
        }
        let changed = changed.tidied(space);
        (self.value(&changed) == Some(value) && space.holds(&changed)).then_some(changed)
    }

    /// Values above `value` that tell a threshold from a single size, a multiple or a remainder.
    pub fn above(self, value: usize, space: &Space, is_dear: bool) -> Vec<usize> {
        let mut values = match self {
            Self::Id(_) => {
                let last = space.ordinary_tokens.last().map_or(0, |&id| id as usize);
                vec![value + 1, value + 2, value.midpoint(last), last]
            }
            _ if is_dear => vec![value + 1, (2 * value).saturating_sub(2)],
            _ => [value + 1, value + 2]
                .into_iter()
                .chain((2 * value).saturating_sub(2)..=2 * value + 1)
                .collect(),
        };
        values.retain(|&other| other > value);
        values.sort_unstable();
        values.dedup();
        values
    }
}

fn without<T: Clone>(items: &[T], range: std::ops::Range<usize>) -> Vec<T> {
    [&items[..range.start], &items[range.end..]].concat()
}

/// The whole, then its halves, and so on down to each one.
pub fn parts(count: usize) -> impl Iterator<Item = std::ops::Range<usize>> {
    let sizes =
        std::iter::successors((count > 0).then_some(count), |&size| (size > 1).then(|| size.div_ceil(2)));
    sizes.flat_map(move |size| (0..count).step_by(size).map(move |start| start..(start + size).min(count)))
}

impl Input {
    /// The same tokens, with the prompt in one call.
    pub(super) fn unchunked(&self) -> Self {
        Self { chunks: vec![self.width()], ..self.clone() }
    }

    /// The same tokens, with the first `steps` of the decoded ones in the prompt.
    pub(super) fn prefilling(&self, steps: usize) -> Self {
        let mut changed = self.clone().decoding(self.decode - steps);
        changed.chunks[self.chunks.len() - 1] += steps;
        changed
    }

    /// Each has a part less, or fewer calls. The boldest come first.
    pub(super) fn simpler(&self, space: &Space) -> Vec<Self> {
        let (this, mut found) = (|| self.clone(), Vec::new());
        let is_anywhere = |pin: &&Pin| pin.sequence > 0 || pin.at > 0;
        if let [pin] = self.pins.iter().filter(is_anywhere).collect::<Vec<_>>()[..] {
            let alone = Self {
                pins: vec![Pin { sequence: 0, at: 0, id: pin.id }],
                ..Self::prompt(space.least_tokens)
            };
            found.push(Self { seed: self.seed, earlier: self.earlier.clone(), ..alone });
        }
        found.extend(
            parts(self.earlier.len()).map(|part| Self { earlier: without(&self.earlier, part), ..this() }),
        );
        found.extend(
            parts(self.pictures.len()).map(|part| Self { pictures: without(&self.pictures, part), ..this() }),
        );
        found.extend(parts(self.pins.len()).map(|part| Self { pins: without(&self.pins, part), ..this() }));
        let unlike =
            |earlier: &Self| if earlier.seed == self.seed { earlier.redrawn(0) } else { earlier.clone() };
        found.push(Self { earlier: self.earlier.iter().map(unlike).collect(), ..this() });
        found.extend((self.decode > 0).then(|| this().decoding(0)));
        found.extend((self.chunks.len() > 1).then(|| self.unchunked()));
        found.push(Self { padding: vec![0], ..this() });
        found.push(Self { padding: vec![0; self.padding.len()], ..this() });
        for part in parts(self.padding.len()).skip(1) {
            let moved = |pin: &Pin| Pin {
                sequence: pin.sequence - part.len().min(pin.sequence.saturating_sub(part.start)),
                ..*pin
            };
            found.push(Self {
                pins: self.pins.iter().map(moved).collect(),
                padding: without(&self.padding, part),
                ..this()
            });
        }
        for at in 1..self.chunks.len() {
            let mut joined = without(&self.chunks, at..at + 1);
            found.push(Self { chunks: joined.clone(), ..this() });
            joined[at - 1] += self.chunks[at];
            found.push(Self { chunks: joined, ..this() });
        }
        if self.chunks.len() > 1 && self.decode == 0 {
            let (last, chunks) = (self.chunks.len() - 1, self.chunks[..self.chunks.len() - 1].to_vec());
            found.push(Self { chunks, decode: 1, ..this() });
            found.push(Self { chunks: vec![self.width() - 1], decode: 1, ..this() });
            found.extend((last > 1).then(|| Self { chunks: vec![self.width() - 2, 2], ..this() }));
        }
        if space.decode_extends_prompt && self.decode > 0 {
            found.extend([self.decode, self.decode - 1, self.decode / 2].map(|steps| self.prefilling(steps)));
        }
        let mut seen = std::collections::HashSet::from([this()]);
        found
            .into_iter()
            .map(|input| input.tidied(space))
            .filter(|input| space.holds(input) && seen.insert(input.clone()))
            .collect()
    }
}
