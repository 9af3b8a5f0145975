"""Grouped matrix products for GPUs, in Pallas on Triton.

Each group of rows is a whole number of tiles, so a program needs one expert's matrix and no mask on its rows. JAX has
such kernels only for some GPUs and shapes, and tokamax's starts a program for every pair of a tile and an expert.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton
from jaxtyping import Array, Float, Int

from steps.planner.kernel_sizes import GPU_EXPERT_TILE as TILE

_STEP_BYTES = 128  # How far a program moves along the summed axis at a time.


def multiply(
    rows: Float[Array, "rows in"],
    matrices: Float[Array, "experts _ _"],
    lengths: Int[Array, " experts"],
    *,
    transposed: bool,
    interpret: bool,
) -> Float[Array, "rows out"]:
    """Multiply each group of rows by its matrix, or by the transpose. The rows after the last group give zeros."""
    width, tiles = matrices.shape[1 if transposed else 2], len(rows) // TILE
    owners = jnp.searchsorted(jnp.cumsum(lengths), jnp.arange(tiles) * TILE, side="right", method="compare_all")
    out = jax.ShapeDtypeStruct((len(rows), width), rows.dtype)
    # Programs that share a tile of rows are neighbours, so that they find it in the cache.
    grid = (tiles * pl.cdiv(width, TILE),)
    return _launch(partial(grouped_product, transposed), "grouped_product", out, grid, interpret)(
        rows, matrices, owners
    )


def summed_outers(
    left: Float[Array, "rows in"], right: Float[Array, "rows out"], lengths: Int[Array, " experts"], *, interpret: bool
) -> Float[Array, "experts in out"]:
    """Return `left.T @ right` for each group of rows."""
    out = jax.ShapeDtypeStruct((len(lengths), left.shape[1], right.shape[1]), left.dtype)
    grid = pl.cdiv(right.shape[1], TILE), pl.cdiv(left.shape[1], TILE), len(lengths)
    bounds = jnp.cumulative_sum(lengths, include_initial=True)
    return _launch(grouped_outer, "grouped_outer", out, grid, interpret)(left, right, bounds)


def grouped_product(transposed: bool, rows: Any, matrices: Any, owners: Any, out: Any) -> None:
    across, step = pl.cdiv(out.shape[1], TILE), _STEP_BYTES // rows.dtype.itemsize
    tile = pl.program_id(0) // across
    down, columns, expert = pl.ds(tile * TILE, TILE), pl.ds(pl.program_id(0) % across * TILE, TILE), owners[tile]

    def add(index: Array, total: Array) -> Array:
        inner = pl.ds(index * step, step)
        matrix = _load(matrices, expert, columns, inner) if transposed else _load(matrices, expert, inner, columns)
        return total + triton.dot(_load(rows, down, inner), matrix, trans_b=transposed)

    steps = (expert < matrices.shape[0]).astype(jnp.int32) * pl.cdiv(rows.shape[1], step)
    _store(out, lax.fori_loop(0, steps, add, jnp.zeros((TILE, TILE))), down, columns)


def grouped_outer(left: Any, right: Any, bounds: Any, out: Any) -> None:
    columns, down = (pl.ds(pl.program_id(axis) * TILE, TILE) for axis in (0, 1))
    expert, step = pl.program_id(2), _STEP_BYTES // left.dtype.itemsize

    def add(index: Array, total: Array) -> Array:
        rows = pl.ds(index * step, step)
        return total + triton.dot(_load(left, rows, down), _load(right, rows, columns), trans_a=True)

    total = lax.fori_loop(bounds[expert] // step, bounds[expert + 1] // step, add, jnp.zeros((TILE, TILE)))
    _store(out, total, expert, down, columns)


def _load(ref: Any, *index: Any) -> Array:
    mask = _inside(ref, *index[-2:])
    return triton.load(ref.at[index], mask=mask, other=None if mask is None else 0)


def _store(ref: Any, block: Array, *index: Any) -> None:
    triton.store(ref.at[index], block.astype(ref.dtype), mask=_inside(ref, *index[-2:]))


def _inside(ref: Any, down: Any, across: Any) -> Array | None:
    """Return which elements of a block lie inside the matrix, or None if its blocks divide it evenly."""
    height, width = ref.shape[-2:]
    if height % down.size == width % across.size == 0:
        return None
    rows, columns = (span.start + jnp.arange(span.size) for span in (down, across))
    return (rows < height)[:, None] & (columns < width)[None, :]


def _launch(kernel: Any, name: str, out: Any, grid: tuple[int, ...], interpret: bool) -> Any:
    settings = triton.CompilerParams(num_warps=8, num_stages=3)
    return pl.pallas_call(kernel, out, grid=grid, compiler_params=settings, interpret=interpret, name=name)
