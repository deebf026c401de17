//! Owns a run's report folder. From its first moment the folder holds a valid, `incomplete` report.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::Instant;

use super::stored::SCHEMA;
use super::{Draft, FILE, Progress, escape, html, junit, markdown, say, tell, terminal};
use crate::error::{Error, Result, refuse};
use crate::files::{self, folders, text::file_name_for};
use crate::plan::provenance::Provenance;
use crate::plan::{Event, Events, Report, Status, Verdict};

const PAGES: [&str; 3] = ["report.html", "junit.xml", "summary.md"];

struct Open {
    draft: Draft,
    folder: PathBuf,
    /// When the last stage was judged, or the run began.
    lap: Instant,
    is_closed: bool,
}

/// Files that must say so if a signal ends the process before they are complete.
pub trait Unfinished: Send {
    fn abandon(&mut self);
}

static OPEN: Mutex<Vec<Weak<Mutex<dyn Unfinished>>>> = Mutex::new(Vec::new());

pub fn close_on_signal(files: &Arc<Mutex<impl Unfinished + 'static>>) {
    let mut open = lock(&OPEN);
    open.retain(|earlier| earlier.strong_count() > 0);
    open.push(Arc::<Mutex<_>>::downgrade(files) as _);
}

pub fn lock<T: ?Sized>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub struct Reporter {
    open: Arc<Mutex<Open>>,
    pub folder: PathBuf,
    progress: Progress,
    /// A gate or a selftest prints its own summary.
    is_quiet: bool,
}

/// A name under `reports/` that no other run has.
pub fn new_folder(subject: &str) -> PathBuf {
    let time = jiff::Zoned::now().strftime("%Y%m%d-%H%M%S");
    Path::new("reports").join(format!("{time}-{}-{}", file_name_for(subject), std::process::id()))
}

/// Takes an empty folder and runs `occupy` in it. Of two runs that try at once, one is refused.
pub fn claim_folder(folder: &Path, occupy: impl FnOnce() -> Result<()>) -> Result<()> {
    folders::refuse_occupied(folder)?;
    fs::create_dir_all(folder).map_err(|cause| Error::writing(folder, cause))?;
    let handle = fs::File::open(folder).map_err(|cause| Error::writing(folder, cause))?;
    if matches!(handle.try_lock(), Err(fs::TryLockError::WouldBlock)) {
        refuse!("another run has just taken {}. Name a new folder.", folder.display());
    }
    folders::refuse_occupied(folder)?;
    occupy()
}

impl Open {
    /// `report.json` goes last: it says `pass` only once all the rest is on disk.
    fn write_whole(&self) -> Result<()> {
        let report = &self.draft.report;
        let pages = [html::page(report), junit::of_run(report), markdown::summary(report)];
        PAGES.iter().zip(pages).try_for_each(|(file, page)| files::write(&self.folder.join(file), page))?;
        files::write_json(&self.folder.join(FILE), report)
    }

    /// On a full disk it gives up the tensors, then the pages, then the drawings, and never a breach.
    fn write(&mut self) -> Result<()> {
        self.draft.report.store_seconds();
        let mut written = self.write_whole();
        let has_breach = self.draft.report.first_breach.is_some();
        if written.is_err() && has_breach && fs::remove_dir_all(self.folder.join("tensors")).is_ok() {
            self.draft.report.notes.push("the tensors were removed to make room for this report".into());
            written = self.write_whole();
        }
        if written.is_err() {
            self.remove(&PAGES);
            let (report, path) = (&mut self.draft.report, self.folder.join(FILE));
            if report.verdict != Verdict::Pass && files::write_json(&path, report).is_err() {
                report
                    .cases
                    .iter_mut()
                    .flat_map(|case| &mut case.stages)
                    .for_each(|stage| stage.detail = None);
                let _ = files::write_json(&path, report);
            }
        }
        written
    }

    fn remove(&self, files: &[&str]) {
        files.iter().for_each(|file| drop(fs::remove_file(self.folder.join(file))));
    }
}

impl Unfinished for Open {
    fn abandon(&mut self) {
        if !std::mem::replace(&mut self.is_closed, true) {
            self.draft.close(Some("the run was interrupted.".into()));
            self.draft.report.interrupted = true;
            self.draft.report.mark_known();
            if self.write().is_ok() {
                tell(format!("\ninterrupted: an incomplete report is in {}", self.folder.display()));
            }
        }
    }
}

/// For the main thread, on a signal: it waits for no native call, only for a report being written.
/// A run is closed before the gate that holds it.
pub fn abandon_open_reports() {
    lock(&OPEN).iter().rev().filter_map(Weak::upgrade).for_each(|open| lock(&open).abandon());
}

impl Reporter {
    pub fn start(
        folder: PathBuf,
        header: Report,
        provenance: impl IntoIterator<Item = Provenance>,
        is_quiet: bool,
    ) -> Result<Self> {
        let report = Report {
            schema: SCHEMA,
            error: Some("the run has not ended, or it was killed.".into()),
            ..header
        };
        let title = format!("{}\n", escape::terminal(&report.title));
        let mut draft = Draft::new(report);
        provenance.into_iter().for_each(|fact| draft.apply(Event::Provenance(fact)));
        let open = Open { draft, folder: folder.clone(), lap: Instant::now(), is_closed: false };
        let open = Arc::new(Mutex::new(open));
        claim_folder(&folder, || lock(&open).write())?;
        close_on_signal(&open);
        if !is_quiet {
            say(title);
        }
        Ok(Self { open, folder, progress: Progress::start(), is_quiet })
    }

    /// Lets `conclude` give the verdict, and writes the final report. A run that was refused before
    /// it judged anything leaves no folder.
    pub fn finish(self, outcome: Result<()>, conclude: impl FnOnce(&mut Report)) -> Result<Report> {
        drop(self.progress);
        let mut open = lock(&self.open);
        if std::mem::replace(&mut open.is_closed, true) {
            return Ok(open.draft.report.clone());
        }
        if matches!(outcome, Err(Error::Input(_)))
            && open.draft.report.stages().all(|stage| stage.status == Status::NotRun)
        {
            open.remove(&[&PAGES[..], &[FILE]].concat());
            let _ = fs::remove_dir(&self.folder);
            return outcome.map(|()| Report::default());
        }
        open.draft.close(outcome.as_ref().err().map(Error::to_string));
        conclude(&mut open.draft.report);
        let written = open.write();
        let report = std::mem::take(&mut open.draft.report);
        drop(open);
        let ended = outcome.and(written);
        if !self.is_quiet && (ended.is_ok() || report.verdict == Verdict::Fail) {
            say(terminal::conclusion(&report, &self.folder));
        }
        ended.map(|()| report)
    }
}

impl Events for Reporter {
    fn send(&self, mut event: Event) {
        let ended = match &event {
            Event::Activity(activity) => return self.progress.show(activity),
            Event::Notice(notice) if !self.is_quiet => {
                return self.progress.aside(|| tell(escape::terminal(notice)));
            }
            Event::CaseEnded { case, .. } if !self.is_quiet => Some(*case),
            Event::Warning(warning) => {
                self.progress.aside(|| tell(format!("warning: {warning}")));
                None
            }
            _ => None,
        };
        let mut open = lock(&self.open);
        if open.is_closed {
            return;
        }
        if let Event::Stage { report, .. } = &mut event {
            report.seconds = std::mem::replace(&mut open.lap, Instant::now()).elapsed().as_secs_f64();
        }
        open.draft.apply(event);
        let table = ended.map(|case| terminal::case(&open.draft.report.cases[case]));
        // A full pipe must not keep a signal from closing the report.
        drop(open);
        if let Some(table) = table {
            self.progress.aside(|| say(table));
        }
    }
}
