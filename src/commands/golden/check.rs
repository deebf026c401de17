//! Judges goldens as if they were a port, to see whether the live oracle still agrees with them.

use std::cell::RefCell;
use std::path::Path;

use super::requests::distinct_requests;
use crate::checkpoint::Checkpoint;
use crate::error::{Error, Result, refuse};
use crate::files::digest::first_change;
use crate::host::python::comparable;
use crate::judge::{self, Settings, Shortfall};
use crate::plan::request::Request;
use crate::plan::{Case, Holds, Status};
use crate::ports::iree::families::Family;
use crate::ports::iree::fixture::cases::{self, DEFAULT_NEW_TOKENS};
use crate::ports::iree::fixture::{Fixture, GOLDEN_GEOMETRY};
use crate::ports::iree::{Model, SpecOptions};
use crate::ports::recorded::{Recorded, Tensors};
use crate::references::golden::{Capture, Golden, MANIFEST};
use crate::references::oracle::{FamilyOracle, Interpreter, Passes};
use crate::report::Draft;
use crate::tensor::{DType, Tensor};

fn recorded_tensors(golden: &Golden, capture: &Capture) -> Result<Tensors> {
    let stages = golden.stages(capture)?.into_iter().map(|recorded| (recorded.stage, recorded.truth));
    let tokens = Tensor::index_vector(capture.tokens.iter().map(|&token| token as usize).collect());
    let all = stages.chain([(Holds::Tokens.in_prompt(), tokens)]);
    Ok(all.map(|(stage, tensor)| (stage.to_string(), tensor)).collect())
}

/// Gives how many stages agree. One that cannot be judged does not agree.
pub fn check(
    golden: &Golden,
    checkpoint: &Checkpoint,
    custom: Option<Request>,
    trust_remote_code: bool,
) -> Result<usize> {
    let max_patches = golden.manifest.max_patches;
    golden.check_checkpoint(checkpoint, max_patches)?;
    let model = Model::read(checkpoint, DType::F32, SpecOptions { max_patches })?;
    let mut known = cases::all(&model.spec, DEFAULT_NEW_TOKENS);
    known.extend(custom.map(|request| Case::single("custom", request)));
    let known = distinct_requests(&known);

    let (mut captures, mut cases) = (Vec::new(), Vec::new());
    for (digest, capture) in &golden.manifest.captures {
        let Some(&(_, request)) = known.get(digest) else {
            refuse!(
                "{} holds none of these inputs. Give the --image and --prompt that it was recorded with.",
                golden.place(&capture.file)
            );
        };
        captures.push(capture);
        cases.push(Case::single(
            "golden",
            Request { max_new_tokens: capture.max_new_tokens, ..request.clone() },
        ));
    }
    let asked = model.asking(&cases, max_patches);
    let oracle = FamilyOracle::load(checkpoint, asked, Passes::default(), trust_remote_code)?;
    let draft = RefCell::new(Draft::default());
    let settings = Settings { vocabulary: Some(asked.vocabulary), ..Settings::plain(&draft) };
    judge::judge(&mut Recorded(|case| recorded_tensors(golden, captures[case])), &oracle, settings)?;

    let mut report = draft.into_inner().report;
    report.cases.iter_mut().zip(&captures).for_each(|(case, capture)| case.name.clone_from(&capture.file));
    match judge::shortfall(&report, &[]) {
        None => Ok(report.count(Status::Pass)),
        Some(Shortfall::Breach { case, stage }) => {
            let problem = stage.reason.as_deref().unwrap_or_default();
            Err(moved(golden, &format!("{} of the golden {} {problem}", stage.name, case.name))?)
        }
        Some(Shortfall::Unjudged { case, stage }) => refuse!(
            "{} of {} cannot be judged: {}. Record it again with `parity golden record --overwrite`.",
            stage.name,
            golden.place(&case.name),
            stage.reason.as_deref().unwrap_or_default()
        ),
        Some(_) => refuse!("{} lists no capture. Record it again.", golden.place(MANIFEST)),
    }
}

fn moved(golden: &Golden, finding: &str) -> Result<Error> {
    let (then, now) = (&golden.manifest.oracle, comparable(&Interpreter::get()?.versions));
    let upgraded = first_change(then, &now).and_then(|(package, _)| {
        Some(format!(" {package} was {} and is {}.", then.get(&package)?, now.get(&package)?))
    });
    Ok(Error::Environment(format!(
        "the oracle moved, not the port: against the live oracle, {finding}{} Install the versions in its \
         manifest, or accept the change with `parity golden record --overwrite`.",
        upgraded.unwrap_or_default()
    )))
}

/// Checks the oracle against the goldens, but only where its packages are not those that recorded them.
pub fn notice_moved_oracle(
    family: &str,
    own: Option<(&Path, &Checkpoint)>,
    custom: Option<Request>,
    trust_remote_code: bool,
) -> Result<Option<String>> {
    let golden = Golden::open(family, own.map(|(folder, _)| folder))?;
    let Some((package, _)) =
        first_change(&golden.manifest.oracle, &comparable(&Interpreter::get()?.versions))
    else {
        return Ok(None);
    };
    let agreed = match own {
        Some((_, checkpoint)) => check(&golden, checkpoint, custom, trust_remote_code)?,
        None => {
            let fixture = Fixture { family: Family::named(family)?, geometry: GOLDEN_GEOMETRY, seed: 0 };
            check(&golden, &fixture.checkpoint(true)?, None, false)?
        }
    };
    Ok(Some(format!(
        "{package} is not the version that recorded the goldens; the oracle still agrees with their {agreed} stages"
    )))
}
