//! Results go to stdout, and progress to stderr. Neither minds a closed pipe.

use std::io::{ErrorKind, IsTerminal, Write};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressStyle};

use super::escape;

/// Without a terminal, a line this often shows that long work is alive.
const LOG_INTERVAL: Duration = Duration::from_secs(10);

static OUTPUT_LOST: AtomicBool = AtomicBool::new(false);

/// Writes a result. `false` once nobody is reading any more.
pub fn say(text: impl AsRef<str>) -> bool {
    let mut out = std::io::stdout().lock();
    let written = out.write_all(text.as_ref().as_bytes()).and_then(|()| out.flush());
    OUTPUT_LOST.fetch_or(
        written.as_ref().is_err_and(|cause| cause.kind() != ErrorKind::BrokenPipe),
        Ordering::Relaxed,
    );
    written.is_ok()
}

/// Writes one line of a result, which may hold the user's own text.
pub fn say_line(line: String) {
    say(escape::terminal(&line) + "\n");
}

/// Writes a line for the person watching.
pub fn tell(line: impl AsRef<str>) {
    let _ = writeln!(std::io::stderr(), "{}", escape::terminal_lines(line.as_ref()));
}

pub struct Progress {
    spinner: Option<ProgressBar>,
    last_logged: Mutex<Instant>,
}

impl Progress {
    /// Whether a result could not be written for another reason than a closed pipe.
    pub fn output_was_lost() -> bool {
        OUTPUT_LOST.load(Ordering::Relaxed)
    }

    pub fn start() -> Self {
        let spinner = std::io::stderr().is_terminal().then(|| {
            let style = ProgressStyle::with_template("{spinner} {elapsed} {wide_msg}")
                .unwrap_or_else(|_| ProgressStyle::default_spinner());
            let spinner = ProgressBar::new_spinner().with_style(style);
            spinner.enable_steady_tick(Duration::from_millis(120));
            spinner
        });
        Self { spinner, last_logged: Mutex::new(Instant::now()) }
    }

    pub fn show(&self, activity: &str) {
        match (&self.spinner, self.last_logged.lock()) {
            (Some(spinner), _) => spinner.set_message(escape::terminal(activity)),
            (None, Ok(mut last)) if last.elapsed() >= LOG_INTERVAL => {
                *last = Instant::now();
                tell(format!("... {}", escape::terminal(activity)));
            }
            (None, _) => {}
        }
    }

    /// Prints without the spinner in the way.
    pub fn aside<T>(&self, print: impl FnOnce() -> T) -> T {
        match &self.spinner {
            Some(spinner) => spinner.suspend(print),
            None => print(),
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.spinner.iter().for_each(ProgressBar::finish_and_clear);
    }
}
