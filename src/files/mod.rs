//! Reading and writing files so that a crash or an editor cannot change what they mean.

mod atomic;
#[cfg(feature = "harness")]
pub mod digest;
pub mod drafts;
#[cfg(feature = "harness")]
pub mod folders;
#[cfg(feature = "harness")]
mod sha256;
#[cfg(feature = "harness")]
pub mod text;
#[cfg(feature = "harness")]
pub mod watch;

pub use atomic::*;

/// The way from the folder `base` to `path`.
#[cfg(feature = "harness")]
pub fn relative(path: &std::path::Path, base: &std::path::Path) -> std::path::PathBuf {
    let [path, base] = [path, base]
        .map(|path| path.canonicalize().or_else(|_| std::path::absolute(path)).unwrap_or_default());
    let shared = base.components().zip(path.components()).take_while(|(a, b)| a == b).count();
    base.components()
        .skip(shared)
        .map(|_| std::path::Component::ParentDir)
        .chain(path.components().skip(shared))
        .collect()
}
