"""Programs of the kinds that two reports in IREE's tracker describe, written from those descriptions."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

Array = Any


def nested_split(key: Array) -> Array:
    """iree-org/iree#24927: a nested split of a Threefry key feeds a draw, while a second draw is live."""
    first, second = jax.random.split(key)
    inner, _ = jax.random.split(first)
    return jax.random.bits(inner, (8,)), jax.random.normal(second, (8,))


def cumsum_gradient(controls: Array) -> Array:
    """iree-org/iree#23381: the gradient through a cumulative sum came out nearly all zeros."""

    def loss(controls: Array) -> tuple[Array, Array]:
        trajectory = jnp.cumsum(jnp.cumsum(controls, 0) * 0.1, 0) * 0.1
        return jnp.sum((trajectory - 1) ** 2), trajectory

    (value, trajectory), slope = jax.value_and_grad(loss, has_aux=True)(controls)
    return trajectory, value, slope


REPORTED = {
    "nested_split": (jax.vmap(nested_split), np.array([[0, 0], [0, 1]], np.uint32)),
    "cumsum_gradient": (cumsum_gradient, np.random.default_rng(0).standard_normal((20, 2), np.float32)),
}
