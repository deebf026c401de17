"""Surveys each runtime at its pinned version, into OUT/RUNTIME. Other flags go to `parity survey`."""

import argparse
import os
import subprocess
import sys
from pathlib import Path

from runtimes.install import FOLDER, llama_cpp_source, python_of

PARITY = Path(__file__).parents[1] / "target/release/parity"
PORTS = ("mlx-lm", "llama.cpp", "onnx")
_LEFT_OUT = ("COMMON", "TESTS", "TOOLS", "EXAMPLES", "SERVER", "APP")


def llama_cpp_build() -> Path:
    """The library of the converter's own source, since a file may need a runtime as new as its converter."""
    build, prefix = FOLDER / "llama.cpp-build", FOLDER / "llama.cpp"
    print("Building llama.cpp, which takes minutes the first time.", file=sys.stderr)
    options = [f"-DLLAMA_BUILD_{part}=OFF" for part in _LEFT_OUT] + ["-DBUILD_SHARED_LIBS=ON", "-DGGML_OPENMP=OFF"]
    options += ["-DCMAKE_BUILD_TYPE=Release", f"-DCMAKE_INSTALL_PREFIX={prefix}", "-DCMAKE_INSTALL_RPATH=$ORIGIN"]
    for words in (
        ["-S", llama_cpp_source(), "-B", build, "-G", "Ninja", *options],
        ["--build", build],
        ["--install", build],
    ):
        # A build that succeeds prints thousands of warnings.
        step = subprocess.run(["cmake", *map(str, words)], capture_output=True, text=True, check=False)
        if step.returncode:
            sys.exit(f"{step.stdout[-4000:]}{step.stderr[-4000:]}error: llama.cpp did not build.")
    return prefix


def survey(port: str, out: Path, flags: list[str]) -> int:
    variables = dict(os.environ)
    if port != "mlx-lm":
        # Both converters are written for the transformers that this environment has.
        flags = [*flags, f"--converter-python={python_of('optimum')}"]
    if port == "llama.cpp":
        variables["LLAMA_CPP_SOURCE"] = str(llama_cpp_source())
        variables["LLAMA_CPP"] = os.environ.get("LLAMA_CPP") or str(llama_cpp_build())
    return subprocess.run([PARITY, "survey", f"--port={port}", f"--out={out / port}", *flags], env=variables).returncode


def main() -> None:
    parser = argparse.ArgumentParser(prog="dev survey", description=__doc__)
    parser.add_argument("out", type=Path, metavar="OUT")
    parser.add_argument("--port", action="append", choices=PORTS, help="may be repeated [default: all]")
    options, flags = parser.parse_known_args()
    sys.exit(max(survey(port, options.out, flags) for port in options.port or PORTS))


if __name__ == "__main__":
    main()
