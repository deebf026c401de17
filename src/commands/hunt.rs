//! `parity hunt`: a run whose inputs are searched for.

use std::path::PathBuf;

use clap::Args;

use super::options::{ModelArgs, OracleArgs, PortArgs, VerdictArgs, positive_number};
use super::run::{RunArgs, runtime_parser};
use crate::error::{Result, refuse};
use crate::hunt::Budget;
use crate::ports::{Runtime, adapter, openai, stablehlo};

const USUAL_SECONDS: u32 = 60;

#[derive(Args, Debug)]
#[command(
    mut_arg("seed", |seed| seed.conflicts_with(clap::builder::Resettable::Reset).help("The seed of the inputs, and of a fixture's weights")),
    mut_arg("atol", |flag| flag.hide(true)),
    mut_arg("rtol", |flag| flag.hide(true)),
    mut_arg("keep_going", |flag| flag.help("List every stage of the smallest input that is wrong in itself"))
)]
pub struct HuntArgs {
    #[command(flatten)]
    model: ModelArgs,
    /// The system under test [default: iree]
    #[arg(long, value_parser = runtime_parser())]
    port: Option<&'static Runtime>,
    #[command(flatten)]
    adapter: adapter::Options,
    #[command(flatten)]
    server: openai::Options,
    /// A StableHLO module's function to run [default: main, or the only public one]
    #[arg(long, value_name = "NAME")]
    entry: Option<String>,
    /// How long to search, once both sides have started; shrinking comes on top [default: 60]
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..), value_name = "N")]
    seconds: Option<u32>,
    /// Stop after this many inputs. Without --seconds there is then no limit on time
    #[arg(long, value_parser = positive_number(u32::MAX as usize), value_name = "N")]
    max_inputs: Option<usize>,
    #[command(flatten)]
    port_args: PortArgs,
    /// Switch on a known porting fault in a built-in port; `parity faults` lists them
    #[arg(long, value_name = "NAME")]
    fault: Option<String>,
    /// A TOML file that renames and ignores a Python port's tensors, and states its precision
    #[arg(long, requires = "artifact", value_name = "FILE")]
    map: Option<PathBuf>,
    /// The weights were moved on purpose, as GPTQ and AWQ move them
    #[arg(long)]
    calibrated: bool,
    #[command(flatten)]
    verdict: VerdictArgs,
    #[command(flatten)]
    oracle: OracleArgs,
    /// Refuse anything but what this lock file pins [default: parity.lock, if it has the model]
    #[arg(long, value_name = "FILE")]
    lock: Option<PathBuf>,
    /// Stop at the trigger, without looking for the breach's cause
    #[arg(long)]
    no_diagnosis: bool,
    /// Look for the breach's cause for about this long at most [default: 300]
    #[arg(long, conflicts_with = "no_diagnosis", value_name = "N")]
    diagnosis_seconds: Option<u32>,
    /// Test no input for faults smaller than rounding
    #[arg(long)]
    no_below_floor: bool,
}

impl HuntArgs {
    pub fn into_run(self) -> Result<RunArgs> {
        if self.verdict.tolerance().is_some() {
            refuse!("a hunt judges by the contract alone. Leave out --atol and --rtol.");
        }
        let seconds = self.seconds.or(self.max_inputs.is_none().then_some(USUAL_SECONDS));
        let budget = Budget {
            seed: self.model.seed,
            seconds,
            inputs: self.max_inputs,
            below_floor: !self.no_below_floor,
        };
        Ok(RunArgs {
            hunt: Some(budget),
            model: self.model,
            port: self.port,
            adapter: self.adapter,
            server: self.server,
            module: stablehlo::Options { inputs: None, entry: self.entry },
            port_args: self.port_args,
            fault: self.fault,
            map: self.map,
            calibrated: self.calibrated,
            verdict: self.verdict,
            oracle: self.oracle,
            lock: self.lock,
            no_diagnosis: self.no_diagnosis,
            diagnosis_seconds: self.diagnosis_seconds,
            no_below_floor: self.no_below_floor,
            ..RunArgs::default()
        })
    }
}
