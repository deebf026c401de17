//! The user's own build of llama.cpp, on a GGUF file.

use super::artifact::{self, FileRuntime};
use super::child::Adapter;
use super::weights::FileKind;
use crate::error::{Result, refuse};
use crate::ports::{Candidate, Job, Runtime};

static LLAMA_CPP: FileRuntime = FileRuntime {
    adapter: Adapter { name: RUNTIME.name, title: "llama.cpp", package: "parity_llama" },
    kind: FileKind::Gguf,
    takes: "a GGUF file",
    has_tokenizer: true,
};
pub const RUNTIME: Runtime = Runtime { name: "llama.cpp", read };

fn read(job: &Job<'_>) -> Result<Box<dyn Candidate>> {
    if job.request.as_ref().is_some_and(|request| request.video.is_some()) {
        refuse!("--port llama.cpp takes no video. Give pictures with --image.");
    }
    let has_pictures = job.request.as_ref().is_some_and(|request| !request.pictures.is_empty());
    if has_pictures != job.adapter.mmproj.is_some() {
        refuse!(
            "llama.cpp sees a picture through its projector's file. Give both --image and --mmproj, or neither."
        );
    }
    artifact::read(&LLAMA_CPP, job)
}
