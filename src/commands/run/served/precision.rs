//! What precision a server really has: the finest arithmetic whose floor its first logprobs are well within.

use super::sides::logprobs;
use crate::error::Result;
use crate::judge::RowErrors;
use crate::judge::contract::CONTRACT;
use crate::plan::served::{Arithmetic, ServedModel};
use crate::plan::weights::{Rounding, WeightFile};
use crate::plan::{Breach, BreachKind, Cause, Event, Events, Expected, Noise, Pair};
use crate::references::oracle::{Replies, WeightFormat};
use crate::tensor::{DType, Tensor};

/// The oracle's name for that cause.
const QUANTISED: &str = "quantised-weights";
/// A finer arithmetic is tried only below this part of a coarser one's limit, since it could not fit otherwise.
const FAR_WITHIN: f64 = 0.125;

#[derive(Clone, Copy)]
struct Measured {
    arithmetic: Arithmetic,
    /// The typical row's error, in floors.
    floors: f64,
    /// The same, as a part of its limit.
    share: f64,
}

pub struct Precision {
    stated: Option<DType>,
    has_file: bool,
    is_llama_cpp: bool,
    /// That of most of the file's matrices, or else one that was recognised.
    weights: Option<WeightFormat>,
    measured: Vec<Measured>,
    is_in_doubt: bool,
}

fn format_of(file: &WeightFile) -> Option<WeightFormat> {
    let bits = |rounding: Rounding| match rounding {
        Rounding::Float { .. } => None,
        Rounding::Fp8 { .. } => Some(8),
        Rounding::Grid(grid) => Some(f64::from(grid.steps + 1).log2().round() as u32),
    };
    let mut formats: Vec<_> =
        file.weights.iter().filter_map(|weight| Some((bits(weight.rounding)?, &weight.format))).collect();
    formats.sort();
    formats.get(formats.len() / 2).map(|&(bits, title)| WeightFormat { title: title.clone(), bits })
}

/// What the runtimes that read a format may round activations to. llama.cpp picks by the weight's type.
fn rounded_inputs(format: &WeightFormat) -> &'static [&'static str] {
    let title = format.title.to_lowercase();
    match format.bits {
        _ if title.contains("_k") || title.starts_with("iq") => &["q8_0", "q8_k"],
        _ if title.starts_with('q') || title.starts_with("mxfp4") => &["q8_0"],
        8 if title.contains("f8") || title.contains("fp8") => &["fp8_row"],
        8 if !title.starts_with("mlx") => &["int8_row"],
        _ => &[],
    }
}

/// By the typical row, so that a fault in some rows is not taken for a coarser arithmetic.
fn measured(replies: &Replies, actual: &Tensor, arithmetic: Arithmetic) -> Result<Measured> {
    let Pair { truth, baseline } = replies.under(arithmetic)?;
    let expected = Expected::new(logprobs(), truth, Noise::Baseline(baseline));
    let typical = RowErrors::measure(actual, &expected, arithmetic.dtype)
        .and_then(|rows| rows.scores().statistics.into_iter().find(|one| one.name == "typical row"));
    let (floors, limit) = typical.map_or((f64::NAN, 1.0), |typical| (typical.ratio.0, typical.limit));
    Ok(Measured { arithmetic, floors, share: floors / limit })
}

impl Precision {
    pub fn new(stated: Option<DType>, file: Option<&WeightFile>, model: &ServedModel) -> Self {
        Self {
            is_llama_cpp: model.owner.as_deref() == Some("llamacpp"),
            stated,
            has_file: file.is_some(),
            weights: file.and_then(format_of),
            measured: Vec::new(),
            is_in_doubt: false,
        }
    }

    /// Only the first logprobs are measured, and it says if these are. A later case that is less exact is a breach.
    pub fn measure(&mut self, replies: &Replies, actual: &Tensor, events: &dyn Events) -> Result<bool> {
        if !self.measured.is_empty() {
            return Ok(false);
        }
        events.send(Event::Activity("measuring the server's precision".into()));
        self.try_each(replies, actual)?;
        let is_coarse = self.found().is_none_or(|found| found.dtype == DType::Bf16);
        if is_coarse && !self.has_file {
            self.weights = replies.recognise_weights(self.stated.is_none())?;
            if self.is_on_own_weights() {
                self.try_each(replies, actual)?;
            }
        }
        Ok(true)
    }

    /// The logprobs that were measured have failed, and a fault passes for a coarser arithmetic.
    pub fn doubt(&mut self) {
        self.is_in_doubt = true;
    }

    fn is_on_own_weights(&self) -> bool {
        self.weights.is_some() && (self.has_file || self.stated.is_none())
    }

    fn try_each(&mut self, replies: &Replies, actual: &Tensor) -> Result<()> {
        self.measured.clear();
        let own = self.weights.as_ref().filter(|_| self.is_on_own_weights());
        let rounded = own.map_or(&[][..], rounded_inputs);
        // On a short context those sums add little, so their absence would not show until a long one failed.
        let is_llama_cpp = self.is_llama_cpp || rounded.contains(&"q8_0");
        let stated = self.stated;
        let mut share = |dtype, inputs, attention| {
            let latest = measured(replies, actual, Arithmetic { dtype, inputs, attention })?;
            self.measured.push(latest);
            Result::<f64>::Ok(latest.share)
        };
        let flash = Some("flash_f16");
        let attention = flash.filter(|_| is_llama_cpp);
        match share(DType::F16, None, attention)? {
            of_f16 if of_f16 < FAR_WITHIN => return share(DType::F32, None, None).map(drop),
            of_f16 if of_f16 <= CONTRACT.near_limit => return Ok(()),
            _ => {}
        }
        if share(DType::Bf16, None, attention)? < FAR_WITHIN * 2.0 && !is_llama_cpp {
            share(DType::F16, None, flash)?;
        }
        for inputs in rounded.iter().copied().map(Some) {
            if share(DType::F16, inputs, attention)? > CONTRACT.near_limit || stated == Some(DType::Bf16) {
                share(DType::Bf16, inputs, attention)?;
            }
        }
        Ok(())
    }

    /// Of those that fit, the one with the lowest floor. One that barely fits would not hold for every case.
    fn finest<'m>(measured: impl Iterator<Item = &'m Measured> + Clone) -> Option<Arithmetic> {
        let by_floors = |a: &&Measured, b: &&Measured| a.floors.total_cmp(&b.floors);
        let within = |share: f64| measured.clone().filter(move |one| one.share <= share);
        within(CONTRACT.near_limit)
            .max_by(by_floors)
            .or(within(1.0).min_by(by_floors))
            .map(|one| one.arithmetic)
    }

    pub fn found(&self) -> Option<Arithmetic> {
        Self::finest(self.measured.iter()).filter(|_| !self.is_in_doubt)
    }

    /// The stated dtype, or else the one that was found, or else the coarsest that an honest server has.
    pub fn judged_as(&self) -> Arithmetic {
        let allowed =
            self.measured.iter().filter(|one| self.stated.is_none_or(|dtype| dtype == one.arithmetic.dtype));
        let coarsest = allowed.clone().min_by(|a, b| a.floors.total_cmp(&b.floors)).map(|one| one.arithmetic);
        let plain = Arithmetic { dtype: self.stated.unwrap_or(DType::Bf16), inputs: None, attention: None };
        Self::finest(allowed).or(coarsest).unwrap_or(plain)
    }

    pub fn weights(&self) -> Option<&WeightFormat> {
        self.weights.as_ref()
    }

    pub fn bits(&self) -> Option<u32> {
        let of_dtype = self.found().map(|found| 8 * found.dtype.size() as u32);
        self.weights.as_ref().map(|format| format.bits).or(of_dtype)
    }

    pub fn note(&self) -> Option<String> {
        let sums = self.found().map(|Arithmetic { dtype, inputs, .. }| match inputs {
            Some(inputs) => format!("{dtype} with activations in {inputs}"),
            None => dtype.to_string(),
        });
        let finding = match (&self.weights, sums) {
            (Some(format), Some(sums)) if self.is_on_own_weights() => {
                format!("its weights are {}, and on those it is as exact as {sums}", format.title)
            }
            (Some(format), _) => format!("its weights are {}", format.title),
            (None, sums) => format!("it is as exact as {}", sums?),
        };
        Some(format!("the server's precision is {} bits: {finding}", self.bits()?))
    }

    /// Why the server cannot pass, however well it fits.
    pub fn shortfall(&self) -> Option<String> {
        let format = self.weights.as_ref().filter(|_| !self.has_file)?;
        (format.bits < CONTRACT.server.least_bits || self.stated.is_some()).then(|| {
            format!(
                "the server's weights have {} bits ({}), so it is not the checkpoint. Give its file as --artifact, \
                 to judge it on its own weights",
                format.bits, format.title
            )
        })
    }

    /// Says of a breach that it is one of precision, where it is.
    pub fn explain(&self, breach: &mut Breach) {
        match (&breach.cause, self.stated.zip(self.found())) {
            (Some(cause), _) if cause.name == QUANTISED => breach.kind = Some(BreachKind::Precision),
            (Some(Cause { confirmed: true, .. }), _) => {}
            (_, Some((stated, found))) if found.dtype.unit_roundoff() > stated.unit_roundoff() => {
                let detail = format!(
                    "the server's precision is 16 bits: its error is as large as {}'s, and --dtype says {stated}",
                    found.dtype
                );
                breach.cause = Some(Cause { name: "precision".into(), detail, confirmed: false });
                breach.kind = Some(BreachKind::Precision);
            }
            _ => {}
        }
    }
}
