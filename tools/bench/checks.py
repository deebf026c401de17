"""The first `parity.check` of a test run, which starts the warm worker, against the second."""

import os
import sys
from collections.abc import Iterator
from pathlib import Path

from .measure import PARITY, Row, at_most, command

# A process of its own, so that its first check is a first one.
TWO_CHECKS = """
import json, sys, time
import parity

def timed():
    start = time.perf_counter()
    parity.check(sys.argv[1], sys.argv[2], partial=True)
    return time.perf_counter() - start

print(json.dumps([timed(), timed()]))
"""


def rows(folder: Path) -> Iterator[Row]:
    model, trace = folder / "model", folder / "trace.safetensors"
    command(PARITY, "fixture", "--family", "qwen2", "--geometry", "shallow", "--out", model)
    command(PARITY, "capture", "--model", model, "--prompt", "Hello", "--out", trace)
    env = os.environ | {"PYTHONPATH": str(PARITY.parents[2] / "python")}
    ((first, second),) = command(sys.executable, "-c", TWO_CHECKS, trace, model, env=env).lines()
    what = "a second `parity.check`, on the shallow qwen2 fixture"
    yield at_most(what, f"{second:.2f} s", f"the first, {first:.2f} s", second / first, 0.2)
