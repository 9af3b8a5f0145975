"""Along the context axis, each device has one stretch of every row. These functions move values between the stretches.

The second axis of each array is the sequence. Without a context axis, they all return what they are given.
"""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from infra import InputError
from steps.core.axes import sum_over


def stretches() -> int:
    return lax.axis_size("context")


def whole_rows(x: Array) -> Array:
    return x if stretches() == 1 else lax.all_gather(x, "context", axis=1, tiled=True)


def own_tokens(x: Array) -> Array:
    if stretches() == 1:
        return x
    length, rest = divmod(x.shape[1], stretches())
    if rest:
        raise InputError(f"own_tokens takes whole rows, and {x.shape[1]} tokens do not divide into {stretches()}")
    return lax.dynamic_slice_in_dim(x, lax.axis_index("context") * length, length, axis=1)


def mean_of_stretches(x: Array) -> Array:
    return x if stretches() == 1 else sum_over("context", x) / stretches()


def tokens_before(x: Array, first: Array) -> Array:
    """Return as many values as `first` has, from just before this device's stretch. `first` precedes the whole row."""
    if stretches() == 1:
        return first
    tail = x[:, -first.shape[1] :]
    joined = jnp.concatenate([first, whole_rows(tail)], axis=1)
    return lax.dynamic_slice_in_dim(joined, lax.axis_index("context") * tail.shape[1], first.shape[1], axis=1)


def by_heads(mix: Callable[..., Array], *arrays: Array, **settings: Any) -> Array:
    """Call `mix` with whole rows of some of the heads (Jacobs et al., DeepSpeed Ulysses). The third axis is the head.

    An array with fewer heads than the first has grouped ones. They are repeated until each device gets a whole number.
    """
    if stretches() == 1:
        return mix(*arrays, **settings)
    if (heads := arrays[0].shape[2]) % stretches():
        raise InputError(
            f"{heads} heads on a device do not divide over mesh.context={stretches()}; "
            f"use {math.gcd(heads, stretches())}"
        )

    def exchange(x: Array) -> Array:
        repeated = jnp.repeat(x, stretches() // math.gcd(x.shape[2], stretches()), axis=2)
        return lax.all_to_all(repeated, "context", split_axis=2, concat_axis=1, tiled=True)

    mixed = mix(*map(exchange, arrays), **settings)
    return lax.all_to_all(mixed, "context", split_axis=1, concat_axis=2, tiled=True)
