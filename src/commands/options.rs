//! The groups of flags that several commands share.

use std::path::PathBuf;

use clap::Args;
use clap::builder::RangedU64ValueParser;

use super::lock::Lock;
use crate::checkpoint::{Checkpoint, Needs};
use crate::error::{Result, refuse};
use crate::judge::{FixedLimit, Settings, contract};
use crate::limits;
use crate::plan::Tolerance;
use crate::plan::request::{Picture, Request, Video};
use crate::ports::iree::SpecOptions;
use crate::ports::iree::families::Family;
use crate::ports::iree::fixture::{self, Fixture};
use crate::ports::iree::runtime::{DeviceKind, Target};
use crate::references::oracle::Interpreter;
use crate::report::Reporter;
use crate::tensor::DType;

const DEFAULT_PROMPT: &str = "Describe what you see.";

pub fn positive_number(limit: usize) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..=limit as u64)
}

fn parse_tolerance(text: &str) -> Result<f64, String> {
    text.parse()
        .ok()
        .filter(|number: &f64| number.is_finite() && *number >= 0.0)
        .ok_or_else(|| "it must be a finite number, 0 or more".to_owned())
}

fn parse_fps(text: &str) -> Result<f64, String> {
    text.parse()
        .ok()
        .filter(|fps| (0.001..=1000.0).contains(fps))
        .ok_or_else(|| "it must be from 0.001 to 1000".to_owned())
}

#[derive(Args, Clone, Debug, Default)]
pub struct ModelArgs {
    /// A family; without --model, its built-in fixture is used
    #[arg(long)]
    pub family: Option<String>,
    /// A checkpoint folder, or a hub id with an optional @revision
    #[arg(long)]
    pub model: Option<PathBuf>,
    /// The fixture's geometry; `parity families` lists them
    #[arg(long, conflicts_with = "model", value_name = "NAME")]
    pub geometry: Option<String>,
    /// The fixture's seed
    #[arg(long, conflicts_with = "model", default_value_t = 0, value_name = "N")]
    pub seed: u64,
    /// Youtu-VL's cap on the patches of one picture
    #[arg(long, value_name = "N")]
    pub max_patches: Option<usize>,
}

impl ModelArgs {
    /// `lock` supplies the revision of a hub model that names none.
    pub fn checkpoint(
        &self,
        needs: Needs,
        default_geometry: &str,
        lock: Option<&Lock>,
    ) -> Result<Checkpoint> {
        let family = self.family.as_deref().map(Family::named).transpose()?;
        let (model, family) = match (&self.model, family) {
            (Some(model), family) => (model, family),
            (None, Some(family)) => {
                let geometry = self.geometry.as_deref().unwrap_or(default_geometry);
                return Fixture { family, geometry, seed: self.seed }.checkpoint(needs != Needs::ConfigsOnly);
            }
            (None, None) => refuse!(
                "say which model: --family NAME for a built-in fixture, or --model with a folder or a hub id."
            ),
        };
        let checkpoint = Checkpoint::locate(
            &lock.and_then(|lock| lock.at_pinned_revision(model)).unwrap_or_else(|| model.clone()),
            needs == Needs::WeightsForTheOracle,
        )?;
        if let Some(family) =
            family.filter(|family| checkpoint.model_type().is_ok_and(|found| !family.reads(&found)))
        {
            return Err(checkpoint.config.invalid(
                "model_type",
                format_args!("that is not the family {}. Leave out --family", family.name),
            ));
        }
        Ok(checkpoint)
    }

    pub fn open(&self) -> Result<Checkpoint> {
        self.checkpoint(Needs::Weights, fixture::DEFAULT_GEOMETRY, None)
    }

    pub fn spec_options(&self) -> SpecOptions {
        SpecOptions { max_patches: self.max_patches }
    }

    /// The flags that name this model again.
    pub fn words(&self) -> Vec<String> {
        let flags = [
            ("--family", self.family.clone().filter(|_| self.model.is_none())),
            ("--model", self.model.as_ref().map(|model| model.display().to_string())),
            ("--geometry", self.geometry.clone()),
            ("--seed", (self.seed != 0).then(|| self.seed.to_string())),
            ("--max-patches", self.max_patches.map(|cap| cap.to_string())),
        ];
        flags.into_iter().filter_map(|(flag, value)| Some([flag.to_owned(), value?])).flatten().collect()
    }
}

#[derive(Args, Clone, Debug, Default)]
pub struct MediaArgs {
    /// A picture for the prompt; may be repeated
    #[arg(long = "image", value_name = "FILE")]
    pub images: Vec<PathBuf>,
    /// A folder of frames or an animated picture (the Qwen families)
    #[arg(long, conflicts_with = "images", value_name = "PATH")]
    pub video: Option<PathBuf>,
    /// The rate of the video's frames [default: 2]
    #[arg(long, requires = "video", value_parser = parse_fps)]
    pub fps: Option<f64>,
    /// One user turn, after the pictures
    #[arg(long, allow_hyphen_values = true, value_name = "TEXT")]
    pub prompt: Option<String>,
    /// The most tokens to generate
    #[arg(long, value_parser = positive_number(limits::CONTEXT_TOKENS), value_name = "N")]
    pub max_new_tokens: Option<usize>,
}

impl MediaArgs {
    /// `None` if neither a prompt nor any media was given.
    pub fn request(&self, default_new_tokens: usize) -> Result<Option<Request>> {
        if self.images.is_empty() && self.video.is_none() && self.prompt.is_none() {
            return Ok(None);
        }
        if self.images.len() > limits::PICTURES_PER_REQUEST {
            refuse!(
                "there are {} pictures; the limit is {}. Give fewer.",
                self.images.len(),
                limits::PICTURES_PER_REQUEST
            );
        }
        let pictures = self.images.iter().map(|path| Picture::read(path)).collect::<Result<_>>()?;
        let video = self.video.as_ref().map(|path| Video::read(path, self.fps.unwrap_or(2.0))).transpose()?;
        let prompt = self.prompt.as_deref().unwrap_or(DEFAULT_PROMPT);
        Ok(Some(Request::user_turn(
            pictures,
            video,
            prompt,
            self.max_new_tokens.unwrap_or(default_new_tokens),
        )))
    }
}

#[derive(Args, Clone, Debug, Default)]
pub struct SoundArgs {
    /// A WAV or FLAC file, from which a speech model's features are made
    #[arg(long, conflicts_with_all = ["images", "video", "prompt"], value_name = "FILE")]
    pub audio: Option<PathBuf>,
}

impl SoundArgs {
    /// That of the sound, or else of the other media.
    pub fn request(&self, media: &MediaArgs) -> Result<Option<Request>> {
        let Some(path) = &self.audio else { return media.request(1) };
        let silent = Request::user_turn(Vec::new(), None, "", media.max_new_tokens.unwrap_or(1));
        Ok(Some(Request { audio: Some(Picture::read(path)?), ..silent }))
    }
}

#[derive(Args, Clone, Debug, Default)]
pub struct PortArgs {
    /// The port's compute type: f32, bf16 or f16 [default: f32, or a trace's own]
    #[arg(long, value_parser = DType::parse_compute)]
    pub dtype: Option<DType>,
    /// IREE's device
    #[arg(long, value_enum, default_value_t)]
    pub device: DeviceKind,
    /// Another flag for IREE's compiler; may be repeated
    #[arg(long = "iree-flag", allow_hyphen_values = true, value_name = "FLAG")]
    pub iree_flags: Vec<String>,
}

impl PortArgs {
    pub fn dtype(&self) -> DType {
        self.dtype.unwrap_or(DType::F32)
    }

    pub fn target(&self) -> Target {
        Target {
            device: self.device,
            extra_flags: self.iree_flags.clone(),
            contract_version: contract::VERSION,
        }
    }

    pub fn words(&self) -> Vec<String> {
        let device =
            (self.device != DeviceKind::default()).then(|| format!("--device={}", self.device.name()));
        let flags = self.iree_flags.iter().map(|flag| format!("--iree-flag={flag}"));
        ["--dtype".to_owned(), self.dtype().to_string()].into_iter().chain(device).chain(flags).collect()
    }
}

#[derive(Args, Clone, Debug, Default)]
pub struct VerdictArgs {
    /// Also gate the total error, by this absolute tolerance
    #[arg(long, value_parser = parse_tolerance, value_name = "X")]
    pub atol: Option<f64>,
    /// Also gate the total error, by this relative tolerance
    #[arg(long, value_parser = parse_tolerance, value_name = "Y")]
    pub rtol: Option<f64>,
    /// After a breach, go on, and list every stage that is wrong in itself
    #[arg(long)]
    pub keep_going: bool,
    /// Keep the tensors of passing cases too
    #[arg(long)]
    pub keep_tensors: bool,
    /// The report's folder, which must be new or empty [default: a new one under reports/]
    #[arg(long, value_name = "DIR")]
    pub out: Option<PathBuf>,
}

impl VerdictArgs {
    /// One tolerance alone leaves the other at 0.
    pub fn tolerance(&self) -> Option<Tolerance> {
        let tolerance = Tolerance { atol: self.atol.unwrap_or(0.0), rtol: self.rtol.unwrap_or(0.0) };
        self.atol.or(self.rtol).map(|_| tolerance)
    }

    pub fn settings<'a>(&self, reporter: &'a Reporter) -> Settings<'a> {
        Settings {
            finish_case: self.keep_going,
            finish_run: self.keep_going,
            keep_tensors: self.keep_tensors,
            fixed_limit: self.tolerance().map(|tolerance| FixedLimit { tolerance, enforced: true }),
            folder: Some(&reporter.folder),
            ..Settings::plain(reporter)
        }
    }
}

#[derive(Args, Clone, Debug, Default)]
pub struct OracleArgs {
    /// Run the checkpoint's own modelling code as the oracle
    #[arg(long)]
    pub trust_remote_code: bool,
    /// The oracle's Python environment, of the same Python version
    #[arg(long, value_name = "PATH")]
    python: Option<PathBuf>,
}

impl OracleArgs {
    pub fn choose(&self) -> Result<()> {
        self.python.as_deref().map_or(Ok(()), Interpreter::choose)
    }

    pub fn start(&self) -> Result<()> {
        self.choose()?;
        Interpreter::start_in_background();
        Ok(())
    }
}
