//! Other runtimes. Each runs in a child process, which shares nothing with the oracle, and leaves
//! a trace. Their Python halves are in `python/adapters/`.

mod child;
pub mod mlx;
pub mod weights;
