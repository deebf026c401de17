//! All that the two sides share: what a stage is, the plan of a case, the events of a run, and the
//! traits that a system under test and a reference answer to.

mod case;
pub mod context_length;
mod events;
mod gate_result;
mod hunt;
mod inquiry;
mod known_breach;
mod naming;
mod pairing;
mod part;
mod place;
mod port;
pub mod provenance;
mod reference;
pub mod request;
mod results;
mod roundings;
mod row_labels;
pub mod served;
mod stage;
pub mod weights;

pub use case::*;
pub use events::*;
pub use gate_result::*;
pub use hunt::*;
pub use inquiry::*;
pub use known_breach::*;
pub use naming::*;
pub use pairing::*;
pub use part::*;
pub use place::*;
pub use port::*;
pub use reference::*;
pub use results::*;
pub use roundings::*;
pub use row_labels::*;
pub use stage::*;
