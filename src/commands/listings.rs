//! The commands that only print: families, faults and floors.

use std::path::PathBuf;

use clap::Args;
use serde_json::{Value, json};

use crate::checkpoint::Needs;
use crate::commands::options::ModelArgs;
use crate::commands::selftest::applicable;
use crate::error::Result;
use crate::plan::request::Picture;
use crate::ports::iree::SpecOptions;
use crate::ports::iree::families::{FAMILIES, Family};
use crate::ports::iree::faults::FAULTS;
use crate::ports::iree::fixture::{self, DEFAULT_GEOMETRY, Fixture, cases};
use crate::ports::iree::floor::Floor;
use crate::ports::iree::qualification::Qualification;
use crate::report::terminal::labelled;
use crate::report::{escape, say};

#[derive(Args)]
pub struct JsonArgs {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

fn describe(family: &'static Family, records: &[Qualification]) -> Result<Value> {
    let spec = family.read(
        &Fixture { family, geometry: DEFAULT_GEOMETRY, seed: 0 }.checkpoint(false)?,
        SpecOptions::default(),
    )?;
    let media = [
        Some("text"),
        spec.vision.as_ref().map(|_| "image"),
        spec.vision.as_ref().and_then(|vision| vision.video.as_ref()).map(|_| "video"),
    ];
    Ok(json!({
        "name": family.name,
        "model_type": family.model_type,
        "inputs": media.into_iter().flatten().collect::<Vec<_>>(),
        "dtypes": ["f32", "bf16", "f16"],
        "oracle": if family.has_native_oracle { "native" } else { "assembled" },
        "weights": if family.checked_on.is_some() { "published" } else { "seeded" },
        "checked_on": family.checked_on,
        "cases": cases::all(&spec, 1).iter().map(|case| case.name).collect::<Vec<_>>(),
        "geometries": fixture::geometries(family),
        "qualified": records.iter().filter(|record| record.family == family.name).collect::<Vec<_>>(),
    }))
}

pub fn families(args: &JsonArgs) -> Result<()> {
    let records = Qualification::all();
    let described =
        FAMILIES.into_iter().map(|family| describe(family, &records)).collect::<Result<Vec<_>>>()?;
    if args.json {
        say(format!("{:#}\n", json!(described)));
        return Ok(());
    }
    for (family, facts) in FAMILIES.into_iter().zip(described) {
        let list = |key: &str| {
            facts[key]
                .as_array()
                .into_iter()
                .flatten()
                .filter_map(Value::as_str)
                .collect::<Vec<_>>()
                .join(", ")
        };
        let weights = family.checked_on.map_or("seeded weights only".to_owned(), |model| {
            format!("seeded weights, and the published {model}")
        });
        let mut lines: Vec<_> =
            ["inputs", "dtypes", "cases", "geometries"].map(|key| (key, list(key))).into();
        lines.push((
            "evidence",
            format!("{weights}; {} oracle", facts["oracle"].as_str().unwrap_or_default()),
        ));
        let own = records.iter().filter(|record| record.family == family.name);
        lines.extend(own.map(|record| {
            (
                "qualified here",
                format!(
                    "{} in {} ({} weights, {} oracle)",
                    record.model, record.dtype, record.weights, record.oracle
                ),
            )
        }));
        say(format!("{}\n{}", family.name, labelled(&lines)));
    }
    Ok(())
}

pub fn faults(args: &JsonArgs) -> Result<()> {
    let by_family = FAMILIES
        .into_iter()
        .map(|family| Ok((family.name, applicable(family, DEFAULT_GEOMETRY)?)))
        .collect::<Result<Vec<_>>>()?;
    let mut described = Vec::new();
    for fault in &FAULTS {
        let first_stage =
            |(family, faults): &(&'static str, Vec<(&crate::ports::iree::faults::Fault, String)>)| {
                faults
                    .iter()
                    .find(|(other, _)| other.name == fault.name)
                    .map(|(_, stage)| (*family, stage.clone()))
            };
        let stages: Vec<(&str, String)> = by_family.iter().filter_map(first_stage).collect();
        let families: Vec<&str> = stages.iter().map(|(family, _)| *family).collect();
        if !args.json {
            say(format!(
                "{:<28} {}\n{:<28} shows in {}: {}\n",
                fault.name,
                fault.summary,
                "",
                fault.dtype,
                families.join(", ")
            ));
        }
        let first_stage: Value = stages.into_iter().collect();
        described.push(json!({"name": fault.name, "summary": fault.summary, "kind": fault.kind, "dtype": fault.dtype, "families": families, "first_stage": first_stage}));
    }
    if args.json {
        say(format!("{:#}\n", json!(described)));
    }
    Ok(())
}

#[derive(Args)]
pub struct FloorArgs {
    #[command(flatten)]
    model: ModelArgs,
    /// Also print this picture's count; may be repeated
    #[arg(long = "image", value_name = "FILE")]
    images: Vec<PathBuf>,
    #[command(flatten)]
    output: JsonArgs,
}

pub fn floor(args: &FloorArgs) -> Result<()> {
    let checkpoint = args.model.checkpoint(Needs::ConfigsOnly, DEFAULT_GEOMETRY, None)?;
    let pictures = args.images.iter().map(|path| Picture::read(path)).collect::<Result<Vec<_>>>()?;
    let floor = Floor::of(&checkpoint, args.model.spec_options(), &pictures)?;
    let lines = [format!("One picture can expand to {} tokens.", floor.floor)]
        .into_iter()
        .chain(floor.note.map(|note| format!("note: {note}")));
    let lines =
        lines.chain(floor.images.iter().map(|image| format!("{}: {} tokens", image.file, image.tokens)));
    say(if args.output.json {
        format!("{}\n", json!(floor))
    } else {
        lines.map(|line| escape::terminal(&line) + "\n").collect()
    });
    Ok(())
}
