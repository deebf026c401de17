//! A port that dumps into a folder again, for fewer steps, leaves the earlier run's last steps there.

use std::collections::BTreeMap;

/// When the newest file of each step was written, for the files of one folder.
#[derive(Default)]
pub struct StepTimes(BTreeMap<u32, i64>);

impl StepTimes {
    pub fn add(&mut self, file: &str, modified: i64) {
        let numbered = file.strip_prefix("step.").and_then(|rest| rest.split_once('.'));
        let step = numbered.and_then(|(number, _)| number.parse().ok()).unwrap_or(0);
        let newest = self.0.entry(step).or_insert(modified);
        *newest = modified.max(*newest);
    }

    /// The first step which, with all after it, was written before every earlier step was.
    pub fn first_stale(&self) -> Option<u32> {
        let mut newest_from: Vec<i64> = self.0.values().copied().collect();
        for at in (1..newest_from.len()).rev() {
            newest_from[at - 1] = newest_from[at - 1].max(newest_from[at]);
        }
        let mut oldest_before = None;
        for ((&step, &written), newest) in self.0.iter().zip(newest_from) {
            if oldest_before.is_some_and(|oldest| newest < oldest) {
                return Some(step);
            }
            oldest_before = Some(written.min(oldest_before.unwrap_or(written)));
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn first_stale(times: &[i64]) -> Option<u32> {
        let mut steps = StepTimes::default();
        times.iter().enumerate().for_each(|(step, &time)| steps.add(&format!("step.{step}.x.npy"), time));
        steps.first_stale()
    }

    #[test]
    fn only_a_tail_that_is_older_than_all_before_it_is_stale() {
        assert_eq!(first_stale(&[7, 8, 3, 4]), Some(2));
        assert_eq!(first_stale(&[9, 5, 6, 1]), Some(1));
        for in_order_or_copied in [&[1, 2, 3][..], &[5, 5, 5], &[1, 4, 2, 3], &[2, 1, 3], &[]] {
            assert_eq!(first_stale(in_order_or_copied), None);
        }
    }
}
