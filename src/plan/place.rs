//! Where inside a failing stage its error arises. `docs/diagnosis.md` has the method.

use serde::{Deserialize, Serialize};

/// What the page draws.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Place {
    /// The stage's modules in the order that they run, and those that the cause or the fit points to.
    pub parts: Vec<String>,
    pub suspects: Vec<String>,
    pub profiles: Vec<Profile>,
}

/// The error along one axis.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Profile {
    /// Such as "head" or "position".
    pub unit: String,
    pub first: usize,
    pub members_per_bar: usize,
    /// Of each bar's worst member.
    pub floors: Vec<f64>,
}

#[derive(Deserialize)]
pub struct FittedPlace {
    /// Only where no cause is confirmed.
    pub sentence: Option<String>,
    pub parts: Vec<String>,
    pub suspects: Vec<String>,
    pub profiles: Vec<Profile>,
    /// A router that passed an earlier stage, if the fault is in the picks that it handed on.
    pub router: Option<String>,
}
