"""The activations of feed-forward layers, and the soft cap. A gated activation takes the outputs of two matrices."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array

ACTIVATIONS: dict[str, Callable[..., Array]] = {
    "swiglu": lambda gate, up: jax.nn.silu(gate) * up,
    "geglu": lambda gate, up: jax.nn.gelu(gate, approximate=False) * up,
    "geglu_tanh": lambda gate, up: jax.nn.gelu(gate, approximate=True) * up,
    "gelu": lambda up: jax.nn.gelu(up, approximate=False),
    "gelu_tanh": lambda up: jax.nn.gelu(up, approximate=True),
    "relu": jax.nn.relu,
    "squared_relu": lambda up: jax.nn.relu(up) ** 2,
}


def soft_capped(x: Array, cap: float | None) -> Array:
    return x if cap is None else cap * jnp.tanh(x / cap)


def soft_cap_slope(capped: Array, cap: float) -> Array:
    """Return the derivative of `soft_capped` from its result. It is 0 where the result was masked afterwards."""
    return 1 - jnp.square(jnp.maximum(capped / cap, -1))
