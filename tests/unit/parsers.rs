//! No input makes a parser panic. `fuzz/seeds` holds valid files, and all that the fuzzer found.

use proptest::prelude::*;
use proptest::sample::Index;
use serde_json::{Value, json};

use super::exercise::every_parser;
use super::{seeded, shallow};
use crate::checkpoint::{Checkpoint, Section};
use crate::commands::serve::openai::Chat;
use crate::plan::request::Picture;
use crate::ports::iree::SpecOptions;
use crate::ports::iree::families::FAMILIES;
use crate::ports::iree::fixture::cases;
use crate::ports::iree::media::decode;
use crate::tensor::DType;

fn seeds() -> Vec<(String, Vec<u8>)> {
    let folder = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("fuzz/seeds");
    let names = crate::files::folders::entry_names(&folder).unwrap();
    names.into_iter().map(|name| (name.clone(), std::fs::read(folder.join(name)).unwrap())).collect()
}

/// Overwrites, inserts and cuts.
fn damaged(files: Vec<Vec<u8>>) -> impl Strategy<Value = Vec<u8>> {
    let byte = prop_oneof![any::<u8>(), prop::sample::select(b"0199-*:,\"'([{\0\xff".to_vec())];
    (prop::sample::select(files), prop::collection::vec((any::<Index>(), byte, 0..8), 1..5)).prop_map(
        |(mut bytes, edits)| {
            for (at, byte, kind) in edits {
                match (at.index(bytes.len() + 1), kind) {
                    (at, 0) => bytes.truncate(at),
                    (at, 1..=2) => drop(bytes.splice(at..at, [byte; 12])),
                    (at, _) if at < bytes.len() => bytes[at] = byte,
                    _ => {}
                }
            }
            bytes
        },
    )
}

#[test]
fn the_valid_seeds_are_accepted_and_the_findings_do_not_panic() {
    for (name, bytes) in seeds() {
        assert!(every_parser(&bytes) > 0 || name.starts_with("finding"), "{name}");
    }
}

#[test]
fn damaged_files_do_not_panic() {
    proptest!(seeded(20_000), |(bytes in damaged(seeds().into_iter().map(|(_, bytes)| bytes).collect()))| {
        every_parser(&bytes);
    });
}

#[test]
fn a_damaged_picture_is_refused_or_has_its_headers_size() {
    let (_checkpoint, model) = shallow("qwen2_vl", DType::F32);
    let files = cases::all(&model.spec, 1)
        .iter()
        .flat_map(|case| case.requests[0].request.files())
        .map(|file| file.bytes.to_vec())
        .collect();
    proptest!(seeded(400), |(bytes in damaged(files))| {
        let picture = Picture { name: "damaged".into(), bytes: bytes.into() };
        if let Ok(header) = decode::header(&picture, true) && header.size.area() < 1 << 22 && let Ok(pixels) = header.pixels(&picture, true) {
            prop_assert_eq!(pixels.shape(), [header.size.height, header.size.width, 3]);
        }
    });
}

#[test]
fn a_damaged_chat_request_is_refused_or_has_a_message() {
    let parts = json!([{"type": "text", "text": "Hi"}, {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}]);
    let body = json!({"messages": [{"role": "user", "content": parts}], "max_tokens": 3, "temperature": 0, "stream": true});
    proptest!(seeded(2000), |(bytes in damaged(vec![body.to_string().into_bytes()]))| {
        prop_assert!(Chat::parse(&bytes).ok().is_none_or(|chat| !chat.request.messages.is_empty()));
    });
}

fn pointers(value: &Value, at: String, found: &mut Vec<String>) {
    value
        .as_object()
        .into_iter()
        .flatten()
        .for_each(|(key, inner)| pointers(inner, format!("{at}/{key}"), found));
    found.extend((!at.is_empty()).then_some(at));
}

#[test]
fn any_one_odd_value_in_a_config_is_refused_or_builds_its_graphs() {
    let odd = [
        json!(null),
        json!(0),
        json!(1),
        json!(-1),
        json!(7),
        json!(1 << 24),
        json!(u64::MAX),
        json!(1e300),
        json!("x"),
        json!([]),
        json!([0, 0, 99]),
    ];
    for family in FAMILIES {
        let (own, _) = shallow(family.name, DType::F32);
        let (config, mut places, mut refused) = (Value::Object(own.config.values().clone()), Vec::new(), 0);
        pointers(&config, String::new(), &mut places);
        for (place, value) in places.iter().flat_map(|place| odd.iter().map(move |value| (place, value))) {
            let (mut changed, mut checkpoint) =
                (config.clone(), Checkpoint::open(&own.folder, "odd").unwrap());
            *changed.pointer_mut(place).unwrap() = value.clone();
            checkpoint.config = Section::new("config.json", changed).unwrap();
            refused += usize::from(
                family
                    .read(&checkpoint, SpecOptions::default())
                    .and_then(|spec| spec.weight_shapes())
                    .is_err(),
            );
        }
        assert!(refused > places.len() * 3, "{}: only {refused} refusals", family.name);
    }
}
