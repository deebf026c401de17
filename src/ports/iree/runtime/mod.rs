//! IREE: compiling graphs, caching what was compiled, and running it.

mod compiler;
mod device;

pub use compiler::{Compiler, IREE_VERSION, Target};
pub use device::{Buffer, Device, DeviceKind, Program};
