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

COLUMNS = ("planted", "caught", "located", "named", "wrong cause", "wrong place")
# The ladder of gains starts here and halves, on a prompt of this many tokens.
LARGEST_GAIN, LADDER_TOKENS = 0.08, 256
# What a `where` measures on the output itself, and fits nothing for.
MEASURED = re.compile("the output is wrong only in|it begins at position|the (\\d+ )?decode steps? before it")

# Of a prompt of text alone: sequences and tokens.
Shape = tuple[int, int]


def _record(name: str, plant: Plant, seed: int, dtype: str, shape: Shape | None, folder: Path) -> None:
    """Leaves the faulty trace, and what was planted with the first tensor that it changes."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    architecture = ARCHITECTURES[name]
    save_checkpoint(architecture, folder / "model", seed)
    port, inputs = load_port(architecture, folder / "model", dtype), architecture.inputs(seed)
    inputs = {"input_ids": torch.randint(4, 140, shape)} if shape and set(inputs) == {"input_ids"} else inputs
    record(port, inputs, folder / "honest.safetensors", steps=1)
    with torch.no_grad():
        planted = plant(port)
    record(port, inputs, folder / "trace.safetensors", steps=1)
    honest, faulty = load_file(folder / "honest.safetensors"), load_file(folder / "trace.safetensors")
    with safe_open(folder / "trace.safetensors", "pt") as file:
        order = json.loads(file.metadata()["parity.order"])
    first = next((name for name in order if not torch.equal(honest[name], faulty[name])), None)
    (folder / "planted.json").write_text(json.dumps(asdict(planted) | {"first": first}))


def judge(name: str, plant: Plant, seed: int, dtype: str, *flags: str, shape: Shape | None = None) -> tuple[Any, Any]:
    """What was planted, and the first breach."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        forked.call(_record, name, plant, seed, dtype, shape, folder)
        words = ["--model", folder / "model", "--trace", folder / "trace.safetensors", "--threads", 1, *flags]
        result = forked.run("run", *words, "--out", folder / "report")
        breach = result.report["first_breach"] if result.code == 1 else None
        return json.loads((folder / "planted.json").read_text()), breach


def _marks(planted: Any, breach: Any) -> tuple[list[str], str]:
    """With what parity said. A fitted place counts as wrong unless it is the planted one."""
    if not breach:
        return ["planted"], ""
    marks = ["planted", "caught", *(["located"] if breach["stage"] == planted["first"] else [])]
    pattern, cause = planted["right_cause"], breach["cause"]
    if cause and cause["confirmed"]:
        is_right = pattern and re.search(pattern, f"{cause['name']} {cause['detail']}")
        return [*marks, "named" if is_right else "wrong cause"], cause["detail"]
    place = breach["where"] or ""
    if pattern and re.search(pattern, place):
        return [*marks, "named"], place
    module = re.match("the error arises in `(.+?)`", place)
    is_true = not place or MEASURED.match(place) or (module and module[1] in planted["title"])
    is_true = is_true or (planted["true_place"] and re.search(planted["true_place"], place))
    return [*marks, *([] if is_true else ["wrong place"])], place


def score(title: str, faults: list[tuple[str, Plant]], seed: int, dtype: str, shape: Shape | None) -> Counter[str]:
    totals: Counter[str] = Counter()
    for name, plant in faults:
        planted, breach = judge(name, plant, seed, dtype, shape=shape)
        if planted["first"] is None:
            continue  # It changes nothing, so it is no fault.
        marks, said = _marks(planted, breach)
        totals.update(marks)
        print(f"{title}, {dtype}, {name}: {planted['title']}: {marks[-1] if breach else 'missed'}", said, flush=True)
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
        _, breach = judge("llama", plant, seed, dtype, "--no-diagnosis", *flags, shape=(1, LADDER_TOKENS))
        caught, missed = (middle, missed) if breach else (caught, middle)
    return float(LARGEST_GAIN / 2**caught)
