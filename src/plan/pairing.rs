//! Which of the model's tensors each of a dump's is, found by their values.

use serde::Deserialize;

#[derive(Clone, Debug, Deserialize)]
pub struct Pairing {
    /// The text of the map that says so.
    pub map: String,
    pub notes: Vec<String>,
}
