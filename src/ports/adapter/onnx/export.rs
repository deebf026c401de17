//! Which files make up an ONNX export. optimum and transformers.js write a model in several parts.

use std::path::{Path, PathBuf};

const WHOLE: &str = "model";
const BEFORE_THE_DECODER: [&str; 3] = ["encoder_model", "vision_encoder", "embed_tokens"];
const MERGED: &str = "decoder_model_merged";
const APART: [&str; 2] = ["decoder_model", "decoder_with_past_model"];

/// Those parts in `folder` whose names end in `ending`, such as `_quantized.onnx`.
fn parts(folder: &Path, ending: &str, is_apart: bool) -> Vec<PathBuf> {
    let file = |stem: &str| folder.join(format!("{stem}{ending}"));
    let decoders = if !is_apart && file(MERGED).exists() { &[MERGED][..] } else { &APART };
    decoders.iter().chain(&BEFORE_THE_DECODER).map(|stem| file(stem)).filter(|path| path.exists()).collect()
}

/// Empty where the folder holds no export.
pub fn in_folder(folder: &Path) -> Vec<PathBuf> {
    let own = |folder: PathBuf| {
        let whole = folder.join(format!("{WHOLE}.onnx"));
        if whole.exists() { vec![whole] } else { parts(&folder, ".onnx", false) }
    };
    [folder.to_owned(), folder.join("onnx")]
        .into_iter()
        .map(own)
        .find(|files| !files.is_empty())
        .unwrap_or_default()
}

/// The other parts that `file` needs to run.
pub fn beside(file: &Path) -> Vec<PathBuf> {
    let name = file.file_name().unwrap_or_default().to_string_lossy();
    let mut stems = [MERGED].into_iter().chain(APART).chain(BEFORE_THE_DECODER);
    let Some((stem, ending)) = stems.find_map(|stem| Some((stem, name.strip_prefix(stem)?))) else {
        return Vec::new();
    };
    let mut others = parts(file.parent().unwrap_or(Path::new("")), ending, APART.contains(&stem));
    others.retain(|other| other.file_name() != file.file_name());
    others
}
