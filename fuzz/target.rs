#![no_main]
// Only the parsing half of each module is reached from here.
#![allow(dead_code, unused_imports)]

#[path = "../src/error.rs"]
mod error;
mod exercise;
#[path = "../src/files/mod.rs"]
mod files;
#[path = "../src/formats/mod.rs"]
mod formats;
#[path = "../src/limits.rs"]
mod limits;
#[path = "../src/plan/mod.rs"]
mod plan;
#[path = "../src/tensor/mod.rs"]
mod tensor;

#[path = "../src/commands"]
mod commands {
    pub mod gate {
        pub mod config;
    }
}

#[path = "../src/host"]
mod host {
    pub mod stopwatch;

    /// The real module needs the build script. A plan only names this type of it.
    pub mod python {
        pub type Versions = std::collections::BTreeMap<String, String>;
    }
}

#[path = "../src/ports"]
mod ports {
    pub mod trace {
        pub mod map;
    }
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    exercise::every_parser(bytes);
});
