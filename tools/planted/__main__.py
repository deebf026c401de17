"""Scores parity on faults from outside its catalogue, and finds the smallest fault that it catches."""

import argparse
import sys
from functools import partial
from pathlib import Path

from sweep import ARCHITECTURES, DTYPES

from . import catalogue, drawn, placed, published
from .fault import Plant
from .reported import REPORTED
from .scoring import COLUMNS, score, smallest_gain
from .written import WRITTEN

PARTS = ["catalogue", "published", "drawn", "written", "placed", "reported", "smallest"]
BATCH = (placed.SEQUENCES, 36)


def main() -> None:
    parser = argparse.ArgumentParser(prog="dev selftest", description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--dtype", action="append", choices=list(DTYPES), help="may be repeated [default: f32]")
    parser.add_argument("--only", action="append", choices=PARTS)
    parser.add_argument("--family", action="append", default=[], help="limits the catalogue; may be repeated")
    parser.add_argument("--picture", type=Path, default=published.PICTURE, help="what SmolVLM is shown")
    options = parser.parse_args()
    parts = options.only or PARTS
    kinds: dict[str, list[tuple[str, Plant]]] = {
        "drawn": [(name, partial(drawn.draw, options.seed + at)) for at, name in enumerate(ARCHITECTURES)],
        "placed": [(name, partial(placed.draw, options.seed + at)) for at, name in enumerate(ARCHITECTURES)],
        "reported": REPORTED,
        "written": [(fault.architecture, fault) for fault in WRITTEN],
    }
    is_right = "catalogue" not in parts or catalogue.is_right(options.family)
    is_right &= "published" not in parts or published.are_right(options.picture)
    rows = {
        (kind, dtype): score(kind, faults, options.seed, dtype, BATCH if kind in ("placed", "reported") else None)
        for kind, faults in kinds.items()
        for dtype in options.dtype or ["f32"]
        if kind in parts
    }
    if rows:
        print(f"\n| faults | dtype | {' | '.join(COLUMNS)} |\n|---|---|{'--:|' * len(COLUMNS)}")
    for (kind, dtype), totals in rows.items():
        print(f"| {kind} | {dtype} | {' | '.join(str(totals[column]) for column in COLUMNS)} |")
    if "smallest" in parts:
        print("\n| dtype | smallest gain caught | by the floor alone |\n|---|--:|--:|")
        for dtype in DTYPES:
            gains = (smallest_gain(options.seed, dtype, *flags) for flags in ([], ["--no-below-floor"]))
            print(f"| {dtype} | {' | '.join(f'{gain:.2g}' for gain in gains)} |", flush=True)
    sys.exit(not is_right or any(totals["wrong cause"] + totals["wrong place"] for totals in rows.values()))


if __name__ == "__main__":
    main()
