//! What a run tells its listeners. The judge prints nothing; writers only consume these.

use std::collections::BTreeMap;

use super::provenance::Provenance;
use super::{Answer, BelowFloor, Breach, CaseReport, Coverage, PictureLayout, RowLabels, StageReport};

/// A `case` is [`super::Plan::case`].
pub enum Event {
    /// What is being worked on just now.
    Activity(String),
    /// Shown at once, and not kept.
    Notice(String),
    /// Kept in the report.
    Note(String),
    /// Kept in the report, and also shown at once.
    Warning(String),
    Provenance(Provenance),
    /// A map under which a trace's tensors would fit the model. The first one stands.
    ProposedMap(String),
    /// For each case, what its dump calls the stages that a map has named anew.
    DumpNames(Vec<BTreeMap<String, String>>),
    /// Cases come in order. Their stages start as `not_run`.
    Planned(CaseReport),
    /// The stages of a decode step that has just begun.
    PlanGrew {
        case: usize,
        stages: Vec<StageReport>,
    },
    /// By the suffix of a request's stages.
    Layouts {
        case: usize,
        layouts: BTreeMap<String, PictureLayout>,
    },
    RowLabels {
        case: usize,
        row_labels: RowLabels,
    },
    Stage {
        case: usize,
        report: Box<StageReport>,
    },
    /// A stage that passed turns out, at the end of the run, to prove too little.
    Unjudged {
        case: usize,
        stage: super::StageId,
        reason: String,
    },
    Answer {
        case: usize,
        answer: Answer,
    },
    /// A second one for the same stage replaces the first.
    Breach(Box<Breach>),
    /// The latest breach, of the stage `from`, turns out to be a fault of the earlier stage `to`.
    BreachMoved {
        case: usize,
        from: super::StageId,
        to: super::StageId,
    },
    /// `reason` explains the stages that are still `not_run`.
    CaseEnded {
        case: usize,
        reason: Option<String>,
    },
    /// Adds to any earlier ones.
    BelowFloor(BelowFloor),
    /// Replaces any earlier one.
    Coverage(Coverage),
    /// Replaces any earlier one.
    Hunt(Box<super::Hunt>),
    /// Failed cases that the report ends with, unless a breach or another of these comes after them.
    Provisional(Vec<(CaseReport, Breach)>),
    /// For a port whose dtype only its tensors show.
    ComputesIn(crate::tensor::DType),
}

pub trait Events {
    fn send(&self, event: Event);
}
