"""Plants a fault in a sweep architecture, judges its trace, and counts the outcomes."""

import json
import re
import tempfile
import warnings
from collections import Counter
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import safe_open
from safetensors.torch import load_file

import forked
from sweep import ARCHITECTURES, load_port, record, save_checkpoint

from .fault import Plant, Planted, last_block

COLUMNS = ("planted", "caught", "located", "named", "wrong cause")
# The ladder of gains starts here and halves, on a prompt of this many tokens.
LARGEST_GAIN, LADDER_TOKENS = 0.08, 256


def _record(name: str, plant: Plant, seed: int, dtype: str, tokens: int | None, folder: Path) -> None:
    """Leaves the faulty trace, and what was planted with the first tensor that it changes."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    architecture = ARCHITECTURES[name]
    save_checkpoint(architecture, folder / "model", seed)
    port, inputs = load_port(architecture, folder / "model", dtype), architecture.inputs(seed)
    inputs = {"input_ids": torch.randint(4, 140, (1, tokens))} if tokens else inputs
    record(port, inputs, folder / "honest.safetensors", steps=1)
    with torch.no_grad():
        planted = plant(port)
    record(port, inputs, folder / "trace.safetensors", steps=1)
    honest, faulty = load_file(folder / "honest.safetensors"), load_file(folder / "trace.safetensors")
    with safe_open(folder / "trace.safetensors", "pt") as file:
        order = json.loads(file.metadata()["parity.order"])
    first = next((name for name in order if not torch.equal(honest[name], faulty[name])), None)
    (folder / "planted.json").write_text(json.dumps(asdict(planted) | {"first": first}))


def judge(name: str, plant: Plant, seed: int, dtype: str, *flags: str, tokens: int | None = None) -> tuple[Any, Any]:
    """What was planted, and the first breach."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        forked.call(_record, name, plant, seed, dtype, tokens, folder)
        words = ["--model", folder / "model", "--trace", folder / "trace.safetensors", "--threads", 1, *flags]
        result = forked.run("run", *words, "--out", folder / "report")
        breach = result.report["first_breach"] if result.code == 1 else None
        return json.loads((folder / "planted.json").read_text()), breach


def score(title: str, faults: list[tuple[str, Plant]], seed: int, dtype: str) -> Counter[str]:
    totals: Counter[str] = Counter()
    for name, plant in faults:
        planted, breach = judge(name, plant, seed, dtype)
        if planted["first"] is None:
            continue  # It changes nothing, so it is no fault.
        cause = breach["cause"] if breach and breach["cause"] and breach["cause"]["confirmed"] else None
        marks = ["planted", *(["caught"] if breach else [])]
        marks += ["located"] if breach and breach["stage"] == planted["first"] else []
        if cause:
            pattern = planted["right_cause"]
            marks.append(
                "named" if pattern and re.search(pattern, f"{cause['name']} {cause['detail']}") else COLUMNS[-1]
            )
        totals.update(marks)
        outcome = marks[-1] if breach else "missed"
        print(f"{title}, {dtype}, {name}: {planted['title']}: {outcome}", cause["detail"] if cause else "", flush=True)
    return totals


def _mlp_gain(gain: float, port: Any) -> Planted:
    last_block(port).mlp.register_forward_hook(lambda _, args, own: (own.double() * (1 + gain)).to(own.dtype))
    return Planted(f"an MLP {gain:.2g} too large", "module-gain")


def smallest_gain(seed: int, dtype: str, *flags: str) -> float:
    """By bisection, since a larger gain is no harder to catch."""
    caught, missed = 0, 21
    while missed - caught > 1:
        middle = (caught + missed) // 2
        plant = partial(_mlp_gain, LARGEST_GAIN / 2**middle)
        _, breach = judge("llama", plant, seed, dtype, "--no-diagnosis", *flags, tokens=LADDER_TOKENS)
        caught, missed = (middle, missed) if breach else (caught, middle)
    return float(LARGEST_GAIN / 2**caught)
