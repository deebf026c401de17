//! ONNX Runtime, on any export of the model.

pub(super) mod export;

use super::artifact::{self, FileRuntime};
use super::child::Adapter;
use super::weights::FileKind;
use crate::ports::Runtime;

static ONNX_RUNTIME: FileRuntime = FileRuntime {
    adapter: Adapter { name: "onnx", title: "ONNX Runtime", package: "parity_onnx" },
    kind: FileKind::Onnx,
    takes: "an ONNX file",
    has_tokenizer: false,
};
pub const RUNTIME: Runtime = Runtime { name: "onnx", read: |job| artifact::read(&ONNX_RUNTIME, job) };
