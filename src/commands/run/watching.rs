//! `--watch`: judges again whenever the port's files change, in a process that has Python started.

use std::path::{Path, PathBuf};

use super::changes::Changes;
use super::{RunArgs, run};
use crate::commands::Context;
use crate::error::{Result, refuse};
use crate::files::{folders, watch};
use crate::formats;
use crate::plan::Report;
use crate::references::oracle::Interpreter;
use crate::report::tell;

fn files_of_the_port(args: &RunArgs) -> Vec<PathBuf> {
    let adapter = &args.adapter;
    let files =
        [&args.trace, &args.map, &args.weights, &adapter.artifact, &adapter.mmproj, &args.module.inputs];
    files.into_iter().flatten().cloned().collect()
}

fn is_inside(path: &Path, folder: &Path) -> bool {
    let whole = |path: &Path| std::path::absolute(path).unwrap_or_default();
    whole(path).starts_with(whole(folder))
}

/// Only a refusal of the flags, or a signal, ends it.
pub fn watch(args: &RunArgs, context: &Context) -> Result<Report> {
    let paths = files_of_the_port(args);
    if paths.is_empty() {
        refuse!("--watch has no file to watch. Give --trace or --artifact too.");
    }
    let reports = args.verdict.out.clone().unwrap_or_else(|| crate::report::new_folder("watch"));
    folders::refuse_occupied(&reports)?;
    if let Some(folder) = paths.iter().find(|path| is_inside(&reports, path)) {
        refuse!(
            "each report would change {}, and start another run. Give --out outside it.",
            folder.display()
        );
    }
    let names: Vec<_> = paths.iter().map(|path| path.display().to_string()).collect();
    Interpreter::keep_products();
    formats::map_copies_of(paths.clone());
    let words = context.words.iter().filter(|word| *word != "--watch").cloned().collect();
    // Ray's workers last for one run, and a user's function may import files that no hash covers.
    let kept_model = (args.ray.is_none() && args.reference.is_none()).then(Default::default);
    let (context, mut args) = (Context { words, kept_model, ..context.clone() }, args.clone());
    let (mut changes, mut number) = (Changes::of(paths), 0);
    loop {
        tell(format!("Watching {}. Ctrl-C ends it.", names.join(", ")));
        changes.wait();
        number += 1;
        args.verdict.out = Some(reports.join(number.to_string()));
        let ended = run(&args, &context);
        // A change under this run is not held against the next.
        if let Err(error) = watch::check_all().and(ended) {
            tell(format!("error: {error}"));
        }
        if let Some(model) = &context.kept_model {
            model.end_run();
        }
    }
}
