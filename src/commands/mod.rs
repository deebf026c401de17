//! The command line, and the only place that joins a port to a reference.
//! `docs/cli.md` lists its commands and exit codes, which scripts rely on.

mod capture;
mod compare;
mod context;
mod doctor;
mod first_stages;
mod fixture;
pub mod gate;
mod golden;
mod hunt;
mod listings;
mod lock;
mod options;
mod pin;
mod process;
mod report;
mod run;
mod selftest;
pub mod serve;
mod survey;
mod twin;
mod weights;

use std::ffi::OsString;

use clap::{CommandFactory, Parser, Subcommand};
use context::Context;
use options::positive_number;
pub use process::main;

use crate::error::{Error, Result};
use crate::plan::{Outcome, Report};
use crate::report::say;
use crate::{host, judge};

/// Tells a bug from rounding in a port of a vision-language model.
#[derive(Parser)]
#[command(
    name = "parity",
    bin_name = "parity",
    version,
    after_help = "Example:\n  parity run --family qwen2_5_vl"
)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// Threads for IREE, torch and parity's own pool [default: every core]
    #[arg(long, global = true, value_parser = positive_number(256), value_name = "N")]
    threads: Option<usize>,
}

#[derive(Subcommand)]
enum Command {
    /// Judge a port, stage by stage, against Hugging Face eager
    #[command(
        after_help = "Examples:\n  parity run --family qwen2_5_vl\n  parity run --model DIR --image a.png --prompt 'What is this?' --dtype bf16\n  parity run --model openai-community/gpt2 --trace dump.safetensors"
    )]
    Run(Box<run::RunArgs>),
    /// Search for an input that breaks a port, shrink it, and say what triggers it
    #[command(
        after_help = "Examples:\n  parity hunt --model DIR --port python --artifact my_port.py --seconds 60\n  parity hunt --family llama --fault stale-slot"
    )]
    Hunt(Box<hunt::HuntArgs>),
    /// Judge a GGUF, ONNX or safetensors file's weights and settings against the checkpoint's
    #[command(
        after_help = "Example:\n  parity weights --model HuggingFaceTB/SmolLM2-135M-Instruct model-Q4_0.gguf"
    )]
    Weights(weights::WeightsArgs),
    /// Write the oracle's trace: inputs to feed a port, and names to dump it under
    #[command(
        after_help = "Example:\n  parity capture --model openai-community/gpt2 --prompt 'Hello' --out reference.safetensors"
    )]
    Capture(capture::CaptureArgs),
    /// Compare two dumps by a fixed tolerance, without torch
    #[command(after_help = "Example:\n  parity compare reference.npz mine/ --atol 1e-4 --rtol 1e-4")]
    Compare(compare::CompareArgs),
    /// Write a seeded checkpoint in a family's published layout
    #[command(after_help = "Example:\n  parity fixture --family youtu_vl --geometry youtu-vl-4b --out big")]
    Fixture(fixture::FixtureArgs),
    /// Write a small checkpoint with a model's own settings and seeded weights
    #[command(after_help = "Example:\n  parity twin --model Qwen/Qwen3-235B-A22B --out twin")]
    Twin(twin::TwinArgs),
    /// List the families, what each supports, and on what evidence
    #[command(after_help = "Example:\n  parity families --json")]
    Families(listings::JsonArgs),
    /// Print the most tokens that one picture can become
    #[command(
        after_help = "Example:\n  parity floor --model HuggingFaceTB/SmolVLM-256M-Instruct --image photo.jpg"
    )]
    Floor(listings::FloorArgs),
    /// List the porting faults that --fault switches on
    #[command(after_help = "Example:\n  parity faults --json")]
    Faults(listings::JsonArgs),
    /// Run every fault and the honest runs, and print the score
    #[command(after_help = "Example:\n  parity selftest --family llama")]
    Selftest(selftest::SelftestArgs),
    /// Answer a prompt with a qualified model
    #[command(
        after_help = "Example:\n  parity generate --model DIR --image photo.jpg --prompt 'What is this?'"
    )]
    Generate(serve::generate::GenerateArgs),
    /// Serve a qualified model over OpenAI's chat API
    #[command(after_help = "Example:\n  parity serve --model DIR --port 8000 --slots 4 --context 4096")]
    Serve(serve::ServeArgs),
    /// Record a checkpoint, its cases and the oracle's versions in a lock file
    #[command(after_help = "Example:\n  parity pin --model HuggingFaceTB/SmolLM2-135M-Instruct")]
    Pin(pin::PinArgs),
    /// Record goldens, or check that the oracle still agrees with them
    #[command(subcommand, after_help = "Example:\n  parity golden record --model DIR --out goldens")]
    Golden(golden::GoldenCommand),
    /// Run the matrix in parity.toml, with one exit code
    #[command(after_help = "Example:\n  parity gate --partition 1/2 --out parts/1")]
    Gate(gate::GateArgs),
    /// Judge a runtime on a twin of each architecture that it knows
    #[command(after_help = "Example:\n  parity survey --port mlx-lm --architecture gemma2 --out survey")]
    Survey(survey::SurveyArgs),
    #[command(hide = true)]
    SurveyWorker(survey::worker::WorkerArgs),
    /// Print a run again, index a folder of runs, or merge a gate's parts
    #[command(
        after_help = "Examples:\n  parity report reports/latest --stage vision.layer.7\n  parity report parts --open"
    )]
    Report(report::ReportArgs),
    #[command(hide = true)]
    Time(serve::timing::TimingArgs),
    /// Print what parity finds on this machine
    #[command(after_help = "Example:\n  parity doctor")]
    Doctor,
    /// Print a shell's completion script
    #[command(after_help = "Example:\n  source <(parity completions bash)")]
    Completions { shell: clap_complete::Shell },
}

const INTERRUPTED: i32 = 130;

fn exit_code(outcome: Outcome) -> i32 {
    match outcome {
        Outcome::Pass | Outcome::Known => 0,
        Outcome::Stale | Outcome::Fail => 1,
        Outcome::Incomplete | Outcome::Refused => 2,
        Outcome::Broken => 3,
    }
}

fn execute(arguments: Vec<OsString>) -> Result<Outcome> {
    let cli = match Cli::try_parse_from(&arguments) {
        Ok(cli) => cli,
        Err(usage) if usage.use_stderr() => {
            return Err(Error::Input(usage.to_string().trim_start_matches("error: ").trim_end().to_owned()));
        }
        Err(help) => {
            say(help.to_string());
            return Ok(Outcome::Pass);
        }
    };
    host::limit_threads(cli.threads);
    let context = Context {
        words: arguments.iter().skip(1).map(|word| word.to_string_lossy().into_owned()).collect(),
        ..Context::default()
    };
    let done = |()| Outcome::Pass;
    let judged = |report: Report| judge::outcome(&report, &[]);
    match cli.command {
        Command::Run(args) if args.watch => run::watch(&args, &context).map(judged),
        Command::Run(args) => run::run(&args, &context).map(judged),
        Command::Hunt(args) => run::run(&args.into_run()?, &context).map(judged),
        Command::Weights(args) => weights::run(&args, &context).map(judged),
        Command::Compare(args) => compare::run(&args, &context).map(judged),
        Command::Selftest(args) => {
            selftest::run(&args).map(|is_right| if is_right { Outcome::Pass } else { Outcome::Fail })
        }
        Command::Gate(args) => gate::run(&args),
        Command::Survey(args) => survey::run(&args),
        Command::SurveyWorker(args) => survey::worker::run(&args).map(done),
        Command::Report(args) => report::run(&args),
        Command::Doctor => Ok(doctor::run()),
        Command::Capture(args) => capture::run(&args).map(done),
        Command::Fixture(args) => fixture::run(&args).map(done),
        Command::Twin(args) => twin::run(&args).map(done),
        Command::Pin(args) => pin::run(&args).map(done),
        Command::Golden(command) => golden::run(&command).map(done),
        Command::Families(args) => listings::families(&args).map(done),
        Command::Faults(args) => listings::faults(&args).map(done),
        Command::Floor(args) => listings::floor(&args).map(done),
        Command::Generate(args) => serve::generate::run(&args).map(done),
        Command::Time(args) => serve::timing::run(&args).map(done),
        Command::Serve(args) => serve::serve(&args, process::is_draining).map(done),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "parity", &mut script);
            say(String::from_utf8_lossy(&script));
            Ok(Outcome::Pass)
        }
    }
}
