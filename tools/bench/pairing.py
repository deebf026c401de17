"""What it costs to find the names of a dump's tensors, beside judging them."""

import zlib
from collections.abc import Iterator
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

import sweep

from .measure import GIB, PARITY, Measured, Row, at_most, command, judged

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = 64
ENDS = ["model.embed_tokens", "model.norm", "output.logits"]
INNER = ["", ".*_layernorm", ".self_attn", ".mlp", ".*.*_proj", ".mlp.act_fn"]


def _judged(trace: Path) -> Measured:
    return judged("run", "--model", SMOLLM, "--trace", trace, "--threads", 1)


def _unnamed(trace: Path) -> tuple[Path, int]:
    tensors = {f"t{zlib.crc32(name.encode())}": tensor.clone() for name, tensor in load_file(trace).items()}
    save_file(tensors, hidden := trace.with_stem(f"{trace.stem}-unnamed"))
    return hidden, len(tensors)


def rows(folder: Path) -> Iterator[Row]:
    port = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    ids = torch.randint(100, 40000, (1, TOKENS), generator=torch.Generator().manual_seed(0))
    layers = [f"model.layers.{at}" for at in range(port.config.num_hidden_layers)]
    save_file({"input.unknown": torch.zeros(1), "lm_head": torch.rand(9)}, folder / "unfit.safetensors")
    # A trace that is refused once the model has loaded takes only the start-up.
    refused = ["--trace", folder / "unfit.safetensors", "--out", folder / "refused"]
    start_up = command(PARITY, "run", "--model", SMOLLM, *refused, code=2).cpu_seconds
    costs = {}
    for title, inner in {"few": INNER[:1], "many": INNER}.items():
        named = folder / f"{title}.safetensors"
        modules = [*ENDS, *(layer + part for layer in layers for part in inner)]
        sweep.record(port, {"input_ids": ids}, named, steps=0, modules=modules)
        hidden, count = _unnamed(named)
        costs[count] = _judged(named).cpu_seconds - start_up, _judged(hidden)
    (few, (_, small)), (many, (judging, large)) = costs.items()
    whole = large.cpu_seconds - start_up
    measured = f"{whole - judging:.1f} s, {large.private_bytes / GIB:.2f} GiB"
    yield at_most(f"pairing {many} tensors of SmolLM2", measured, f"judging, {judging:.1f} s", whole / judging - 1, 1)
    against = small.cpu_seconds - start_up
    what = f"a verdict on {many} unnamed tensors"
    yield at_most(what, f"{whole:.1f} s", f"on {few}, {against:.1f} s", whole / against, 1.5 * many / few)
