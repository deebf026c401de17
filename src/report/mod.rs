//! A run's events, and everything that is written from them: terminal, JSON, HTML, JUnit, Markdown.

pub mod escape;
mod events;
pub mod html;
pub mod junit;
pub mod markdown;
mod model;
mod progress;
mod reporter;
pub mod terminal;

#[cfg(test)]
pub use events::Draft;
pub use events::{Event, Events};
pub use model::*;
pub use progress::{Progress, say, tell};
pub use reporter::{Reporter, abandon_open_reports, claim_folder, new_folder};
