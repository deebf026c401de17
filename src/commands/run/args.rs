//! The flags of `parity run`.

use std::path::PathBuf;

use clap::Args;
use clap::builder::{PossibleValuesParser, TypedValueParser};

use crate::checkpoint::Checkpoint;
use crate::commands::options::{
    MediaArgs, ModelArgs, OracleArgs, PortArgs, SoundArgs, VerdictArgs, positive_number,
};
use crate::error::{Result, refuse};
use crate::limits;
use crate::ports::{Job, RUNTIMES, Runtime, adapter, iree, stablehlo, trace};

pub fn runtime_parser() -> impl TypedValueParser<Value = &'static Runtime> {
    let named =
        |name: String| RUNTIMES.into_iter().find(|runtime| runtime.name == name).unwrap_or(RUNTIMES[0]);
    PossibleValuesParser::new(RUNTIMES.map(|runtime| runtime.name)).map(named)
}

#[derive(Args, Clone, Debug, Default)]
#[command(group(clap::ArgGroup::new("dumped").args(["trace", "artifact"])))]
pub struct RunArgs {
    #[command(flatten)]
    pub model: ModelArgs,
    #[command(flatten)]
    pub media: MediaArgs,
    #[command(flatten)]
    pub sound: SoundArgs,
    /// A function that returns any torch module, as the reference in place of --model
    #[arg(long, requires = "trace", conflicts_with_all = ["model", "family", "weights", "ray", "lock", "images", "video", "prompt", "audio"], value_name = "FILE.py:FUNCTION")]
    pub reference: Option<String>,
    #[command(flatten)]
    pub port_args: PortArgs,
    #[command(flatten)]
    pub verdict: VerdictArgs,
    /// A built-in case; may be repeated [default: all]
    #[arg(long = "case", conflicts_with_all = ["images", "video", "prompt"], value_name = "NAME")]
    pub cases: Vec<String>,
    /// Switch on a known porting fault; `parity faults` lists them
    #[arg(long, value_name = "NAME")]
    pub fault: Option<String>,
    /// Judge against recorded goldens, without importing torch
    #[arg(long, conflicts_with_all = ["atol", "rtol"])]
    pub golden: bool,
    /// Your own goldens, from `parity golden record`
    #[arg(long, value_name = "DIR")]
    pub golden_dir: Option<PathBuf>,
    /// The system under test [default: iree]
    #[arg(long, value_parser = runtime_parser())]
    pub port: Option<&'static Runtime>,
    /// KV slots [default: 4 with the lifecycle case, else 1]
    #[arg(long, value_parser = positive_number(limits::SLOTS), value_name = "N")]
    pub slots: Option<usize>,
    /// Tokens in each slot [default: what the cases need]
    #[arg(long, value_parser = positive_number(limits::CONTEXT_TOKENS), value_name = "N")]
    pub context: Option<usize>,
    #[command(flatten)]
    pub adapter: adapter::Options,
    #[command(flatten)]
    pub module: stablehlo::Options,
    #[command(flatten)]
    pub server: crate::ports::openai::Options,
    /// Keep each graph that a built-in port runs, with its inputs, for --port stablehlo
    #[arg(long)]
    pub keep_graphs: bool,
    /// Judge another port's dump: a .safetensors or .npz file, or a folder of .npy files
    #[arg(long, conflicts_with_all = ["cases", "fault", "golden", "golden_dir", "port", "slots", "context", "iree_flags", "device"], value_name = "PATH")]
    pub trace: Option<PathBuf>,
    /// A TOML file that renames, ignores and rearranges the trace's tensors
    #[arg(long, requires = "dumped", value_name = "FILE")]
    pub map: Option<PathBuf>,
    /// The port's weights, as GGUF, ONNX or a dump: judged first, then laid over the oracle's
    #[arg(long, requires = "trace", value_name = "FILE")]
    pub weights: Option<PathBuf>,
    /// The weights were moved on purpose, as GPTQ and AWQ move them
    #[arg(long)]
    pub calibrated: bool,
    /// Give no verdict (exit 2) unless every module is judged, and the input reaches every window, RoPE switch and expert
    #[arg(long)]
    pub require_coverage: bool,
    /// Let a trace pass that stops short of the model's outputs, to bring up a part on purpose
    #[arg(long)]
    pub partial: bool,
    #[command(flatten)]
    pub oracle: OracleArgs,
    /// Refuse anything but what this lock file pins [default: parity.lock, if it has the model]
    #[arg(long, value_name = "FILE")]
    pub lock: Option<PathBuf>,
    /// Stop at the verdict, without looking for a breach's cause
    #[arg(long)]
    pub no_diagnosis: bool,
    /// Look for a breach's cause for about this long at most [default: 300]
    #[arg(long, conflicts_with = "no_diagnosis", value_name = "N")]
    pub diagnosis_seconds: Option<u32>,
    /// Copy the failing stage's weights into the report's reproducer, which otherwise only names them
    #[arg(long)]
    pub reproducer_weights: bool,
    /// Do not test the stages that pass for faults smaller than rounding
    #[arg(long)]
    pub no_below_floor: bool,
    /// Leave out the work that does not decide the verdict, except where a stage is near a limit
    #[arg(long, conflicts_with_all = ["atol", "rtol", "golden"])]
    pub fast: bool,
    /// Where the oracle multiplies [default: cpu]
    #[arg(long, value_parser = ["cpu", "cuda"], conflicts_with_all = ["golden", "ray"], value_name = "DEVICE")]
    pub oracle_device: Option<String>,
    /// Spread a trace's layers over Ray workers: on this machine, or on a running cluster
    #[arg(long, value_name = "local|ADDRESS")]
    pub ray: Option<String>,
    /// Judge again whenever the trace, the artifact, the map or the weights change
    #[arg(long)]
    pub watch: bool,
    #[arg(skip)]
    pub hunt: Option<crate::hunt::Budget>,
}

impl RunArgs {
    pub fn runtime(&self) -> &'static Runtime {
        if self.trace.is_some() { &trace::RUNTIME } else { self.port.unwrap_or(RUNTIMES[0]) }
    }

    /// Whether the port stays loaded, for inputs that parity gives it.
    pub fn drives_port(&self) -> bool {
        let name = self.runtime().name;
        let replays = self.module.inputs.is_some() && name != stablehlo::RUNTIME.name;
        self.hunt.is_some() || replays || name == adapter::python::RUNTIME.name
    }

    pub fn job<'a>(&'a self, open_checkpoint: &'a dyn Fn() -> Result<Checkpoint>) -> Result<Job<'a>> {
        self.module.check(self.runtime())?;
        self.adapter.check(self.runtime())?;
        self.check_live()?;
        if self.sound.audio.is_some() && self.trace.is_none() && !self.drives_port() {
            refuse!("--audio checks the features in a trace. Give --trace too.");
        }
        Ok(Job {
            open_checkpoint,
            check_picture: iree::media::decode::check,
            family_name: |checkpoint| {
                let family = iree::families::Family::of(checkpoint);
                family.map(|family| family.name.to_owned()).or_else(|_| checkpoint.model_type())
            },
            read_family: |job, is_wanted| Ok(Box::new(iree::FamilyJob::read(job, None, is_wanted)?)),
            dtype: self.port_args.dtype,
            request: self.sound.request(&self.media)?,
            cases: &self.cases,
            max_new_tokens: self.media.max_new_tokens,
            max_patches: self.model.max_patches,
            tolerance: self.verdict.tolerance(),
            is_replay: self.golden,
            is_driven: self.drives_port(),
            iree: iree::Options {
                target: self.port_args.target(),
                fault: self.fault.as_deref(),
                slots: self.slots,
                context: self.context,
            },
            adapter: &self.adapter,
            module: &self.module,
            trace: self.trace.as_deref(),
            map: self.map.as_deref(),
            weights: self.weights.as_deref(),
        })
    }
}
