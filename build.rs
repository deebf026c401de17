//! Tells the binary which Python it was built with, and rebuilds it when an embedded file changes.

fn main() {
    println!("cargo:rerun-if-changed=build.rs");
    #[cfg(feature = "harness")]
    harness();
}

#[cfg(feature = "harness")]
fn harness() {
    for embedded in ["oracle_py", "mlx_port", "fixtures", "golden/captures", "pyproject.toml"] {
        println!("cargo:rerun-if-changed={embedded}");
    }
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
        ["torch", "transformers"]
            .iter()
            .any(|name| requirement.starts_with(name) && requirement.contains("=="))
    };
    println!(
        "cargo:rustc-env=PARITY_ORACLE_REQUIREMENTS={}",
        project.split('"').filter(is_oracle).collect::<Vec<_>>().join(" ")
    );
}
