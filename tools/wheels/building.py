"""Builds one system's wheel. zig compiles and links it, except on a Mac, which has its own tools."""

import os
import platform
import shlex
import subprocess
import sys
from pathlib import Path

from runtimes.install import FOLDER, conda_prefix, python_of

ROOT = Path(__file__).parents[2]
TARGETS = {
    "linux-x86_64": "x86_64-unknown-linux-gnu",
    "linux-aarch64": "aarch64-unknown-linux-gnu",
    "darwin-arm64": "aarch64-apple-darwin",
}
THIS_SYSTEM = f"{sys.platform}-{platform.machine()}"
# The newest release of which conda-forge has every target's standard library.
RUST = "1.94.0"
# torch's wheels ask for the same.
GLIBC_MINOR = 28
# eerie links these for IREE's Metal driver, which is left out.
UNUSED_FRAMEWORKS = ("Foundation", "Metal")
EMPTY_FRAMEWORK = """--- !tapi-tbd
tbd-version: 4
targets: [ arm64-macos ]
install-name: '/System/Library/Frameworks/{0}.framework/{0}'
...
"""


def _linker_flags(is_mac: bool) -> list[str]:
    """Stand-ins for the libraries that eerie asks for and zig does not find."""
    folder = FOLDER / "stand-ins"
    for name in UNUSED_FRAMEWORKS:
        (folder / f"{name}.framework").mkdir(parents=True, exist_ok=True)
        (folder / f"{name}.framework/{name}.tbd").write_text(EMPTY_FRAMEWORK.format(name))
    if is_mac:
        return ["-L", f"framework={folder}", "-C", "link-arg=-Wl,-dead_strip_dylibs"]
    # Asked for a shared library, zig takes no archive in its place.
    (folder / "libflatcc_parsing.so").write_text("INPUT(libflatcc_parsing.a)\n")
    return ["-L", f"native={folder}"]


def _header_flags(target: str) -> str:
    """For bindgen, whose libclang has no headers. zig brings each target's."""
    zig_target = target.replace("unknown-", "").replace("apple-darwin", "macos")
    words = [str(python_of("zig")), "-m", "ziglang", "cc", "-target", zig_target, "-E", "-v", "-x", "c", "-"]
    listing = subprocess.run(words, input="", capture_output=True, text=True, check=True, cwd="/").stderr
    folders = listing.partition("<...> search starts here:\n")[2].partition("End of search list")[0].splitlines()
    flags = [f"-isystem{Path('/', folder.strip())}" for folder in folders]
    return shlex.join(["-nostdinc", f"-D__GLIBC_MINOR__={GLIBC_MINOR}", *flags])


def _with_zig(target: str) -> dict[str, str]:
    # IREE's build runs a generator, which must be this machine's: the checkout's own build has made one.
    generator = next(ROOT.glob("target/release/build/eerie-sys-*/out/**/tools/iree-flatcc-cli"))
    return {
        "CARGO_ZIGBUILD_PYTHON_PATH": str(python_of("zig")),
        f"CMAKE_TOOLCHAIN_FILE_{target.replace('-', '_')}": str(Path(__file__).with_name("cross.cmake")),
        "IREE_HOST_BIN_DIR": str(generator.parent),
        "BINDGEN_EXTRA_CLANG_ARGS": _header_flags(target),
    }


def _with_rust_for_every_target() -> dict[str, str]:
    prefix = conda_prefix("rust", f"rust={RUST}", *(f"rust-std-{target}={RUST}" for target in TARGETS.values()))
    return {
        "CARGO": str(prefix / "bin/cargo"),
        "RUSTC": str(prefix / "bin/rustc"),
        "PATH": f"{prefix / 'bin'}{os.pathsep}{os.environ['PATH']}",
    }


def build(system: str, out: Path, *, is_cross: bool) -> None:
    target, is_mac = TARGETS[system], system.startswith("darwin")
    words = ["maturin", "build", "--release", "--strip", "--target", target, "--out", str(out)]
    variables = {name: value for name, value in os.environ.items() if name != "PYO3_PYTHON"}
    variables["CARGO_TARGET_DIR"] = str(ROOT / "target/cross")
    if is_cross:
        variables |= _with_rust_for_every_target()
    if not is_mac:
        words += ["--compatibility", f"manylinux_2_{GLIBC_MINOR}"]
    if is_cross or not is_mac:
        variables |= _with_zig(target)
        words += ["--zig", "--", *_linker_flags(is_mac)]
    subprocess.run(words, cwd=ROOT, env=variables, check=True)
