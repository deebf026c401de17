//! The loop of a hunt: edges, then seeded inputs, until one fails or the budget is spent.

use std::collections::{HashMap, VecDeque};
use std::time::{Duration, Instant};

use super::dice::Dice;
use super::shrink::Shrinker;
use super::suspicion::Suspicion;
use super::trials::Trials;
use super::trigger::Trigger;
use super::{Attempt, Care, Failure, Input, Space, Subject, edges, random};
use crate::error::Result;
use crate::plan::{Event, Events, Hunt, Status};
use crate::report::counted;

/// Edges that cost more than this take turns with seeded inputs, so that a short hunt has some of both.
const CHEAP_EDGE: usize = 700;
/// An edge that the config names goes before others of its cost.
const CONFIG_DISCOUNT: usize = 3;
/// One input in so many is also run twice, and one in so many tested below the floor.
const REPEAT_EVERY: usize = 16;
const BELOW_FLOOR_EVERY: usize = 32;
const LEAST_SHRINKING: Duration = Duration::from_secs(180);

#[derive(Clone, Copy, Debug)]
pub struct Budget {
    pub seed: u64,
    pub seconds: Option<u32>,
    pub inputs: Option<usize>,
    pub below_floor: bool,
}

pub enum Ending {
    /// Nothing failed. These inputs stand for the hunt in its report: an ordinary one, and one that could
    /// not be judged, if there was any.
    Clean(Vec<(&'static str, Input)>),
    Found(Box<Failure>),
}

/// The inputs in their order, each with the edge that it is of.
struct Queue<'s> {
    space: &'s Space,
    seed: u64,
    edges: VecDeque<(usize, usize, Input)>,
    drawn: usize,
    /// The cost of seeded inputs that is owed for the dear edges so far.
    owed: usize,
}

impl<'s> Queue<'s> {
    fn new(space: &'s Space, seed: u64, planned: &[edges::Planned]) -> Self {
        let mut edges = Vec::new();
        for (at, one) in planned.iter().enumerate() {
            let discount = if one.edge.reason.is_some() { CONFIG_DISCOUNT } else { 1 };
            for input in one.inputs.iter().filter(|input| space.holds(input)) {
                let draw = Dice::of(&[seed, edges.len() as u64]).roll() as usize;
                edges.push((input.cost() / discount, at, input.redrawn(draw)));
            }
        }
        edges.sort_by_key(|(cost, ..)| *cost);
        Self { space, seed, edges: edges.into(), drawn: 0, owed: 0 }
    }

    fn next(&mut self) -> (Option<usize>, Input) {
        if self.owed == 0
            && let Some((cost, edge, input)) = self.edges.pop_front()
        {
            self.owed = if cost > CHEAP_EDGE { cost / 2 } else { 0 };
            return (Some(edge), input);
        }
        let input = random::input(self.space, self.seed, self.drawn);
        self.drawn += 1;
        self.owed = self.owed.saturating_sub(input.cost());
        (None, input)
    }
}

struct Search<'a> {
    subject: &'a mut dyn Subject,
    space: &'a Space,
    budget: Budget,
    events: &'a dyn Events,
    keep: &'a mut dyn FnMut(&Failure) -> Result<()>,
    hunt: Hunt,
    /// The requests since the port started.
    history: Vec<Input>,
    first_passed: Option<Input>,
}

impl Search<'_> {
    fn publish(&self) {
        self.events.send(Event::Hunt(Box::new(self.hunt.clone())));
    }

    fn remember(&mut self, input: &Input) {
        self.history.extend(input.earlier.iter().cloned());
        self.history.push(Input { earlier: Vec::new(), ..input.clone() });
    }

    /// An input that passes is now and then run again. Two answers that both pass are no failure.
    fn attempt(&mut self, input: &Input, care: Care, is_repeated: bool) -> Result<Attempt> {
        let first = self.subject.attempt(input, care)?;
        // Padding may hold anything.
        let Attempt::Passed(answer) = &first else { return Ok(first) };
        if !is_repeated || input.padding.iter().any(|&padding| padding > 0) {
            return Ok(first);
        }
        self.remember(input);
        let second = self.subject.attempt(input, Care { below_floor: false, ..care })?;
        if matches!(&second, Attempt::Passed(again) if again != answer) {
            self.hunt.is_deterministic = false;
        }
        Ok(second)
    }

    /// `None` if the failure is dismissed.
    fn follow(&mut self, input: &Input, first: Failure) -> Result<Option<Failure>> {
        let Self { subject, space, events, keep, hunt, history, first_passed, budget } = self;
        let seconds = Duration::from_secs(budget.seconds.unwrap_or(0).into());
        let mut trials = Trials {
            subject: &mut **subject,
            space,
            events: *events,
            symptom: first.symptom.clone(),
            care: Care { below_floor: first.is_below_floor, patience: 1.0 },
            is_isolated: false,
            runs: 1,
            chance: None,
            deadline: Instant::now() + LEAST_SHRINKING.max(seconds),
            is_out_of_time: false,
            known: HashMap::new(),
            last: (input.clone(), first.clone()),
        };
        // Nothing tells how long a port takes that has never answered.
        let has_never_answered = trials.is_dear() && hunt.inputs == 1;
        let examined = match has_never_answered {
            true => Some(Suspicion { input: input.clone(), has_two_answers: false, is_spoiled: false }),
            false => trials.examine(input, &first, history, first_passed.as_ref())?,
        };
        let Some(mut suspicion) = examined else { return Ok(None) };
        hunt.found = Some(input.to_string());
        hunt.is_deterministic &= !suspicion.has_two_answers;
        let mut keep = |input: &Input, failure: &Failure| {
            hunt.smallest = Some(input.to_string());
            events.send(Event::Hunt(Box::new(hunt.clone())));
            keep(failure)
        };
        keep(input, &first)?;
        if has_never_answered {
            hunt.trigger = Some(format!("hangs on the first input that was tried: {input}"));
            return Ok(Some(first));
        }
        let (smallest, failure) = match suspicion.is_spoiled {
            true => (input.clone(), first),
            false => narrow(&mut trials, &mut suspicion, &mut keep)?,
        };
        keep(&smallest, &failure)?;
        let (trigger, varied) = Trigger::new(&mut trials, &smallest).describe(&suspicion, &failure)?;
        (hunt.trigger, hunt.varied) = (Some(trigger), varied);
        hunt.is_deterministic &= !suspicion.has_two_answers;
        Ok(Some(failure))
    }

    fn run(&mut self) -> Result<Ending> {
        let (space, budget, planned) = (self.space, self.budget, edges::all(self.space));
        let mut left: Vec<usize> = planned.iter().map(|one| one.inputs.len()).collect();
        self.hunt.edges = planned.iter().map(|one| one.edge.clone()).collect();
        let (mut queue, ordinary) = (Queue::new(space, budget.seed, &planned), edges::ordinary(space));
        let mut shown = vec![Input { seed: budget.seed, ..ordinary }];
        let (mut start, mut port_before) = (Instant::now(), 0.0);
        for index in 0.. {
            let is_late = budget.seconds.is_some_and(|seconds| self.hunt.seconds >= seconds.into());
            if index > 0 && (is_late || budget.inputs.is_some_and(|most| index >= most)) {
                break;
            }
            let (edge, mut input) = if index == 0 { (None, shown[0].clone()) } else { queue.next() };
            let reached = self.hunt.edges.iter().filter(|edge| edge.status == Status::Pass).count();
            let so_far = format!("{}, {reached} of {} edges", counted(self.hunt.inputs, "input"), left.len());
            self.events.send(Event::Activity(format!("hunting: {so_far}; now {input}")));
            let care =
                Care { below_floor: budget.below_floor && index % BELOW_FLOOR_EVERY == 0, patience: 1.0 };
            let mut attempt = self.attempt(&input, care, index % REPEAT_EVERY == 0)?;
            if matches!(attempt, Attempt::Unjudged) {
                self.remember(&input);
                input = input.redrawn(0);
                attempt = self.subject.attempt(&input, care)?;
            }
            // The first input pays for whatever either side loads late.
            if index == 0 {
                (start, port_before) = (Instant::now(), self.subject.seconds_in_port().unwrap_or(0.0));
            }
            self.hunt.seconds_in_port = self.subject.seconds_in_port().map(|seconds| seconds - port_before);
            self.hunt.seconds = start.elapsed().as_secs_f64();
            match attempt {
                Attempt::Passed(_) => {
                    self.hunt.inputs += 1;
                    self.hunt.calls += input.chunks.len() + input.decode;
                    self.hunt.tokens += input.padding.len() * (input.width() + input.decode);
                    self.first_passed.get_or_insert_with(|| input.clone());
                    edge.inspect(|&edge| left[edge] -= 1);
                    if let Some(edge) = edge.filter(|&edge| left[edge] == 0) {
                        self.hunt.edges[edge].status = Status::Pass;
                    }
                }
                Attempt::Failed(failure) => {
                    self.hunt.inputs += 1;
                    if let Some(failure) = self.follow(&input, *failure)? {
                        edge.inspect(|&edge| self.hunt.edges[edge].status = Status::Fail);
                        self.publish();
                        return Ok(Ending::Found(Box::new(failure)));
                    }
                    self.hunt.dismissed += 1;
                    self.subject.restart()?;
                    self.history.clear();
                    if index == 0 {
                        shown[0] = input.redrawn(0);
                    }
                    continue;
                }
                Attempt::Unjudged => {
                    self.hunt.skipped += 1;
                    shown.extend((shown.len() == 1).then(|| input.clone()));
                }
                Attempt::Invalid => {
                    self.hunt.skipped += 1;
                    continue;
                }
            }
            self.remember(&input);
            self.publish();
        }
        self.publish();
        Ok(Ending::Clean(["ordinary", "unjudged"].into_iter().zip(shown).collect()))
    }
}

/// The smallest input that makes a new port fail.
fn narrow(
    trials: &mut Trials<'_>,
    suspicion: &mut Suspicion,
    keep: &mut dyn FnMut(&Input, &Failure) -> Result<()>,
) -> Result<(Input, Failure)> {
    loop {
        let care = trials.care;
        let smallest = Shrinker { trials, smallest: suspicion.input.clone(), keep }.run()?;
        let failure = trials.fails_in_a_new_port(&smallest)?;
        trials.care = care;
        match failure {
            Some(failure) => return Ok((smallest, failure)),
            None if trials.is_isolated || trials.runs > 1 || trials.is_out_of_time => {
                suspicion.has_two_answers = true;
                return Ok(trials.last.clone());
            }
            // The trials have fed on each other.
            None => (trials.is_isolated, trials.known) = (true, HashMap::new()),
        }
    }
}

/// `keep` is given each failure that is the smallest so far.
pub fn hunt(
    subject: &mut dyn Subject,
    space: &Space,
    budget: Budget,
    events: &dyn Events,
    keep: &mut dyn FnMut(&Failure) -> Result<()>,
) -> Result<Ending> {
    let hunt = Hunt { seed: budget.seed, is_deterministic: true, ..Hunt::default() };
    Search { subject, space, budget, events, keep, hunt, history: Vec::new(), first_passed: None }.run()
}
