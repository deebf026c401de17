//! All that the two sides share: what a stage is, the plan of a case, the events of a run, and the
//! traits that a system under test and a reference answer to.

mod backdrop;
mod case;
pub mod context_length;
mod events;
mod inquiry;
mod known_breach;
mod naming;
mod pairing;
mod port;
pub mod provenance;
mod reference;
pub mod request;
mod results;
mod roundings;
mod stage;
mod standing;
pub mod weights;

pub use backdrop::*;
pub use case::*;
pub use events::*;
pub use inquiry::*;
pub use known_breach::*;
pub use naming::*;
pub use pairing::*;
pub use port::*;
pub use reference::*;
pub use results::*;
pub use roundings::*;
pub use stage::*;
pub use standing::*;
