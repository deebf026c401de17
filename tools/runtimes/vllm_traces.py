"""Records real vLLM, honest and with planted faults. It runs in vLLM's environment. Usage: KIND MODEL FOLDER."""

from . import vllm_on_cpu  # isort: skip

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from vllm import ModelRegistry, SamplingParams, _cpu_ops
from vllm.v1.core import kv_cache_utils

from parity_recorder.vllm import recording

PAGE = vllm_on_cpu.PAGE
RIVER = (
    "The river rises in the hills north of the town, runs past two mills and an old bridge of grey stone, and reaches "
    "the sea after forty miles of marsh and pasture. "
)
BREAD = (
    "The river is not our subject: to bake bread, mix flour with water, salt and yeast, knead it well, leave it in "
    "a warm place until it has doubled, and heat the oven to"
)
PROMPTS = [RIVER + "Where does it rise?", BREAD, RIVER + "How long is it?"]
INSIDE = ["model.layers.0.*.*_proj", "kv.0.*", "kv.29.*"]


@contextmanager
def in_decoding(plant: Callable[[dict[str, Any]], None]) -> Iterator[None]:
    """`plant` changes what attention is given, in the steps where every request has one row."""
    attend = _cpu_ops.cpu_attention_with_kv_cache

    def faulty(**given: Any) -> None:
        if len(given["query"]) == len(given["seq_lens"]):
            given |= {name: given[name].clone() for name in ("block_table", "seq_lens")}
            plant(given)
        attend(**given)

    with patch.object(_cpu_ops, "cpu_attention_with_kv_cache", faulty):
        yield


def neighbours_page(given: dict[str, Any]) -> None:
    given["block_table"][-1, 0] = given["block_table"][0, 0]


def whole_pages(given: dict[str, Any]) -> None:
    given["seq_lens"] += -given["seq_lens"] % PAGE


def table_never_cleared() -> Callable[[dict[str, Any]], None]:
    first_pages: list[int] = []

    def plant(given: dict[str, Any]) -> None:
        first_pages.append(int(given["block_table"][0, 0]))
        given["block_table"][0, 0] = first_pages[0]

    return plant


def weak_hash() -> Any:
    """The prefix cache tells pages apart by their first two tokens."""
    whole = kv_cache_utils.hash_block_tokens
    return patch.object(
        kv_cache_utils,
        "hash_block_tokens",
        lambda function, parent, ids, *rest: whole(function, parent, ids[:2], *rest),
    )


def slipping_positions() -> Any:
    def prepare(states: Any, starts: Any, computed: Any, positions: Any, lengths: Any) -> None:
        vllm_on_cpu.prepare_pos_seq_lens_cpu(states, starts, computed, positions, lengths)
        positions += int(starts[len(states)] == len(states))

    return patch.object(_cpu_ops, "prepare_pos_seq_lens_cpu", prepare)


@torch.inference_mode()
def record(llm: Any, path: Path, *rounds: list[str], modules: list[str] | None = None) -> None:
    llm.reset_prefix_cache()
    with recording(llm, path, modules):
        for prompts in rounds:
            llm.generate(prompts, SamplingParams(temperature=0, max_tokens=3, ignore_eos=True), use_tqdm=False)


def record_faults(llm: Any, folder: Path) -> None:
    faults = {
        "neighbours-page": (in_decoding(neighbours_page), [PROMPTS[:2]]),
        "table-never-cleared": (in_decoding(table_never_cleared()), [PROMPTS[:1], PROMPTS[1:2]]),
        "whole-pages": (in_decoding(whole_pages), [PROMPTS[:1]]),
        "weak-hash": (weak_hash(), [PROMPTS[:2]]),
        "slipping-positions": (slipping_positions(), [PROMPTS[:1]]),
    }
    for name, (planted, rounds) in faults.items():
        # What an earlier run has left in the pages is in no trace.
        with torch.inference_mode():
            llm.apply_model(lambda model: [one.kv_cache.zero_() for one in model.modules() if hasattr(one, "kv_cache")])
        with planted:
            record(llm, folder / f"{name}.safetensors", *rounds)


def main(kind: str, model: str, folder: Path) -> None:
    if kind == "own":
        ModelRegistry.register_model("LlamaForCausalLM", "vllm.model_executor.models.llama:LlamaForCausalLM")
    llm = vllm_on_cpu.start(
        model,
        dtype="bfloat16",
        max_model_len=128,
        max_num_batched_tokens=PAGE,
        max_num_seqs=3,
        tensor_parallel_size=3 if kind == "three-ranks" else 1,
        worker_extension_cls="parity_recorder.vllm.WorkerExtension",
    )
    record(llm, folder / f"{kind}.safetensors", PROMPTS, modules=None if kind == "transformers" else INSIDE)
    if kind == "transformers":
        record_faults(llm, folder)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], Path(sys.argv[3]))
