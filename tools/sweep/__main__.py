"""Judges honest ports of tiny seeded architectures. Anything but a pass is a defect of parity's."""

import argparse
import json
import sys
import tempfile
from collections import Counter
from pathlib import Path

from . import ARCHITECTURES, DTYPES, Kind
from .judging import judge


def main() -> None:
    parser = argparse.ArgumentParser(prog="dev sweep", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"an architecture, or one of {', '.join(Kind)}")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--dtype", action="append", choices=list(DTYPES), help="may be repeated [default: f32, bf16]")
    parser.add_argument("--out", type=Path, help="keep the checkpoints, traces and reports in this new folder")
    parser.add_argument(
        "--unnamed",
        action="store_true",
        help="hide all names, and add a faulty port, whose breach must be the named trace's",
    )
    options = parser.parse_args()
    if unknown := set(options.names) - {*ARCHITECTURES, *Kind}:
        parser.error(f"no architecture is named {', '.join(sorted(unknown))}. There are {', '.join(ARCHITECTURES)}.")
    if options.out and options.out.exists():
        parser.error(f"{options.out} exists already. Give a new folder.")

    totals: Counter[str] = Counter()
    with tempfile.TemporaryDirectory() as scratch:
        for name, architecture in ARCHITECTURES.items():
            if options.names and not {name, architecture.kind} & set(options.names):
                continue
            outcomes = judge(
                name,
                Path(options.out or scratch, name),
                options.seed,
                options.dtype or ["f32", "bf16"],
                options.unnamed,
            )
            totals.update(outcome.word for outcome in outcomes.values())
            print(f"{name:30}", ", ".join(f"{trace} {outcome.word}" for trace, outcome in outcomes.items()), flush=True)
            for trace, outcome in outcomes.items():
                if outcome.said:
                    print(f"    {trace}: {outcome.said}")
    print(json.dumps(totals))
    sys.exit(set(totals) != {"pass"})


if __name__ == "__main__":
    main()
