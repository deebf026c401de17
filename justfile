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

# Build target/release/parity
build: (_cargo "build" "--release" "--locked")

# Build parity if need be, and run it
[no-cd]
parity *arguments: build
    @exec "{{ justfile_directory() }}/target/release/parity" "$@"
