"""Hunts each planted fault, and honest ports. Exits 1 if a fault is missed or misplaced, or an honest port fails."""

import argparse
import sys
import tempfile
from pathlib import Path

from . import honest, planted
from .faults import FAULTS


def main() -> None:
    parser = argparse.ArgumentParser(prog="dev hunts", description=__doc__)
    parser.add_argument("--only", action="append", choices=["faults", "honest"], help="may be repeated")
    parser.add_argument("--fault", action="append", choices=[fault.name for fault in FAULTS], help="may be repeated")
    parser.add_argument("--port", action="append", choices=honest.PORTS, help="an honest one; may be repeated")
    parser.add_argument("--inputs", type=int, default=1000, help="for each honest port")
    parser.add_argument("--max-tokens", type=int, default=320, help="for each honest port")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    picked = [part for part, names in (("faults", options.fault), ("honest", options.port)) if names]
    parts, results = options.only or picked or ["faults", "honest"], []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for fault in FAULTS if "faults" in parts else ():
            if fault.name in (options.fault or [fault.name]):
                results.append(planted.score(fault, folder, options.seed))
        for port in options.port or honest.PORTS if "honest" in parts else ():
            results.append(honest.score(port, folder, options.seed, options.inputs, options.max_tokens))
    print(f"\n{sum(results)} of {len(results)} right")
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
