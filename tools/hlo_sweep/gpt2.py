"""GPT-2 in JAX, on the weights of a transformers checkpoint."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

Array = Any


@dataclass(frozen=True)
class Gpt2:
    layers: int
    heads: int
    # A porting slip: this layer's attention scores are not scaled.
    unscaled_layer: int | None = None
    # False leaves a product's result type to JAX, which takes the operands'.
    asks_for_f32: bool = True

    def product(self, spec: str, left: Array, right: Array) -> Array:
        result = jnp.float32 if self.asks_for_f32 else None
        return jnp.einsum(spec, left, right, preferred_element_type=result).astype(left.dtype)

    def __call__(self, params: dict[str, Array], input_ids: Array) -> Array:
        def norm(path: str, x: Array) -> Array:
            wide = x.astype(jnp.float32)
            centred = wide - wide.mean(-1, keepdims=True)
            normed = (centred * jax.lax.rsqrt((centred**2).mean(-1, keepdims=True) + 1e-5)).astype(x.dtype)
            return normed * params[f"{path}.weight"] + params[f"{path}.bias"]

        def linear(path: str, x: Array) -> Array:
            return self.product("bti,io->bto", x, params[f"{path}.weight"]) + params[f"{path}.bias"]

        length, table = input_ids.shape[1], params["transformer.wte.weight"]
        x = table[input_ids] + params["transformer.wpe.weight"][:length]
        for layer in range(self.layers):
            path = f"transformer.h.{layer}"
            fused = linear(f"{path}.attn.c_attn", norm(f"{path}.ln_1", x))
            query, key, value = (part.reshape(*x.shape[:2], self.heads, -1) for part in jnp.split(fused, 3, -1))
            scores = self.product("bqhd,bkhd->bhqk", query, key).astype(jnp.float32)
            scores = scores if layer == self.unscaled_layer else scores * query.shape[-1] ** -0.5
            weights = jax.nn.softmax(jnp.where(jnp.tri(length, dtype=bool), scores, -jnp.inf)).astype(x.dtype)
            x = x + linear(f"{path}.attn.c_proj", self.product("bhqk,bkhd->bqhd", weights, value).reshape(x.shape))
            wide = jax.nn.gelu(linear(f"{path}.mlp.c_fc", norm(f"{path}.ln_2", x)))
            x = x + linear(f"{path}.mlp.c_proj", wide)
        return self.product("bti,vi->btv", norm("transformer.ln_f", x), table)
