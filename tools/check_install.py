"""Installs the committed tree as users do, and runs each install with the checkout moved away."""

import argparse
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parent.parent
UV = Path(sys.executable).with_name("uv")
PARTS = ["recorder", "wheel", "git"]

RECORD = """
import numpy, parity_recorder
recorder = parity_recorder.Recorder("trace.safetensors")
recorder.record("input.input_ids", numpy.arange(4))
assert recorder.save().read_bytes().endswith(numpy.arange(4).tobytes())
"""
ALONE = """
from importlib.metadata import distributions
installed = {found.name.replace("_", "-") for found in distributions()} - {"pip", "setuptools"}
assert installed == {"numpy", "parity-recorder"}, installed
"""
A_USERS_TEST = """
import parity, parity_recorder

def test_a_trace(pytestconfig):
    assert parity.Recorder is parity_recorder.Recorder
    assert pytestconfig.pluginmanager.has_plugin("parity.pytest_plugin")
    parity.check("v1/trace.safetensors", "v1/model", map={"ignore": ["step.*"]})
"""


@dataclass
class Machine:
    """A user's shell, in a folder that holds a clone."""

    folder: Path
    env: dict[str, str]

    def run(self, *words: object) -> None:
        print("+", *(str(word).strip().partition("\n")[0] for word in words), flush=True)
        subprocess.run([str(word) for word in words], cwd=self.folder, env=self.env, check=True)

    def install(self, part: str, *words: object) -> None:
        self.run(f"{part}/bin/pip", "install", "--quiet", *words)

    def install_dependencies(self, part: str) -> None:
        # uv links the gigabytes of dependencies from its cache in seconds, and pip then finds them there.
        wanted = ["-r", "clone/pyproject.toml", "--extra", "iree", "pytest"]
        self.run(UV, "pip", "install", "-q", "--python", f"{part}/bin/python", *wanted)


def install(machine: Machine, part: str, wheel: Path | None) -> None:
    url = f"git+file://{machine.folder}/clone"
    machine.run(sys.executable, "-m", "venv", part)
    if part == "recorder":
        machine.install(part, "./clone/python/recorder")
        machine.install(part, "--force-reinstall", "--no-deps", f"{url}#subdirectory=python/recorder")
    elif part == "wheel":
        machine.install_dependencies(part)
        if wheel is None:
            machine.run(f"{part}/bin/pip", "wheel", "--quiet", "--no-deps", "--wheel-dir", "wheels", "./clone")
        machine.install(part, wheel.resolve() if wheel else next((machine.folder / "wheels").glob("parity-*.whl")))
    else:
        # This one has both packages.
        machine.install_dependencies(part)
        machine.install(part, url, "./clone/python/recorder")


def use(machine: Machine, part: str) -> None:
    machine.run(f"{part}/bin/python", "-c", RECORD)
    if part == "recorder":
        machine.run(f"{part}/bin/python", "-c", ALONE)
    else:
        machine.run(f"{part}/bin/pytest", "--quiet", "test_port.py")
        machine.run(f"{part}/bin/parity", "run", "--family", "qwen2_5_vl")


def main() -> None:
    parser = argparse.ArgumentParser(prog="dev check-install", description=__doc__)
    parser.add_argument("--only", action="append", choices=PARTS, help="may be repeated")
    parser.add_argument("--wheel", type=Path, help="one that `./dev wheels` has built; alone, only it is checked")
    options = parser.parse_args()
    parts = options.only or (["wheel"] if options.wheel else PARTS)

    # Without what ./dev sets up, as a user's shell is.
    own = ("PYO3_PYTHON", "LIBCLANG_PATH", "BINDGEN_EXTRA_CLANG_ARGS", "PYTHONPATH", "VIRTUAL_ENV")
    env = {name: value for name, value in os.environ.items() if name not in own}
    env["PATH"] = os.pathsep.join(part for part in env["PATH"].split(os.pathsep) if not part.startswith(str(ROOT)))
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        # The two builds share their dependencies' objects.
        machine = Machine(folder, {"CARGO_TARGET_DIR": str(folder / "target"), "UV_SYSTEM_CERTS": "1"} | env)
        machine.run("git", "clone", "--quiet", ROOT, "clone")
        for part in parts:
            install(machine, part, options.wheel)
        (folder / "clone/tests/released/v1").rename(folder / "v1")
        (folder / "clone").rename(folder / "moved")
        (folder / "test_port.py").write_text(A_USERS_TEST)
        for part in parts:
            use(machine, part)
    print(f"These installs passed: {', '.join(parts)}.")


if __name__ == "__main__":
    main()
