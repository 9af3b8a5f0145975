"""Matrix products in FP8: E4M3 for values and weights, and E5M2 for gradients (Micikevicius et al., arXiv 2209.05433).

Each token has a scale of its own, so no token's result depends on another, and no scale is kept between steps. Scales
are powers of two, which change only the exponent. So the rounding is the same however a tensor is split over devices or
micro-batches, except for values that are too small beside the largest to matter.
"""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from steps.core.kernels.saving import as_product

_VALUES, _GRADIENTS = jnp.float8_e4m3fn, jnp.float8_e5m2
_EXPONENT_BITS = 0x7F800000
_SMALLEST_SCALE = 2.0**-100  # It stands in for that of a row of zeros.
_UNIT_WEIGHT = 8  # Under unit scaling, weights are brought to about this size, which is the middle of E4M3's range.


@partial(jax.custom_vjp, nondiff_argnums=(2,))
def float8_matmul(
    x: Float[Array, "tokens in"], weight: Float[Array, "in out"], is_scaled: bool
) -> Float[Array, "tokens out"]:
    """Return a result in the type of `x`. A model with unit scaling needs no measured scales."""
    return _forward(x, weight, is_scaled)[0]


def _forward(x: Array, weight: Array, is_scaled: bool) -> tuple[Array, Any]:
    if is_scaled:
        of_x, of_weight = as_product((_scale(_largest(x, 1), _VALUES), _scale(_largest(weight, None), _VALUES)))
    else:  # Unit scaling has multiplied the weight by about this power of its size.
        of_x, of_weight = jnp.ones((1, 1)), jnp.full((1, 1), 2.0 ** -round(math.log2(weight.size) / 4) / _UNIT_WEIGHT)
    y = _product(_rounded(x, of_x, _VALUES), _rounded(weight, of_weight, _VALUES), of_x * of_weight, x.dtype)
    return y, (x, weight, of_x, of_weight)


def _backward(is_scaled: bool, saved: Any, d_y: Array) -> tuple[Array, Array]:
    """The weight's gradient is a sum over tokens, so it has one scale for all of them. E5M2's range allows that."""
    x, weight, of_x, of_weight = saved
    of_rows = of_all = jnp.ones((1, 1))
    if is_scaled:
        largest = _largest(d_y, 1)
        of_rows, of_all = _scale(largest, _GRADIENTS), _scale(_largest(largest * of_x, None), _GRADIENTS)
    transposed = _rounded(weight, of_weight, _VALUES).T
    d_x = _product(_rounded(d_y, of_rows, _GRADIENTS), transposed, of_rows * of_weight, x.dtype)
    d_weight = _product(_rounded(x, of_x, _VALUES).T, _rounded(d_y, of_all / of_x, _GRADIENTS), of_all, weight.dtype)
    return d_x, d_weight


float8_matmul.defvjp(_forward, _backward)


def _largest(x: Array, axis: int | None) -> Array:
    return jnp.max(jnp.abs(x), axis=axis, keepdims=True).astype(jnp.float32)


def _scale(largest: Array, dtype: Any) -> Array:
    """Return the power of two that brings `largest` into the type's last whole octave. Infinity stays infinity."""
    octave = lax.bitcast_convert_type(lax.bitcast_convert_type(largest, jnp.int32) & _EXPONENT_BITS, jnp.float32)
    return jnp.maximum(octave * 2.0 ** (2 - jnp.finfo(dtype).maxexp), _SMALLEST_SCALE)


def _rounded(x: Array, scale: Array, dtype: Any) -> Array:
    """Values beyond the range saturate. Gradients overflow instead, so that a dynamic loss scale is lowered."""
    scaled, limit = x.astype(jnp.float32) * (1 / scale), float(jnp.finfo(dtype).max)
    return (jnp.clip(scaled, -limit, limit) if dtype == _VALUES else scaled).astype(dtype)


def _product(left: Array, right: Array, scale: Array, dtype: Any) -> Array:
    """The product is scaled afterwards, so it needs the range of float32, which bfloat16 also has."""
    wide = jnp.bfloat16 if dtype == jnp.bfloat16 else jnp.float32
    found = lax.dot(left, right, precision="highest", preferred_element_type=wide)
    return (found.astype(jnp.float32) * scale).astype(dtype)
