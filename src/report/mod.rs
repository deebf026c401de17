//! Everything that is written from a run's events: terminal, JSON, HTML, JUnit, Markdown.

mod draft;
pub mod escape;
mod facts;
mod headline;
pub mod html;
mod hunt;
pub mod index;
pub mod junit;
pub mod markdown;
mod progress;
mod reporter;
mod stored;
pub mod terminal;
mod trim;

pub use draft::Draft;
pub use headline::counted;
pub use progress::{Progress, say, say_line, tell};
pub use reporter::{
    Reporter, Unfinished, abandon_open_reports, claim_folder, close_on_signal, lock, new_folder,
};
pub use stored::FILE;
