//! The reference: Hugging Face eager, in this process through PyO3. The Python half is `oracle_py/`.

mod endpoint;
mod interpreter;
mod live;

pub use interpreter::{Interpreter, Versions};
pub use live::{FamilyOracle, ModelOracle, Passes, TraceSetup};
