//! One input, as a few numbers that can be varied one at a time.

use std::fmt;

use super::Space;
use super::dice::Dice;
use crate::report::counted;

/// A token that is chosen, where the others are drawn.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Pin {
    pub sequence: usize,
    /// Among the sequence's real tokens, the decoded ones included.
    pub at: usize,
    pub id: u32,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Input {
    /// How many tokens each call of the prompt takes. Pictures come before them, in the first.
    pub chunks: Vec<usize>,
    /// For each sequence, by how many tokens it is shorter than the longest.
    pub padding: Vec<usize>,
    /// Calls of one token each.
    pub decode: usize,
    /// Height and width.
    pub pictures: Vec<[usize; 2]>,
    pub pins: Vec<Pin>,
    pub seed: u64,
    /// The requests that the port is given first.
    pub earlier: Vec<Input>,
}

impl Input {
    pub fn prompt(tokens: usize) -> Self {
        let (pictures, pins, earlier) = Default::default();
        Self { chunks: vec![tokens], padding: vec![0], decode: 0, pictures, pins, seed: 0, earlier }
    }

    pub fn decoding(self, decode: usize) -> Self {
        Self { decode, ..self }
    }

    /// The longest prompt's length.
    pub fn width(&self) -> usize {
        self.chunks.iter().sum()
    }

    /// A sequence's real tokens, the decoded ones included.
    pub fn length(&self, sequence: usize) -> usize {
        self.width() - self.padding[sequence] + self.decode
    }

    /// A token depends on its place alone, so a shorter input keeps the tokens that it still has.
    pub fn tokens(&self, sequence: usize, space: &Space) -> Vec<u32> {
        let drawn = |at| *Dice::of(&[self.seed, sequence as u64, at as u64]).pick(&space.ordinary_tokens);
        let mut tokens: Vec<u32> = (0..self.length(sequence)).map(drawn).collect();
        self.pins.iter().filter(|pin| pin.sequence == sequence).for_each(|pin| tokens[pin.at] = pin.id);
        tokens
    }

    /// A picture's RGB values: slopes, so that its parts differ, under noise.
    pub fn pixels(&self, picture: usize) -> Vec<u8> {
        let ([height, width], mut dice) = (self.pictures[picture], Dice::of(&[!self.seed, picture as u64]));
        let slopes = |at: usize| [at / width, at % width, 2 * (at / width) + at % width];
        (0..height * width).flat_map(slopes).map(|slope| (slope % 192 + dice.within(0..=63)) as u8).collect()
    }

    /// The same shape and pins, with other tokens and pixels.
    pub(super) fn redrawn(&self, draw: usize) -> Self {
        let earlier = self.earlier.iter().map(|input| input.redrawn(draw)).collect();
        Self { seed: Dice::of(&[self.seed, draw as u64]).roll(), earlier, ..self.clone() }
    }

    /// The one form of all those that make the same calls, with whatever no longer fits cut to size.
    pub(super) fn tidied(mut self, space: &Space) -> Self {
        while space.can_decode && self.chunks.len() > 1 && self.chunks.last() == Some(&1) {
            self.chunks.pop();
            self.decode += 1;
        }
        // Every sequence has a real token in the first call, and some sequence has no padding.
        self.padding.iter_mut().for_each(|padding| *padding = (*padding).min(self.chunks[0] - 1));
        let shared = self.padding.iter().copied().min().unwrap_or(0);
        self.padding.iter_mut().for_each(|padding| *padding -= shared);
        self.chunks[0] -= shared;
        let mut pins = std::mem::take(&mut self.pins);
        for pin in &mut pins {
            pin.sequence = pin.sequence.min(self.padding.len() - 1);
            pin.at = pin.at.min(self.length(pin.sequence) - 1);
        }
        pins.sort();
        pins.dedup_by_key(|pin| (pin.sequence, pin.at));
        Self { pins, ..self }
    }

    /// Roughly the work that it takes, in tokens.
    pub(super) fn cost(&self) -> usize {
        const CALL: usize = 24;
        const PIXELS_IN_A_TOKEN: usize = 256;
        let pixels: usize =
            self.pictures.iter().map(|[height, width]| 4 * CALL * PIXELS_IN_A_TOKEN + height * width).sum();
        let own =
            self.padding.len() * (self.width() + self.decode) + CALL * (self.chunks.len() + self.decode);
        own + pixels / PIXELS_IN_A_TOKEN + self.earlier.iter().map(Self::cost).sum::<usize>()
    }
}

pub fn listed(numbers: impl IntoIterator<Item = usize>) -> String {
    let words: Vec<String> = numbers.into_iter().map(|number| number.to_string()).collect();
    match words.split_last() {
        Some((last, [_, ..])) => format!("{} and {last}", words[..words.len() - 1].join(", ")),
        _ => words.concat(),
    }
}

impl fmt::Display for Input {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (width, count) = (self.width(), self.padding.len());
        let mut parts = vec![match self.padding.iter().any(|&padding| padding > 0) {
            true => {
                format!("prompts of {} tokens", listed(self.padding.iter().map(|padding| width - padding)))
            }
            false if count > 1 => format!("{count} prompts of {}", counted(width, "token")),
            false => counted(width, "token"),
        }];
        if self.chunks.len() > 1 {
            parts[0] += &format!(" in chunks of {}", listed(self.chunks.iter().copied()));
        }
        parts.extend(
            self.pictures.iter().map(|[height, width]| format!("a picture {width} wide and {height} high")),
        );
        parts.extend(self.pins.iter().map(|pin| format!("id {} at position {}", pin.id, pin.at)));
        parts.extend((self.decode > 0).then(|| counted(self.decode, "decode step")));
        parts.extend(match &self.earlier[..] {
            [] => None,
            [only] if only.seed == self.seed => {
                Some(format!("after a request of ({only}) that begins alike"))
            }
            [only] => Some(format!("after a request of ({only})")),
            several => Some(format!("after {} requests", several.len())),
        });
        f.write_str(&parts.join(", "))
    }
}
