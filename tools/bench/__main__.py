"""Prints the performance table. A missed target is reported; only a run that fails is an error."""

import argparse
import re
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from . import (
    checks,
    comparers,
    diagnoses,
    engine,
    flat,
    gates,
    hunts,
    narrow_cpu,
    operations,
    oracle,
    pairing,
    runs,
    servers,
    watching,
)
from .measure import GIB, PARITY, Row, command

FULL_SIZE = {
    "llava-interleave-0.5b": "llava",
    "Qwen2-VL-2B": "qwen2_vl",
    "Qwen3-VL-2B": "qwen3_vl",
    "Qwen2.5-VL-3B": "qwen2_5_vl",
    "Youtu-VL-4B": "youtu_vl",
}
SMALL: dict[str, Callable[[Path], Iterator[Row]]] = {
    "compare": comparers.rows,
    "check": checks.rows,
    "diagnosis": diagnoses.rows,
    "fixture": runs.on_a_fixture,
    "flat": flat.rows,
    "gate": gates.rows,
    "hunt": hunts.rows,
    "operations": operations.rows,
    "pairing": pairing.rows,
    "port-on-avx2": narrow_cpu.rows,
    "server": servers.rows,
    "watch": watching.rows,
    "SmolVLM": partial(engine.beside_hugging_face, "SmolVLM", "HuggingFaceTB/SmolVLM-256M-Instruct", 32),
    **oracle.PARTS,
}
PARTS = [*SMALL, *FULL_SIZE]


def rows(part: str, folder: Path) -> Iterator[Row]:
    if part in SMALL:
        yield from SMALL[part](folder)
    else:
        model = folder / "model"
        command(PARITY, "fixture", "--family", FULL_SIZE[part], "--geometry", part, "--out", model)
        is_timed = FULL_SIZE[part] == "qwen2_5_vl"
        if is_timed:
            yield from engine.beside_hugging_face(part, model, 6, folder)
            yield from engine.window_scaling(model, folder)
        yield from runs.at_full_size(part, model, folder, has_large_picture=is_timed)


def hardware() -> str:
    text = Path("/proc/cpuinfo").read_text() + Path("/proc/meminfo").read_text()
    facts = dict(re.findall(r"^(.*?)\s*: *(.*)$", text, re.MULTILINE))
    features = [
        name for name in ("avx2", "avx512f", "avx512_bf16", "amx_bf16") if name in facts.get("flags", "").split()
    ]
    memory = (int(facts["MemTotal"].split()[0]) << 10) / GIB
    name = f"{facts.get('model name')}, family {facts.get('cpu family')} model {facts.get('model')}"
    return f"{name} ({' '.join(features)}), {engine.THREADS} threads, {memory:.0f} GiB"


def main() -> None:
    parser = argparse.ArgumentParser(prog="dev bench", description=__doc__)
    parser.add_argument("--only", action="append", choices=PARTS, help="may be repeated")
    parts = parser.parse_args().only or PARTS
    print(f"{hardware()}\n\n| what | parity | against | result | target | |\n|---|---|---|--:|--:|---|")
    for part in parts:
        # Beside the build, since the system's temporary folder may be held in memory.
        with tempfile.TemporaryDirectory(prefix="bench-", dir=PARITY.parents[1]) as folder:
            for row in rows(part, Path(folder)):
                print(row, flush=True)


if __name__ == "__main__":
    main()
