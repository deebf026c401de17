//! Records goldens from the live oracle, and checks that the oracle still agrees with them.

use std::collections::BTreeMap;
use std::path::Path;

use super::{Capture, Golden, MANIFEST, Manifest, NOISE, SCHEMA};
use crate::checkpoint::Checkpoint;
use crate::error::{Error, Result, refuse};
use crate::files::{self, digest, folders};
use crate::fixture::cases::{self, Case, DEFAULT_NEW_TOKENS};
use crate::fixture::{Fixture, GOLDEN_GEOMETRY};
use crate::formats::safetensors;
use crate::judge::contract::{CONTRACT, Tolerance};
use crate::judge::metrics::{Difference, row_sums};
use crate::judge::{Noise, Reference, RowErrors, argmax, assess};
use crate::oracle::{FamilyOracle, Interpreter, Passes};
use crate::port::families::Family;
use crate::port::{Model, SpecOptions};
use crate::report::Progress;
use crate::request::Request;
use crate::run::pin::{comparable, first_change};
use crate::tensor::{DType, Tensor};

fn load_oracle(
    checkpoint: &Checkpoint,
    family: &Family,
    max_patches: Option<usize>,
    trust_remote_code: bool,
) -> Result<FamilyOracle> {
    FamilyOracle::load(checkpoint, family.name, DType::F32, Passes::default(), max_patches, trust_remote_code)
}

/// Each distinct request once, with a name for its file.
fn requests(cases: &[Case]) -> BTreeMap<String, (String, &Request)> {
    let named = cases.iter().rev().flat_map(|case| {
        case.requests.iter().rev().map(|part| (format!("{}{}", case.name, part.suffix()), &part.request))
    });
    named.map(|(name, request)| (request.digest(), (name, request))).collect()
}

fn capture(oracle: &FamilyOracle, request: &Request, end_tokens: &[u32], path: &Path) -> Result<Capture> {
    let (mut session, mut tensors, mut tokens, mut depends) =
        (oracle.open(request)?, Vec::new(), Vec::new(), BTreeMap::new());
    while let Some(expected) = session.next()? {
        let (stage, truth) = (&expected.stage, &expected.truth);
        let kept = if truth.dtype().is_float() { truth.cast(DType::F32) } else { truth.clone() };
        session.supply(&kept)?;
        tensors.push((stage.clone(), kept));
        if let (true, Noise::Baseline(baseline)) = (truth.dtype().is_float(), &expected.noise) {
            let rows = row_sums(baseline, truth, RowErrors::row_width(truth))
                .into_iter()
                .map(|row| row.squared_error.max(CONTRACT.plain_loop(expected.longest_sum) * row.energy));
            let noise: Vec<f32> = rows
                .chain([Difference::of(baseline, truth, Tolerance::EXACT).max_absolute])
                .map(|value| value as f32)
                .collect();
            tensors.push((format!("{stage}{NOISE}"), Tensor::new(&[noise.len()], noise)));
        }
        depends.extend((!expected.depends.is_empty()).then(|| (stage.clone(), expected.depends.join(" "))));
        if stage.ends_with("logits") {
            let token = argmax(&truth.to_f64());
            tokens.push(token);
            if tokens.len() == request.max_new_tokens || end_tokens.contains(&token) {
                break;
            }
            session.token(token)?;
        }
    }
    files::write_with(path, |out| {
        let mut packed = flate2::write::GzEncoder::new(out, flate2::Compression::default());
        safetensors::write_to(&mut packed, &tensors)?;
        packed.finish().map(drop)
    })?;
    let file = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
    Ok(Capture {
        file,
        sha256: digest::of_file(path)?,
        max_new_tokens: request.max_new_tokens,
        tokens,
        depends,
    })
}

/// Writes a new folder of goldens, or with `overwrite` replaces one. Gives what changed, line by line.
pub fn record(
    checkpoint: &Checkpoint,
    model: &Model,
    options: SpecOptions,
    cases: &[Case],
    folder: &Path,
    overwrite: bool,
    trust_remote_code: bool,
) -> Result<Vec<String>> {
    let has_golden = folder.join(MANIFEST).exists();
    if has_golden && !overwrite {
        refuse!(
            "{} already holds goldens, which are immutable. Pass --overwrite to replace them.",
            folder.display()
        );
    }
    if has_golden {
        let is_foreign = |name: &String| name != MANIFEST && !name.ends_with(".safetensors.gz");
        if let Some(name) = folders::entry_names(folder)?.into_iter().find(is_foreign) {
            refuse!(
                "{} holds {name}, which is no golden and would be lost. Move it out first.",
                folder.display()
            );
        }
    } else {
        folders::refuse_occupied(folder)?;
    }
    requests(cases).values().try_for_each(|(_, request)| model.prepare(request).map(drop))?;
    let (progress, oracle) =
        (Progress::start(), load_oracle(checkpoint, model.family, options.max_patches, trust_remote_code)?);
    let mut changes = Vec::new();
    folders::publish(folder, has_golden, |draft| {
        let mut captures = BTreeMap::new();
        for (digest, (name, request)) in requests(cases) {
            progress.show(&format!("recording {name}"));
            captures.insert(
                digest,
                capture(
                    &oracle,
                    request,
                    &model.prompter.end_tokens,
                    &draft.join(format!("{name}.safetensors.gz")),
                )?,
            );
        }
        let mut manifest = Manifest {
            schema: SCHEMA,
            sha256: String::new(),
            family: model.family.name.into(),
            origin: oracle.origin().into(),
            oracle: comparable(&Interpreter::get()?.versions),
            checkpoint: checkpoint.file_hashes()?,
            max_patches: options.max_patches,
            captures,
        };
        manifest.sha256 = manifest.digest();
        files::write_json(&draft.join(MANIFEST), &manifest)?;
        let new = Golden { manifest, folder: Some(draft.to_owned()) };
        changes = match has_golden
            .then(|| Golden::open(model.family, Some(folder)).and_then(|old| describe_changes(&old, &new)))
        {
            Some(described) => {
                described.unwrap_or_else(|error| vec![format!("the old goldens could not be read: {error}")])
            }
            None => new.manifest.captures.values().map(|capture| format!("{}: new", capture.file)).collect(),
        };
        Ok(())
    })?;
    Ok(changes)
}

fn describe_changes(old: &Golden, new: &Golden) -> Result<Vec<String>> {
    let settings =
        [(&old.manifest.oracle, &new.manifest.oracle), (&old.manifest.checkpoint, &new.manifest.checkpoint)];
    let mut lines: Vec<String> = settings
        .into_iter()
        .filter_map(|(old, new)| first_change(old, new))
        .map(|(name, change)| format!("{name} {change}"))
        .collect();
    let removed =
        old.manifest.captures.iter().filter(|(digest, _)| !new.manifest.captures.contains_key(*digest));
    lines.extend(removed.map(|(_, capture)| format!("{}: removed", capture.file)));
    for (digest, capture) in &new.manifest.captures {
        let Some(earlier) = old.manifest.captures.get(digest) else {
            lines.push(format!("{}: new", capture.file));
            continue;
        };
        let (before, after) = (old.stages(earlier)?, new.stages(capture)?);
        let moved = before.iter().zip(&after).filter(|(a, b)| a.stage != b.stage || a.truth != b.truth).map(
            |(a, b)| {
                let is_comparable = a.stage == b.stage && a.truth.shape() == b.truth.shape();
                (
                    if is_comparable {
                        Difference::of(&b.truth, &a.truth, Tolerance::EXACT).relative()
                    } else {
                        f64::INFINITY
                    },
                    &b.stage,
                )
            },
        );
        let (count, largest) = (moved.clone().count(), moved.max_by(|a, b| a.0.total_cmp(&b.0)));
        let stages = largest.map_or("no stage changed".into(), |(change, stage)| {
            format!("{count} stages changed, most of all {stage}, by {change:.1e}")
        });
        let tokens = if earlier.tokens == capture.tokens {
            String::new()
        } else {
            format!("; tokens were {:?} and are {:?}", earlier.tokens, capture.tokens)
        };
        lines.push(format!("{}: {stages}{tokens}", capture.file));
    }
    Ok(lines)
}

/// Judges a golden as if it were a port. Gives how many stages agree, or says that the oracle moved.
pub fn check(
    golden: &Golden,
    checkpoint: &Checkpoint,
    custom: Option<Request>,
    trust_remote_code: bool,
) -> Result<usize> {
    let (family, max_patches) = (Family::of(checkpoint)?, golden.manifest.max_patches);
    golden.check_checkpoint(checkpoint, max_patches)?;
    let mut cases = cases::all(&family.read(checkpoint, SpecOptions { max_patches })?, DEFAULT_NEW_TOKENS);
    cases.extend(custom.map(|request| Case::single("custom", request)));
    let (oracle, mut agreed) = (load_oracle(checkpoint, family, max_patches, trust_remote_code)?, 0);
    for (digest, (name, request)) in requests(&cases) {
        let Some(capture) = golden.manifest.captures.get(&digest) else { continue };
        let (mut session, mut tokens) = (oracle.open(request)?, capture.tokens.iter());
        for recorded in golden.stages(capture)? {
            let live = session.next()?.filter(|live| live.stage == recorded.stage);
            let breach = live.map_or(Some("is no longer there.".to_owned()), |live| {
                assess(&recorded.truth, &live, None).breach.map(|breach| breach.message)
            });
            if let Some(problem) = breach {
                let (then, now) = (&golden.manifest.oracle, comparable(&Interpreter::get()?.versions));
                let upgraded = first_change(then, &now).and_then(|(package, _)| {
                    Some(format!(" {package} was {} and is {}.", then.get(&package)?, now.get(&package)?))
                });
                return Err(Error::Environment(format!(
                    "the oracle moved, not the port: against the live oracle, {} of the golden {name} {problem}{} Install the \
                     versions in its manifest, or accept the change with `parity golden record --overwrite`.",
                    recorded.stage,
                    upgraded.unwrap_or_default()
                )));
            }
            session.supply(&recorded.truth)?;
            if let Some(&token) = recorded.stage.ends_with("logits").then(|| tokens.next()).flatten() {
                session.token(token)?;
            }
            agreed += 1;
        }
    }
    if agreed == 0 {
        refuse!(
            "{} holds none of these inputs. Give the --image and --prompt that it was recorded with.",
            golden.place(MANIFEST)
        );
    }
    Ok(agreed)
}

/// Checks the oracle against the goldens, but only where its packages are not those that recorded them.
pub fn notice_moved_oracle(
    family: &'static Family,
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
        None => check(
            &golden,
            &Fixture { family, geometry: GOLDEN_GEOMETRY, seed: 0 }.checkpoint(true)?,
            None,
            false,
        )?,
    };
    Ok(Some(format!(
        "{package} is not the version that recorded the goldens; the oracle still agrees with their {agreed} stages"
    )))
}
