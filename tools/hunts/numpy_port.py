"""Llama and Mistral in numpy, for `--port python`. MODEL names its checkpoint, and FAULT one of its faults."""

import json
import os
import random
import signal
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load_file

Array = NDArray[Any]
FAULT = os.environ.get("FAULT")
CONFIG = json.loads(Path(os.environ["MODEL"], "config.json").read_text())
WEIGHTS = load_file(Path(os.environ["MODEL"], "model.safetensors"))
HEAD, WINDOW = CONFIG["head_dim"], CONFIG.get("sliding_window")
FREQUENCIES = (CONFIG["rope_parameters"]["rope_theta"] ** -(np.arange(0, HEAD, 2) / HEAD)).astype(np.float32)


@dataclass
class Cache:
    capacity: int
    steps: int = 0
    ids: Array = field(default_factory=lambda: np.zeros((1, 0)))
    layers: dict[int, tuple[Array, Array]] = field(default_factory=dict)


@dataclass
class Engine:
    """What outlives a request."""

    longest: int = 0
    last_prompt: tuple[int, ...] = ()


ENGINE = Engine()


def norm(hidden: Array, name: str) -> Array:
    return hidden / np.sqrt((hidden**2).mean(-1, keepdims=True) + CONFIG["rms_norm_eps"]) * WEIGHTS[f"{name}.weight"]


def linear(hidden: Array, name: str) -> Array:
    return hidden @ WEIGHTS[f"{name}.weight"].T


def rotated(heads: Array, positions: Array) -> Array:
    angles = positions[:, None, :, None] * FREQUENCIES
    first, second = np.split(heads, 2, axis=-1)
    cos, sin = np.cos(angles), np.sin(angles)
    return np.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


def positions_of(mask: Array, new: int, cache: Cache) -> Array:
    positions = (mask.cumsum(-1) - 1).clip(min=0)[:, -new:].astype(np.float32)
    if FAULT == "bf16-positions":
        return (positions.view(np.uint32) & 0xFFFF0000).view(np.float32)
    if FAULT == "step-counter-wraps" and cache.steps > 32:
        return positions - 32
    return positions


def visible(ids: Array, mask: Array, new: int, cache: Cache) -> Array:
    """`[batch, queries, keys]`."""
    total = mask.shape[1]
    past, keys = total - new, np.arange(total)
    queries = np.arange(past, total)[:, None]
    is_chunk, is_decode = past > 0 and new > 1, past > 0 and new == 1
    sees, real = keys <= queries, mask != 0
    if WINDOW:
        sees &= keys > queries - WINDOW + (FAULT == "window-rolls-early" and is_decode and total == WINDOW)
    if FAULT == "chunk-mask-from-the-top" and is_chunk:
        sees = keys <= queries - past
    if is_chunk and (FAULT == "chunk-not-causal" or (FAULT == "chunk-leaks-past-a-tile" and past >= 64)):
        sees = np.ones_like(sees)
    if FAULT == "first-tile-lost":
        sees &= (queries < 128) | (keys >= 128)
    if FAULT == "cache-never-grows":
        sees &= keys < cache.capacity
    if FAULT == "end-token-as-padding":
        real &= ids != CONFIG["eos_token_id"]
    if FAULT == "padding-of-one-page":
        real |= keys >= 16
    # A row of padding sees itself, so that its softmax is finite.
    return (sees & real[:, None]) | (keys == queries)


def unmasked_zeros(total: int, new: int) -> int:
    """How many empty places of the cache get a share of the attention."""
    if FAULT == "tail-tile-unmasked" and new > 64:
        return -total % 64
    if FAULT == "page-past-the-end" and new == 1 and total % 16 == 0:
        return 16
    return max(0, ENGINE.longest - total) if FAULT == "slot-keeps-its-length" and new == total else 0


def attention(hidden: Array, layer: int, positions: Array, sees: Array, cache: Cache) -> Array:
    name, (batch, new, _) = f"model.layers.{layer}.self_attn", hidden.shape
    queries, keys, values = (
        linear(hidden, f"{name}.{part}_proj").reshape(batch, new, -1, HEAD).swapaxes(1, 2) for part in "qkv"
    )
    if FAULT == "layout-guessed-from-shape" and new == HEAD:
        values = values.swapaxes(2, 3)
    queries, keys = rotated(queries, positions), rotated(keys, positions)
    if layer in cache.layers:
        keys, values = (np.concatenate(both, axis=2) for both in zip(cache.layers[layer], (keys, values), strict=True))
        if FAULT == "two-slots-only":
            values = values[np.arange(batch) % 2]
    cache.layers[layer] = keys, values
    keys, values = (part.repeat(queries.shape[1] // part.shape[1], axis=1) for part in (keys, values))
    scores = np.where(sees[:, None], queries @ keys.swapaxes(2, 3) * HEAD**-0.5, -np.inf)
    highest = scores.max(-1, keepdims=True)
    shares = np.exp(scores - highest)
    shares /= shares.sum(-1, keepdims=True) + unmasked_zeros(keys.shape[2], new) * np.exp(-highest.clip(min=-50))
    return linear((shares @ values).swapaxes(1, 2).reshape(batch, new, -1), f"{name}.o_proj")


def mlp(hidden: Array, name: str) -> Array:
    gate = linear(hidden, f"{name}.gate_proj")
    return linear(gate / (1 + np.exp(-gate)) * linear(hidden, f"{name}.up_proj"), f"{name}.down_proj")


def break_down(batch: int, new: int, is_decode: bool) -> None:
    if FAULT == "no-graph-for-the-batch" and is_decode and batch & (batch - 1):
        raise IndexError("the padded batch has no metadata")
    if FAULT == "padded-graph-hangs" and is_decode and batch > 8 and batch % 8:
        time.sleep(3600)
    if FAULT == "workspace-overrun" and new > 200:
        signal.raise_signal(signal.SIGSEGV)


def embedded(ids: Array, is_new: bool) -> Array:
    hidden = WEIGHTS["model.embed_tokens.weight"][ids.astype(np.int16) if FAULT == "ids-in-16-bits" else ids]
    if is_new:
        prompt = tuple(ids[0].tolist())
        if FAULT == "shared-prefix-not-trimmed" and len(prompt) > 32 and prompt[:33] == ENGINE.last_prompt[:33]:
            hidden[:, 32:] = 0.5 * hidden[:, 32:]
        ENGINE.last_prompt = prompt
    is_spoilt = (FAULT == "one-odd-length" and ids.shape[1] == 77) or (
        FAULT == "race" and ids.shape[1] > 40 and random.random() < 0.4
    )
    return np.roll(hidden, 1, axis=-1) if is_spoilt else hidden


def step(inputs: dict[str, Array], state: Cache | None) -> tuple[dict[str, Array], Cache]:
    ids, mask = inputs["input_ids"], inputs["attention_mask"]
    batch, new = ids.shape
    break_down(batch, new, state is not None and new == 1)
    cache = state or Cache(capacity=0, ids=ids[:, :0])
    cache.ids = np.concatenate([cache.ids, ids], axis=1)
    if state is None or new > 1:
        cache.capacity = -(-mask.shape[1] // 32) * 32
    else:
        cache.steps += 1
    positions, sees = positions_of(mask, new, cache), visible(cache.ids, mask, new, cache)
    hidden, tensors = embedded(ids, state is None), {}
    for layer in range(CONFIG["num_hidden_layers"]):
        name = f"model.layers.{layer}"
        hidden = hidden + attention(norm(hidden, f"{name}.input_layernorm"), layer, positions, sees, cache)
        hidden = tensors[name] = hidden + mlp(norm(hidden, f"{name}.post_attention_layernorm"), f"{name}.mlp")
    ENGINE.longest = new if state is None else ENGINE.longest
    return tensors | {"output.logits": linear(norm(hidden, "model.norm"), "lm_head")}, cache
