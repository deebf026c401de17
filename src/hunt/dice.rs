//! Seeded numbers that are the same on every machine: SplitMix64.

use std::ops::RangeInclusive;

const STEP: u64 = 0x9E37_79B9_7F4A_7C15;

pub struct Dice(u64);

impl Dice {
    /// Different keys give unrelated numbers.
    pub fn of(keys: &[u64]) -> Self {
        keys.iter().fold(Self(0), |mut dice, key| Self(dice.roll() ^ key))
    }

    pub fn roll(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(STEP);
        let spread = |bits: u64, shift: u32, factor: u64| (bits ^ (bits >> shift)).wrapping_mul(factor);
        let bits = spread(spread(self.0, 30, 0xBF58_476D_1CE4_E5B9), 27, 0x94D0_49BB_1331_11EB);
        bits ^ (bits >> 31)
    }

    /// An empty range gives its start.
    pub fn within(&mut self, range: RangeInclusive<usize>) -> usize {
        let count = range.end().saturating_sub(*range.start()) as u64 + 1;
        range.start() + (self.roll() % count) as usize
    }

    /// From 1 to `most`, with each doubling about as likely as the next.
    pub fn size(&mut self, most: usize) -> usize {
        let doubling = self.within(0..=most.max(1).ilog2() as usize);
        self.within(1 << doubling..=((2 << doubling) - 1).min(most))
    }

    pub fn one_in(&mut self, count: u64) -> bool {
        self.roll().is_multiple_of(count)
    }

    pub fn pick<'a, T>(&mut self, choices: &'a [T]) -> &'a T {
        &choices[self.within(0..=choices.len() - 1)]
    }
}
