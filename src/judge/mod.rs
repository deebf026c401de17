//! The judge knows tensors and the numeric contract, and no family.
//! It reads a system under test through [`crate::stage`], and a reference through [`Reference`].

mod assess;
mod case;
pub mod contract;
mod detail;
mod keeper;
pub mod metrics;
mod noise;
mod reference;
pub mod tokens;

pub use assess::{Assessment, Gate, assess};
pub use case::{CaseJudge, Judged, Settings};
pub use keeper::Keeper;
pub use noise::RowErrors;
pub use reference::{Expectations, Expected, Inquiry, Noise, Outline, Pair, Reference};
pub use tokens::argmax;
