//! Says what a converter did to a weight or a setting. A cause is confirmed when the file's tensor
//! passes against the checkpoint's with that one change.

use super::pattern;
use crate::error::Result;
use crate::judge::{Judged, assess};
use crate::plan::weights::{Rounding, StoredSetting, StoredWeight};
use crate::plan::{Breach, BreachKind, Cause, Status};
use crate::references::weights::CheckpointWeights;
use crate::references::weights::rounding::{Levels, along_blocks, by_block, each};
use crate::tensor::Tensor;

/// A guess is first tried on this many elements, and judged in full only if it is near there.
const SAMPLED: usize = 256;
const NEAR: f64 = 0.75;
const SHORTEST_RUN: usize = 16;
const HEAD_SIZES: std::ops::RangeInclusive<usize> = 4..=512;

fn confirmed(name: &str, detail: String) -> Cause {
    Cause { name: name.to_owned(), detail, confirmed: true }
}

pub fn missing() -> Cause {
    confirmed("missing-weight", "the file has no tensor for this one of the checkpoint".into())
}

pub fn explain(reference: &CheckpointWeights<'_>, judged: &Judged<'_>, breach: &mut Breach) -> Result<()> {
    let (file, stage) = (reference.file, &judged.output.id);
    if let Some(setting) = file.settings.iter().find(|setting| setting.stage() == *stage) {
        breach.message = "differs between the file and config.json.".into();
        breach.cause = Some(wrong_setting(setting));
    }
    if let Some(weight) = file.weights.iter().find(|weight| weight.stage() == *stage) {
        let original = reference.tensor(weight.original())?;
        breach.cause = Suspect { reference, weight, stored: &judged.output.tensor, original }.cause()?;
        breach.pattern = pattern::describe(judged.assessment, &judged.expected.truth, judged.plans);
        breach.pattern.push(format!("The file holds it as {}, in {}.", weight.stored_as, weight.format));
        if breach.cause.is_none() && !reference.is_calibrated {
            let remedy = "If a method such as GPTQ or AWQ moved the weights on purpose, pass --calibrated.";
            breach.pattern.push(remedy.into());
        }
    }
    breach.kind = breach.cause.as_ref().map(|_| BreachKind::Function);
    Ok(())
}

fn wrong_setting(setting: &StoredSetting) -> Cause {
    let shown = |text: &String| text.parse::<f32>().map_or(text.clone(), |number| format!("{number:?}"));
    let StoredSetting { key, stored_as, value, expected, .. } = setting;
    let detail = format!("{stored_as} is {}; the checkpoint's {key} is {}", shown(value), shown(expected));
    confirmed("wrong-setting", detail)
}

struct Suspect<'a> {
    reference: &'a CheckpointWeights<'a>,
    weight: &'a StoredWeight,
    stored: &'a Tensor,
    original: Tensor,
}

/// Whether two tensors are roughly alike, by a sample.
fn is_near(stored: &Tensor, guess: &Tensor) -> bool {
    if stored.shape() != guess.shape() {
        return false;
    }
    let places = (0..stored.len()).step_by((stored.len() / SAMPLED) | 1);
    let (mut error, mut energy) = (0.0, 0.0);
    for at in places {
        error += (stored.at(at) - guess.at(at)).powi(2);
        energy += guess.at(at).powi(2);
    }
    error <= NEAR * NEAR * energy
}

/// A name with its numbers taken out, which the same weight of every layer shares.
fn role(name: &str) -> Vec<&str> {
    name.split('.').filter(|part| part.parse::<u32>().is_err()).collect()
}

impl Suspect<'_> {
    fn cause(&self) -> Result<Option<Cause>> {
        let tests = [
            Self::constant,
            Self::lost_part,
            Self::other_weight,
            Self::transposed,
            Self::rotary_order,
            Self::affine,
        ];
        for test in tests {
            if let Some(cause) = test(self)? {
                return Ok(Some(cause));
            }
        }
        Ok(self.shifted_zero_point())
    }

    fn is_copy(&self, weight: &StoredWeight, stored: &Tensor, guess: Tensor) -> Result<bool> {
        if !is_near(stored, &guess) {
            return Ok(false);
        }
        Ok(assess(stored, &self.reference.expect(weight, stored, guess)?, None).report.status == Status::Pass)
    }

    fn fits(&self, guess: Tensor) -> Result<bool> {
        self.is_copy(self.weight, self.stored, guess)
    }

    fn constant(&self) -> Result<Option<Cause>> {
        let first = (self.stored.len() > 1).then(|| self.stored.at(0));
        let only = first.filter(|&first| (0..self.stored.len()).all(|at| self.stored.at(at) == first));
        Ok(only.map(|value| confirmed("constant-weight", format!("every one of its values is {value}"))))
    }

    /// Rows or columns that are all zeros, or else runs of zeros along the rows.
    fn lost_part(&self) -> Result<Option<Cause>> {
        if self.stored.shape() != self.original.shape() || self.stored.shape().len() < 2 {
            return Ok(None);
        }
        let (stored, original, width) = (self.stored.to_f64(), self.original.to_f64(), self.stored.width());
        let parts: [(&str, &dyn Fn(usize) -> usize); 3] =
            [("row", &|at| at / width), ("column", &|at| at % width), ("run", &|at| at / SHORTEST_RUN)];
        for (word, part_of) in parts {
            let (mut held, mut due) = (vec![false; stored.len()], vec![false; stored.len()]);
            for at in 0..stored.len() {
                held[part_of(at)] |= stored[at] != 0.0;
                due[part_of(at)] |= original[at] != 0.0;
            }
            let lost: Vec<usize> = (0..stored.len()).filter(|&part| due[part] && !held[part]).collect();
            let Some(&first) = lost.first() else { continue };
            let mended =
                (0..stored.len()).map(|at| if held[part_of(at)] { stored[at] } else { original[at] });
            let mended = Tensor::new(self.stored.shape(), mended.collect());
            if self.is_copy(self.weight, &mended, self.original.clone())? {
                let (count, start) = (lost.len(), first * SHORTEST_RUN);
                let detail = match (word, count) {
                    ("run", _) => format!(
                        "{} of its values are zeros in runs, from row {}, column {}",
                        count * SHORTEST_RUN,
                        start / width,
                        start % width
                    ),
                    (_, 1) => format!("its {word} {first} is all zeros"),
                    _ => format!("{count} of its {word}s are all zeros, from {word} {first}"),
                };
                return Ok(Some(confirmed("zeroed-part", detail)));
            }
        }
        Ok(None)
    }

    fn other_weight(&self) -> Result<Option<Cause>> {
        let mut sources = Vec::new();
        for (name, (_, tensor)) in &self.reference.checkpoint.shards()?.tensors {
            if let Ok(tensor) = tensor
                && tensor.dtype().is_float()
                && self.fits(tensor.clone())?
            {
                sources.push(name);
            }
        }
        let Some(source) = sources.first() else { return Ok(None) };
        if let Some(other) = self.reference.file.weights.iter().find(|other| sources.contains(&&other.name))
            && self.is_copy(other, &(other.load)()?, self.original.clone())?
        {
            return Ok(Some(confirmed("swapped-weights", format!("it is swapped with {}", other.name))));
        }
        let name =
            if role(source) == role(&self.weight.name) { "another-layers-weight" } else { "copied-weight" };
        let detail = format!("it holds the values of {source}");
        Ok(Some(Cause { confirmed: sources.len() == 1, ..confirmed(name, detail) }))
    }

    fn transposed(&self) -> Result<Option<Cause>> {
        let (original, shape) = (&self.original, self.stored.shape());
        if original.shape().len() != 2 || original.len() != self.stored.len() {
            return Ok(None);
        }
        // The values may have been transposed and the shape left as it was, or the other way round.
        let is_transposed =
            self.fits(original.permute(&[1, 0]).reshape(shape))? || self.fits(original.reshape(shape))?;
        Ok(is_transposed.then(|| confirmed("transposed-weight", "it is transposed".into())))
    }

    /// Rotary embeddings pair a head's channels either as neighbours or across its two halves.
    fn rotary_order(&self) -> Result<Option<Cause>> {
        let (shape, rows) = (self.original.shape(), self.original.shape().first().copied().unwrap_or(1));
        for size in HEAD_SIZES.step_by(2).filter(|size| rows % size == 0 && rows > 0) {
            for (first, second) in [(2, size / 2), (size / 2, 2)] {
                let heads = self.original.reshape(&[rows / size, first, second, self.original.len() / rows]);
                if self.fits(heads.permute(&[0, 2, 1, 3]).reshape(shape))? {
                    let detail = format!("each head of {size} rows is in the other rotary order");
                    return Ok(Some(confirmed("rotary-order", detail)));
                }
            }
        }
        Ok(None)
    }

    fn affine(&self) -> Result<Option<Cause>> {
        if self.stored.shape() != self.original.shape() || self.stored.len() < 2 {
            return Ok(None);
        }
        let (stored, original) = (self.stored.to_f64(), self.original.to_f64());
        let sum =
            |term: fn(f64, f64) -> f64| stored.iter().zip(&original).map(|(&s, &o)| term(s, o)).sum::<f64>();
        let gain = sum(|stored, original| stored * original) / sum(|_, original| original * original);
        if self.fits(each(&self.original, |value| value * gain))? {
            return Ok(Some(confirmed("scaled-weight", format!("it is the checkpoint's times {gain:.3}"))));
        }
        // On a grid, one offset for the whole tensor is a shifted zero point.
        let offset = sum(|stored, original| stored - original) / stored.len() as f64;
        let is_float = matches!(self.weight.rounding, Rounding::Float { .. });
        let is_offset = is_float && self.fits(each(&self.original, |value| value + offset))?;
        Ok(is_offset.then(|| confirmed("offset-weight", format!("it is the checkpoint's plus {offset:.3}"))))
    }

    /// Each block is off by the same number of its own steps. A step may be negative, as in Q4_0.
    fn shifted_zero_point(&self) -> Option<Cause> {
        let Rounding::Grid(grid) = self.weight.rounding else { return None };
        if self.stored.shape() != self.original.shape() {
            return None;
        }
        let turned = along_blocks(self.stored, grid);
        let offset = |start: usize, block: &[f64]| {
            let gaps = block.iter().enumerate().map(|(at, value)| turned.at(start + at) - value);
            gaps.sum::<f64>() / block.len() as f64
        };
        let in_steps = by_block(&self.original, grid, |start, block| {
            let steps = offset(start, block).abs() / Levels::of(block, grid).step;
            block.fill(steps);
        });
        let mut shifts: Vec<f64> = in_steps.to_f64().into_iter().filter(|steps| steps.is_finite()).collect();
        shifts.sort_unstable_by(f64::total_cmp);
        let [low, middle, high] = [1, 2, 3].map(|quarter| shifts.get(shifts.len() * quarter / 4).copied());
        let steps = middle?.round();
        if steps < 1.0 || high? - low? > steps / 2.0 {
            return None;
        }
        let offsets = by_block(&self.original, grid, |start, block| {
            let offset = offset(start, block);
            block.fill(offset);
        });
        let mended =
            self.stored.to_f64().into_iter().zip(offsets.to_f64()).map(|(value, offset)| value - offset);
        let mended = Tensor::new(self.stored.shape(), mended.collect());
        let holds = self.is_copy(self.weight, &mended, self.original.clone()).ok()?;
        holds.then(|| confirmed("shifted-zero-point", format!("its zero points are off by {steps}")))
    }
}
