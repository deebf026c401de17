//! Hugging Face eager, in this process through PyO3. The Python half is `oracle_py/`.

mod cluster;
mod embedding;
mod endpoint;
mod family;
mod importer;
mod interpreter;
mod kept;
mod loaded;
mod lockstep;
mod messages;
mod model;
mod served;
mod traced;
mod variables;

pub use cluster::Cluster;
pub use family::FamilyOracle;
pub use interpreter::Interpreter;
pub use kept::KeptModel;
pub use messages::Passes;
pub use model::ModelOracle;
pub use served::{Demand, Replies, ServedCase, ServerOracle, WeightFormat};
pub use traced::TraceOracle;
