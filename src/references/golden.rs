//! Goldens: recorded f32 captures of the oracle, with their noise floors.
//!
//! Each stage is recorded from the golden's own previous stage, and at replay the port is fed the
//! same. So own error needs no oracle, and no CPU's rounding is baked in.

use std::borrow::Cow;
use std::collections::{BTreeMap, HashMap, VecDeque};
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use include_dir::{Dir, include_dir};
use serde::{Deserialize, Serialize};

use crate::checkpoint::Checkpoint;
use crate::error::{Error, Result, refuse};
use crate::files::digest::first_change;
use crate::files::{digest, text};
use crate::formats::safetensors;
use crate::host::python::Versions;
use crate::limits;
use crate::plan::request::Request;
use crate::plan::{
    Expectations, Expected, FamilyCases, Gaps, Noise, Plan, PlannedStage, Reference, RequestId, RequestPlan,
    StageId,
};
use crate::tensor::{DType, Storage, Tensor};

static BUILT_IN: Dir<'_> = include_dir!("$CARGO_MANIFEST_DIR/golden/captures");

pub const SCHEMA: u32 = 1;
pub const MANIFEST: &str = "manifest.json";
/// Follows a stage's name, for its baseline's squared error in each row and then its largest error.
pub const NOISE: &str = ":noise";
const RECORD_AGAIN: &str = "Restore the golden, or record it again with `parity golden record`.";

#[derive(Clone, Serialize, Deserialize)]
pub struct Manifest {
    pub schema: u32,
    /// Of all the other fields, so that an edit by hand is seen.
    pub sha256: String,
    pub family: String,
    pub origin: String,
    pub oracle: Versions,
    pub checkpoint: BTreeMap<String, String>,
    pub max_patches: Option<usize>,
    /// By the digest of the request.
    pub captures: BTreeMap<String, Capture>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Capture {
    pub file: String,
    pub sha256: String,
    pub max_new_tokens: usize,
    pub tokens: Vec<u32>,
    /// Each stage that has any, with the plans that it depends on, joined by spaces.
    pub depends: BTreeMap<String, String>,
}

pub struct Golden {
    pub manifest: Manifest,
    /// `None` for the built-in goldens.
    pub folder: Option<PathBuf>,
}

impl Manifest {
    pub fn digest(&self) -> String {
        digest::of(serde_json::to_vec(&Self { sha256: String::new(), ..self.clone() }).unwrap_or_default())
    }
}

pub fn is_finite(tensor: &Tensor) -> bool {
    !tensor.dtype().is_float() || tensor.to_f64().iter().all(|value| value.is_finite())
}

fn read_file(folder: Option<&Path>, family: &str, file: &str) -> Result<Cow<'static, [u8]>> {
    let Some(folder) = folder else {
        let missing = || {
            Error::Input(format!(
                "this build has no goldens for {family}. Record some with `parity golden record`."
            ))
        };
        return BUILT_IN
            .get_file(format!("{family}/{file}"))
            .map(|file| file.contents().into())
            .ok_or_else(missing);
    };
    text::read_bytes(&folder.join(text::file_name_for(file)), limits::UNPACKED_TENSOR_BYTES).map(Cow::Owned)
}

impl Golden {
    pub fn open(family: &str, folder: Option<&Path>) -> Result<Self> {
        let manifest: Manifest = match folder {
            Some(folder) => text::read_versioned(&folder.join(MANIFEST), SCHEMA)?,
            None => text::parse_json(&text::decode(&read_file(None, family, MANIFEST)?)?)?,
        };
        let golden = Self { manifest, folder: folder.map(Path::to_owned) };
        if golden.manifest.sha256 != golden.manifest.digest() {
            refuse!("{} does not match its own hash. {RECORD_AGAIN}", golden.place(MANIFEST));
        }
        if golden.manifest.family != family {
            refuse!(
                "{} is for {}, not {}. Name this model's goldens.",
                golden.place(MANIFEST),
                golden.manifest.family,
                family
            );
        }
        Ok(golden)
    }

    pub fn place(&self, file: &str) -> String {
        self.folder
            .as_ref()
            .map_or(format!("the built-in golden {}/{file}", self.manifest.family), |folder| {
                folder.join(file).display().to_string()
            })
    }

    pub fn check_checkpoint(&self, checkpoint: &Checkpoint, max_patches: Option<usize>) -> Result<()> {
        let other_cap =
            (max_patches != self.manifest.max_patches).then(|| ("--max-patches".to_owned(), "has changed"));
        match first_change(&self.manifest.checkpoint, &checkpoint.file_hashes()?).or(other_cap) {
            None => Ok(()),
            Some((file, change)) => refuse!(
                "{} was recorded on another checkpoint: {file} {change}. Record this one's with `parity golden record`, and name them with --golden-dir.",
                self.place(MANIFEST)
            ),
        }
    }

    pub fn capture(&self, request: &Request) -> Result<&Capture> {
        match self.manifest.captures.get(&request.digest()) {
            Some(capture) if capture.max_new_tokens >= request.max_new_tokens => Ok(capture),
            Some(capture) => refuse!(
                "the golden has {} new tokens. Lower --max-new-tokens, or record a longer one.",
                capture.max_new_tokens
            ),
            None => refuse!(
                "{} has no capture of these inputs. Record one with `parity golden record`.",
                self.place(MANIFEST)
            ),
        }
    }

    pub fn stages(&self, capture: &Capture) -> Result<VecDeque<Expected>> {
        let (packed, place) = (
            read_file(self.folder.as_deref(), &self.manifest.family, &capture.file)?,
            self.place(&capture.file),
        );
        if digest::of(&packed) != capture.sha256 {
            refuse!("{place} does not have the hash in its manifest. {RECORD_AGAIN}");
        }
        let mut bytes = Vec::new();
        let unpacked = flate2::read::GzDecoder::new(&packed[..])
            .take(limits::UNPACKED_TENSOR_BYTES)
            .read_to_end(&mut bytes);
        unpacked.map_err(|cause| Error::Input(format!("{place}: {cause}. {RECORD_AGAIN}")))?;
        let entries =
            safetensors::parse(&(Arc::new(bytes) as Storage)).map_err(|error| error.about(&place))?;
        let tensors =
            entries.into_iter().map(|(name, tensor)| Ok((name, tensor?))).collect::<Result<Vec<_>>>()?;
        // NaN judges nothing, and an infinite noise floor would pass anything.
        if let Some((name, _)) = tensors.iter().find(|(_, tensor)| !is_finite(tensor)) {
            refuse!(
                "{name} of {place} has NaN or an infinity, so it judges nothing. Check the checkpoint's weights, \
                 and record it again with `parity golden record --overwrite`."
            );
        }
        let noises: HashMap<&str, &Tensor> =
            tensors.iter().filter_map(|(name, tensor)| Some((name.strip_suffix(NOISE)?, tensor))).collect();

        let stage = |(name, truth): &(String, Tensor)| {
            let mut squared_row_errors =
                noises.get(name.as_str()).map(|noise| noise.to_f64()).unwrap_or_default();
            let max_absolute = squared_row_errors.pop().unwrap_or(0.0);
            let Some(stage) = StageId::from_stored_name(name) else {
                refuse!("{place} has the stage {name}, which this parity does not know. Upgrade parity.");
            };
            Ok(Expected {
                dtype: Some(DType::F32),
                ..Expected::new(stage, truth.clone(), Noise::Recorded { squared_row_errors, max_absolute })
            })
        };
        tensors.iter().filter(|(name, _)| !name.ends_with(NOISE)).map(stage).collect()
    }
}

/// Goldens as the reference of some cases.
pub struct GoldenReference<'c> {
    pub golden: Golden,
    pub asked: FamilyCases<'c>,
}

impl Reference for GoldenReference<'_> {
    fn plans(&self) -> Result<Vec<Plan>> {
        self.asked.plans(|request| {
            let capture = self.golden.capture(request)?;
            let planned = |id: StageId| {
                let names = capture.depends.get(&id.to_string()).map_or("", String::as_str);
                let depends = names.split(' ').filter_map(StageId::from_stored_name).collect();
                PlannedStage { depends, ..PlannedStage::alone(id) }
            };
            let stages = self.golden.stages(capture)?.into_iter().map(|expected| expected.stage);
            Ok(RequestPlan {
                stages: stages.filter(|stage| stage.step == 0).map(planned).collect(),
                gaps: Gaps { can_decode: true, ..Gaps::default() },
                ..RequestPlan::default()
            })
        })
    }

    fn open(&self, plan: &Plan, request: RequestId) -> Result<Box<dyn Expectations + '_>> {
        let capture = self.golden.capture(&self.asked.cases[plan.case].requests[request].request)?;
        Ok(Box::new(Replay {
            stages: self.golden.stages(capture)?,
            tokens: capture.tokens.iter().copied().collect(),
            current: None,
        }))
    }
}

struct Replay {
    stages: VecDeque<Expected>,
    tokens: VecDeque<u32>,
    current: Option<Tensor>,
}

impl Expectations for Replay {
    fn next(&mut self) -> Result<Option<Expected>> {
        let expected = self.stages.pop_front();
        self.current = expected.as_ref().map(|expected| expected.truth.clone());
        Ok(expected)
    }

    fn supply(&mut self, _: &Tensor) -> Result<Option<Tensor>> {
        Ok(self.current.take())
    }

    fn token(&mut self, token: u32) -> Result<u32> {
        Ok(self.tokens.pop_front().unwrap_or(token))
    }
}
