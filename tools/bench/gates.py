"""How the cost of a gate grows with its matrix."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

from .measure import PARITY, ROUNDS, Row, at_most, command

# The cheapest run that there is, so that the gate's own bookkeeping weighs as much as it can.
RUN = '[[run]]\nname = "{}"\nfamilies = ["llama"]\ngolden = true\ncases = ["text_only"]\n'
FEW, MANY = 10, 100


def _seconds(runs: int, folder: Path) -> dict[str, float]:
    config = folder / "parity.toml"
    config.write_text("".join(RUN.format(number) for number in range(runs)))
    with tempfile.TemporaryDirectory(dir=folder) as out:
        gate = command(PARITY, "gate", "--config", config, "--out", out)
        return {"elapsed": gate.seconds, "CPU": gate.cpu_seconds}


def rows(folder: Path) -> Iterator[Row]:
    # The first run compiles the programs.
    _seconds(1, folder)
    rounds = [{runs: _seconds(runs, folder) for runs in (FEW, MANY)} for _ in range(ROUNDS)]
    for clock in ("elapsed", "CPU"):
        few, many = (min(measured[runs][clock] for measured in rounds) for runs in (FEW, MANY))
        yield at_most(f"a gate of {MANY} runs, {clock}", f"{many:.2f} s", f"one of {FEW} {few:.2f} s", many / few, 11)
