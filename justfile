# Run these through ./dev, which sets up the tools that they need.

set positional-arguments

# List the recipes
default:
    @just --justfile "{{ justfile() }}" --list

# eerie-sys watches a folder that its own build script fills, so cargo would rerun that script, for
# half a minute, every time. Dating the folder back ends the loop.
_cargo *arguments:
    @find target/release/build/eerie-sys-*/out/runtime_build/hosted/build/iree/runtime/src \
        -newermt 2000-01-02 -exec touch -t 200001010000 {} + 2>/dev/null || true
    @cargo "$@"

# Install every optional package, such as ONNX Runtime and MLX; `build` and `parity` install only what they need
setup:

# Build target/release/parity
build: (_cargo "build" "--release" "--locked")
    @ln -sf ../../target/release/libparity.{{ if os() == "macos" { "dylib" } else { "so" } }} python/parity/_native.so

# Build parity if need be, and run it
[no-cd]
parity *arguments: build
    @exec "{{ justfile_directory() }}/target/release/parity" "$@"

# Lints, types and all tests
test: _prepare _run-tests
    target/release/parity gate

# Downloads wait on the network, and much of a Rust test's build uses one core.
[parallel]
_prepare: _lint-and-build _install-programs

_lint-and-build: lint build

_install-programs: _browser _vulkan-if-possible _llama-cpp-if-possible

[parallel]
_run-tests: _rust-tests _command-tests

_rust-tests: unit-tests recorder-only

_command-tests:
    pytest -n 2 --dist worksteal -rfEs

# rustfmt, clippy, ruff and mypy
lint: (_cargo "clippy" "--release" "--locked" "--all-targets" "--" "-D" "warnings")
    cargo fmt --check
    rustfmt --check --edition 2024 fuzz/target.rs
    ruff format --check
    ruff check
    mypy

# The Rust tests. Optimising parity a second time would take longer than they run.
unit-tests: (_cargo "test" "--release" "--locked" "--lib" "--config" "profile.release.package.parity.opt-level=0")

# The Rust recorder, built without Python or IREE
recorder-only:
    cargo test --locked --no-default-features --doc
    cargo test --locked --no-default-features --test released

# The tests that start a Ray cluster, on loopback; `test` runs only the quicker one
test-ray: build
    PARITY_TEST_RAY=1 pytest tests/test_cheaper_verdicts.py -k "two_nodes or local_cluster"

# The page's tests drive Chromium.
_browser:
    @[ -n "${CHROMIUM:-}" ] || command -v chromium >/dev/null || \
        { [ "$(id -u)" = 0 ] && apt-get update -qq && apt-get install -y -qq chromium >/dev/null; } || \
        { echo "The tests need Chromium. Install it, or set CHROMIUM to its path." >&2; exit 3; }

# Without Mesa's lavapipe, the tests that run on Vulkan are skipped and say why.
_vulkan-if-possible:
    @ls /usr/share/vulkan/icd.d/lvp_icd* >/dev/null 2>&1 || \
        { [ "$(id -u)" = 0 ] && apt-get update -qq && apt-get install -y -qq mesa-vulkan-drivers >/dev/null; } || \
        echo "Vulkan's tests will be skipped." >&2

# Install conda-forge's CPU build of llama.cpp in target/llama.cpp; needs micromamba
llama-cpp:
    @command -v micromamba >/dev/null || \
        { echo "This needs micromamba. Install it, or set LLAMA_CPP to a build of your own." >&2; exit 3; }
    [ -f target/llama.cpp/include/llama.h ] || \
        micromamba create --yes --quiet --prefix "$PWD/target/llama.cpp" --channel conda-forge 'llama.cpp=9222=cpu*'

# Without it, the tests that run llama.cpp are skipped and say why.
_llama-cpp-if-possible:
    @[ -n "${LLAMA_CPP:-}" ] || just --justfile "{{ justfile() }}" llama-cpp || echo "llama.cpp's tests will be skipped." >&2

# Judge published SmolLM2 and MiniLM on llama.cpp, ONNX Runtime and OpenVINO, honest and faulty
qualify-runtimes *arguments: build _llama-cpp-if-possible
    PYTHONPATH=python:python/recorder:tools python -m runtimes "$@"

# Judge servers from outside: stand-ins, honest and faulty, and llama-server with SmolLM2; --only PART picks a part
qualify-servers *arguments: build _llama-cpp-if-possible
    PYTHONPATH=python:tools python -m servers "$@"

# Judge real vLLM on the CPU with published SmolLM2, honest and faulty; --only KIND picks a kind of engine
qualify-vllm *arguments: build
    PYTHONPATH=python:tools python -m qualify_vllm "$@"

# How near honest runs come to the contract's limits; --seeds FIRST COUNT picks the seeds
calibrate *arguments: build
    PYTHONPATH=python python tools/calibrate.py "$@"

# Honest ports of many tiny architectures; names or kinds pick some, and --seed N the weights
sweep *arguments: build
    PYTHONPATH=python:tools python -m sweep "$@"

# Judge JAX's exports and each family's graphs, operation by operation; --only PART picks a part
sweep-operations *arguments: build
    PYTHONPATH=python:tools python -m hlo_sweep "$@"

# Survey mlx-lm, llama.cpp and optimum's ONNX export into a folder; --port picks one
survey out *arguments: build
    PYTHONPATH=python:tools python -m surveys "$@"

# Score the catalogue's faults, and faults from outside it; --only PART picks a part
selftest *arguments: build
    PYTHONPATH=python:tools python -m planted "$@"

# Hunt planted faults and honest ports; --only PART picks a part
hunts *arguments: build _llama-cpp-if-possible
    PYTHONPATH=python:tools python -m hunts "$@"

# Record honest traces in a GPU's arithmetic in a new folder, and judge them; --device cpu tries it without one
[no-cd]
gpu-traces folder *arguments: build
    PYTHONPATH="{{ justfile_directory() }}/python/recorder" python "{{ justfile_directory() }}/tools/gpu_traces.py" "$@"
    "{{ justfile_directory() }}/target/release/parity" gate --config "$1/parity.toml"

# Speed and memory beside Hugging Face and other comparers; --only PART picks a part
bench *arguments: build
    PYTHONPATH=python:tools python -m bench "$@"

# Run the published checkpoints that can be downloaded
qualify-published *arguments: build
    python tools/qualify_published.py "$@"

# Build the wheels for x86-64 Linux, Arm Linux and Apple silicon in target/wheels; --only SYSTEM picks one
wheels *arguments: build
    PYTHONPATH=tools python -m wheels "$@"

# Install the recorder alone, the wheel and the git URL, and run each outside the checkout; --only PART picks one
check-install *arguments:
    python tools/check_install.py "$@"

# Test on the oldest versions that pyproject.toml allows
check-oldest: build
    uv venv --quiet --allow-existing --python .venv/bin/python target/oldest
    UV_SYSTEM_CERTS=1 uv pip install --quiet --python target/oldest/bin/python --resolution lowest-direct -r pyproject.toml --extra iree
    UV_SYSTEM_CERTS=1 uv pip install --quiet --python target/oldest/bin/python pytest
    target/oldest/bin/python -m pytest tests/test_goldens.py::test_this_machines_oracle_agrees_with_the_goldens \
        tests/test_pictures.py tests/test_check.py tests/released/test_stored_files.py

# Make an environment with transformers 4.57 in a folder, for modelling code of that age
[no-cd]
older-oracle folder: build
    python "{{ justfile_directory() }}/tools/older_oracle.py" "$1"

# Run a small task through lm-evaluation-harness, against the server on loopback
lm-eval *arguments: build
    python tools/lm_eval_check.py "$@"

# Fuzz the file parsers; needs `cargo install cargo-fuzz`
fuzz seconds="120":
    mkdir -p fuzz/corpus
    cargo fuzz run --sanitizer none parsers fuzz/corpus fuzz/seeds -- -max_total_time={{ seconds }} -max_len=2048

# Record the built-in goldens again, and show what changed
goldens: build
    for family in golden/captures/*; do \
        target/release/parity golden record --family "${family##*/}" --geometry shallow --out "$family" --overwrite; \
    done

# Pin the Python packages again, from pyproject.toml
lock:
    UV_SYSTEM_CERTS=1 uv pip compile --quiet pyproject.toml --all-extras --group dev --universal --python-version 3.11 \
        --no-header --no-annotate -o requirements.lock
