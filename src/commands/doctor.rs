//! `parity doctor`.

use crate::error::Result;
use crate::files::folders;
use crate::host;
use crate::judge::contract;
use crate::plan::Outcome;
use crate::ports::iree::runtime::{Compiler, Device, DeviceKind, IREE_VERSION};
use crate::references::oracle::Interpreter;
use crate::report::{escape, say};

/// A name, whether a run needs the thing, and how to look for it.
type Check<'a> = (&'a str, bool, &'a dyn Fn() -> Result<String>);

fn oracle() -> Result<String> {
    let interpreter = Interpreter::get()?;
    interpreter.require_current()?;
    let versions: Vec<String> =
        interpreter.versions.iter().map(|(name, version)| format!("{name} {version}")).collect();
    Ok(format!("{} in {}", versions.join(", "), interpreter.executable.display()))
}

pub fn run() -> Outcome {
    let device = |kind: DeviceKind| Device::open(kind).map(|_| "available".to_owned());
    let checks: [Check; 8] = [
        ("parity", true, &|| {
            Ok(format!("{}, numeric contract {}", env!("CARGO_PKG_VERSION"), contract::VERSION))
        }),
        ("cpu", true, &|| Ok(format!("{}, {} threads", host::cpu().summary(), host::threads()))),
        ("cache", false, &|| {
            folders::store("probe", "written", b"").map(|()| folders::cache().display().to_string())
        }),
        ("compiler", false, &|| {
            Compiler::locate().map(|folder| format!("IREE {IREE_VERSION} in {}", folder.display()))
        }),
        ("local-task", true, &|| device(DeviceKind::LocalTask)),
        ("local-sync", false, &|| device(DeviceKind::LocalSync)),
        ("cuda", false, &|| device(DeviceKind::Cuda)),
        ("oracle", true, &oracle),
    ];
    let mut outcome = Outcome::Pass;
    for (name, is_needed, check) in checks {
        let (mark, text) = match check() {
            Ok(found) => ("ok", found),
            Err(error) if is_needed => {
                outcome = Outcome::Broken;
                ("MISSING", error.to_string())
            }
            Err(error) => ("absent", error.to_string()),
        };
        say(format!("{name:<11} {mark:<8} {}\n", escape::terminal(&text)));
    }
    outcome
}
