//! A folder from SGLang's own dumper, as a flat trace.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};

use crate::error::{Error, Result, refuse};
use crate::files::folders;
use crate::formats::torch::{self, Saved};
use crate::formats::{check_count, map_file};
use crate::tensor::Tensor;

const HOOKED: &str = "non_intrusive__";
const LOGITS: &str = "output.next_token_logits";

type Named = Vec<(String, Tensor)>;

/// By name and rank, the file that was written last: the model may have run before, to warm up.
#[derive(Default)]
struct Step(HashMap<String, BTreeMap<usize, (usize, PathBuf)>>);

struct Tags<'n> {
    step: usize,
    rank: usize,
    index: usize,
    name: &'n str,
}

fn tags(file: &str) -> Option<Tags<'_>> {
    let mut values = file.strip_suffix(".pt")?.split("___");
    let mut next = |key: &str| values.next()?.strip_prefix(key);
    let mut number = |key: &str| next(key)?.parse().ok();
    let (step, rank, index) = (number("step=")?, number("rank=")?, number("dump_index=")?);
    Some(Tags { step, rank, index, name: next("name=")? })
}

pub fn wrote(file: &str) -> bool {
    tags(file).is_some()
}

fn saved(path: &Path) -> Result<Saved> {
    let parsed = torch::parse(&map_file(path)?).map_err(|error| error.about(path.display()))?;
    parsed.ok_or_else(|| Error::reading(path, "it is no torch file"))
}

fn value(path: &Path) -> Result<Tensor> {
    let entry = saved(path)?.entries.into_iter().find(|entry| entry.name == "value");
    (entry.ok_or_else(|| Error::reading(path, "it holds no tensor"))?.load)()
        .map_err(|error| error.about(path.display()))
}

/// How many rows each request has. Its last is at the end of its sequence, unless they are drafts.
fn row_counts(positions: &[usize], lengths: &[usize]) -> Option<Vec<usize>> {
    let mut rows = 0;
    let to_its_end = |length: &usize| {
        let count = length.checked_sub(*positions.get(rows)?).filter(|count| *count > 0)?;
        rows = rows.checked_add(count).filter(|rows| *rows <= positions.len())?;
        Some(count)
    };
    let evenly = || {
        let each =
            positions.len().checked_div(lengths.len()).filter(|each| each * lengths.len() == positions.len());
        each.map(|each| vec![each; lengths.len()])
    };
    if positions.len() == lengths.len() {
        evenly()
    } else {
        lengths.iter().map(to_its_end).collect::<Option<_>>().or_else(evenly)
    }
}

impl Step {
    fn files(&self, name: &str) -> impl Iterator<Item = &Path> {
        self.0.get(name).into_iter().flat_map(BTreeMap::values).map(|(_, path)| path.as_path())
    }

    /// The first rank's. Whatever is read here has been summed or gathered over all of them.
    fn hooked(&self, name: &str) -> Result<Option<Tensor>> {
        self.files(&format!("{HOOKED}{name}")).next().map(value).transpose()
    }

    fn input(&self, name: &str) -> Result<Tensor> {
        let of_each_rank: Vec<Tensor> = self.files(name).map(value).collect::<Result<_>>()?;
        match &of_each_rank[..] {
            [] => refuse!(
                "there is no `{name}`. Dump with DUMPER_NON_INTRUSIVE_MODE=all, and let any filter pass it."
            ),
            [first, rest @ ..] if rest.iter().all(|other| other == first) => Ok(first.clone()),
            _ => refuse!(
                "the ranks differ in `{name}`, as with data parallelism. Give each rank's files a folder of their own."
            ),
        }
    }

    /// SGLang's names of the step's requests. Without those, their slots.
    fn requests(&self) -> Result<Vec<String>> {
        let Some(path) = self.files("rids").next() else {
            return Ok(self
                .input("req_pool_indices")?
                .to_indexes()
                .iter()
                .map(|slot| format!("slot {slot}"))
                .collect());
        };
        let is_value = |name: &str| name.split('.').next() == Some("value");
        Ok(saved(path)?.texts.into_iter().filter(|(name, _)| is_value(name)).map(|(_, text)| text).collect())
    }

    fn inputs(&self, known: &mut HashMap<String, usize>) -> Result<Named> {
        let (positions, requests) = (self.input("positions")?, self.requests()?);
        let Some(counts) = row_counts(&positions.to_indexes(), &self.input("seq_lens")?.to_indexes()) else {
            refuse!(
                "`positions` and `seq_lens` do not show which rows are whose, so SGLang's batch is wrong or padded."
            );
        };
        let mut rows = Vec::new();
        for (request, count) in requests.into_iter().zip(counts) {
            let next = known.len();
            rows.extend(vec![*known.entry(request).or_insert(next); count]);
        }
        let inputs = [
            ("request", Tensor::index_vector(rows)),
            ("input_ids", self.input("input_ids")?),
            ("position_ids", positions),
        ];
        Ok(inputs.map(|(name, tensor)| (format!("input.{name}"), tensor)).into())
    }

    /// Each layer's parent and number, in order.
    fn layers(&self) -> Vec<(&str, usize)> {
        let mut layers: Vec<_> = (self.0.keys())
            .filter_map(|name| {
                let (parent, rest) = name.strip_prefix(HOOKED)?.split_once(".layers.")?;
                Some((parent, rest.split_once('.')?.0.parse().ok()?))
            })
            .collect();
        layers.sort_unstable();
        layers.dedup();
        layers
    }

    /// `next_norm` adds the layer's last branch to the residual, where the layer leaves that to it.
    fn layer(&self, layer: &str, next_norm: &str) -> Result<Named> {
        let normed = self.hooked(&format!("{next_norm}.output.0"))?;
        // A norm that also quantises has scales there.
        let is_a_sum =
            |second: &Tensor| normed.as_ref().is_none_or(|normed| normed.shape() == second.shape());
        if let Some(sum) = self.hooked(&format!("{next_norm}.output.1"))?.filter(is_a_sum) {
            return Ok(vec![(layer.to_owned(), sum)]);
        }
        let output = |suffix: &str| self.hooked(&format!("{layer}.{suffix}"));
        Ok(match (output("output")?, output("output.0")?.zip(output("output.1")?)) {
            (_, Some((branch, residual))) => {
                vec![(layer.to_owned(), branch), (format!("{layer}:1"), residual)]
            }
            (Some(whole), _) if output("mlp.output")?.is_some_and(|branch| branch != whole) => {
                vec![(layer.to_owned(), whole)]
            }
            _ => Vec::new(),
        })
    }

    fn outputs(&self) -> Result<Named> {
        let (layers, mut named) = (self.layers(), Vec::new());
        for &(parent, number) in &layers {
            let (layer, next) = (format!("{parent}.layers.{number}"), number.saturating_add(1));
            if layers.contains(&(parent, next)) {
                named.extend(self.layer(&layer, &format!("{parent}.layers.{next}.input_layernorm"))?);
                continue;
            }
            // A filter may have left the later layers out, and the last norm is then not this layer's.
            let norm = format!("{parent}.norm");
            let given = self.hooked(&format!("{norm}.inputs.0"))?;
            let own = self.hooked(&format!("{layer}.output"))?.or(self.hooked(&format!("{layer}.output.0"))?);
            // Each rank has only its share of the branch, so with several the two differ.
            let is_last = given == own || self.files("positions").count() > 1;
            named.extend(self.layer(&layer, if is_last { &norm } else { "" })?);
        }
        let logits = self.hooked(LOGITS)?.or(self.hooked(&format!("logits_processor.{LOGITS}"))?);
        named.extend(logits.map(|logits| ("output.logits".to_owned(), logits)));
        Ok(named)
    }
}

fn steps(folder: &Path, files: &[String]) -> Result<BTreeMap<usize, Step>> {
    let mut steps = BTreeMap::<usize, Step>::new();
    for (file, Tags { step, rank, index, name }) in files.iter().filter_map(|file| Some((file, tags(file)?)))
    {
        let ranks = steps.entry(step).or_default().0.entry(name.to_owned()).or_default();
        if ranks.get(&rank).is_none_or(|(latest, _)| *latest < index) {
            ranks.insert(rank, (index, folder.join(file)));
        }
    }
    if let Some((before, _)) =
        steps.keys().zip(steps.keys().skip(1)).find(|(before, after)| *after - *before > 1)
    {
        refuse!(
            "SGLang dumped nothing in step {}. A CUDA graph calls no hooks, so start it with --disable-cuda-graph.",
            before + 1
        );
    }
    Ok(steps)
}

/// The tensors, with notes on them. `None` if SGLang did not write the folder.
pub fn read(folder: &Path) -> Result<Option<(Named, Vec<String>)>> {
    let files = if folder.is_dir() { folders::entry_names(folder)? } else { Vec::new() };
    let steps = steps(folder, &files).map_err(|error| error.about(folder.display()))?;
    let Some(first) = steps.keys().next() else { return Ok(None) };
    let (mut tensors, mut requests) = (Vec::new(), HashMap::new());
    for (place, (number, step)) in steps.iter().enumerate() {
        let own = step.inputs(&mut requests).and_then(|inputs| Ok([inputs, step.outputs()?].concat()));
        let own = own.map_err(|error| error.about(format_args!("{}, step {number}", folder.display())))?;
        let prefix = if place == 0 { String::new() } else { format!("step.{place}.") };
        tensors.extend(own.into_iter().map(|(name, tensor)| (format!("{prefix}{name}"), tensor)));
        check_count(tensors.len())?;
    }
    if tensors.iter().all(|(name, _)| name.contains("input.")) {
        refuse!(
            "{} has no layer's output and no logits. Dump with DUMPER_NON_INTRUSIVE_MODE=all.",
            folder.display()
        );
    }
    let mut names: Vec<_> = requests.into_iter().map(|(name, number)| (number, name)).collect();
    names.sort_unstable();
    let names: Vec<String> = names.into_iter().map(|(number, name)| format!("{number} is {name}")).collect();
    let note = format!(
        "{} is SGLang's dump, from its step {first} on. Its layers' outputs and its logits are judged, and not the \
         tensors within a layer. Of its requests, {}",
        folder.display(),
        names.join(", ")
    );
    Ok(Some((tensors, vec![note])))
}
