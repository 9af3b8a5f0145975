"""Stochastic rounding for half-precision weights. Rounding to nearest would lose updates below half their spacing."""

import zlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, PyTree

from steps.core.axes import name_of

_EXPONENT_BITS = 0x7F800000


def round_weights(wide: PyTree, dtype: str, step: Array) -> PyTree:
    """Round the weights to `dtype` stochastically.

    The noise depends only on the step and the weight's name, so a resumed run repeats it, on any mesh.
    """
    if dtype == "float32":
        return wide
    key = jax.random.fold_in(jax.random.key(0), step)

    def round_weight(path: Any, weight: Array) -> Array:
        return round_at_random(weight, dtype, jax.random.fold_in(key, np.uint32(zlib.crc32(name_of(path).encode()))))

    return jax.tree.map_with_path(round_weight, wide)


def round_at_random(x: Array, dtype: str, key: Array) -> Array:
    """Round `x` up or down to a neighbouring value of `dtype`, at random, so that the expected result is `x`."""
    info = jnp.finfo(dtype)
    power_of_two = lax.bitcast_convert_type(lax.bitcast_convert_type(x, jnp.int32) & _EXPONENT_BITS, jnp.float32)
    spacing = jnp.maximum(power_of_two, max(float(info.tiny), 2.0**-100)) * float(info.eps)
    below = jnp.floor(x / spacing)
    return ((below + (jax.random.uniform(key, x.shape) < x / spacing - below)) * spacing).astype(dtype)
