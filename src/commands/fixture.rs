//! `parity fixture`: a seeded checkpoint in a family's published layout.

use std::path::PathBuf;

use clap::Args;

use crate::error::Result;
use crate::files::folders;
use crate::ports::iree::families::Family;
use crate::ports::iree::fixture::{DEFAULT_GEOMETRY, Fixture};
use crate::report::{Progress, say_line};

#[derive(Args)]
pub struct FixtureArgs {
    #[arg(long, value_name = "F")]
    family: String,
    /// `parity families` lists each family's geometries
    #[arg(long, default_value = DEFAULT_GEOMETRY, value_name = "NAME")]
    geometry: String,
    #[arg(long, default_value_t = 0, value_name = "N")]
    seed: u64,
    /// The checkpoint's folder, which must be new or empty
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
}

pub fn run(args: &FixtureArgs) -> Result<()> {
    let fixture = Fixture { family: Family::named(&args.family)?, geometry: &args.geometry, seed: args.seed };
    folders::refuse_occupied(&args.out)?;
    let progress = Progress::start();
    progress.show("writing seeded weights");
    folders::publish(&args.out, false, |draft| fixture.write(draft, true))?;
    drop(progress);
    say_line(format!("wrote a seeded {} checkpoint to {}", fixture.family.name, args.out.display()));
    Ok(())
}
