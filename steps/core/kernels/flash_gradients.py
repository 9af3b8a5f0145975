"""The backward pass of flash attention (Dao, FlashAttention-2) for Hopper GPUs, in Mosaic GPU.

tokamax's backward pass for these GPUs visits every earlier key, also those of other documents and before the window.
This one skips them, so its work is linear in the length of a packed sequence.

One kernel holds a tile of queries and visits keys, and another holds a tile of keys and visits queries. In each, two
warpgroups take half of the tile, while a third fetches the blocks that they visit.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

_HALF = 64  # The tokens that a warpgroup holds, and that it visits at a time.
TILE = 2 * _HALF
HEAD_MULTIPLE = 64
LARGEST_HEAD = 128  # The running sums of a larger one would not fit in a warpgroup's registers.
_SQUARE = _HALF, _HALF
_LOG2_E = math.log2(math.e)
_SWIZZLED = plgpu.TilingTransform((8, HEAD_MULTIPLE)), plgpu.SwizzleTransform(128)
_MATRIX = plgpu.Layout.WGMMA
_load: Any = plgpu.load  # Types are checked with an older JAX, in which this has other arguments.


class Softmax(NamedTuple):
    scale: float
    cap: float | None


def flash_gradients(
    softmax: Softmax, inputs: tuple[Array, ...], reach: tuple[Array, Array], out: Array, log_total: Array, d_out: Array
) -> tuple[Array, Array, Array]:
    """`reach` has the first key that each token sees, and the last query that sees it."""
    query, key, value = inputs
    expected = jnp.sum(d_out.astype(jnp.float32) * out.astype(jnp.float32), axis=-1).mT
    common = query, d_out, log_total * _LOG2_E, expected, key, value
    (d_query,) = _launch(flash_query_gradient, softmax, [query, d_out], [query])(*common, reach[0])
    return d_query, *_launch(flash_key_gradient, softmax, [key, value], [key, value])(*common, reach[1])


def flash_query_gradient(softmax: Softmax, *refs: Any) -> None:
    query, d_out, log_total, expected, key, value, first, d_query, *scratch = refs
    row, head, tile, half = map(lax.axis_index, ("row", "head", "tile", "half"))
    q, d_o, loaded = (each.at[half] for each in scratch)
    tile_start = query.shape[1] - (tile + 1) * TILE  # The tiles with the most keys go first.
    start, skipped = tile_start + half * _HALF, lax.div(first[row, tile_start], _HALF)
    own, key_head = pl.ds(start, _HALF), lax.div(head, query.shape[2] // key.shape[2])

    def around(visit_all: Callable[..., Any]) -> None:
        plgpu.copy_gmem_to_smem(query.at[row, own, head], q, loaded)
        plgpu.copy_gmem_to_smem(d_out.at[row, own, head], d_o, loaded)
        held = _by_row(log_total.at[row, head, own]), _by_row(expected.at[row, head, own]), _by_row(first.at[row, own])
        latest_first = first[row, start + _HALF - 1]
        plgpu.barrier_wait(loaded)
        (total,) = _summed(visit_all, [q], (*held, latest_first))
        _store([(total * softmax.scale, q, d_query.at[row, own, head])])

    def visit(index: tuple[Array], k: Any, v: Any, carry: Any) -> Any:
        (total,), (log_totals, expectations, firsts, latest_first) = carry
        block = (skipped + index[0]) * _HALF
        is_cut = (block + _HALF > start) | (block < latest_first)
        bounds = lambda: (_spread(firsts - block, 0), _iota(0) + (start - block))  # noqa: E731
        by_query = _spread(log_totals, 0), _spread(expectations, 0)
        _, d_scores = _weights_and_d_scores(softmax, (q, k), (d_o, v), *by_query, is_cut, bounds)
        plgpu.wgmma(total, d_scores, k)
        plgpu.wgmma_wait(0)
        return carry

    specs = [
        plgpu.BlockSpec((_HALF, each.shape[3]), lambda block: (skipped + block, 0), transforms=_SWIZZLED)
        for each in (key, value)
    ]
    blocks = lax.div(tile_start + TILE, _HALF) - skipped
    _pipeline(visit, around, (blocks,), specs)(key.at[row, :, key_head], value.at[row, :, key_head])


def flash_key_gradient(softmax: Softmax, *refs: Any) -> None:
    """It visits the queries of each head in the keys' group. Its scores are transposed."""
    query, d_out, log_total, expected, key, value, last, d_key, d_value, *scratch = refs
    row, head, tile, half = map(lax.axis_index, ("row", "head", "tile", "half"))
    k, v, loaded = (each.at[half] for each in scratch)
    start, skipped, group = tile * TILE + half * _HALF, 2 * tile, query.shape[2] // key.shape[2]
    own = pl.ds(start, _HALF)

    def around(visit_all: Callable[..., Any]) -> None:
        plgpu.copy_gmem_to_smem(key.at[row, own, head], k, loaded)
        plgpu.copy_gmem_to_smem(value.at[row, own, head], v, loaded)
        held = _by_row(last.at[row, own]), last[row, start]
        plgpu.barrier_wait(loaded)
        d_k, d_v = _summed(visit_all, [k, v], held)
        _store([(d_k * softmax.scale, k, d_key.at[row, own, head]), (d_v, v, d_value.at[row, own, head])])

    def visit(index: tuple[Array, Array], q: Any, d_o: Any, log_totals: Any, expectations: Any, carry: Any) -> Any:
        (d_k, d_v), (lasts, earliest_last) = carry
        block = (skipped + index[0]) * _HALF
        is_cut = (block < start + _HALF) | (block + _HALF - 1 > earliest_last)
        bounds = lambda: (_iota(0) + (start - block), _spread(lasts - block, 0))  # noqa: E731
        by_query = _by_column(log_totals), _by_column(expectations)
        weights, d_scores = _weights_and_d_scores(softmax, (k, q), (v, d_o), *by_query, is_cut, bounds)
        plgpu.wgmma(d_v, weights, d_o)
        plgpu.wgmma(d_k, d_scores, q)
        plgpu.wgmma_wait(0)
        return carry

    def of_tokens(block: Array, member: Array) -> tuple[Any, ...]:
        return skipped + block, head * group + member, 0

    specs = [plgpu.BlockSpec((_HALF, None, each.shape[3]), of_tokens, transforms=_SWIZZLED) for each in (query, d_out)]
    specs += [plgpu.BlockSpec((None, _HALF), lambda block, member: (head * group + member, skipped + block))] * 2
    blocks = lax.div(last[row, (tile + 1) * TILE - 1], _HALF) + 1 - skipped
    _pipeline(visit, around, (blocks, group), specs)(*(each.at[row] for each in (query, d_out, log_total, expected)))


def _weights_and_d_scores(
    softmax: Softmax,
    of_scores: tuple[Any, Any],
    of_d_weights: tuple[Any, Any],
    log_total: Array,
    expected: Array,
    is_cut: Array,
    bounds: Callable[[], tuple[Array, Array]],
) -> tuple[Array, Array]:
    """Each pair is a held block and a visited one. If `is_cut`, `bounds` gives the first and last visible columns."""

    def compute(products: Any, d_weights: Any) -> tuple[Array, Array]:
        plgpu.wgmma(products, of_scores[0], of_scores[1].T)
        plgpu.wgmma(d_weights, of_d_weights[0], of_d_weights[1].T)
        scores, factor = plgpu.wgmma_accumulator_load(products, wait_n=1), softmax.scale
        if softmax.cap:
            scores, factor = jnp.tanh(scores * (factor / softmax.cap)), softmax.cap
        unmasked = jnp.exp2(scores * (factor * _LOG2_E) - log_total)

        def masked() -> Array:
            low, high = bounds()
            return jnp.where((_iota(1) >= low) & (_iota(1) <= high), unmasked, 0.0)

        weights = lax.cond(is_cut, masked, lambda: unmasked)
        d_scores = weights * (d_weights[...] - expected)
        d_scores = d_scores * (1 - scores * scores) if softmax.cap else d_scores
        return weights.astype(of_scores[0].dtype), d_scores.astype(of_scores[0].dtype)

    return pl.run_scoped(compute, plgpu.ACC(_SQUARE), plgpu.ACC(_SQUARE))


def _summed(visit_all: Callable[..., Any], like: list[Any], held: Any) -> list[Array]:
    def run(*totals: Any) -> list[Array]:
        visit_all((totals, held))
        return [total[...] for total in totals]

    return pl.run_scoped(run, *(plgpu.ACC(each.shape) for each in like))


def _store(results: list[tuple[Array, Any, Any]]) -> None:
    """Write each value through a block of shared memory that is no longer needed."""
    for values, block, _ in results:
        block[...] = values.astype(block.dtype)
    plgpu.commit_smem()
    for _, block, target in results:
        plgpu.copy_smem_to_gmem(block, target)
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)


def _by_row(ref: Any) -> Array:
    return _load(ref, layout=_MATRIX.reduce(1), optimized=False)


def _by_column(ref: Any) -> Array:
    return _spread(_load(ref, layout=_MATRIX.reduce(0)), 1)


def _spread(values: Array, axis: int) -> Array:
    return lax.broadcast_in_dim(values, _SQUARE, [axis])


def _iota(axis: int) -> Array:
    return plgpu.broadcasted_iota(jnp.int32, _SQUARE, axis, layout=_MATRIX)


def _pipeline(visit: Callable[..., Any], around: Callable[..., None], grid: tuple[Any, ...], specs: list[Any]) -> Any:
    return plgpu.emit_pipeline_warp_specialized(
        visit,
        grid=grid,
        in_specs=specs,
        compute_context=around,
        max_concurrent_steps=2,
        num_compute_wgs=2,
        memory_registers=40,
        wg_axis="half",
    )


def _launch(kernel: Callable[..., None], softmax: Softmax, held: list[Array], outputs: list[Array]) -> Any:
    rows, seq, heads, _ = held[0].shape
    blocks = [plgpu.SMEM((2, _HALF, each.shape[3]), each.dtype, transforms=_SWIZZLED) for each in held]
    return plgpu.kernel(
        partial(kernel, softmax),
        out_type=[jax.ShapeDtypeStruct(each.shape, each.dtype) for each in outputs],
        scratch_types=[*blocks, plgpu.Barrier(num_barriers=2, num_arrivals=2)],
        grid=(rows, heads, seq // TILE),
        grid_names=("row", "head", "tile"),
        num_threads=3,
        thread_name="half",
        kernel_name=kernel.__name__,
        compiler_params=plgpu.CompilerParams(approx_math=True),
    )
