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
from steps.core.kernels.experts.tiles import Tiles
from steps.core.kernels.kernel_set import KernelSet
from steps.core.kernels.saving import as_product


class Order(NamedTuple):
    """It maps both ways, so each gather's gradient is another gather. Autodiff would use a slow scatter."""

    row_of: Int[Array, "tokens k"]  # Each assignment's row; out of range if its expert is on another device.
    assignment_of: Int[Array, " rows"]  # Each row's assignment; out of range if the row is padding.
    lengths: Int[Array, " experts"]

    def by_row(self, per_token: Array) -> Array:
        return _take(per_token, self.assignment_of // self.row_of.shape[1])

    def weights_by_row(self, weights: Float[Array, "tokens k"]) -> Float[Array, "rows 1"]:
        return _take(weights.reshape(-1, 1), self.assignment_of)

    def sum_by_token(self, rows: Array) -> Array:
        return jnp.sum(_take(rows, self.row_of), axis=1, dtype=jnp.float32).astype(rows.dtype)


def apply_experts(
    x: Float[Array, "tokens embed"],
    chosen: Int[Array, "tokens k"],
    weights: Float[Array, "tokens k"],
    experts: Experts,
    kernels: KernelSet,
    shards: int = 1,
    activation: str = "swiglu",
) -> Float[Array, "tokens embed"]:
    """Return the weighted sum of the chosen experts' outputs.

    A choice that is out of range for `experts` belongs to another of the `shards`, and adds nothing here.
    """
    count, kernel = len(experts[0]), expert_kernel(kernels, x.dtype)
    method: Tiles | Groups = Groups(kernel, kernels.interpret)
    if kernel == "tiles":
        method = Tiles.fitting(chosen.size // (count * shards), kernels.platform)
    order = as_product(_sort(chosen, count, method.unit, method.row_multiple))
    return _routed(method, activation, x, weights, experts, order)


def expert_kernel(kernels: KernelSet, dtype: Any) -> str:
    if "grouped" in kernels.fused:
        return "grouped"
    if "megablox" in kernels.fused and dtype != jnp.float16:
        return "megablox"
    # Anywhere but on a TPU, `ragged_dot` multiplies every row by every expert.
    return "ragged_dot" if kernels.platform == "tpu" else "tiles"


def _sort(chosen: Array, count: int, unit: int, row_multiple: int) -> Order:
    expert = jnp.where((chosen >= 0) & (chosen < count), chosen, count).ravel()
    by_expert = jnp.argsort(expert, stable=True)
    bounds = jnp.searchsorted(expert[by_expert], jnp.arange(count + 1), method="compare_all")
    lengths = -(-jnp.diff(bounds) // unit) * unit
    rows = -(-(expert.size + count * (unit - 1)) // row_multiple) * row_multiple
    shifts = jnp.append(jnp.cumsum(lengths) - lengths - bounds[:-1], rows)
    row_of = jnp.zeros_like(expert).at[by_expert].set(jnp.arange(expert.size), unique_indices=True) + shifts[expert]
    assignment_of = (
        jnp.full(rows, expert.size).at[row_of].set(jnp.arange(expert.size), mode="drop", unique_indices=True)
    )
    return Order(row_of.reshape(chosen.shape), assignment_of, lengths)


def _take(x: Array, index: Array) -> Array:
    return x.at[index].get(mode="fill", fill_value=0)


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _routed(method: Tiles | Groups, activation: str, x: Array, weights: Array, experts: Experts, order: Order) -> Array:
    return _forward(method, activation, x, weights, experts, order)[0]


def _forward(method: Tiles | Groups, activation: str, x: Array, weights: Array, experts: Experts, order: Order) -> Any:
    out, *wide = method.forward(order.lengths, activation, experts, order.by_row(x), order.weights_by_row(weights))
    return as_product(order.sum_by_token(out)), (x, weights, experts, order, as_product(wide))


def _backward(method: Tiles | Groups, activation: str, saved: Any, d_out: Array) -> tuple[Any, ...]:
    x, weights, experts, order, wide = saved
    by_row = order.by_row(x), order.weights_by_row(weights), order.by_row(d_out), *wide
    d_rows, d_weights, d_experts = method.backward(order.lengths, activation, experts, *by_row)
    return order.sum_by_token(d_rows), _take(d_weights[:, 0], order.row_of), d_experts, None


_routed.defvjp(_forward, _backward)
