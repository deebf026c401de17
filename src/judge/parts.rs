//! Reports the parts of a flat step's tensor as one stage, which has passed once all of them have.

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};

use crate::plan::{Breach, CaseReport, Event, Events, Part, Plan, StageId, StageReport, Status};

#[derive(Default)]
struct Whole {
    awaited: usize,
    worst: Option<Box<StageReport>>,
    has_failed: bool,
}

/// What the breaches that follow a stage's result are of.
#[derive(Clone, Copy, Default)]
enum Latest<'a> {
    #[default]
    Other,
    Part(&'a Part),
    /// A tensor has one breach, that of its first wrong part.
    PartOfAFailure,
}

pub struct Joined<'a> {
    listener: &'a dyn Events,
    /// Both by case.
    parts: HashMap<(usize, StageId), &'a Part>,
    wholes: RefCell<HashMap<(usize, StageId), Whole>>,
    latest: RefCell<Latest<'a>>,
}

fn whole_of(stage: &StageId, part: &Part) -> StageId {
    stage.holds.clone().in_step(part.step)
}

/// The greater, the worse.
fn standing(report: &StageReport) -> (bool, bool, f64) {
    let share = report.tightest().map_or(0.0, |tightest| (tightest.ratio.0 / tightest.limit).abs());
    (report.status == Status::Fail, report.status == Status::NotRun, share)
}

fn span(numbers: &[usize], noun: &str) -> String {
    match numbers {
        [first, .., last] if last.checked_sub(*first) == Some(numbers.len() - 1) => {
            format!("{noun}s {first} to {last}")
        }
        [first, .., last] => format!("{} {noun}s between {first} and {last}", numbers.len()),
        _ => format!("{noun} {}", numbers[0]),
    }
}

fn place(breach: &mut Breach, part: &Part) {
    let located = breach.flat_index.and_then(|index| part.locate(index));
    let position = located.map_or(part.positions[0], |(position, _)| position);
    (breach.request, breach.position) = (Some(part.request), Some(position));
    breach.message += &format!(" The first wrong row is request {}, position {position}.", part.request);
    if let Some((_, mut index)) = located {
        breach.flat_index = Some(index);
        breach.coordinates = part.shape.clone();
        for coordinate in breach.coordinates.iter_mut().rev() {
            (*coordinate, index) = (index % *coordinate, index / *coordinate);
        }
    }
    let (rows, positions) = (span(&part.rows, "row"), span(&part.positions, "position"));
    let counted = if part.rows.len() > 1 { " Other lines count rows from the first of these." } else { "" };
    let judged = format!("Request {} was judged alone, in {rows} of the tensor: {positions}.", part.request);
    breach.pattern.insert(0, judged + counted);
}

impl<'a> Joined<'a> {
    pub fn new(plans: &'a [Plan], listener: &'a dyn Events) -> Self {
        let (mut parts, mut wholes) = (HashMap::new(), HashMap::<_, Whole>::new());
        for plan in plans {
            for (stage, part) in plan.stages().filter_map(|stage| Some((&stage.id, stage.part.as_ref()?))) {
                parts.insert((plan.case, stage.clone()), part);
                wholes.entry((plan.case, whole_of(stage, part))).or_default().awaited += 1;
            }
        }
        Self { listener, parts, wholes: RefCell::new(wholes), latest: RefCell::default() }
    }

    fn reported_as(&self, case: usize, stage: StageId) -> StageId {
        self.parts.get(&(case, stage.clone())).map(|part| whole_of(&stage, part)).unwrap_or(stage)
    }

    pub fn planned(&self, plan: &Plan) -> CaseReport {
        let (mut report, mut listed) = (CaseReport::planned(plan), HashSet::new());
        report.stages.retain_mut(|stage| {
            stage.id = self.reported_as(plan.case, std::mem::take(&mut stage.id));
            listed.insert(stage.id.clone())
        });
        report
    }

    /// The whole tensor's result, if this part settles it.
    fn add(&self, case: usize, part: &'a Part, mut report: Box<StageReport>) -> Option<Box<StageReport>> {
        report.id = whole_of(&report.id, part);
        let mut wholes = self.wholes.borrow_mut();
        let whole = wholes.get_mut(&(case, report.id.clone()))?;
        self.latest.replace(if whole.has_failed { Latest::PartOfAFailure } else { Latest::Part(part) });
        if whole.has_failed {
            return None;
        }
        (whole.awaited, whole.has_failed) = (whole.awaited - 1, report.status == Status::Fail);
        if whole.worst.as_deref().is_none_or(|worst| standing(&report) > standing(worst)) {
            whole.worst = Some(report);
        }
        whole.worst.take_if(|_| whole.has_failed || whole.awaited == 0)
    }
}

impl Events for Joined<'_> {
    fn send(&self, event: Event) {
        let joined = match event {
            Event::Stage { case, report } => {
                self.latest.take();
                let settled = match self.parts.get(&(case, report.id.clone())).copied() {
                    Some(part) => self.add(case, part, report),
                    None => Some(report),
                };
                settled.map(|report| Event::Stage { case, report })
            }
            Event::Unjudged { case, stage, reason } => {
                Some(Event::Unjudged { case, stage: self.reported_as(case, stage), reason })
            }
            Event::Breach(mut breach) => match *self.latest.borrow() {
                Latest::Other => Some(Event::Breach(breach)),
                Latest::Part(part) => {
                    place(&mut breach, part);
                    Some(Event::Breach(breach))
                }
                Latest::PartOfAFailure => None,
            },
            other => Some(other),
        };
        joined.into_iter().for_each(|event| self.listener.send(event));
    }
}
