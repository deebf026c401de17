//! The seeded inputs that follow the edges.

use super::dice::Dice;
use super::edges::KERNEL_SIZES;
use super::input::Pin;
use super::{Input, Space};

/// Every other input takes the next of all lengths up to this, which is a prime, so that none is left to chance.
const SWEPT_LENGTHS: usize = 307;
const MOST_PICTURES: usize = 3;
const LONGEST_EDGE_IN_PATCHES: usize = 14;

fn width(dice: &mut Dice, space: &Space) -> usize {
    match dice.within(0..=15) {
        0 => dice.size(space.most_tokens),
        1..=4 => dice.pick(&KERNEL_SIZES[..7]) * dice.size(4) + dice.within(0..=2) - 1,
        _ => space.least_tokens - 1 + dice.size(96),
    }
}

fn request(dice: &mut Dice, space: &Space, width: usize, is_plain: bool) -> Input {
    let mut input = Input { seed: dice.roll(), ..Input::prompt(width) };
    // Most inputs have few features, so that they are quick and a failure is near its smallest form.
    let rarity = if is_plain { 3 } else { 1 };
    if space.can_decode && !dice.one_in(4) {
        input.decode = if is_plain { 1 } else { dice.size(7) };
    }
    while space.can_chunk && input.chunks[0] > 1 && dice.one_in(3 * rarity) {
        let later = dice.within(1..=input.chunks[0] - 1);
        input.chunks[0] -= later;
        input.chunks.insert(1, later);
    }
    if space.most_sequences > 1 && dice.one_in(2 * rarity * rarity) {
        let most = if space.can_pad && !dice.one_in(4) {
            input.chunks[0].saturating_sub(space.least_tokens)
        } else {
            0
        };
        input.padding = (0..=dice.size(12)).map(|_| dice.within(0..=most)).collect();
        let longest = dice.within(0..=input.padding.len() - 1);
        input.padding[longest] = 0;
    }
    while !space.picture_sizes.is_empty() && input.pictures.len() < MOST_PICTURES && dice.one_in(2 * rarity) {
        let patch = space.least_pixels();
        input.pictures.push([(); 2].map(|()| dice.within(patch..=LONGEST_EDGE_IN_PATCHES * patch)));
    }
    while !space.special_tokens.is_empty() && dice.one_in(4 * rarity) {
        let sequence = dice.within(0..=input.padding.len() - 1);
        let (at, id) = (dice.within(0..=input.length(sequence) - 1), dice.pick(&space.special_tokens).1);
        input.pins.push(Pin { sequence, at, id });
    }
    input.tidied(space)
}

/// The `index`th input of a seed, whatever came before it.
pub fn input(space: &Space, seed: u64, index: usize) -> Input {
    let mut dice = Dice::of(&[seed, index as u64]);
    let stride = Dice::of(&[seed]).within(SWEPT_LENGTHS / 4..=SWEPT_LENGTHS / 2);
    let swept = 1 + (index / 2 * stride) % SWEPT_LENGTHS;
    let is_swept = index.is_multiple_of(2) && (space.least_tokens..space.most_tokens).contains(&swept);
    loop {
        let width = if is_swept { swept } else { width(&mut dice, space) };
        let mut input = request(&mut dice, space, width, is_swept);
        if !is_swept && dice.one_in(8) {
            let width = self::width(&mut dice, space);
            let earlier = request(&mut dice, space, width, false);
            input
                .earlier
                .push(Input { seed: if dice.one_in(2) { input.seed } else { earlier.seed }, ..earlier });
        }
        if space.holds(&input) {
            return input;
        }
    }
}
