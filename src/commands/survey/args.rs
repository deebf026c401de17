//! The flags of `parity survey`.

use std::path::PathBuf;

use clap::Args;
use clap::builder::{PossibleValuesParser, TypedValueParser};

use super::runtimes::{SURVEYED, Surveyed};
use crate::commands::gate::parse_partition;
use crate::commands::options::positive_number;

#[derive(Args, Debug)]
pub struct SurveyArgs {
    /// The runtime, as it is installed
    #[arg(long, value_parser = surveyed_parser())]
    pub(super) port: &'static Surveyed,
    /// A config's `model_type`; may be repeated [default: all that transformers and the runtime know]
    #[arg(long = "architecture", value_name = "MODEL_TYPE")]
    pub(super) architectures: Vec<String>,
    /// A checkpoint folder or a hub id to make a twin of; may be repeated
    #[arg(long = "model", value_name = "MODEL")]
    pub(super) models: Vec<PathBuf>,
    /// The Python that runs the runtime's converter [default: parity's own]
    #[arg(long, value_name = "PYTHON")]
    pub(super) converter_python: Option<PathBuf>,
    /// A parity.toml whose known breaches apply; its runs are left alone
    #[arg(long, value_name = "FILE")]
    pub(super) config: Option<PathBuf>,
    /// Run only the Kth of N parts, counting from 1
    #[arg(long, value_parser = parse_partition, default_value = "1/1", value_name = "K/N")]
    pub(super) partition: (usize, usize),
    /// An earlier survey's folder, to show what has changed since
    #[arg(long, value_name = "DIR")]
    pub(super) baseline: Option<PathBuf>,
    /// How long one twin may take to be made, converted or judged
    #[arg(long, value_parser = positive_number(86_400), default_value_t = 300, value_name = "SECONDS")]
    pub(super) timeout: usize,
    /// The twins' seed
    #[arg(long, default_value_t = 0, value_name = "N")]
    pub(super) seed: u64,
    /// The survey's folder, which must be new or empty [default: a new one under reports/]
    #[arg(long, value_name = "DIR")]
    pub(super) out: Option<PathBuf>,
}

fn surveyed_parser() -> impl TypedValueParser<Value = &'static Surveyed> {
    let named =
        |name: String| SURVEYED.into_iter().find(|each| each.runtime.name == name).unwrap_or(SURVEYED[0]);
    PossibleValuesParser::new(SURVEYED.map(|each| each.runtime.name)).map(named)
}
