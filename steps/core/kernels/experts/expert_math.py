"""The experts' forward and backward pass, on rows that are sorted by expert, with any way to multiply them.

A row's routing weight is applied before the last matrix. Its gradient then follows from the wide values, which are
saved anyway, and the experts' outputs need not be.
"""

from collections.abc import Callable
from functools import partial, reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from steps.config.model.checks import GATED_ACTIVATIONS
from steps.core.kernels.activations import ACTIVATIONS

# The one or two matrices into the activation, and the one out of it. Two may also lie side by side in one.
Experts = tuple[Array, ...]
Rows = Float[Array, "rows embed"]
PerRow = Float[Array, "rows 1"]


class Products(NamedTuple):
    times: Callable[[Array, Array], Array]
    times_transposed: Callable[[Array, Array], Array]
    summed_outer: Callable[[Array, Array], Array]


def forward(products: Products, activation: str, experts: Experts, rows: Rows, weights: PerRow) -> tuple[Array, ...]:
    """Return the weighted outputs, followed by the inputs of the activation."""
    wide = [products.times(rows, matrix) for matrix in experts[:-1]]
    return products.times(_hidden(activation, weights, *wide), experts[-1]), *wide


def backward(
    products: Products, activation: str, experts: Experts, rows: Rows, weights: PerRow, d_out: Rows, *wide: Array
) -> tuple[Rows, PerRow, Experts]:
    hidden, through_activation = jax.vjp(partial(_hidden, activation), weights, *wide)
    d_weights, *d_wide = through_activation(products.times_transposed(d_out, experts[-1]))
    d_rows = reduce(jnp.add, map(products.times_transposed, d_wide, experts))
    d_experts = *(products.summed_outer(rows, each) for each in d_wide), products.summed_outer(hidden, d_out)
    return d_rows, d_weights, d_experts


def _hidden(activation: str, weights: PerRow, *wide: Array) -> Array:
    if activation in GATED_ACTIVATIONS and len(wide) == 1:
        wide = tuple(jnp.split(wide[0], 2, axis=-1))
    return (ACTIVATIONS[activation](*wide) * weights).astype(wide[0].dtype)
