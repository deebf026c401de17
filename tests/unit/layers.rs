//! Imports run one way, from the commands down to tensors and files.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

/// A folder may import from those in later rows, and from no other.
const LAYERS: [&[&str]; 11] = [
    &["extension"],
    &["commands", "recorder"],
    &["diagnosis", "hunt"],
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
fn the_trace_reader_and_the_adapters_need_no_built_in_port() {
    let is_apart = |module: &Module| {
        module.len() > 1 && module[0] == "ports" && ["adapter", "trace"].contains(&&*module[1])
    };
    let sources = modules();
    let wrong = sources.iter().filter(|(module, code)| is_apart(module) && code.contains("iree::"));
    assert_eq!(wrong.map(|(module, _)| module.join("::")).collect::<Vec<_>>(), [""; 0]);
}

#[test]
fn every_form_of_import_is_seen() {
    let found = imports("use crate::{host, judge::assess}; let _ = crate::report::say;");
    assert_eq!(Vec::from_iter(found), ["host", "judge", "report"]);
}

#[test]
fn what_differs_between_systems_and_cpus_is_in_host() {
    let marks =
        ["libc::", "target_os", "target_arch", "target_env", "target_feature", "\"/proc", "os::linux"];
    let mut wrong = Vec::new();
    for (module, code) in
        modules().iter().filter(|(module, _)| module.first().is_none_or(|top| top != "host"))
    {
        wrong.extend(marks.iter().filter(|mark| code.contains(**mark)).map(|mark| (module.join("::"), mark)));
    }
    assert_eq!(wrong, []);
}

type Module = Vec<String>;
type Sources = BTreeMap<Module, String>;

/// Each file's code, without its comments and its tests.
fn modules() -> Sources {
    fn add(path: &Path, module: Module, sources: &mut Sources) {
        for path in path.read_dir().unwrap().map(|entry| entry.unwrap().path()) {
            let name = path.file_stem().unwrap().to_str().unwrap().to_owned();
            let inner = if name == "mod" { module.clone() } else { [module.clone(), vec![name]].concat() };
            if path.is_dir() {
                add(&path, inner, sources);
            } else if path.extension().is_some_and(|extension| extension == "rs") {
                let source = std::fs::read_to_string(path).unwrap();
                let lines = source.lines().take_while(|line| *line != "#[cfg(test)]");
                let code: Vec<&str> = lines.filter(|line| !line.trim_start().starts_with("//")).collect();
                sources.insert(inner, code.join("\n"));
            }
        }
    }
    let mut sources = Sources::new();
    add(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src"), Vec::new(), &mut sources);
    sources
}

/// Every path of several parts, with `a::{b, c::d}` as `a::b` and `a::c::d`.
fn paths(code: &str) -> Vec<Module> {
    let is_in_path = |letter: char| letter.is_alphanumeric() || "_:".contains(letter);
    let (mut found, mut prefixes) = (Vec::new(), vec![String::new()]);
    for piece in code.split_inclusive(|letter| !is_in_path(letter)) {
        let word = piece.trim_end_matches(|letter| !is_in_path(letter));
        let path = format!("{}{word}", prefixes.last().unwrap());
        if piece.ends_with("::{") {
            prefixes.push(path);
            continue;
        }
        if path.contains("::") && !word.is_empty() {
            found.push(path.split("::").map(str::to_owned).collect());
        }
        if piece.ends_with('}') && prefixes.len() > 1 {
            prefixes.pop();
        }
    }
    found
}

/// The file that defines what a path names. A folder's `mod.rs` only passes on what it takes from its files.
fn definition(sources: &Sources, from: &Module, path: &[String]) -> Option<Module> {
    let mut module = from.clone();
    for (at, part) in path.iter().enumerate() {
        let inner = [module.clone(), vec![part.clone()]].concat();
        match part.as_str() {
            "crate" => module.clear(),
            "super" => drop(module.pop()),
            "self" if at == 0 => {}
            // The paths that go on from this name say what is used of it.
            "self" => return None,
            _ if sources.contains_key(&inner) => module = inner,
            _ if at == 0 => {
                let imported = paths(&sources[from]).into_iter().find_map(|mut import| {
                    import.pop_if(|last| last == "self");
                    (import.len() > 1 && import.last() == Some(part)).then_some(import)
                })?;
                let is_ours = ["crate", "super"].contains(&imported[0].as_str());
                return is_ours.then(|| definition(sources, from, &[&imported, &path[1..]].concat()))?;
            }
            _ => {
                let taken =
                    paths(sources.get(&module)?).into_iter().find(|path| path.len() == 2 && path[1] == *part);
                let inner = taken.map(|path| [module.clone(), vec![path[0].clone()]].concat());
                return Some(inner.filter(|inner| sources.contains_key(inner)).unwrap_or(module));
            }
        }
    }
    None
}

/// The files under `folder` that are in a loop of imports, or between two.
fn in_loops(sources: &Sources, folder: &str) -> Vec<String> {
    let used_by = |module: &Module| -> BTreeSet<Module> {
        let is_passed_on = |line: &&str| line.starts_with("pub") && line.contains(" use ");
        let code: Vec<&str> = sources[module].lines().filter(|line| !is_passed_on(line)).collect();
        let used = paths(&code.join("\n")).into_iter().filter_map(|path| definition(sources, module, &path));
        used.filter(|used| used != module).collect()
    };
    let inside = sources.keys().filter(|module| module.first().is_some_and(|top| top == folder));
    let mut left: BTreeMap<&Module, _> = inside.map(|module| (module, used_by(module))).collect();
    loop {
        let is_at_an_end = |module: &&Module| {
            !left[module].iter().any(|used| left.contains_key(used))
                || !left.values().any(|used| used.contains(*module))
        };
        match left.keys().copied().find(is_at_an_end) {
            Some(module) => left.remove(module),
            None => return left.keys().map(|module| module.join("::")).collect(),
        };
    }
}

#[test]
fn no_files_of_commands_or_of_files_import_each_other() {
    let sources = modules();
    assert_eq!([in_loops(&sources, "commands"), in_loops(&sources, "files")].concat(), [""; 0]);
}

#[test]
fn a_loop_is_seen_through_groups_parents_and_reexports() {
    let files = [
        ("a", "pub use b::one;"),
        ("a b", "use super::{c::{self}, d}; fn one() { c::two() }"),
        ("a c", "fn two() { crate::a::one() }"),
        ("a d", "use super::c::two;"),
    ];
    let sources =
        files.map(|(module, code)| (module.split(' ').map(str::to_owned).collect(), code.to_owned()));
    assert_eq!(in_loops(&sources.into(), "a"), ["a::b", "a::c"]);
}
