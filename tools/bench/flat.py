"""A flat trace beside its requests as traces of their own, and how its cost grows with their number."""

import random
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from paged_engine import PagedEngine

from .measure import PARITY, Row, at_most, command, judged

PROMPT_TOKENS, AT_ONCE = 12, 50
FEW, MANY = 100, 1000


def _served(model: Path, count: int, path: Path) -> Path:
    """Each step has the prompts of some requests, and a token for each of those before them."""
    engine, chance = PagedEngine(model, torch.bfloat16, pages=4 * count), random.Random(0)
    for first in range(0, count + 1, AT_ONCE):
        lengths = {
            one: PROMPT_TOKENS if one >= first else 1
            for one in range(max(0, first - AT_ONCE), min(count, first + AT_ONCE))
        }
        engine.step({request: chance.choices(range(3, 200), k=length) for request, length in lengths.items()})
    return engine.recorder.save(path)


def _apart(flat: Path, folder: Path) -> Path:
    tensors, traces = load_file(flat), dict[int, list[dict[str, torch.Tensor]]]()
    for step in range(sum(name.endswith("input.request") for name in tensors)):
        prefix = f"step.{step}." if step else ""
        own = {
            name.removeprefix(prefix): one
            for name, one in tensors.items()
            if name.startswith(prefix) and (step or not name.startswith("step."))
        }
        requests, logits = own.pop("input.request"), own.pop("output.logits")
        for place, request in enumerate(requests.unique_consecutive().tolist()):
            rows = {name: one[requests == request] for name, one in own.items()}
            traces.setdefault(request, []).append(rows | {"output.logits": logits[place : place + 1].clone()})
    folder.mkdir()
    for request, (prompt, decoded) in traces.items():
        save_file(prompt | {f"step.1.{name}": one for name, one in decoded.items()}, folder / f"{request}.safetensors")
    return folder


def _seconds(model: Path, trace: Path) -> float:
    """Of the processor, so that other work on the machine counts less."""
    return judged("run", "--model", model, "--trace", trace, "--threads", 1).cpu_seconds


def rows(folder: Path) -> Iterator[Row]:
    model = folder / "model"
    command(PARITY, "fixture", "--family", "llama", "--geometry", "shallow", "--out", model)
    traces = {count: _served(model, count, folder / f"{count}.safetensors") for count in (1, FEW, MANY)}
    start, few, many = (_seconds(model, trace) for trace in traces.values())
    apart = _seconds(model, _apart(traces[FEW], folder / "apart")) - start
    few, many = few - start, many - start
    yield at_most(
        f"a flat trace of {FEW} requests, less start-up", f"{few:.1f} s", f"apart: {apart:.1f} s", few / apart, 1.2
    )
    yield at_most(
        f"a flat trace of {MANY} requests, less start-up",
        f"{many:.1f} s",
        f"{FEW}: {few:.1f} s",
        many / few,
        1.2 * MANY / FEW,
    )
