//! IREE: compiling graphs, caching what was compiled, and running it.

mod compiler;
mod device;
mod target;

pub use compiler::{Compiler, IREE_VERSION};
pub use device::{Buffer, Device, DeviceKind, Program};
pub use target::Target;
