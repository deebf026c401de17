//! The forward calls of one request, as the arguments that a port's `step` gets.

use super::Named;
use crate::hunt::{Input, Space};
use crate::plan::ModelEdges;
use crate::tensor::Tensor;

pub const IDS: &str = "input_ids";
pub const MASK: &str = "attention_mask";
pub const POSITIONS: &str = "position_ids";
const DECODER_IDS: &str = "decoder_input_ids";

type Rows = Vec<Vec<usize>>;

pub fn find<'c>(call: &'c Named, name: &str) -> Option<&'c Tensor> {
    call.iter().find(|(known, _)| known == name).map(|(_, tensor)| tensor)
}

fn rows_of(tensor: &Tensor) -> Rows {
    tensor.to_indexes().chunks(tensor.width().max(1)).map(<[usize]>::to_vec).collect()
}

fn tensor_of(rows: &Rows) -> Tensor {
    Tensor::indexes(&[rows.len(), rows.first().map_or(0, Vec::len)], rows.concat())
}

/// Gives each call a mask over all tokens so far, where it has none or a shorter one.
pub fn with_whole_masks(mut calls: Vec<Named>, model: &ModelEdges) -> Vec<Named> {
    let mut so_far: Rows = Vec::new();
    for call in &mut calls {
        let Some(ids) = find(call, IDS).map(rows_of) else { continue };
        let given = find(call, MASK).filter(|mask| mask.shape().len() <= 2).map(rows_of);
        if !model.token_prefix.is_empty() {
            so_far.clear();
        }
        so_far.resize(ids.len(), Vec::new());
        for (at, (known, new)) in so_far.iter_mut().zip(&ids).enumerate() {
            match given.as_ref().and_then(|given| given.get(at)) {
                Some(mask) if mask.len() == new.len() => known.extend(mask),
                Some(mask) if mask.len() == known.len() + new.len() => known.clone_from(mask),
                _ => known.extend(vec![1; new.len()]),
            }
        }
        call.retain(|(name, _)| name != MASK && name != IDS);
        call.splice(..0, [(IDS.to_owned(), tensor_of(&ids)), (MASK.to_owned(), tensor_of(&so_far))]);
    }
    calls
}

/// A prompt's call, and then one for each of `later`, which has a row of ids for each sequence.
pub fn following(mut first: Named, later: Vec<Rows>, model: &ModelEdges) -> Vec<Named> {
    let has_encoder = !model.token_prefix.is_empty();
    if has_encoder && find(&first, DECODER_IDS).is_none() {
        let batch = first.first().map_or(1, |(_, tensor)| tensor.shape()[0]);
        first.push((DECODER_IDS.into(), tensor_of(&vec![vec![model.first_decoder_token as usize]; batch])));
    }
    // An encoder's input goes with every call, as it does in `generate`.
    let sources: Named =
        first.iter().filter(|(name, _)| has_encoder && name != DECODER_IDS).cloned().collect();
    let name = if has_encoder { DECODER_IDS } else { IDS };
    let later = later.iter().map(|ids| [&sources[..], &[(name.to_owned(), tensor_of(ids))]].concat());
    with_whole_masks([first].into_iter().chain(later).collect(), model)
}

/// `pictures` is what the processor makes of the input's pictures. They go with its first longest sequence.
pub fn of_input(input: &Input, space: &Space, model: &ModelEdges, pictures: Named) -> Vec<Named> {
    let opening = find(&pictures, IDS).map(Tensor::to_indexes).unwrap_or_default();
    let holder = input.padding.iter().position(|&padding| padding == 0).unwrap_or(0);
    let filler =
        Input { seed: !input.seed, padding: vec![0; input.padding.len()], ..Input::prompt(opening.len()) };
    let (mut ids, mut mask, mut decoded) = (Rows::new(), Rows::new(), Rows::new());
    for (sequence, &padding) in input.padding.iter().enumerate() {
        let tokens =
            |input: &Input| input.tokens(sequence, space).into_iter().map(|id| id as usize).collect();
        let mut real: Vec<usize> = if sequence == holder { opening.clone() } else { tokens(&filler) };
        real.extend::<Vec<usize>>(tokens(input));
        decoded.push(real.split_off(real.len() - input.decode));
        let padded = |real: Vec<usize>, fill: usize| {
            if model.pads_left {
                [vec![fill; padding], real].concat()
            } else {
                [real, vec![fill; padding]].concat()
            }
        };
        mask.push(padded(vec![1; real.len()], 0));
        ids.push(padded(real, model.pad_token as usize));
    }
    let columns = |rows: &Rows, start: usize, count: usize| -> Rows {
        rows.iter().map(|row| row[start..start + count].to_vec()).collect()
    };
    let width = opening.len() + input.chunks[0];
    let mut first = vec![
        (IDS.to_owned(), tensor_of(&columns(&ids, 0, width))),
        (MASK.into(), tensor_of(&columns(&mask, 0, width))),
    ];
    for (name, tensor) in pictures.into_iter().filter(|(name, _)| name != IDS && name != MASK) {
        // What marks each token, such as its type, is 0 for text.
        let is_for_each_token = tensor.shape() == [1, opening.len()] && !tensor.dtype().is_float();
        let mut marks = vec![vec![0; width]; ids.len()];
        if is_for_each_token {
            marks[holder][..opening.len()].copy_from_slice(&tensor.to_indexes());
        }
        first.push((name, if is_for_each_token { tensor_of(&marks) } else { tensor }));
    }
    let chunks = input.chunks[1..].iter().scan(width, |start, &count| {
        *start += count;
        Some(columns(&ids, *start - count, count))
    });
    following(first, chunks.chain((0..input.decode).map(|step| columns(&decoded, step, 1))).collect(), model)
}

/// A token's position as `generate` counts it: the number of real tokens before it. `None` without padding.
pub fn counted_positions(ids: &Tensor, mask: &Tensor) -> Option<Tensor> {
    let mask = rows_of(mask);
    let count = |row: &Vec<usize>| {
        let before = row.iter().scan(0, |seen, &real| Some(std::mem::replace(seen, *seen + real)));
        before.skip(row.len() - ids.width()).collect()
    };
    mask.iter().flatten().any(|&real| real == 0).then(|| tensor_of(&mask.iter().map(count).collect()))
}
