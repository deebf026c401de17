"""What the checkpoint's config says of each setting that a converted file may hold."""

import math
from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from .config import Config, as_transformers_reads
from .formats import Array
from .source import Source

LAYERS = ("num_hidden_layers", "n_layer", "num_layers", "depth")
WIDTH = ("embed_dim", "hidden_size", "n_embd", "d_model", "dim")
HEADS = ("num_attention_heads", "n_head", "num_heads", "n_heads")
KEY_VALUE_HEADS = ("num_key_value_heads", "num_kv_heads", "attn_config.kv_n_heads")
EPSILON = ("rms_norm_eps", "layer_norm_eps", "layer_norm_epsilon", "norm_eps", "norm_epsilon")
# These models' code has the epsilon, and their configs have none.
_FIXED_EPSILONS = {"distilbert": 1e-12, "olmo": 1e-5, "dbrx": 1e-5}
_FIXED_IN_A_TOWER = 1e-6
# What llama.cpp's converter writes for a frequency that does not turn.
_STILL = 1e30


class Stated(NamedTuple):
    key: str
    value: Any


class Section:
    """The part of a config that is about one model: the decoder, or a tower."""

    def __init__(self, source: Source, name: str = "text_config") -> None:
        self._source, self._name = source, name
        self.prefix = "" if name == "text_config" else f"{name}."

    def _part(self, config: Config) -> Config:
        config = config.get("thinker_config") or config
        return config.get(self._name) or ({} if self.prefix else config)

    @cached_property
    def _as_read(self) -> Config:
        return self._part(as_transformers_reads(self._source.config))

    def each(self, *keys: str) -> Iterator[Stated]:
        """What is written comes first, and then the class's defaults."""
        for config in (lambda: self._part(self._source.config), lambda: self._as_read):
            for key in keys:
                value: Any = config()
                for word in key.split("."):
                    value = value.get(word) if isinstance(value, dict) else None
                if value is not None:
                    yield Stated(key.rpartition(".")[2], value)

    def first(self, *keys: str, default: Any = None) -> Stated:
        return next(self.each(*keys), Stated(keys[0].rpartition(".")[2], default))

    def get(self, *keys: str, default: Any = None) -> Any:
        return self.first(*keys, default=default).value

    def rope(self, key: str, default: Any = None, kind: str = "full_attention") -> Stated:
        """By today's layout, since each model had older names of its own."""
        ropes = self._as_read.get("rope_parameters") or self._as_read.get("rope_scaling") or {}
        rope = ropes.get(kind) or ropes
        value = next((own[key] for own in (rope, self._as_read) if own.get(key) is not None), default)
        return Stated(key, value)

    @property
    def rope_type(self) -> str:
        return self.rope("rope_type", self.rope("type", "default").value).value

    @property
    def model_type(self) -> str:
        return self.get("model_type", default="")

    def layers(self) -> Stated:
        return self.first(*LAYERS, default=len(self.layer_types) or None)

    @property
    def layer_types(self) -> list[str]:
        return self._as_read.get("layer_types") or self._as_read.get("layers_block_type") or []

    def key_value_heads(self) -> Stated:
        if self.get("multi_query") and not self.get("new_decoder_architecture"):
            return Stated("multi_query", 1)
        return self.first(*KEY_VALUE_HEADS, default=self.get(*HEADS))

    def head_size(self, kind: str = "full_attention") -> Any:
        own = self._as_read.get("per_layer_config") or {}
        sizes = [own[at].get("head_dim") for at in own if self.layer_types[int(at)] == kind]
        sizes += [self.get("global_head_dim")] if kind == "full_attention" else []
        by_heads = self.get(*WIDTH, default=0) // (self.get(*HEADS) or 1)
        return next(filter(None, sizes), None) or self.get("head_dim", "d_kv", default=by_heads)

    def rotary_size(self, kind: str = "full_attention") -> Stated:
        share = (
            1
            if self.rope("rope_type", kind=kind).value == "proportional"
            else self.rope("partial_rotary_factor", 1, kind).value
        )
        return self.first("qk_rope_head_dim", "rotary_dim", default=int(self.head_size(kind) * share))._replace(
            key="rotary_dim"
        )

    def theta(self, kind: str = "full_attention") -> Stated:
        theta = self.get("attn_config.rope_theta") or self.rope("rope_theta", self.get("rotary_emb_base"), kind).value
        if theta and (alpha := self.rope("alpha").value):
            theta *= alpha ** (self.head_size() / (self.head_size() - 2))
        return Stated("rope_theta" if kind == "full_attention" else f"{kind}.rope_theta", theta)

    def epsilon(self) -> Stated:
        return self.first(*EPSILON, default=_FIXED_IN_A_TOWER if self.prefix else _FIXED_EPSILONS.get(self.model_type))

    def attention_scale(self) -> Stated:
        size = self.get("query_pre_attn_scalar") or self.head_size()
        return (
            Stated("attention_scale", None)
            if not size
            else self.first("attention_multiplier", default=size**-0.5)._replace(
                key="attention_multiplier" if self.get("attention_multiplier") else "attention_scale"
            )
        )

    def window(self) -> Stated:
        """0 where no layer has one."""
        has_window = (
            "sliding_attention" in self.layer_types
            if self.layer_types
            else self.get("use_sliding_window", default=True)
        )
        stated = self.first("local_attention", "sliding_window", default=0)
        return stated._replace(
            key=stated.key if stated.value else "sliding_window", value=stated.value if has_window else 0
        )

    def longrope_gain(self) -> float:
        original = self.rope("original_max_position_embeddings").value
        factor = self.rope("factor").value or self.get("max_position_embeddings") / original
        return self.rope("attention_factor").value or math.sqrt(1 + math.log(max(factor, 1)) / math.log(original))

    def frequency_divisors(self) -> Array:
        """What each rotary frequency is divided by, whatever the length."""
        size = self.rotary_size().value
        if self.rope_type == "proportional":
            return np.where(
                np.arange(size // 2) < int(self.rope("partial_rotary_factor", 1).value * size // 2), 1, _STILL
            )
        if self.rope_type != "llama3":
            return np.ones(size // 2)
        factor, low, high = (self.rope(key).value for key in ("factor", "low_freq_factor", "high_freq_factor"))
        turns = self.rope("original_max_position_embeddings").value / (
            2 * math.pi * self.theta().value ** (np.arange(0, size, 2) / size)
        )
        kept = np.clip((turns - low) / (high - low), 0, 1) if high > low else turns >= low
        return 1 / (kept + (1 - kept) / factor)
