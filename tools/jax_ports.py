"""Honest ports written in JAX, which rounds otherwise than torch: after every operation, and its constants too."""

import json
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from safetensors.torch import load_file

from parity_recorder import Recorder

DTYPES = {"f32": jnp.float32, "bf16": jnp.bfloat16, "f16": jnp.float16}
ACTIVATIONS = {
    "silu": jax.nn.silu,
    "gelu": lambda x: x * (1 + jax.lax.erf(x / jnp.sqrt(2).astype(x.dtype))) / 2,
    "gelu_pytorch_tanh": jax.nn.gelu,
}

Array = Any


class Port:
    def __init__(self, folder: Path, dtype: str) -> None:
        self.config = json.loads((folder / "config.json").read_text())
        stored = load_file(folder / "model.safetensors")
        self.dtype = DTYPES[dtype]
        self.weights = {name: jnp.asarray(weight.float().numpy(), self.dtype) for name, weight in stored.items()}
        self.recorder = Recorder()

    def keep(self, name: str, x: Array) -> Array:
        self.recorder.record(name, np.asarray(x))
        return x

    def linear(self, path: str, x: Array) -> Array:
        return x @ self.weights[f"{path}.weight"].T + self.weights.get(f"{path}.bias", 0)

    def heads(self, path: str, x: Array, count: int) -> Array:
        return self.linear(path, x).reshape(*x.shape[:2], count, -1)


class Llama(Port):
    def norm(self, path: str, x: Array) -> Array:
        scale = jax.lax.rsqrt(jnp.mean(x.astype(jnp.float32) ** 2, -1, keepdims=True) + self.config["rms_norm_eps"])
        return x * scale.astype(x.dtype) * self.weights[f"{path}.weight"]

    def rotated(self, x: Array, start: int) -> Array:
        half = x.shape[-1] // 2
        frequencies = self.config["rope_parameters"]["rope_theta"] ** -(np.arange(half) / half)
        angles = np.arange(start, start + x.shape[1])[:, None, None] * frequencies
        cos, sin = jnp.asarray(np.cos(angles), x.dtype), jnp.asarray(np.sin(angles), x.dtype)
        first, second = x[..., :half], x[..., half:]
        return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)

    def layer(self, path: str, x: Array, cache: dict[str, Array], start: int) -> Array:
        normed, kv_heads = self.norm(f"{path}.input_layernorm", x), self.config["num_key_value_heads"]
        query = self.rotated(self.heads(f"{path}.self_attn.q_proj", normed, self.config["num_attention_heads"]), start)
        key = self.rotated(self.heads(f"{path}.self_attn.k_proj", normed, kv_heads), start)
        both = jnp.stack([key, self.heads(f"{path}.self_attn.v_proj", normed, kv_heads)])
        cache[path] = jnp.concatenate([cache[path], both], 2) if start else both
        attended = jax.nn.dot_product_attention(query, cache[path][0], cache[path][1], is_causal=start == 0)
        x = x + self.linear(f"{path}.self_attn.o_proj", attended.reshape(*x.shape[:2], -1))
        normed = self.norm(f"{path}.post_attention_layernorm", x)
        gate = ACTIVATIONS[self.config["hidden_act"]](self.linear(f"{path}.mlp.gate_proj", normed))
        return x + self.linear(f"{path}.mlp.down_proj", gate * self.linear(f"{path}.mlp.up_proj", normed))

    def run(self, calls: list[Array]) -> None:
        """The ids of a prompt, and then those of each decode step."""
        cache: dict[str, Array] = {}
        start = 0
        for step, ids in enumerate(calls):
            prefix = f"step.{step}." if step else ""
            x = self.weights["model.embed_tokens.weight"][self.keep(f"{prefix}input.input_ids", ids)]
            for path in (f"model.layers.{at}" for at in range(self.config["num_hidden_layers"])):
                x = self.keep(prefix + path, self.layer(path, x, cache, start))
            x = self.keep(f"{prefix}model.norm", self.norm("model.norm", x))
            self.keep(
                f"{prefix}lm_head", x @ self.weights.get("lm_head.weight", self.weights["model.embed_tokens.weight"]).T
            )
            start += ids.shape[1]


class Siglip(Port):
    def norm(self, path: str, x: Array) -> Array:
        wide = x.astype(jnp.float32)
        normed = (wide - wide.mean(-1, keepdims=True)) / jnp.sqrt(
            wide.var(-1, keepdims=True) + self.config["layer_norm_eps"]
        )
        return normed.astype(x.dtype) * self.weights[f"{path}.weight"] + self.weights[f"{path}.bias"]

    def layer(self, path: str, x: Array) -> Array:
        normed, count = self.norm(f"{path}.layer_norm1", x), self.config["num_attention_heads"]
        attended = jax.nn.dot_product_attention(
            *(self.heads(f"{path}.self_attn.{side}_proj", normed, count) for side in "qkv")
        )
        x = x + self.linear(f"{path}.self_attn.out_proj", attended.reshape(x.shape))
        wide = self.linear(f"{path}.mlp.fc1", self.norm(f"{path}.layer_norm2", x))
        return x + self.linear(f"{path}.mlp.fc2", ACTIVATIONS[self.config["hidden_act"]](wide))

    def run(self, pixels: Array) -> None:
        pixels, side = self.keep("input.pixel_values", jnp.asarray(pixels, self.dtype)), self.config["patch_size"]
        patches = jax.lax.conv(pixels, self.weights["embeddings.patch_embedding.weight"], (side, side), "VALID")
        x = patches.reshape(*patches.shape[:2], -1).mT + self.weights["embeddings.patch_embedding.bias"]
        x = self.keep("embeddings", x + self.weights["embeddings.position_embedding.weight"])
        for path in (f"encoder.layers.{at}" for at in range(self.config["num_hidden_layers"])):
            x = self.keep(path, self.layer(path, x))
        self.keep("post_layernorm", self.norm("post_layernorm", x))
