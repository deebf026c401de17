//! Tells the binary which Python it was built with and which build it is, and rebuilds it when an
//! embedded file changes.

fn main() {
    println!("cargo:rerun-if-changed=build.rs");
    #[cfg(feature = "harness")]
    harness();
}

#[cfg(feature = "harness")]
fn harness() {
    println!("cargo:rustc-env=PARITY_BUILD={:016x}", build_hash());
    pyo3_build_config::use_pyo3_cfgs();
    let python = pyo3_build_config::get();
    // Without this the loader takes the system's libpython, and `import torch` fails. A wheel's
    // extension links none.
    println!("cargo:rerun-if-env-changed=PYO3_BUILD_EXTENSION_MODULE");
    let is_wheel = std::env::var_os("PYO3_BUILD_EXTENSION_MODULE").is_some();
    if let Some(folder) = python.lib_dir().filter(|_| !is_wheel) {
        println!("cargo:rustc-link-arg=-Wl,-rpath,{folder}");
    }
    println!(
        "cargo:rustc-env=PARITY_BUILD_PYTHON={}",
        python.executable().filter(|_| !is_wheel).unwrap_or("python3")
    );

    let project = std::fs::read_to_string("pyproject.toml").expect("pyproject.toml is beside Cargo.toml");
    let is_oracle = |requirement: &&str| {
        ["msgspec", "torch", "transformers"]
            .iter()
            .any(|name| requirement.starts_with(name) && requirement.contains(">="))
    };
    // The hint is pasted into a shell, which would take `<` and `>` for redirections.
    let quoted: Vec<String> =
        project.split('"').filter(is_oracle).map(|range| format!("'{range}'")).collect();
    println!("cargo:rustc-env=PARITY_ORACLE_REQUIREMENTS={}", quoted.join(" "));
}

/// Equal for two builds of the same sources by the same compiler, wherever they were made.
#[cfg(feature = "harness")]
fn build_hash() -> u64 {
    use std::hash::{DefaultHasher, Hash, Hasher};
    use std::path::Path;

    fn add(path: &Path, hasher: &mut DefaultHasher) {
        let Ok(entries) = path.read_dir() else {
            return (path, std::fs::read(path).ok()).hash(hasher);
        };
        let mut paths: Vec<_> = entries.flatten().map(|entry| entry.path()).collect();
        paths.retain(|path| !path.ends_with("__pycache__"));
        paths.sort();
        paths.iter().for_each(|path| add(path, hasher));
    }

    let mut hasher = DefaultHasher::new();
    let sources = [
        "src",
        "oracle_py",
        "python/adapters",
        "fixtures",
        "golden/captures",
        "pyproject.toml",
        "Cargo.lock",
    ];
    for source in sources {
        println!("cargo:rerun-if-changed={source}");
        add(Path::new(source), &mut hasher);
    }
    let compiler =
        std::process::Command::new(std::env::var_os("RUSTC").unwrap_or_default()).arg("-V").output();
    compiler.map(|output| output.stdout).ok().hash(&mut hasher);
    ["TARGET", "OPT_LEVEL", "CARGO_FEATURE_CUDA"].map(std::env::var_os).hash(&mut hasher);
    hasher.finish()
}
