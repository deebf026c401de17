"""Functions that a right compiler gets right. Their products ask for f32 results, as a careful port's do."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

Array = Any
Shape = tuple[int, ...]
# A shape stands for normal floats, and a pair of a shape and a bound for integers below that.
Drawn = Shape | tuple[Shape, int]

FUNCTIONS: dict[str, tuple[Callable[..., Any], tuple[Drawn, ...]]] = {}


def takes(*drawn: Drawn) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        FUNCTIONS[function.__name__] = function, drawn
        return function

    return register


def arguments(drawn: tuple[Drawn, ...], dtype: Any, seed: int = 0) -> list[Array]:
    generator = np.random.default_rng(seed)

    def draw(one: Any) -> Array:
        if one and isinstance(one[0], tuple):
            return generator.integers(0, one[1], one[0], np.int32)
        return generator.standard_normal(one).astype(dtype)

    return [draw(one) for one in drawn]


def product(spec: str, left: Array, right: Array) -> Array:
    return jnp.einsum(spec, left, right, preferred_element_type=jnp.float32).astype(left.dtype)


def linear(x: Array, weight: Array) -> Array:
    return product("...i,io->...o", x, weight * weight.shape[0] ** -0.5)


@takes((32, 512), (512,))
def rms_norm(x: Array, weight: Array) -> Array:
    wide = x.astype(jnp.float32)
    return (wide * lax.rsqrt(jnp.mean(wide**2, -1, keepdims=True) + 1e-6)).astype(x.dtype) * weight


@takes((4, 16, 96), (96,), (96,))
def layer_norm(x: Array, weight: Array, bias: Array) -> Array:
    return (x - x.mean(-1, keepdims=True)) * lax.rsqrt(x.var(-1, keepdims=True) + 1e-5) * weight + bias


@takes((32, 128), (128, 256), (256, 128))
def gelu_mlp(x: Array, up: Array, down: Array) -> Array:
    return linear(jax.nn.gelu(linear(x, up)), down)


@takes((32, 128), (128, 256), (128, 256), (256, 128))
def gated_mlp(x: Array, gate: Array, up: Array, down: Array) -> Array:
    return linear(jax.nn.silu(linear(x, gate)) * linear(x, up), down)


@takes((32, 4, 32), (32, 4, 32), (32, 4, 32))
def causal_attention(query: Array, key: Array, value: Array) -> Array:
    scores = product("qhd,khd->hqk", query, key).astype(jnp.float32) * query.shape[-1] ** -0.5
    weights = jax.nn.softmax(jnp.where(jnp.tri(len(query), dtype=bool), scores, -jnp.inf))
    return product("hqk,khd->qhd", weights.astype(value.dtype), value)


@takes((128, 4, 32))
def rope(x: Array, start: int = 0) -> Array:
    half = x.shape[-1] // 2
    angles = (start + jnp.arange(len(x)))[:, None, None] * 10_000.0 ** (-jnp.arange(half) / half)
    cos = jnp.cos(angles).astype(x.dtype)
    sin = jnp.sin(angles).astype(x.dtype)
    first, second = x[..., :half], x[..., half:]
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)


@takes((48, 512), (2, 512), (4, 512, 512), (512, 1024), (512, 1024), (1024, 512))
def decoder_block(x: Array, norms: Array, attention: Array, gate: Array, up: Array, down: Array) -> Array:
    normed = rms_norm(x, norms[0])
    query, key, value = (linear(normed, attention[at]).reshape(len(x), 8, -1) for at in range(3))
    x = x + linear(causal_attention(rope(query), rope(key), value).reshape(x.shape), attention[3])
    return x + gated_mlp(rms_norm(x, norms[1]), gate, up, down)


@takes((16, 100), ((16,), 100))
def cross_entropy(logits: Array, labels: Array) -> Array:
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[:, None], -1).mean()


@takes((200, 64), ((3, 12), 200))
def embedding(table: Array, ids: Array) -> Array:
    return jnp.take(table, ids, axis=0) * 8


@takes((2, 8, 16, 16), (12, 8, 3, 3))
def convolution(pixels: Array, kernel: Array) -> Array:
    return jax.nn.relu(lax.conv(pixels, kernel, (2, 2), "SAME", preferred_element_type=jnp.float32)).astype(
        pixels.dtype
    )


@takes((2, 15, 15, 4))
def pooling(x: Array) -> Array:
    window = (1, 3, 3, 1), (1, 2, 2, 1), "SAME"
    return lax.reduce_window(x, -jnp.inf, lax.max, *window), lax.reduce_window(x, 0.0, lax.add, *window) / 9


@takes((8, 40))
def running_sum(x: Array) -> Array:
    return jnp.cumsum(x, -1)


@takes((6, 50))
def sorting(x: Array) -> Array:
    return jnp.sort(x), jnp.argsort(x)


@takes((24, 64), (64, 300))
def greedy_token(x: Array, head: Array) -> Array:
    return jnp.argmax(linear(jnp.tanh(x), head), -1)


@takes((64, 32), (32, 8), (8, 32, 32))
def experts(x: Array, router: Array, weights: Array) -> Array:
    gates, chosen = lax.top_k(jax.nn.softmax(linear(x, router).astype(jnp.float32)), 2)
    return product("tk,tko->to", gates.astype(x.dtype), product("ti,tkio->tko", x, weights[chosen]))


@takes((50, 16), ((50,), 7))
def segment_sum(x: Array, segments: Array) -> Array:
    return jax.ops.segment_sum(x, segments, 7)


@takes((4, 32, 16), (4, 1, 16), ((), 32))
def cache_update(cache: Array, new: Array, position: Array) -> Array:
    return lax.dynamic_update_slice(cache, new, (0, position, 0))


@takes((12, 4, 32), (32, 32), (32, 32))
def recurrence(steps: Array, of_input: Array, of_state: Array) -> Array:
    def step(state: Array, x: Array) -> tuple[Array, Array]:
        state = jnp.tanh(linear(x, of_input) + linear(state, of_state))
        return state, state

    return lax.scan(step, jnp.zeros_like(steps[0]), steps)


@takes((8, 32))
def newton_root(x: Array) -> Array:
    square = jnp.abs(x) + 1
    return lax.while_loop(lambda y: jnp.abs(y * y / square - 1).max() > 0.05, lambda y: (y + square / y) / 2, square)


@takes((8, 32), ((), 3))
def branches(x: Array, which: Array) -> Array:
    return lax.cond(x[0, 0] > 0, jnp.negative, jnp.abs, lax.switch(which, [jnp.exp, jnp.tanh, jnp.square], x))


@takes((16, 64))
def activations(x: Array) -> Array:
    return jax.nn.gelu(x, approximate=False), jax.nn.softplus(x), jax.nn.elu(x), jax.nn.sigmoid(4 * x), jax.nn.mish(x)


@takes((16, 64), (16, 64))
def elementary(x: Array, y: Array) -> Array:
    size = jnp.abs(x) + 0.1
    return jnp.log(size), size**y, jnp.arctan2(x, y), jnp.sqrt(size), jnp.cbrt(x), jnp.tan(x / 4), jnp.expm1(x)


@takes((32, 64))
def quantise(x: Array) -> Array:
    scale = jnp.abs(x).max(-1, keepdims=True) / 127
    return jnp.clip(jnp.round(x / scale), -127, 127).astype(jnp.int8), scale


@takes((3, 5, 7))
def rearrange(x: Array) -> Array:
    return jnp.roll(jnp.pad(x, ((0, 0), (1, 2), (0, 1)), constant_values=2).transpose(2, 0, 1)[::2, ::-1], 3, -1)


@takes((16, 32), (32, 32), (16, 32))
def gradient(x: Array, weight: Array, target: Array) -> Array:
    def loss(weight: Array) -> Array:
        return jnp.mean((jnp.tanh(x.astype(jnp.float32) @ weight.astype(jnp.float32) / 6) - target) ** 2)

    return jax.value_and_grad(loss)(weight)


@takes((64, 64), (64, 64), (64, 64))
def adam_step(weight: Array, slope: Array, moment: Array) -> Array:
    moment, variance = 0.9 * moment + 0.1 * slope, 0.999 * moment**2 + 0.001 * slope**2
    return weight - 0.01 * moment / (jnp.sqrt(variance) + 1e-8), moment, variance


@takes((20, 128), (30, 128))
def cosine_similarity(left: Array, right: Array) -> Array:
    left, right = (x / jnp.linalg.norm(x, axis=-1, keepdims=True) for x in (left, right))
    return product("id,jd->ij", left, right)


@takes((4096,))
def long_sums(x: Array) -> Array:
    return x.sum(), jnp.mean(x * 0 + 0.1), jax.nn.logsumexp(x), jnp.prod(1 + x[:64] / 16)


@takes((16, 64), (16, 64))
def softmax_slope(x: Array, weights: Array) -> Array:
    """Each row of it adds up to nothing."""
    slope = jax.grad(lambda x: jnp.sum(jax.nn.softmax(x) * weights))(x)
    return slope - slope.mean(-1, keepdims=True)


@takes(((8, 16), 1 << 30))
def hashing(words: Array) -> Array:
    mixed = words.astype(jnp.uint32) * np.uint32(2654435761)
    return (mixed ^ (mixed >> 15)) % 1000, lax.population_count(mixed)
