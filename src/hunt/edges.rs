//! The inputs that are tried before any random one: each size that a config or a kernel has, and one either side.

use std::collections::BTreeMap;

use super::input::Pin;
use super::{Input, Space};
use crate::plan::{Edge, Status};

/// Tiles, pages and buckets.
pub const KERNEL_SIZES: [usize; 17] =
    [4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024, 2048, 4096];
const BATCHES: [usize; 11] = [2, 3, 4, 5, 8, 9, 16, 17, 32, 33, 65];
const DECODE_STEPS: [usize; 5] = [9, 17, 33, 65, 129];
/// As many as in the short case of `parity run`.
pub const ORDINARY_TOKENS: usize = 24;

/// An edge is reached once all of its inputs have been judged.
pub struct Planned {
    pub edge: Edge,
    pub inputs: Vec<Input>,
}

struct Listing<'s> {
    space: &'s Space,
    planned: Vec<Planned>,
}

impl Listing<'_> {
    /// An input that is too large stays, as an edge that is not reached. One of a kind that the port lacks goes.
    fn add(&mut self, kind: &str, label: impl ToString, reason: Option<&str>, inputs: &[Input]) {
        let space = self.space;
        let fitted = |input: &Input| {
            let room = space.most_tokens.saturating_sub(input.width());
            let may_decode_less = kind != "decode steps";
            let decode = if space.can_decode { input.decode.min(room) } else { 0 };
            input.clone().decoding(if may_decode_less { decode } else { input.decode }).tidied(space)
        };
        let mut inputs: Vec<Input> =
            inputs.iter().map(fitted).filter(|input| space.has_kind_of(input)).collect();
        if inputs.iter().any(|input| space.holds(input)) {
            inputs.retain(|input| space.holds(input));
        } else if reason.is_none() {
            return;
        }
        if !inputs.is_empty() {
            let (kind, label, reason) = (kind.to_owned(), label.to_string(), reason.map(str::to_owned));
            self.planned.push(Planned { edge: Edge { kind, label, reason, status: Status::NotRun }, inputs });
        }
    }

    fn short(&self, tokens: usize) -> Input {
        Input::prompt(self.space.least_tokens - 1 + tokens)
    }

    fn lengths(&mut self) {
        let mut sizes: BTreeMap<usize, Option<&str>> = KERNEL_SIZES.map(|size| (size, None)).into();
        sizes.extend(self.space.sizes.iter().rev().map(|(name, size)| (*size, Some(name.as_str()))));
        for tokens in [1, 2, 3] {
            let prompt = self.short(tokens);
            self.add("prompt tokens", prompt.width(), None, &[prompt.clone(), prompt.decoding(2)]);
        }
        for (&size, &reason) in &sizes {
            let round = [size - 1, size, size + 1].map(|tokens| Input::prompt(tokens).decoding(2));
            self.add("prompt tokens", format!("{size} ± 1"), reason, &round);
        }
        for (&size, &reason) in
            sizes.iter().filter(|(size, reason)| size.is_power_of_two() || reason.is_some())
        {
            let cut = |chunks: &[usize]| Input { chunks: chunks.to_vec(), ..Input::prompt(1).decoding(1) };
            self.add("chunks", size, reason, &[cut(&[size, 3]), cut(&[size - 1, 2, 2]), cut(&[3, size + 1])]);
            let uneven = Input { padding: vec![size, 0, 1], ..self.short(size + 1).decoding(2) };
            self.add("padding", size, reason, &[uneven]);
        }
    }

    fn batches(&mut self) {
        for count in BATCHES {
            let even = Input { padding: vec![0; count], ..self.short(5).decoding(2) };
            let uneven =
                Input { padding: (0..count).map(|at| at * 3 % 7).collect(), ..self.short(7).decoding(2) };
            self.add("sequences", count, None, &[even, uneven]);
        }
        for steps in DECODE_STEPS {
            self.add("decode steps", steps, None, &[self.short(3).decoding(steps)]);
        }
    }

    fn tokens(&mut self) {
        for (name, id) in &self.space.special_tokens {
            let plain = self.short(6).decoding(2);
            let pins = [0, 3, plain.width()].map(|at| Pin { sequence: 0, at, id: *id }).to_vec();
            self.add("tokens", id, Some(name), &[Input { pins, ..plain }]);
        }
        let (plain, id) =
            (self.short(8).decoding(2), self.space.ordinary_tokens[self.space.ordinary_tokens.len() / 2]);
        let pins = (0..plain.length(0)).map(|at| Pin { sequence: 0, at, id }).collect();
        self.add("tokens", "one, repeated", None, &[Input { pins, ..plain }]);
    }

    fn pictures(&mut self) {
        let (plain, patch) = (self.short(4).decoding(2), self.space.least_pixels());
        let with = |pictures: &[[usize; 2]]| Input { pictures: pictures.to_vec(), ..plain.clone() };
        for (name, size) in &self.space.picture_sizes {
            let size = *size;
            let round =
                [[size, size], [size + 1, size - 1], [size, 2 * size + patch], [3 * size + patch, 2 * size]];
            self.add("picture edges", size, Some(name), &round.map(|picture| with(&[picture])));
        }
        // Sizes are rounded to whole patches, and these are halfway.
        let ties = [[patch * 9 / 2, patch * 11 / 2], [patch * 13 / 2, patch * 21 / 2]];
        self.add("picture edges", "half patches", None, &ties.map(|picture| with(&[picture])));
        self.add(
            "picture edges",
            "a strip",
            None,
            &[with(&[[patch, 20 * patch]]), with(&[[13 * patch, patch]])],
        );
        let several =
            [[3 * patch, 5 * patch], [4 * patch + 3, 2 * patch], [3 * patch, 5 * patch], [patch, patch]];
        for count in 2..=several.len() {
            self.add("pictures", count, None, &[with(&several[..count])]);
        }
        self.add("pictures", "in a batch", None, &[Input { padding: vec![0, 2], ..with(&several[..1]) }]);
        self.add("pictures", "before chunks", None, &[Input { chunks: vec![2, 3], ..with(&several[..1]) }]);
    }

    fn reuse(&mut self) {
        let (short, patch) = (self.short(3).decoding(2), self.space.least_pixels());
        let before = [
            ("a longer request", self.short(40).decoding(2)),
            ("a shorter one", self.short(1)),
            ("one as long", short.clone()),
            ("a batch", Input { padding: vec![3, 0], ..self.short(9).decoding(2) }),
            ("a picture", Input { pictures: vec![[4 * patch, 3 * patch]], ..short.clone() }),
        ];
        for (label, earlier) in before {
            let earlier = Input { decode: if self.space.can_decode { earlier.decode } else { 0 }, ..earlier };
            self.add("after", label, None, &[Input { earlier: vec![earlier.redrawn(1)], ..short.clone() }]);
        }
        // Requests of one seed begin with the same tokens, which a prefix cache finds.
        for (before, tokens) in [(5, 5), (20, 9), (40, 70), (300, 260)] {
            let input = Input { earlier: vec![self.short(before)], ..self.short(tokens).decoding(2) };
            self.add("after", format!("{} shared tokens", before.min(tokens)), None, &[input]);
        }
    }
}

pub fn all(space: &Space) -> Vec<Planned> {
    let mut listing = Listing { space, planned: Vec::new() };
    listing.lengths();
    listing.batches();
    listing.tokens();
    listing.pictures();
    listing.reuse();
    listing.planned
}

/// What most users try first.
pub fn ordinary(space: &Space) -> Input {
    let decode = if space.can_decode { 2.min(space.most_tokens - space.least_tokens) } else { 0 };
    Input::prompt((space.least_tokens - 1 + ORDINARY_TOKENS).min(space.most_tokens - decode)).decoding(decode)
}
