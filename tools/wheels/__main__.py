"""Builds the wheels into target/wheels. For another system than this one, it needs x86-64 Linux and micromamba."""

import argparse

from .building import ROOT, TARGETS, THIS_SYSTEM, build
from .emulated import run_under_qemu

OUT = ROOT / "target/wheels"


def main() -> None:
    parser = argparse.ArgumentParser(prog="dev wheels", description=__doc__)
    parser.add_argument("--only", action="append", choices=TARGETS, help="may be repeated")
    parser.add_argument("--emulate", action="store_true", help="then run the Arm Linux wheel under qemu")
    options = parser.parse_args()
    systems = options.only or list(TARGETS)
    if options.emulate and "linux-aarch64" not in systems:
        parser.error("--emulate runs the wheel for linux-aarch64. Add that to --only.")
    for system in systems:
        build(system, OUT, is_cross=systems != [THIS_SYSTEM])
    if options.emulate:
        run_under_qemu(max(OUT.glob("*linux*_aarch64.whl"), key=lambda wheel: wheel.stat().st_mtime))


if __name__ == "__main__":
    main()
