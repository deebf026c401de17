"""What a trace's verdict costs: in forward passes, and in memory as a model or a prompt grows."""

import json
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from .measure import GIB, PARITY, ROUNDS, Measured, Row, at_most, command, judged

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
MEMORY_CAP = 3 * GIB // 2
AVX2 = {"ATEN_CPU_CAPABILITY": "avx2", "ONEDNN_MAX_CPU_ISA": "AVX2", "MKL_ENABLE_INSTRUCTIONS": "AVX2"}


def _traces(job: str, folder: Path, *arguments: object) -> Any:
    """In a process of its own, so that this one holds no model."""
    return json.loads(command(sys.executable, "-m", "bench.traces", job, folder, *arguments).stdout)


def _processor_seconds(run: Callable[[], Measured]) -> float:
    """Unlike the clock, other work on the machine hardly moves it."""
    return min(run().cpu_seconds for _ in range(ROUNDS))


def in_forward_passes(folder: Path) -> Iterator[Row]:
    eager = _traces("smolvlm", folder, SMOLVLM)["eager_seconds"]

    def words(trace: str) -> list[object]:
        return ["run", "--model", SMOLVLM, "--trace", folder / f"{trace}.safetensors", "--threads", 1]

    def seconds(trace: str, *flags: str, env: dict[str, str] | None = None) -> float:
        return _processor_seconds(lambda: judged(*words(trace), *flags, env={**os.environ, **(env or {})}))

    # A trace that is refused once the model has loaded takes only the start-up.
    start_up = _processor_seconds(lambda: command(PARITY, *words("unfit"), "--out", folder / "refused", code=2))
    against = f"one eager pass {eager:.1f} s"
    spent = {flags: seconds("f32", *flags) - start_up for flags in ((), ("--fast",))}
    for (flags, own), target in zip(spent.items(), (2.5, 1.5), strict=True):
        what = " ".join(["SmolVLM f32 trace", *(f"`{flag}`" for flag in flags)])
        yield at_most(f"{what}, processor time", f"{own:.1f} s", against, own / eager, target)
    has_only_avx2 = "avx512" not in Path("/proc/cpuinfo").read_text()
    wide = spent[()] if has_only_avx2 else seconds("f32", env=AVX2) - start_up
    narrow = seconds("bf16", env=AVX2) - start_up
    yield at_most(
        "SmolVLM bf16 trace on AVX2, processor time", f"{narrow:.1f} s", f"f32 {wide:.1f} s", narrow / wide, 1
    )


def as_layers_are_added(folder: Path) -> Iterator[Row]:
    for layers in (2, 8):
        case = folder / str(layers)
        _traces("experts", case, layers)
        size = sum(file.stat().st_size for file in (case / "model").iterdir()) / GIB
        run = judged("run", "--model", case / "model", "--trace", case / "trace.safetensors", cap=MEMORY_CAP)
        what, private = f"a mixture of experts, {layers} layers", f"{run.private_bytes / GIB:.2f} GiB private"
        yield Row(what, private, f"checkpoint {size:.1f} GiB", "", f"≤ {MEMORY_CAP / GIB:g} GiB", holds=True)


def as_tokens_are_added(folder: Path) -> Iterator[Row]:
    private = {}
    for tokens in (3000, 12000):
        case = folder / str(tokens)
        _traces("long", case, tokens)
        private[tokens] = judged("run", "--model", case / "model", "--trace", case / "trace.safetensors").private_bytes
    long, short = (f"{private[tokens] / GIB:.2f} GiB private" for tokens in (12000, 3000))
    yield at_most("a tiny model, 12,000 tokens", long, f"3,000 tokens {short}", private[12000] / private[3000], 4)


PARTS: dict[str, Callable[[Path], Iterator[Row]]] = {
    "verdict": in_forward_passes,
    "experts": as_layers_are_added,
    "tokens": as_tokens_are_added,
}
