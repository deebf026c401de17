//! Owns a running gate's folder. From its first moment the folder holds a valid, `incomplete` gate.

use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use super::part::{self, NOT_ENDED, Part};
use super::review;
use crate::error::Result;
use crate::plan::{Outcome, Report};
use crate::report::index::{Group, Index, Row};
use crate::report::{self, Unfinished, lock, tell};

/// The files list every run, so writing them after each would cost the square of their number.
/// They are written once this many times their last writing has passed.
const REST_BETWEEN_WRITES: u32 = 50;

pub struct Ledger(Arc<Mutex<Open>>);

struct Open {
    folder: PathBuf,
    part: Part,
    index: Index,
    next_write: Instant,
    is_closed: bool,
}

impl Open {
    /// The row of the run that has not ended yet.
    fn current(&mut self) -> Option<&mut Row> {
        self.index.groups[0].rows.get_mut(self.part.runs.len())
    }

    fn write(&mut self) -> Result<()> {
        let start = Instant::now();
        self.part.verdict = self.index.outcome().verdict();
        self.index.write(&self.folder)?;
        self.part.write(&self.folder)?;
        self.next_write = start + start.elapsed() * REST_BETWEEN_WRITES;
        Ok(())
    }
}

impl Unfinished for Open {
    fn abandon(&mut self) {
        if std::mem::replace(&mut self.is_closed, true) {
            return;
        }
        if let Some(row) = self.current()
            && let Some(folder) = row.folder.take()
            && let Ok(report) = Report::read(&folder)
        {
            *row = Row::of(&row.name, review::outcome_of_stored(&report), &report, folder);
        }
        if self.write().is_ok() {
            tell(format!("interrupted: an incomplete gate is in {}", self.folder.display()));
        }
    }
}

impl Ledger {
    pub fn start(folder: PathBuf, part: Part) -> Result<Self> {
        let rows =
            part.share().map(|name| Row::without_report(name, Outcome::Incomplete, NOT_ENDED)).collect();
        let index =
            Index { groups: vec![Group { title: String::new(), rows, vanished: part.vanished.clone() }] };
        let mut open =
            Open { folder: folder.clone(), part, index, next_write: Instant::now(), is_closed: false };
        report::claim_folder(&folder, || open.write())?;
        open.next_write = Instant::now();
        let open = Arc::new(Mutex::new(open));
        report::close_on_signal(&open);
        Ok(Self(open))
    }

    /// Gives the folder of the next run, and links it in case the gate is killed there.
    pub fn begin_run(&self, name: &str) -> Result<PathBuf> {
        let mut open = lock(&self.0);
        let folder = part::run_folder(&open.folder, name);
        if let Some(row) = open.current() {
            row.folder = Some(folder.clone());
        }
        if !open.is_closed && Instant::now() >= open.next_write {
            open.write()?;
        }
        Ok(folder)
    }

    pub fn end_run(&self, ended: Row) {
        let mut open = lock(&self.0);
        let record = (&ended).into();
        if let Some(row) = open.current() {
            *row = ended;
        }
        open.part.runs.push(record);
    }

    pub fn finish(self) -> Result<Index> {
        let mut open = lock(&self.0);
        if !std::mem::replace(&mut open.is_closed, true) {
            open.write()?;
        }
        Ok(Index { groups: std::mem::take(&mut open.index.groups) })
    }
}
