//! The limit on the tokens in a context, for inputs that reach the oracle as tensors. Eager attention takes
//! memory as the square of their number.

use std::collections::BTreeMap;

use crate::error::{Result, refuse};
use crate::limits;
use crate::tensor::Tensor;

/// By the names of `forward`'s arguments.
type Arguments<'t> = BTreeMap<&'t str, &'t Tensor>;

fn tokens_in(arguments: &Arguments<'_>) -> usize {
    let length = |(name, tensor): (&&str, &&Tensor)| {
        let mut axes = tensor.shape().iter().rev().copied();
        match name.trim_start_matches("decoder_") {
            "input_ids" => axes.next(),
            "inputs_embeds" => axes.nth(1),
            _ => None,
        }
    };
    arguments.iter().filter_map(length).max().unwrap_or(0)
}

/// Of a flat step. Its positions may be wrong, so its rows and stated prefixes count too.
fn longest_request(arguments: &Arguments<'_>, requests: &Tensor, positions: &Tensor) -> usize {
    let mut lengths = BTreeMap::new();
    for (request, position) in
        requests.to_f64().into_iter().zip(positions.to_f64()).filter(|row| row.0 >= 0.0)
    {
        let prefix = || arguments.get(&*format!("prefix_ids.{request}")).map_or(0, |ids| ids.len());
        let length = lengths.entry(request as usize).or_insert_with(|| prefix().max(position as usize));
        *length = length.saturating_add(1);
    }
    lengths.into_values().max().unwrap_or(0)
}

fn check(tokens: usize) -> Result<()> {
    if tokens > limits::CONTEXT_TOKENS {
        refuse!(
            "the context has {tokens} tokens; the limit is {}. Use a shorter input.",
            limits::CONTEXT_TOKENS
        );
    }
    Ok(())
}

/// For what a processor has made of a request. The last new token is never fed back.
pub fn check_request(inputs: &[(String, Tensor)], new_tokens: usize) -> Result<()> {
    let arguments = inputs.iter().map(|(name, tensor)| (name.trim_start_matches("input."), tensor)).collect();
    check(tokens_in(&arguments) + new_tokens.saturating_sub(1))
}

/// For a trace's inputs, whose steps add up for as long as one cache lives.
pub fn check_trace(inputs: &[(String, Tensor)]) -> Result<()> {
    let mut steps: BTreeMap<usize, Arguments<'_>> = BTreeMap::new();
    for (name, tensor) in inputs {
        let Some((prefix, argument)) = name.split_once("input.") else { continue };
        let number = prefix.trim_start_matches("step.").trim_end_matches('.').parse::<usize>();
        steps
            .entry(number.map_or(0, |number| number.saturating_add(1)))
            .or_default()
            .insert(argument, tensor);
    }
    let mut context = 0_usize;
    steps.values().try_for_each(|arguments| {
        let number = |name| arguments.get(name).filter(|one| one.len() == 1).map(|one| one.at(0) as usize);
        if let Some((requests, positions)) = arguments.get("request").zip(arguments.get("position_ids")) {
            return check(longest_request(arguments, requests, positions));
        }
        let new = tokens_in(arguments);
        // A step that is longer than all before it may repeat them.
        let may_start_anew = number("use_cache") == Some(0) || new > context;
        context =
            new.saturating_add(if may_start_anew { 0 } else { number("cache_length").unwrap_or(context) });
        check(context)
    })
}
