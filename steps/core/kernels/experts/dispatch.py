"""Send each token through the experts that it chose, at the cost of those experts alone.

Assignments are sorted into one group of rows per expert. The backward pass keeps only the tokens, that order, and the
inputs of the experts' activation.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from steps.core.kernels.experts.expert_math import Experts
from steps.core.kernels.experts.groups import Groups
from steps.core.kernels.experts.order import Order
from steps.core.kernels.experts.tiles import Tiles
from steps.core.kernels.kernel_set import KernelSet
from steps.core.kernels.saving import as_product


class Load(NamedTuple):
    """The number of assignments that are for this device's experts."""

    usual: int
    most: int


class _Sorted(NamedTuple):
    order: Order
    lengths: Int[Array, " experts"]  # The rows of each expert, with their padding.


def apply_experts(
    x: Float[Array, "tokens embed"],
    chosen: Int[Array, "tokens k"],
    weights: Float[Array, "tokens k"],
    experts: Experts,
    kernels: KernelSet,
    activation: str = "swiglu",
    load: Load | None = None,
) -> Float[Array, "tokens embed"]:
    """Return the weighted sum of the chosen experts' outputs. A choice that is out of range adds nothing."""
    count, kernel, load = len(experts[0]), expert_kernel(kernels, x.dtype), load or Load(chosen.size, chosen.size)
    method: Tiles | Groups = Groups(kernel, kernels.interpret)
    if kernel == "tiles":
        method = Tiles.fitting(load.usual // count, kernels.platform)
    padded = min(load.most, chosen.size) + count * (method.unit - 1)
    rows = -(-padded // method.row_multiple) * method.row_multiple
    return _routed(method, activation, x, weights, experts, as_product(_sort(chosen, count, method.unit, rows)))


def expert_kernel(kernels: KernelSet, dtype: Any) -> str:
    if "grouped" in kernels.fused and dtype != jnp.float32:
        return "grouped"
    if "megablox" in kernels.fused and dtype != jnp.float16:
        return "megablox"
    # Anywhere but on a TPU, `ragged_dot` multiplies every row by every expert.
    return "ragged_dot" if kernels.platform == "tpu" else "tiles"


def _sort(chosen: Array, count: int, unit: int, rows: int) -> _Sorted:
    expert = jnp.where((chosen >= 0) & (chosen < count), chosen, count).ravel()
    by_expert = jnp.argsort(expert, stable=True)
    bounds = jnp.searchsorted(expert[by_expert], jnp.arange(count + 1), method="compare_all")
    lengths = -(-jnp.diff(bounds) // unit) * unit
    shifts = jnp.append(jnp.cumsum(lengths) - lengths - bounds[:-1], rows)
    row_of = jnp.zeros_like(expert).at[by_expert].set(jnp.arange(expert.size), unique_indices=True) + shifts[expert]
    return _Sorted(Order.of(row_of.reshape(chosen.shape), rows), lengths)


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _routed(method: Tiles | Groups, activation: str, *arguments: Any) -> Array:
    return _forward(method, activation, *arguments)[0]


def _forward(method: Tiles | Groups, activation: str, x: Array, weights: Array, experts: Experts, rows: _Sorted) -> Any:
    order, lengths = rows
    out, *wide = method.forward(lengths, activation, experts, order.by_row(x), order.weights_by_row(weights))
    return as_product(order.sum_by_token(out)), (x, weights, experts, rows, as_product(wide))


def _backward(method: Tiles | Groups, activation: str, saved: Any, d_out: Array) -> tuple[Any, ...]:
    x, weights, experts, (order, lengths), wide = saved
    by_row = order.by_row(x), order.weights_by_row(weights), order.by_row(d_out), *wide
    d_rows, d_weights, d_experts = method.backward(lengths, activation, experts, *by_row)
    return order.sum_by_token(d_rows), order.by_assignment(d_weights[:, 0]), d_experts, None


_routed.defvjp(_forward, _backward)
