//! Imports run one way, from the commands down to tensors and files.

use std::collections::BTreeSet;
use std::path::Path;

/// A folder may import from those in later rows, and from no other.
const LAYERS: [&[&str]; 11] = [
    &["extension"],
    &["commands", "recorder"],
    &["diagnosis"],
    &["operations"],
    &["ports", "references", "judge", "report"],
    &["plan"],
    &["checkpoint"],
    &["formats"],
    &["files", "host", "tensor"],
    &["limits"],
    &["error"],
];

fn layer(folder: &str) -> usize {
    let found = LAYERS.iter().position(|layer| layer.contains(&folder));
    found.unwrap_or_else(|| panic!("src/{folder} is in no layer"))
}

/// The top-level modules that a source names by `crate::a` or `crate::{a, b::c}`.
fn imports(source: &str) -> BTreeSet<String> {
    let first_word = |text: &str| {
        text.trim_start().split(|c: char| !c.is_alphanumeric() && c != '_').next().map(str::to_owned)
    };
    let mut found = BTreeSet::new();
    for rest in source.split("crate::").skip(1) {
        match rest.strip_prefix('{') {
            Some(group) => found.extend(group[..group.find('}').unwrap()].split(',').filter_map(first_word)),
            None => found.extend(first_word(rest)),
        }
    }
    found.retain(|name| !name.is_empty());
    found
}

/// `depth` is how many `super::` lead from this file to the crate's root.
fn check(path: &Path, folder: &str, depth: usize, wrong: &mut Vec<String>) {
    if path.is_dir() {
        for entry in path.read_dir().unwrap() {
            let path = entry.unwrap().path();
            check(&path, folder, depth + usize::from(!path.ends_with("mod.rs")), wrong);
        }
    } else if path.extension().is_some_and(|extension| extension == "rs") {
        let source = std::fs::read_to_string(path).unwrap();
        let code: String = source.lines().filter(|line| !line.trim_start().starts_with("//")).collect();
        let code = code.replace(&format!(" {}", "super::".repeat(depth.max(2))), " crate::");
        let upwards =
            imports(&code).into_iter().filter(|used| used != folder && layer(used) <= layer(folder));
        wrong.extend(upwards.map(|used| format!("{} imports {used}", path.display())));
    }
}

#[test]
fn imports_run_one_way() {
    let mut wrong = Vec::new();
    for entry in Path::new(env!("CARGO_MANIFEST_DIR")).join("src").read_dir().unwrap() {
        let path = entry.unwrap().path();
        let folder = path.file_stem().unwrap().to_str().unwrap();
        if !["lib", "main"].contains(&folder) {
            check(&path, folder, 1, &mut wrong);
        }
    }
    assert_eq!(wrong, Vec::<String>::new());
}

#[test]
fn every_form_of_import_is_seen() {
    let found = imports("use crate::{host, judge::assess}; let _ = crate::report::say;");
    assert_eq!(Vec::from_iter(found), ["host", "judge", "report"]);
}
