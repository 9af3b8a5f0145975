"""Move tokens into rows that are sorted, such as by expert or by device, and add the rows up by token again."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int


class Order(NamedTuple):
    """The row of each assignment of a token to an expert, and its inverse. With both, no pass needs a slow scatter."""

    row_of: Int[Array, "tokens k"]  # It is out of range for an assignment that has no row here.
    assignment_of: Int[Array, " rows"]  # It is out of range for a row of padding.

    @classmethod
    def of(cls, row_of: Int[Array, "tokens k"], rows: int) -> "Order":
        return cls(row_of, jnp.full(rows, row_of.size).at[row_of.ravel()].set(jnp.arange(row_of.size), mode="drop"))

    def by_row(self, per_token: Array) -> Array:
        return _take(per_token, self.assignment_of // self.row_of.shape[1])

    def weights_by_row(self, weights: Float[Array, "tokens k"]) -> Float[Array, "rows 1"]:
        return _take(weights.reshape(-1, 1), self.assignment_of)

    def by_assignment(self, per_row: Array) -> Array:
        return _take(per_row, self.row_of)

    def sum_by_token(self, rows: Array) -> Array:
        return jnp.sum(self.by_assignment(rows), axis=1, dtype=jnp.float32).astype(rows.dtype)


@jax.custom_vjp
def spread(order: Order, per_token: Array) -> Array:
    """This is `by_row`, with `sum_by_token` as its gradient."""
    return order.by_row(per_token)


@jax.custom_vjp
def collect(order: Order, rows: Array) -> Array:
    """This is `sum_by_token`, with `by_row` as its gradient."""
    return order.sum_by_token(rows)


spread.defvjp(lambda order, x: (order.by_row(x), order), lambda order, d_rows: (None, order.sum_by_token(d_rows)))
collect.defvjp(lambda order, rows: (order.sum_by_token(rows), order), lambda order, d_x: (None, order.by_row(d_x)))


def _take(x: Array, index: Array) -> Array:
    return x.at[index].get(mode="fill", fill_value=0)
