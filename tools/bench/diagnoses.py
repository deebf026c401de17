"""What the search for a cause costs on one block of SmolLM2, in runs of that block."""

import time
import timeit
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

import sweep

from .measure import ROUNDS, Row, at_most, judged

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = 1024
MOST_RUNS = 300

IS_HEAD = torch.arange(576) // 64 == 5
FAULTS: dict[str, Callable[[Tensor], Tensor]] = {
    "a lost head": lambda heads: heads * ~IS_HEAD,
    "a head of noise": lambda heads: heads + IS_HEAD * torch.randn_like(heads) * heads.std(),
}


@torch.no_grad()
def _seconds_of_a_block(block: Any, call: tuple[Any, Any]) -> float:
    args, kwargs = call
    return min(
        timeit.repeat(
            lambda: block(*args, **kwargs | {"cache": None}), timer=time.process_time, repeat=ROUNDS, number=1
        )
    )


def rows(folder: Path) -> Iterator[Row]:
    torch.set_num_threads(1)
    port = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32, attn_implementation="eager")
    port.model.layers, trace = port.model.layers[:1], folder / "trace.safetensors"
    block, calls = port.model.layers[0], list[Any]()
    block.register_forward_pre_hook(lambda _, args, kwargs: calls.append((args, kwargs)), with_kwargs=True)
    for title, fault in FAULTS.items():
        with block.self_attn.o_proj.register_forward_pre_hook(lambda _, args, fault=fault: fault(args[0])):
            ids = torch.randint(100, 40000, (1, TOKENS), generator=torch.Generator().manual_seed(0))
            sweep.record(port, {"input_ids": ids}, trace, steps=0, modules=["model.layers.0"])
        words = ["run", "--model", SMOLLM, "--trace", trace, "--partial", "--threads", 1]
        searched, plain = judged(*words, code=1), judged(*words, "--no-diagnosis", code=1)
        found = searched.report["first_breach"]
        if "head 5" not in (found["where"] or found["cause"]["detail"]):
            raise RuntimeError(f"{title} was not found: {found}")
        seconds, run = searched.cpu_seconds - plain.cpu_seconds, _seconds_of_a_block(block, calls[0])
        what = f"diagnosing {title} in SmolLM2, with {TOKENS} tokens"
        yield at_most(what, f"{seconds:.1f} s", f"one run of the block, {run * 1000:.0f} ms", seconds / run, MOST_RUNS)
