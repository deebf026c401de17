//! Records goldens from the live oracle.

use std::collections::BTreeMap;
use std::path::Path;

use super::requests::distinct_requests;
use crate::checkpoint::Checkpoint;
use crate::error::{Result, refuse};
use crate::files::digest::first_change;
use crate::files::{self, digest, folders};
use crate::formats::safetensors;
use crate::host::python::comparable;
use crate::judge::contract::CONTRACT;
use crate::judge::metrics::{Difference, row_sums};
use crate::judge::{RowErrors, argmax, assess};
use crate::plan::request::Request;
use crate::plan::{Case, Holds, Noise, Plan, Reference, StageId, Status, Tolerance};
use crate::ports::iree::{Model, SpecOptions};
use crate::references::golden::{Capture, Golden, MANIFEST, Manifest, NOISE, SCHEMA, is_finite};
use crate::references::oracle::{FamilyOracle, Interpreter, Passes};
use crate::report::Progress;
use crate::tensor::{DType, Tensor};

/// Each stage that depends on any, with their names joined by spaces.
fn dependencies(plan: &Plan, steps: usize) -> BTreeMap<String, String> {
    let later = (1..steps).flat_map(|step| plan.requests[0].decode_step(step));
    let stages = plan.stages().cloned().chain(later).filter(|stage| !stage.depends.is_empty());
    let names = |stages: &[StageId]| stages.iter().map(StageId::to_string).collect::<Vec<_>>().join(" ");
    stages.map(|stage| (stage.id.to_string(), names(&stage.depends))).collect()
}

fn capture(
    oracle: &FamilyOracle<'_>,
    plan: &Plan,
    request: &Request,
    end_tokens: &[u32],
    path: &Path,
) -> Result<Capture> {
    let (mut session, mut tensors, mut tokens) = (oracle.open(plan, 0)?, Vec::new(), Vec::new());
    while let Some(expected) = session.next()? {
        let (stage, truth) = (&expected.stage, &expected.truth);
        let kept = if truth.dtype().is_float() { truth.cast(DType::F32) } else { truth.clone() };
        let own = assess(&kept, &expected, None).report;
        if own.status != Status::Pass {
            refuse!(
                "{stage} would be a golden that judges nothing: {}. Check the checkpoint's weights for NaN.",
                own.reason.unwrap_or_default().trim_end_matches('.')
            );
        }
        session.supply(&kept)?;
        tensors.push((stage.to_string(), kept));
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
        if stage.holds == Holds::Logits {
            let token = argmax(&truth.to_f64());
            tokens.push(token);
            if tokens.len() == request.max_new_tokens || end_tokens.contains(&token) {
                break;
            }
            session.token(token)?;
        }
    }
    if let Some((name, _)) = tensors.iter().find(|(_, tensor)| !is_finite(tensor)) {
        refuse!("{name} has NaN or an infinity, which a golden cannot hold. Check the checkpoint's weights.");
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
        depends: dependencies(plan, tokens.len()),
        tokens,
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
    let requests = distinct_requests(cases);
    requests.values().try_for_each(|(_, request)| model.prepare(request).map(drop))?;
    let singles: Vec<Case> =
        requests.values().map(|&(_, request)| Case::single("golden", request.clone())).collect();
    let (progress, asked) = (Progress::start(), model.asking(&singles, options.max_patches));
    let oracle = FamilyOracle::load(checkpoint, asked, Passes::default(), trust_remote_code)?;
    let plans = oracle.plans()?;
    let mut changes = Vec::new();
    folders::publish(folder, has_golden, |draft| {
        let mut captures = BTreeMap::new();
        for ((digest, (name, request)), plan) in requests.into_iter().zip(&plans) {
            progress.show(&format!("recording {name}"));
            captures.insert(
                digest,
                capture(
                    &oracle,
                    plan,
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
        changes = match has_golden.then(|| {
            Golden::open(model.family.name, Some(folder)).and_then(|old| describe_changes(&old, &new))
        }) {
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
