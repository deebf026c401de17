//! The model families. Each reads its checkpoint's config into a [`Spec`] of shared parts.

pub mod llava;
pub mod qwen;
pub mod qwen3;
mod smolvlm;
mod text;
pub mod youtu;

use super::forward::Forward;
use super::{Spec, SpecOptions, Vision};
use crate::checkpoint::Checkpoint;
use crate::error::{Error, Result, refuse};

/// One way to name a checkpoint's tensors: pairs of the port's prefix and the stored one. The
/// first pair that fits a name applies; other names are stored as they are.
pub type NameLayout = &'static [(&'static str, &'static str)];

type ReadVision = fn(&Checkpoint, SpecOptions) -> Result<Vision>;

pub struct Family {
    pub name: &'static str,
    pub model_type: &'static str,
    /// Later releases of the same architecture, which transformers gives types of their own.
    later_types: &'static [&'static str],
    /// Reads all but the vision side.
    read_text: fn(&Checkpoint) -> Result<Spec>,
    /// Apart from the decoder, since a context floor needs nothing else.
    pub read_vision: Option<ReadVision>,
    /// Composes the list of steps, once both sides are read.
    forward: fn(&Checkpoint, &Spec) -> Result<Forward>,
    /// Whether the output head is the embedding when the config does not say.
    pub tied_by_default: bool,
    /// Whether a stored head is used even when the config says tied, as transformers does.
    pub stored_head_wins: bool,
    /// The published layout first.
    pub layouts: &'static [NameLayout],
    /// Whether transformers has the model itself.
    pub has_native_oracle: bool,
    /// The published checkpoint that the project's own tests run, if they can get one.
    pub checked_on: Option<&'static str>,
}

pub const FAMILIES: [&Family; 10] = [
    &qwen::QWEN2_5_VL,
    &qwen::QWEN2_VL,
    &qwen3::QWEN3_VL,
    &youtu::YOUTU_VL,
    &llava::LLAVA,
    &smolvlm::SMOLVLM,
    &text::QWEN2,
    &qwen3::QWEN3,
    &text::LLAMA,
    &youtu::YOUTU,
];

impl Family {
    const fn text_only(name: &'static str, read_text: fn(&Checkpoint) -> Result<Spec>) -> Self {
        Self {
            name,
            model_type: name,
            later_types: &[],
            read_text,
            read_vision: None,
            forward: |_, spec| Ok(Forward::straight(spec)),
            tied_by_default: false,
            stored_head_wins: true,
            layouts: &[&[]],
            has_native_oracle: true,
            checked_on: None,
        }
    }

    pub fn named(name: &str) -> Result<&'static Self> {
        let found = FAMILIES.into_iter().find(|family| family.name == name);
        found.ok_or_else(|| Error::unknown("family", name, &FAMILIES.map(|family| family.name)))
    }

    fn model_types(&self) -> impl Iterator<Item = &'static str> {
        [self.model_type].into_iter().chain(self.later_types.iter().copied())
    }

    pub fn reads(&self, model_type: &str) -> bool {
        self.model_types().any(|own| own == model_type)
    }

    pub fn of(checkpoint: &Checkpoint) -> Result<&'static Self> {
        let model_type = checkpoint.model_type()?;
        let known = Vec::from_iter(FAMILIES.into_iter().flat_map(Self::model_types)).join(", ");
        let problem = match model_type.as_str() {
            "llava_next" => "its anyres tiling is not ported".to_owned(),
            "qwen3_vl_moe" | "qwen3_moe" => "its mixture of experts is not ported".to_owned(),
            _ => format!("there are built-in ports for {known} only"),
        };
        let found = FAMILIES.into_iter().find(|family| family.reads(&model_type));
        found.ok_or_else(|| {
            checkpoint.config.invalid(
                "model_type",
                format_args!("{problem}. Judge your own port of it with `parity run --trace`"),
            )
        })
    }

    /// Checks every size and index, so that nothing native runs on a config that cannot work.
    pub fn read(&self, checkpoint: &Checkpoint, options: SpecOptions) -> Result<Spec> {
        let mut spec = (self.read_text)(checkpoint)?;
        spec.vision = self.vision(checkpoint, options)?;
        if let Some(vision) = &spec.vision {
            let (config, decoder) = (checkpoint.folder.join("config.json"), &spec.decoder);
            if vision.tower.output_width() != decoder.width {
                let widths = (vision.tower.output_width(), decoder.width);
                refuse!(
                    "{}: the merger's output is {} wide and the decoder {}. They must be equal.",
                    config.display(),
                    widths.0,
                    widths.1
                );
            }
            if vision.image_token as usize >= decoder.vocabulary {
                refuse!(
                    "{}: the image token {} is outside the vocabulary of {}.",
                    config.display(),
                    vision.image_token,
                    decoder.vocabulary
                );
            }
        }
        spec.forward = (self.forward)(checkpoint, &spec)?;
        Ok(spec)
    }

    pub fn vision(&self, checkpoint: &Checkpoint, options: SpecOptions) -> Result<Option<Vision>> {
        if options.max_patches.is_some() && self.name != youtu::YOUTU_VL.name {
            refuse!(
                "--max-patches is for youtu_vl. For {}, the processor's config sets the size of a picture.",
                self.name
            );
        }
        self.read_vision.map(|read| read(checkpoint, options)).transpose()
    }
}
