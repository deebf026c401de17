//! Makes a failing input smaller for as long as it fails in the same way. As in proptest, it drops whole parts
//! first, bisects each number, and goes round until nothing moves.

use super::knobs::Knob;
use super::trials::{Outcome, Trials, bisect};
use super::{Failure, Input};
use crate::error::Result;

/// Where a failure is no threshold, bisection proves nothing, so this many lower values are each tried.
const SCANNED_VALUES: usize = 200;
/// With more earlier requests than this, only their number is shrunk.
const SHRUNK_EARLIER: usize = 2;

pub struct Shrinker<'t, 'a> {
    pub trials: &'t mut Trials<'a>,
    pub smallest: Input,
    /// Hears of each smaller failure.
    pub keep: &'t mut dyn FnMut(&Input, &Failure) -> Result<()>,
}

/// The input itself, or one of its earlier requests.
pub type Part = Option<usize>;

pub fn part_of(input: &Input, part: Part) -> &Input {
    part.map_or(input, |at| &input.earlier[at])
}

pub fn with_part(input: &Input, part: Part, changed: Input) -> Input {
    let Some(at) = part else { return changed };
    let mut whole = input.clone();
    whole.earlier[at] = changed;
    whole
}

pub fn parts_of(input: &Input) -> Vec<Part> {
    let count = if input.earlier.len() <= SHRUNK_EARLIER { input.earlier.len() } else { 0 };
    [None].into_iter().chain((0..count).map(Some)).collect()
}

impl Shrinker<'_, '_> {
    fn adopt(&mut self, input: Input) -> Result<bool> {
        if !self.trials.fails(&input)? {
            return Ok(false);
        }
        if self.trials.last.0 == input {
            (self.keep)(&input, &self.trials.last.1)?;
        }
        self.smallest = input;
        Ok(true)
    }

    fn drop_a_part(&mut self, part: Part) -> Result<bool> {
        for simpler in part_of(&self.smallest, part).simpler(self.trials.space) {
            if self.adopt(with_part(&self.smallest, part, simpler))? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn turned(&self, from: &Input, part: Part, knob: Knob, value: usize) -> Option<Input> {
        knob.set(part_of(from, part), value, self.trials.space).map(|changed| with_part(from, part, changed))
    }

    fn lower(&mut self, part: Part, knob: Knob) -> Result<()> {
        let (start, space) = (self.smallest.clone(), self.trials.space);
        let Some(value) = knob.value(part_of(&start, part)) else { return Ok(()) };
        let least = knob.least(part_of(&start, part), space);
        let mut adopts = |value: usize| {
            // The nearest lower id that is a token stands for one that is not.
            let mut nearest = (least..=value).rev().take(if matches!(knob, Knob::Id(_)) { 64 } else { 1 });
            nearest
                .find_map(|value| self.turned(&start, part, knob, value))
                .map_or(Ok(false), |input| self.adopt(input))
        };
        // An edge is the likeliest place for a failure to have been found, and then one trial settles it.
        if value > least && !adopts(least)? {
            let is_at_edge = !adopts(value - 1)?;
            let high = if is_at_edge { value } else { value - 1 };
            let below_half = value.midpoint(least);
            if !is_at_edge {
                bisect(least, high, adopts)?;
            } else if below_half > least && adopts(below_half)? {
                bisect(least, below_half, adopts)?;
            }
        }
        Ok(())
    }

    /// Tries each lower value of a knob that fails here, and passes again further up.
    fn scan(&mut self, part: Part, knob: Knob) -> Result<bool> {
        let (start, space) = (self.smallest.clone(), self.trials.space);
        let own = part_of(&start, part);
        let (Some(value), least) = (knob.value(own), knob.least(own, space)) else { return Ok(false) };
        if value <= least || matches!(knob, Knob::Id(_)) {
            return Ok(false);
        }
        // The next lower value may have passed only for lack of some token.
        if let Some(below) = self.turned(&start, part, knob, value - 1) {
            for draw in 0..self.trials.draws_for(&below) / 2 {
                if self.adopt(below.redrawn(draw))? {
                    return Ok(true);
                }
            }
        }
        if value == least + 1 {
            return Ok(false);
        }
        let mut is_threshold = true;
        let above = knob.above(value, space, self.trials.is_dear()).into_iter();
        for input in above.filter_map(|value| self.turned(&start, part, knob, value)).collect::<Vec<_>>() {
            is_threshold &= self.trials.outcome(&input)? != Outcome::Passes;
        }
        let steps = (0..value.ilog2()).rev().map(|power| value - (2 << power));
        let fractions = (2..8).rev().flat_map(|parts| [value / parts, value / parts + 1]);
        let likely: Vec<usize> = fractions.chain(steps).filter(|_| knob != Knob::Decode).collect();
        let every = (least..value).take(if is_threshold { 0 } else { SCANNED_VALUES });
        for lower in likely.into_iter().filter(|lower| (least..value).contains(lower)).chain(every) {
            if self.turned(&start, part, knob, lower).map_or(Ok(false), |input| self.adopt(input))? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Two numbers that must stay equal, or a fixed distance apart, come down only together.
    fn lower_together(&mut self) -> Result<()> {
        let (start, space) = (self.smallest.clone(), self.trials.space);
        let lengths =
            |part: Part| part_of(&start, part).chunks[0] - Knob::Chunk(0).least(part_of(&start, part), space);
        let room = parts_of(&start).into_iter().map(lengths).min().unwrap_or(0);
        if parts_of(&start).len() > 1 && room > 0 {
            let shortened = |by: usize| {
                let shorten = |input: Input, part: Part| {
                    let own = part_of(&input, part);
                    Some(with_part(&input, part, Knob::Chunk(0).set(own, own.chunks[0] - by, space)?))
                };
                parts_of(&start).into_iter().try_fold(start.clone(), shorten)
            };
            bisect(0, room + 1, |left| {
                shortened(room + 1 - left).map_or(Ok(false), |input| self.adopt(input))
            })?;
        }
        Ok(())
    }

    /// A failure that needs certain tokens must not pass for one that needs a length.
    fn pin_what_matters(&mut self) -> Result<bool> {
        let (start, draws) = (self.smallest.clone(), self.trials.draws_for(&self.smallest));
        if self.trials.runs > 1 || self.trials.fails_afresh(&start, draws)? {
            return Ok(false);
        }
        self.trials.pin_tokens(&start)?.map_or(Ok(false), |pinned| self.adopt(pinned))
    }

    fn round(&mut self) -> Result<()> {
        while self.drop_a_part(None)? {}
        for part in parts_of(&self.smallest) {
            while self.drop_a_part(part)? {}
            for knob in Knob::all_of(part_of(&self.smallest, part)) {
                self.lower(part, knob)?;
            }
        }
        self.lower_together()
    }

    fn scan_all(&mut self) -> Result<bool> {
        for part in parts_of(&self.smallest) {
            for knob in Knob::all_of(part_of(&self.smallest, part)) {
                if self.scan(part, knob)? {
                    return Ok(true);
                }
            }
        }
        Ok(false)
    }

    pub fn run(mut self) -> Result<Input> {
        // Pinning makes an input larger, so a round trip through it could go on for ever.
        let mut pinnings = 0..3;
        loop {
            let before = self.smallest.clone();
            self.round()?;
            let is_settled = self.smallest == before
                && !(!pinnings.is_empty() && self.pin_what_matters()? && pinnings.next().is_some())
                && !self.scan_all()?;
            if is_settled || self.trials.is_out_of_time {
                return Ok(self.smallest);
            }
        }
    }
}
