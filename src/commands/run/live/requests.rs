//! Several requests in one trace, which is how a failing input is saved and replayed.

use std::collections::BTreeMap;
use std::path::Path;

use super::Named;
use super::calls::{POSITIONS, find};
use crate::error::{Result, refuse};
use crate::formats::dump::Dump;
use crate::ports::trace::map::without_step;
use crate::tensor::Tensor;

const INPUT: &str = "input.";
/// A step that has this as 0 begins another request.
const KEPT_TOKENS: &str = "input.cache_length";

/// Each step's tensors, by their names in a trace.
pub type Steps = Vec<Named>;

pub fn as_inputs(call: &Named) -> Named {
    call.iter().map(|(name, tensor)| (format!("{INPUT}{name}"), tensor.clone())).collect()
}

pub fn step_name(step: usize, name: &str) -> String {
    if step == 0 { name.to_owned() } else { format!("step.{step}.{name}") }
}

pub fn joined(requests: &[Steps]) -> Named {
    let steps = requests.iter().flat_map(|steps| steps.iter().enumerate()).enumerate();
    let named = |(step, (own_step, tensors)): (usize, (usize, &Named))| {
        let anew = (step > 0 && own_step == 0).then(|| (KEPT_TOKENS.to_owned(), Tensor::indexes(&[], [0])));
        let all = anew.into_iter().chain(tensors.clone());
        all.map(move |(name, tensor)| (step_name(step, &name), tensor))
    };
    steps.flat_map(named).collect()
}

pub fn split(trace: Named) -> Vec<Steps> {
    let mut steps: BTreeMap<Option<u32>, Named> = BTreeMap::new();
    for (name, tensor) in trace {
        let bare = without_step(&name);
        let number = name.split('.').nth(1).filter(|_| bare != name).and_then(|number| number.parse().ok());
        steps.entry(number).or_default().push((bare.to_owned(), tensor));
    }
    let mut requests: Vec<Steps> = Vec::new();
    for mut step in steps.into_values() {
        let is_anew = find(&step, KEPT_TOKENS).is_some_and(|kept| kept.to_indexes() == [0]);
        step.retain(|(name, _)| !is_anew || name != KEPT_TOKENS);
        match requests.last_mut().filter(|_| !is_anew) {
            Some(request) => request.push(step),
            None => requests.push(vec![step]),
        }
    }
    requests
}

/// The calls of each request in any trace. Positions are the port's own to work out.
pub fn read_calls(path: &Path) -> Result<Vec<Vec<Named>>> {
    let mut dump = Dump::open(path)?;
    dump.leave_out(|name| !without_step(name).starts_with(INPUT));
    let inputs = dump.tensors()?;
    crate::plan::context_length::check_trace(&inputs)?;
    let mut requests = split(inputs);
    for call in requests.iter_mut().flatten() {
        call.iter_mut().for_each(|(name, _)| drop(name.drain(..INPUT.len())));
        call.retain(|(name, _)| ![POSITIONS, "cache_position"].contains(&name.as_str()));
        let of_the_cache = ["cache_length", "beam_idx", "use_cache", "request"];
        if let Some(name) = of_the_cache.into_iter().find(|name| find(call, name).is_some()) {
            refuse!(
                "{} has `input.{name}`, which a port's `step` cannot follow. Give a trace of plain calls.",
                path.display()
            );
        }
    }
    if requests.is_empty() || requests.iter().flatten().any(Vec::is_empty) {
        refuse!(
            "{} has no `input.*` tensors to feed the port. Give a hunt's smallest.safetensors, or another trace.",
            path.display()
        );
    }
    Ok(requests)
}
