//! How long to wait for a forward call, from how long the port has taken so far.

use crate::judge::contract::CONTRACT;

#[derive(Default)]
pub struct Patience {
    /// The user's own limit.
    fixed: Option<u32>,
    /// The first call's seconds. It may have loaded or compiled something, and any other may do so again.
    first: Option<f64>,
    slowest: f64,
    /// The number of elements in the largest call's inputs, and its seconds.
    largest: (usize, f64),
}

impl Patience {
    pub fn new(fixed: Option<u32>) -> Self {
        Self { fixed, ..Self::default() }
    }

    pub fn seconds(&self, elements: usize, multiple: f64) -> f64 {
        let limits = CONTRACT.hunt;
        // Attention takes time as the square of a call's size.
        let growth = (elements as f64 / self.largest.0.max(1) as f64).powi(2);
        let expected = self.slowest.max(self.largest.1 * growth).min(limits.first_call_seconds);
        match (self.fixed, self.first) {
            (Some(fixed), _) => fixed.into(),
            (None, None) => limits.first_call_seconds,
            (None, Some(first)) => {
                2.0 * first + multiple * (limits.hang_seconds + limits.hang_factor * expected)
            }
        }
    }

    pub fn add(&mut self, elements: usize, seconds: f64) {
        if self.first.is_none() {
            self.first = Some(seconds);
            return;
        }
        self.slowest = self.slowest.max(seconds);
        if elements >= self.largest.0 {
            self.largest = (elements, seconds);
        }
    }
}
