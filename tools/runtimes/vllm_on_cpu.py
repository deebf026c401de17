"""Lets vLLM's CUDA wheel run on a CPU, on loopback. All of it is its own but the kernels, which are these.

It decodes greedily only. Import it before anything of vLLM's, in the main module, so that each worker does too.
"""

import os

os.environ.update(
    VLLM_TARGET_DEVICE="cpu",
    VLLM_ENABLE_V1_MULTIPROCESSING="0",
    VLLM_CPU_OMP_THREADS_BIND="nobind",
    VLLM_NO_USAGE_STATS="1",
    DO_NOT_TRACK="1",
    VLLM_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
)

import itertools
import socket
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from vllm.utils import network_utils


def _port_on_loopback(*_: object, **__: object) -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


network_utils._get_open_port = _port_on_loopback

from vllm import _cpu_ops, triton_utils  # noqa: E402
from vllm.model_executor.layers import utils as layer_utils  # noqa: E402
from vllm.platforms.cpu import CpuPlatform  # noqa: E402

PAGE = 32


def _kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    setattr(_cpu_ops, function.__name__, function)
    return function


def _requests(states: Tensor, starts: Tensor) -> Iterator[tuple[int, int, slice]]:
    """Each one's place in the batch, its place among the runner's states, and its rows."""
    for place, (state, bounds) in enumerate(zip(states.tolist(), itertools.pairwise(starts.tolist()), strict=False)):
        if state >= 0:
            yield place, state, slice(*bounds)


@_kernel
def gather_block_table_cpu(tables: Tensor, gathered: Tensor, states: Tensor, *_: object) -> None:
    gathered[: len(states)] = tables[states.long()]


@_kernel
def compute_slot_mapping_cpu(
    tables: Tensor, slots: Tensor, states: Tensor, starts: Tensor, positions: Tensor, page: int, _: bool, unused: int
) -> None:
    slots[:] = unused
    for _place, state, rows in _requests(states, starts):
        slots[rows] = tables[state, positions[rows] // page] * page + positions[rows] % page


@_kernel
def prepare_prefill_inputs_cpu(
    ids: Tensor, _: Tensor, states: Tensor, starts: Tensor, known: Tensor, prompt_lengths: Tensor, computed: Tensor
) -> None:
    for _place, state, rows in _requests(states, starts):
        if computed[state] < prompt_lengths[state]:
            ids[rows] = known[state].narrow(0, int(computed[state]), rows.stop - rows.start)


@_kernel
def prepare_pos_seq_lens_cpu(
    states: Tensor, starts: Tensor, computed: Tensor, positions: Tensor, lengths: Tensor
) -> None:
    lengths[:] = 0
    for place, state, rows in _requests(states, starts):
        lengths[place] = computed[state] + rows.stop - rows.start
        positions[rows] = torch.arange(int(computed[state]), int(lengths[place]))


@_kernel
def combine_sampled_and_draft_tokens_cpu(
    ids: Tensor, states: Tensor, sampled: Tensor, starts: Tensor, lengths: Tensor, prompt_lengths: Tensor, *_: object
) -> Tensor:
    last_rows, own = starts[1 : len(states) + 1].long() - 1, states.long()
    decodes = lengths[: len(own)] > torch.as_tensor(prompt_lengths)[own]
    ids[last_rows[decodes]] = sampled[own[decodes], 0].to(ids.dtype)
    return last_rows


@_kernel
def post_update_cpu(states: Tensor, computed: Tensor, latest: Tensor, _: object, *rest: Tensor) -> None:
    sampled, counts, _rejected, starts, known, totals = rest
    for place, state, rows in _requests(states, starts):
        computed[state] += rows.stop - rows.start
        if counts[place]:
            latest[state] = known[state, totals[state]] = int(sampled[place, 0])
            totals[state] += 1


@_kernel
def gumbel_sample_cpu(logits: Tensor, *_: object) -> Tensor:
    return logits.argmax(-1)


@_kernel
def cpu_attn_get_scheduler_metadata(**_: object) -> None:
    return None


@_kernel
def cpu_attn_reshape_and_cache(
    key: Tensor, value: Tensor, keys: Tensor, values: Tensor, slots: Tensor, *_: object, **__: object
) -> None:
    for new, cache in ((key, keys), (value, values)):
        cache[slots // PAGE, :, slots % PAGE] = new[: len(slots)]


@_kernel
def cpu_attention_with_kv_cache(**given: Any) -> None:
    bounds = itertools.pairwise(given["query_start_loc"].tolist())
    for (first, end), length, table in zip(bounds, given["seq_lens"].tolist(), given["block_table"], strict=False):
        positions = torch.arange(length)
        slots = table[positions // PAGE].long(), slice(None), positions % PAGE
        heads = (given["query"][first:end], given["key_cache"][slots], given["value_cache"][slots])
        query, keys, values = (one.transpose(0, 1).float() for one in heads)
        sees = positions <= positions[first - end :, None]
        attended = functional.scaled_dot_product_attention(
            query, keys, values, sees, scale=given["scale"], enable_gqa=True
        )
        given["output"][first:end] = attended.transpose(0, 1)


def _use_torchs_linear(layer: Any, **_: object) -> None:
    layer.cpu_linear = functional.linear


def _configure(platform: type, config: Any, own: Callable[[Any], None] = CpuPlatform.check_and_update_config) -> None:
    """On x86 vLLM insists on Triton's CPU back end, though the runner that it has for Arm needs none."""
    triton_utils.HAS_TRITON = True
    own(config)
    triton_utils.HAS_TRITON = False


CpuPlatform.check_and_update_config = classmethod(_configure)
CpuPlatform.uses_standalone_cpu_model_runner = classmethod(lambda platform: True)
layer_utils.dispatch_cpu_unquantized_gemm = _use_torchs_linear
vars(torch.ops._C)["init_cpu_memory_env"] = lambda nodes: None


def start(model: str, **settings: Any) -> Any:
    from vllm import LLM

    on_cpu = {"kv_cache_memory_bytes": 200 << 20, "gpu_memory_utilization": 0.1, "async_scheduling": False}
    compilation = {"mode": 0, "custom_ops": ["none"]}
    return LLM(model, enforce_eager=True, block_size=PAGE, compilation_config=compilation, **on_cpu | settings)
