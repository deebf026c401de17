"""Runs the Arm wheel under qemu, in conda-forge's Python for Arm.

The compiler stays this machine's own, and is told to compile for Arm. Parity and IREE's runtime run as Arm code.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import numpy as np

from runtimes.install import conda_prefix

# Debian's libc6-arm64-cross.
ARM_LIBC = Path("/usr/aarch64-linux-gnu")
FOR_ARM = ("--iree-llvmcpu-target-triple=aarch64-unknown-linux-gnu", "--iree-llvmcpu-target-cpu=generic")
GOLDEN_RUN = ("run", "--family=llama", "--golden", *(f"--iree-flag={flag}" for flag in FOR_ARM))
# Each command, with the exit code that it must give.
TRIALS = {
    ("compare", "right.npz", "right.npz"): 0,
    ("compare", "right.npz", "wrong.npz"): 1,
    GOLDEN_RUN: 0,
    (*GOLDEN_RUN, "--fault=rope-theta"): 1,
}


def run_under_qemu(wheel: Path) -> None:
    if not shutil.which("qemu-aarch64") or not ARM_LIBC.exists():
        sys.exit("error: this needs qemu and Arm's C library. Install them (Debian: qemu-user libc6-arm64-cross).")
    python = conda_prefix("arm-python", "python=3.11", platform="linux-aarch64") / "bin/python"
    with tempfile.TemporaryDirectory() as scratch, zipfile.ZipFile(wheel) as archive:
        folder, values = Path(scratch), np.random.default_rng(0).normal(size=(64, 64)).astype(np.float32)
        archive.extractall(folder)
        numpy_for_arm = [
            "--python-platform=aarch64-manylinux_2_28",
            "--python-version=3.11",
            f"numpy=={np.__version__}",
        ]
        variables = os.environ | {"PARITY_PYTHON": sys.executable, "PYTHONPATH": "", "UV_SYSTEM_CERTS": "1"}
        subprocess.run(
            ["uv", "pip", "install", "--quiet", "--target", folder, *numpy_for_arm], env=variables, check=True
        )
        np.savez(folder / "right.npz", hidden=values)
        np.savez(folder / "wrong.npz", hidden=values.T.copy())
        for words, wanted in TRIALS.items():
            print("+ parity", *words, flush=True)
            command = ["qemu-aarch64", "-L", str(ARM_LIBC), str(python), "-m", "parity", *words]
            code = subprocess.run(command, cwd=folder, env=variables, check=False).returncode
            if code != wanted:
                sys.exit(f"error: under qemu it exited with {code}, and not {wanted}.")
    print(f"{wheel.name} ran under qemu.")
