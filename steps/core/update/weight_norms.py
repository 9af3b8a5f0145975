"""The squared norm of each weight, or of its gradient or update, in each layer."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PyTree

from steps.core.axes import Param

ByWeight = Float[Array, " weights"]  # In the order of the tree's leaves. A stack has an entry for each of its layers.


class Squares(NamedTuple):
    gradients: ByWeight  # Before clipping.
    # These two are zeros, unless the step was asked to measure them or its gradient was not finite.
    weights: ByWeight  # Before the update.
    updates: ByWeight


def squared_norms(tree: PyTree, params: PyTree) -> ByWeight:
    """A state is no part of any norm, and may hold any number. Its entry is 0 unless it is not finite."""

    def of_weight(declared: Param, values: Array) -> Array:
        values = jnp.where(jnp.isfinite(values), 0, values) if declared.role == "state" else values
        within_layer = tuple(range(declared.axes[:1] == ("layers",), values.ndim))
        return jnp.sum(jnp.square(values.astype(jnp.float32)), axis=within_layer).ravel()

    # Without the barrier, XLA would get a total of these sums from a second pass over the whole tree.
    return lax.optimization_barrier(jnp.concatenate(jax.tree.leaves(jax.tree.map(of_weight, params, tree))))
