//! What a run tells its listeners. The judge prints nothing; writers only consume these.

use serde_json::Value;

use super::{Answer, Breach, CaseReport, Report, StageReport, Status, Verdict};

pub enum Event {
    /// What is being worked on just now.
    Activity(String),
    Note(String),
    Provenance(&'static str, Value),
    Coverage {
        coarse: bool,
        uncovered: Vec<String>,
    },
    /// Its stages start as `not_run`, so that one that never arrives cannot count as passed.
    Planned(CaseReport),
    Stage {
        case: String,
        report: Box<StageReport>,
    },
    Answer {
        case: String,
        answer: Answer,
    },
    /// A second one for the same stage replaces the first.
    Breach(Box<Breach>),
    /// `reason` explains the stages that are still `not_run`.
    CaseEnded {
        case: String,
        reason: Option<String>,
    },
}

pub trait Events {
    fn send(&self, event: Event);
}

impl CaseReport {
    pub fn planned(name: &str, stages: impl IntoIterator<Item = String>) -> Self {
        Self {
            name: name.to_owned(),
            stages: stages.into_iter().map(|stage| StageReport::not_run(&stage)).collect(),
            ..Self::default()
        }
    }

    /// Stages arrive in order within a request, so the search starts from the last one.
    fn place(&mut self, report: StageReport, last: &mut usize) {
        let from = |start: usize, name: &str| {
            (start..self.stages.len()).chain(0..start).find(|&at| self.stages[at].name == name)
        };
        let start = (*last).min(self.stages.len());
        if let Some(at) = from(start, &report.name) {
            (self.stages[at], *last) = (report, at);
            return;
        }
        // Decode steps cannot be planned, since an end token may come at any one.
        let tokens = format!("tokens{}", report.name.find('@').map_or("", |at| &report.name[at..]));
        *last = from(start, &tokens).unwrap_or(self.stages.len());
        self.stages.insert(*last, report);
    }

    fn explain_the_rest(&mut self, reason: &str) {
        for stage in self.stages.iter_mut().filter(|stage| stage.status == Status::NotRun) {
            stage.reason.get_or_insert_with(|| reason.to_owned());
        }
    }
}

/// A report that is still being filled.
#[derive(Default)]
pub struct Draft {
    pub report: Report,
    last_placed: usize,
}

impl Draft {
    pub fn new(report: Report) -> Self {
        Self { report, last_placed: 0 }
    }

    pub fn apply(&mut self, event: Event) {
        let report = &mut self.report;
        fn case<'r>(report: &'r mut Report, name: &str) -> &'r mut CaseReport {
            report.cases.iter_mut().find(|case| case.name == name).expect("a case is planned before it runs")
        }
        match event {
            Event::Activity(_) => {}
            Event::Note(note) => report.notes.push(note),
            Event::Provenance(key, value) => drop(report.provenance.insert(key.to_owned(), value)),
            Event::Coverage { coarse, uncovered } => (report.coarse, report.uncovered) = (coarse, uncovered),
            Event::Planned(planned) => report.cases.push(planned),
            Event::Stage { case: name, report: stage } => {
                case(report, &name).place(*stage, &mut self.last_placed)
            }
            Event::Answer { case: name, answer } => {
                let case = case(report, &name);
                if case.answers.is_empty() {
                    case.tokens = answer.steps.iter().map(|step| step.token).collect();
                }
                case.answers.push(answer);
            }
            Event::Breach(breach) => {
                let is_same = |other: &&mut Breach| other.case == breach.case && other.stage == breach.stage;
                let is_first = report.first_breach.is_none();
                match report.first_breach.iter_mut().chain(report.later_breaches.last_mut()).find(is_same) {
                    Some(known) => *known = *breach,
                    None if is_first => report.first_breach = Some(*breach),
                    None => report.later_breaches.push(*breach),
                }
            }
            Event::CaseEnded { case: name, reason } => {
                case(report, &name).explain_the_rest(reason.as_deref().unwrap_or("the port never gave it"))
            }
        }
    }

    /// A pass needs a run that ended by itself, with every planned stage compared.
    pub fn conclude(&mut self, error: Option<String>, interrupted: bool) {
        let report = &mut self.report;
        let stopped = report
            .first_breach
            .as_ref()
            .map(|breach| format!("the run stopped at {} of case {}", breach.stage, breach.case));
        let reason =
            stopped.filter(|_| error.is_none()).unwrap_or_else(|| "the run ended before it".to_owned());
        report.cases.iter_mut().for_each(|case| case.explain_the_rest(&reason));
        report.verdict =
            match (report.count(Status::Pass), report.count(Status::Fail), report.count(Status::NotRun)) {
                _ if interrupted => Verdict::Incomplete,
                (_, 1.., _) => Verdict::Fail,
                (1.., 0, 0) if error.is_none() => Verdict::Pass,
                _ => Verdict::Incomplete,
            };
        report.error = error;
    }
}
