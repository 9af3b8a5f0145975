"""Unit scaling (Blake, Orr and Luschi, arXiv 2303.11257): fixed factors that keep values and gradients near one.

The forward and backward passes get different factors only where that multiplies a weight's whole gradient by a
constant, which Adam ignores. `tokens` is always the number of tokens in the global batch.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, PyTree

from steps.config.model.settings import ModelConfig
from steps.core.axes import Param


@jax.custom_jvp
def scaled(x: Array, forward: ArrayLike, backward: ArrayLike) -> Array:
    """Return `x * forward`. In the backward pass, the gradient is multiplied by `backward` instead."""
    return (x.astype(jnp.float32) * forward).astype(x.dtype)


@scaled.defjvp
def _scaled_tangent(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Array, Array]:
    return scaled(*primals), (tangents[0].astype(jnp.float32) * primals[2]).astype(tangents[0].dtype)


def scale_weights(weights: PyTree, params: PyTree, tokens: int) -> PyTree:
    """Apply each weight's factors. A matmul's factor goes on its weight, so it also scales the input's gradient."""
    return jax.tree.map(lambda weight, declared: scaled(weight, *_factors(declared, tokens)), weights, params)


def _factors(declared: Param, tokens: int) -> tuple[float, float]:
    if declared.role in ("gain", "bias", "state"):
        return 1.0, 1 / tokens
    rows, columns = declared.shape[-2:]
    if declared.role == "embedding":
        return 1.0, rows / tokens
    if declared.role == "output":  # Laid out as (vocab, embed).
        return columns**-0.5, 1 / tokens
    if declared.role == "positions":
        return rows**-0.5, 1 / tokens
    return (rows * (declared.fused_out or columns)) ** -0.25, 1 / tokens


def before_output(x: Array, config: ModelConfig) -> Array:
    """Rescale the gradient of `x`, so that the output layer's factor is out^-½ in the backward pass, not in^-½."""
    return scaled(x, 1.0, math.sqrt(config.hidden_dim / config.vocab_size))


def loss_factor(config: ModelConfig, tokens: int) -> float:
    """Return the factor on the mean loss's gradient that gives a uniform softmax's logit gradients unit scale."""
    return tokens * config.vocab_size / math.sqrt(max(config.vocab_size - 1, 1))


def slow_vectors(updates: PyTree, params: PyTree) -> PyTree:
    """Divide the updates of gains and biases by √length, since no matmul's factor damps them."""

    def scale_update(update: Array, declared: Param) -> Array:
        return update / math.sqrt(declared.shape[-1]) if declared.role in ("gain", "bias") else update

    return jax.tree.map(scale_update, updates, params)
