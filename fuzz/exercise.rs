//! Hands the same bytes to every file parser. The fuzzer and the property tests both call this.

use std::path::Path;
use std::sync::Arc;

use crate::commands::gate::config::Config;
use crate::files::text;
use crate::formats::{manifest, npy, npz, safetensors, torch};
use crate::ports::trace::map::Map;
use crate::tensor::{Storage, Tensor};

/// Any tensor that a parser accepts must be safe to read whole.
fn read(tensor: &Tensor) {
    assert_eq!(tensor.to_f64().len(), tensor.shape().iter().product::<usize>());
}

/// How many parsers accepted the bytes.
pub fn every_parser(bytes: &[u8]) -> usize {
    let storage: Storage = Arc::new(bytes.to_vec());
    let source = text::decode(bytes).unwrap_or_default();
    let sample = || vec![("blk.0.out".to_owned(), Tensor::new(&[2, 3, 4], vec![0.5_f32; 24]))];
    let nowhere = Path::new("no such folder");
    let name = text::file_name_for(&source);
    assert!(!name.is_empty() && name.len() < 200 && !name.contains('/') && !name.starts_with('.'));
    let accepted = [
        npy::parse(&storage, 0..bytes.len()).inspect(read).is_ok(),
        npz::parse(&storage)
            .map(|entries| entries.iter().flat_map(|entry| (entry.load)()).for_each(|tensor| read(&tensor)))
            .is_ok(),
        torch::parse(&storage)
            .ok()
            .flatten()
            .map(|saved| {
                saved.entries.iter().flat_map(|entry| (entry.load)()).for_each(|tensor| read(&tensor))
            })
            .is_some(),
        safetensors::parse(&storage)
            .map(|entries| entries.iter().flat_map(|(_, tensor)| tensor).for_each(read))
            .is_ok(),
        manifest::parse(nowhere, &source).is_ok(),
        text::parse_json::<serde_json::Value>(&source).is_ok(),
        Config::parse(&source).and_then(|config| config.jobs(nowhere)).is_ok(),
        !source.is_empty()
            && Map::parse(&source)
                .and_then(|map| map.apply(sample(), &mut Vec::new()))
                .map(|adapted| adapted.tensors.iter().for_each(|(_, tensor)| read(tensor)))
                .is_ok(),
    ];
    accepted.into_iter().filter(|&is_accepted| is_accepted).count()
}
