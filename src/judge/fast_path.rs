//! `--fast` on an f32 trace: a first try against one f32 run of the reference, with no truth.
//!
//! The floor is then only the contract's least noise, which a measured floor is never below. So a
//! case that keeps well clear of the limits passes the full work too. Any other case gets that work.

use std::cell::RefCell;

use super::Settings;
use super::case::{CaseJudge, Ended};
use crate::error::Result;
use crate::plan::{Event, Events, Plan, Port, Reference};

/// Holds results back until it is known that they stand.
struct Held<'a> {
    listener: &'a dyn Events,
    events: RefCell<Vec<Event>>,
}

impl Events for Held<'_> {
    fn send(&self, event: Event) {
        match event {
            Event::Activity(_) => self.listener.send(event),
            result => self.events.borrow_mut().push(result),
        }
    }
}

/// `None` if the case needs the full work. Nothing of it has been reported then.
pub fn pass(
    plan: &Plan,
    port: &mut dyn Port,
    reference: &dyn Reference,
    settings: Settings<'_>,
) -> Result<Option<Ended>> {
    let Some(fast_path) = reference.by_fast_path(plan).filter(|_| !settings.keep_tensors) else {
        return Ok(None);
    };
    let held = Held { listener: settings.events, events: RefCell::default() };
    let quick = Settings { is_fast_path: true, folder: None, events: &held, ..settings };
    let ended = CaseJudge::new(plan, &*fast_path, quick, true)?.judge(port)?;
    if ended.is_in_doubt {
        return Ok(None);
    }
    held.events.into_inner().into_iter().for_each(|event| settings.events.send(event));
    settings.events.send(Event::Note(format!(
        "{}: --fast also left out the f64 truth. Errors are from one f32 run of the reference, against the least floor that the contract allows",
        plan.name
    )));
    Ok(Some(ended))
}
