//! The search, on ports that are only a rule for which inputs fail.

use std::cell::RefCell;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::plan::{Hunt, ModelEdges, Status};
use crate::report::Draft;

/// What a rule may look at.
struct Seen<'a> {
    input: &'a Input,
    tokens: Vec<u32>,
    /// The requests since the port started.
    before: &'a [Input],
    /// Of all time.
    runs: usize,
}

struct Ruled<F> {
    fails: F,
    excess: f64,
    space: Space,
    before: Vec<Input>,
    tried: Vec<Input>,
}

impl<F: Fn(&Seen<'_>) -> bool> Subject for Ruled<F> {
    fn attempt(&mut self, input: &Input, _: Care) -> Result<Attempt> {
        assert!(self.space.holds(input), "{input}");
        self.before.extend(input.earlier.iter().cloned());
        let tokens = (0..input.padding.len()).flat_map(|row| input.tokens(row, &self.space)).collect();
        let fails = (self.fails)(&Seen { input, tokens, before: &self.before, runs: self.tried.len() });
        self.before.push(input.clone());
        self.tried.push(input.clone());
        let (case, breach, answer, trace) = Default::default();
        let (symptom, excess) = (Symptom::Breach("logits".into()), self.excess);
        let failure = Failure { symptom, excess, is_below_floor: false, answer, case, breach, trace };
        Ok(if fails { Attempt::Failed(Box::new(failure)) } else { Attempt::Passed(String::new()) })
    }

    fn can_restart(&self) -> bool {
        true
    }

    fn restart(&mut self) -> Result<()> {
        self.before.clear();
        Ok(())
    }
}

fn hunted(seed: u64, excess: f64, fails: impl Fn(&Seen<'_>) -> bool) -> (Hunt, Vec<Input>) {
    let model = ModelEdges {
        vocabulary: 2000,
        context: Some(600),
        can_decode: true,
        can_chunk: true,
        can_pad: true,
        picture_sizes: vec![("a patch".into(), 28)],
        special_tokens: vec![("eos token".into(), 2)],
        ..ModelEdges::default()
    };
    let (space, events) = (Space::of(&model, None, None), RefCell::<Draft>::default());
    let mut port = Ruled { fails, excess, space: space.clone(), before: Vec::new(), tried: Vec::new() };
    let budget = Budget { seed, seconds: None, inputs: Some(1000), below_floor: false };
    hunt(&mut port, &space, budget, &events, &mut |_| Ok(())).unwrap();
    (events.into_inner().report.hunt.unwrap(), port.tried)
}

/// The smallest input, and the trigger.
fn found(seed: u64, fails: impl Fn(&Seen<'_>) -> bool) -> (String, String) {
    let (hunt, _) = hunted(seed, 100.0, fails);
    (hunt.smallest.unwrap_or_default(), hunt.trigger.unwrap_or_default())
}

fn length(input: &Input) -> usize {
    input.width() + input.decode
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 12, rng_seed: RngSeed::Fixed(0), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn a_threshold_is_found_exactly(seed: u64, edge in 2..500_usize) {
        let (_, trigger) = found(seed, |seen| length(seen.input) >= edge);
        prop_assert_eq!(trigger, format!("fails from {edge} tokens on; {} passes", edge - 1));
    }

    #[test]
    fn a_remainder_is_shrunk_to_its_first_case_and_is_no_threshold(seed: u64, period in 5..40_usize, start in 30..100_usize) {
        let fails = |width: usize| width > start && width % period == 3;
        let (smallest, trigger) = found(seed, |seen| fails(seen.input.width()));
        let first = (1..).find(|&width| fails(width)).unwrap();
        prop_assert_eq!(smallest, format!("{first} tokens"));
        prop_assert!(trigger.starts_with(&format!("fails with {first} tokens; {}, {}", first - 1, first + 1)), "{trigger}");
    }

    #[test]
    fn a_place_in_decode_is_reached_by_the_prompt(seed: u64, place in 3..200_usize) {
        let (smallest, trigger) = found(seed, |seen| seen.input.decode > 0 && length(seen.input) > place);
        prop_assert_eq!(smallest, format!("{place} tokens, 1 decode step"));
        prop_assert!(trigger.starts_with(&format!("fails only in decode (as one prompt it passes), from {place} prompt tokens on")), "{trigger}");
    }

    #[test]
    fn a_batch_is_shrunk_to_the_fewest_sequences(seed: u64, count in 2..30_usize) {
        let (smallest, trigger) = found(seed, |seen| seen.input.decode > 0 && seen.input.padding.len() >= count);
        prop_assert_eq!(smallest, format!("{count} prompts of 1 token, 1 decode step"));
        prop_assert!(trigger.ends_with(&format!("with {count} or more sequences ({} passes)", count - 1)), "{trigger}");
    }

    #[test]
    fn one_ordinary_token_is_not_taken_for_a_length(seed: u64, id in 300..1990_u32, is_faint: bool) {
        let (hunt, _) = hunted(seed, if is_faint { 2.0 } else { 100.0 }, |seen| seen.tokens.contains(&id));
        prop_assert_eq!(hunt.smallest, Some(format!("1 token, id {id} at position 0")));
        let (trigger, opening) = (hunt.trigger.unwrap(), format!("fails with token id {id}; {}, ", id - 1));
        prop_assert!(trigger.starts_with(&opening), "{trigger}");
    }

    #[test]
    fn a_range_of_ids_is_shrunk_to_its_start(seed: u64, id in 600..1990_u32) {
        let (_, trigger) = found(seed, |seen| seen.tokens.iter().any(|&token| token >= id));
        prop_assert_eq!(trigger, format!("fails with token id {id} or more; {} passes", id - 1));
    }

    #[test]
    fn a_picture_is_shrunk_on_each_axis(seed: u64, width in 30..300_usize) {
        let (smallest, _) = found(seed, |seen| seen.input.pictures.iter().any(|picture| picture[1] >= width));
        prop_assert_eq!(smallest, format!("1 token, a picture {width} wide and 28 high"));
    }

    #[test]
    fn state_that_any_earlier_request_leaves_is_traced_to_that_request(seed: u64, long in 30..200_usize) {
        let (smallest, trigger) = found(seed, |seen| seen.before.iter().any(|earlier| length(earlier) >= long));
        prop_assert_eq!(smallest, format!("1 token, after a request of ({long} tokens)"));
        prop_assert!(trigger.contains("only after an earlier request"), "{trigger}");
    }

    #[test]
    fn a_faint_breach_that_never_comes_again_is_dismissed(seed: u64) {
        let is_unlucky = |seen: &Seen<'_>| seen.tokens.len() > 8 && seen.tokens.iter().sum::<u32>() % 100 == 0;
        let (hunt, _) = hunted(seed, 1.1, is_unlucky);
        prop_assert_eq!(hunt.found, None);
        prop_assert!(hunt.dismissed > 0);
    }
}

#[test]
fn a_failure_by_chance_is_called_so() {
    let is_unlucky = |seen: &Seen<'_>| dice::Dice::of(&[seen.runs as u64]).one_in(3);
    let (smallest, trigger) = found(0, |seen| length(seen.input) > 40 && is_unlucky(seen));
    assert_eq!(smallest, "41 tokens");
    assert!(trigger.starts_with("is not deterministic: one input failed in"), "{trigger}");
}

#[test]
fn a_seed_fixes_the_inputs_and_a_clean_hunt_reaches_every_edge() {
    let [(hunt, first), (_, again), (_, other)] = [1, 1, 2].map(|seed| hunted(seed, 0.0, |_| false));
    assert!(first == again && first != other);
    assert_eq!(hunt.inputs, 1000);
    assert!(hunt.edges.iter().all(|edge| edge.status == Status::Pass), "{:?}", hunt.edges);
    assert!((1..300).all(|width| first.iter().any(|input| input.width() == width)));
}
