//! Leaves out of a large report's page the least that lets it fit, starting with what matters least.

use serde::Serialize;
use serde_json::{Value, json};

use super::html::embedded;
use crate::plan::{Report, StageReport, Status};

/// What a stage's line in the list, the chart and the grids needs.
const IN_A_LINE: [&str; 7] = ["name", "id", "status", "known", "deciding", "reason", "baseline"];
/// Room for the count of what was left out.
const NOTICE_BYTES: usize = 100;

/// In the order of leaving out.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Worth {
    DrawingInSoundCase,
    DrawingBesideBreach,
    FiguresOfLaterStep,
    FiguresOfPass,
    PictureInSoundCase,
    DrawingOfBreach,
    FiguresOfBreach,
    LineOfLaterStep,
    PictureBesideBreach,
    LineOfPass,
    LineOfBreach,
}

#[derive(Clone, Copy)]
enum Piece {
    Drawing { stage: usize },
    Figures { stage: usize },
    Line { stage: usize },
    OfCase { key: &'static str },
}

struct Candidate {
    worth: Worth,
    /// Among equals, the lowest goes first.
    rank: f64,
    case: usize,
    piece: Piece,
}

#[derive(Default, Serialize)]
struct LeftOut {
    drawings: usize,
    figures: usize,
    stages: usize,
}

fn pieces_of(stage: &StageReport, at: usize, case_is_sound: bool) -> [(Piece, Worth); 3] {
    use Worth::*;
    let is_picture = stage.detail.as_ref().is_some_and(|detail| detail.pictures.is_some());
    let drawing = match (stage.status, is_picture, case_is_sound) {
        (Status::Fail, ..) => DrawingOfBreach,
        (_, true, true) => PictureInSoundCase,
        (_, true, false) => PictureBesideBreach,
        (_, false, true) => DrawingInSoundCase,
        (_, false, false) => DrawingBesideBreach,
    };
    let (figures, line) = match stage.status {
        Status::Fail => (FiguresOfBreach, LineOfBreach),
        Status::Pass if stage.id.step > 0 => (FiguresOfLaterStep, LineOfLaterStep),
        Status::Pass | Status::NotRun => (FiguresOfPass, LineOfPass),
    };
    [
        (Piece::Drawing { stage: at }, drawing),
        (Piece::Figures { stage: at }, figures),
        (Piece::Line { stage: at }, line),
    ]
}

/// Everything but the leading breach.
fn candidates(report: &Report) -> Vec<Candidate> {
    let leading = report.breached().first().map(|breached| breached.stage);
    let mut found = Vec::new();
    for (index, case) in report.cases.iter().enumerate() {
        let is_sound = case.stages.iter().all(|stage| stage.status != Status::Fail);
        let worth = if is_sound { Worth::PictureInSoundCase } else { Worth::PictureBesideBreach };
        for key in ["backdrops", "layouts", "answers"] {
            found.push(Candidate { worth, rank: f64::INFINITY, case: index, piece: Piece::OfCase { key } });
        }
        for (at, stage) in case.stages.iter().enumerate() {
            if leading.is_some_and(|leading| std::ptr::eq(leading, stage)) {
                continue;
            }
            // What is near a limit stays longest, and so does an early breach.
            let share = stage.deciding().map_or(0.0, |deciding| deciding.share.0);
            let rank = if stage.status == Status::Pass { share } else { -(found.len() as f64) };
            let pieces = pieces_of(stage, at, is_sound);
            found.extend(pieces.map(|(piece, worth)| Candidate { worth, rank, case: index, piece }));
        }
    }
    found.sort_by(|a, b| a.worth.cmp(&b.worth).then(a.rank.total_cmp(&b.rank)));
    found
}

/// Gives the bytes that this saves.
fn remove_fields(object: &mut Value, is_removed: impl Fn(&str) -> bool) -> usize {
    let mut saved = 0;
    if let Some(fields) = object.as_object_mut() {
        fields.retain(|key, field| {
            saved += if is_removed(key) { format!("\"{key}\":,").len() + embedded(field).len() } else { 0 };
            !is_removed(key)
        });
    }
    saved
}

pub fn fit(data: &mut Value, report: &Report, bytes: usize) {
    let mut size = embedded(data).len() + NOTICE_BYTES;
    if size <= bytes {
        return;
    }
    let mut left_out = LeftOut::default();
    for Candidate { case, piece, .. } in candidates(report) {
        let case = &mut data["report"]["cases"][case];
        let (saved, count) = match piece {
            Piece::OfCase { key } => (remove_fields(case, |other| other == key), &mut left_out.drawings),
            Piece::Drawing { stage } => {
                (remove_fields(&mut case["stages"][stage], |key| key == "detail"), &mut left_out.drawings)
            }
            Piece::Figures { stage } => {
                let is_figure = |key: &str| key != "detail" && !IN_A_LINE.contains(&key);
                (remove_fields(&mut case["stages"][stage], is_figure), &mut left_out.figures)
            }
            Piece::Line { stage } => (embedded(&case["stages"][stage].take()).len(), &mut left_out.stages),
        };
        *count += usize::from(saved > 0);
        size = size.saturating_sub(saved);
        if size <= bytes {
            break;
        }
    }
    for case in data["report"]["cases"].as_array_mut().into_iter().flatten() {
        if let Some(stages) = case["stages"].as_array_mut() {
            stages.retain(|stage| !stage.is_null());
        }
    }
    data["left_out"] = json!(left_out);
}
