//! Everything that is written from a run's events: terminal, JSON, HTML, JUnit, Markdown.

mod draft;
pub mod escape;
mod headline;
pub mod html;
pub mod junit;
pub mod markdown;
mod progress;
mod reporter;
mod stored;
pub mod terminal;

pub use draft::Draft;
pub use progress::{Progress, say, say_line, tell};
pub use reporter::{Reporter, abandon_open_reports, claim_folder, new_folder};
pub use stored::FILE;
