//! What can go wrong, sorted by who has to act.

use std::fmt::Display;
use std::io;
use std::path::Path;

/// Why a command could not reach a verdict. A breach is a result, never an error.
#[derive(Debug, Clone, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// Bad usage or input. The message names the cause and the remedy.
    #[error("{0}")]
    Input(String),
    /// The machine failed: no oracle, no compiler, no device, a full disk.
    #[error("{0}")]
    Environment(String),
}

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Returns early with an [`Error::Input`].
macro_rules! refuse {
    ($($message:tt)*) => { return Err($crate::error::Error::Input(format!($($message)*))) };
}
pub(crate) use refuse;

impl Error {
    pub(crate) fn reading(path: &Path, cause: impl Display) -> Self {
        Self::Input(format!("cannot read {}: {cause}. Check the path and its permissions.", path.display()))
    }

    pub(crate) fn writing(path: &Path, cause: io::Error) -> Self {
        Self::Environment(format!(
            "cannot write {}: {cause}. Free some space, or choose a folder that can be written.",
            path.display()
        ))
    }

    /// Says which file or item the message is about.
    pub(crate) fn about(self, subject: impl Display) -> Self {
        match self {
            Self::Input(message) => Self::Input(format!("{subject}: {message}")),
            Self::Environment(message) => Self::Environment(format!("{subject}: {message}")),
        }
    }

    /// A name that is not among the valid ones: offers the nearest, and lists them all.
    #[cfg(feature = "harness")]
    pub(crate) fn unknown<S: AsRef<str>>(kind: &str, name: &str, valid: &[S]) -> Self {
        let valid: Vec<&str> = valid.iter().map(AsRef::as_ref).collect();
        let hint = valid
            .iter()
            .min_by_key(|candidate| strsim::damerau_levenshtein(name, candidate))
            .map(|nearest| format!(" Did you mean `{nearest}`?"))
            .unwrap_or_default();
        Self::Input(format!("unknown {kind} `{name}`.{hint} The choices are: {}.", valid.join(", ")))
    }
}
