//! What a survey must know of each runtime, besides its port and its converter in `parity_convert`.

use crate::ports::Runtime;
use crate::ports::adapter::{llama, mlx_lm, onnx};

#[derive(Debug)]
pub struct Surveyed {
    pub runtime: &'static Runtime,
    /// The kinds of architecture that its port runs on text alone, as `parity_twin` names them.
    pub kinds: &'static [&'static str],
    /// Flags of `parity run` that keep the runtime in f32, where a fault stands out furthest.
    pub flags: &'static [&'static str],
}

pub const SURVEYED: [&Surveyed; 3] = [
    &Surveyed { runtime: &mlx_lm::RUNTIME, kinds: &["decoder"], flags: &[] },
    &Surveyed {
        runtime: &llama::RUNTIME,
        kinds: &["decoder"],
        flags: &["--cache-type=f32", "--flash-attn=off"],
    },
    &Surveyed { runtime: &onnx::RUNTIME, kinds: &["decoder", "encoder", "pair"], flags: &[] },
];
