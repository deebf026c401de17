//! A built-in family's model and cases, read and checked before anything native runs.

use std::collections::BTreeSet;

use super::faults::Fault;
use super::fixture::cases;
use super::vision::Geometry;
use super::{Model, Prepared, SpecOptions};
use crate::checkpoint::Checkpoint;
use crate::error::Result;
use crate::plan::provenance::{Inputs, Provenance};
use crate::plan::{Case, CaseRequest, Event, Events, Naming, PictureLayout, RowLabels};
use crate::ports::{FamilyCases, Heading, Job};
use crate::tensor::DType;

pub struct FamilyJob {
    pub checkpoint: Checkpoint,
    pub model: Model,
    pub max_patches: Option<usize>,
    pub cases: Vec<Case>,
    /// For each case, its requests.
    pub prepared: Vec<Vec<Prepared>>,
}

impl FamilyJob {
    pub fn read(job: &Job<'_>, fault: Option<&Fault>, is_wanted: impl Fn(&Case) -> bool) -> Result<Self> {
        // Before a hub model is fetched.
        job.request
            .iter()
            .flat_map(|request| request.files())
            .try_for_each(|file| super::media::decode::header(file, true).map(drop))?;
        let (checkpoint, max_patches) = ((job.open_checkpoint)()?, job.max_patches);
        let mut model =
            Model::read(&checkpoint, job.dtype.unwrap_or(DType::F32), SpecOptions { max_patches })?;
        let mut cases = cases::chosen(&model.spec, job.request.clone(), job.max_new_tokens, job.cases)?;
        cases.retain(is_wanted);
        fault.map(|fault| fault.inject(&mut model, &checkpoint)).transpose()?;
        let prepare = |case: &Case| case.requests.iter().map(|part| model.prepare(&part.request)).collect();
        let prepared = cases.iter().map(prepare).collect::<Result<_>>()?;
        Ok(Self { checkpoint, model, max_patches, cases, prepared })
    }
}

impl FamilyCases for FamilyJob {
    fn checkpoint(&self) -> &Checkpoint {
        &self.checkpoint
    }

    fn cases(&self) -> &[Case] {
        &self.cases
    }

    fn end_tokens(&self) -> &[u32] {
        &self.model.prompter.end_tokens
    }

    fn heading(&self, variant: &str, runtime: &str) -> Heading {
        let (family, dtype) = (self.model.family.name, self.model.dtype);
        let subject = format!("the {family} port{variant} in {dtype} on {runtime}");
        Heading { family: family.into(), dtype, subject, short_name: family.into() }
    }

    fn naming(&self) -> Naming<'_> {
        Naming::Family(self.model.asking(&self.cases, self.max_patches))
    }

    fn describe_inputs(&self, events: &dyn Events) {
        events.send(Event::Provenance(Provenance::Inputs(Inputs::Cases(Case::hashes(&self.cases)))));
        let notes: BTreeSet<&String> =
            self.prepared.iter().flatten().flat_map(|prepared| &prepared.notes).collect();
        notes.into_iter().for_each(|note| events.send(Event::Warning(note.clone())));
    }

    fn describe_layouts(&self, case: usize, events: &dyn Events) {
        let layout = |(request, (part, prepared)): (usize, (&CaseRequest, &Prepared))| {
            let (vision, plan) = self.model.spec.vision.as_ref().zip(prepared.plan.as_ref())?;
            let video = part.request.video.as_ref().and(vision.video.as_ref());
            let packed = match &vision.tower.geometry {
                Geometry::Packed(packed) => Some(packed),
                Geometry::Tiles(_) => None,
            };
            let layout = PictureLayout {
                request,
                grids: plan.grids.iter().map(|grid| [grid.frames, grid.height, grid.width]).collect(),
                frames_per_patch: video.map_or(1, |video| video.frames_per_patch),
                merge: packed.map(|packed| packed.merge),
                window: packed.and_then(|packed| Some(packed.window? * packed.merge)),
                window_index: packed.map(|_| plan.window_index.clone()),
            };
            Some((part.suffix(), layout))
        };
        let requests = self.cases[case].requests.iter().zip(&self.prepared[case]).enumerate();
        events.send(Event::Layouts { case, layouts: requests.filter_map(layout).collect() });

        let prompter = &self.model.prompter;
        // A special token decodes to nothing, and is shown as the vocabulary has it.
        let spell = |&id: &u32| match prompter.decode(&[id]) {
            text if text.is_empty() => prompter.token_text(id).unwrap_or_default(),
            text => text,
        };
        for (request, prepared) in self.prepared[case].iter().enumerate() {
            if prepared.ids.len() <= RowLabels::MOST_TOKENS {
                let tokens = vec![prepared.ids.iter().map(spell).collect()];
                events.send(Event::RowLabels {
                    case,
                    row_labels: RowLabels { request, tokens, pictures: None },
                });
            }
        }
    }
}
