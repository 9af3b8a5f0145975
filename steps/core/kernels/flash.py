"""Flash attention for GPUs (Dao, FlashAttention-2), in Pallas on Triton, with documents, windows and grouped queries.

A query sees one run of keys, which ends at itself. So the mask is one number for each token, and both passes skip the
blocks outside it. JAX's own Triton kernel has no windows or grouped queries, and tokamax's builds a seq × seq mask for
its backward pass. Inside, scores are in base 2.
"""

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton
from jaxtyping import Array, Float, Int

from steps.core.kernels.activations import soft_cap_slope, soft_capped
from steps.core.kernels.saving import as_operand

_MASKED = -1e30
_SMALLEST_SIDE = 16  # Of a matrix that Triton multiplies.
_LOG2_E = math.log2(math.e)


class _Settings(NamedTuple):
    scale: float
    cap: float | None  # In base 2.
    held: int  # A program holds this many tokens,
    visited: int  # and visits the others this many at a time.
    interpret: bool


def flash_attention(
    query: Float[Array, "batch seq heads dim"],
    key: Float[Array, "batch seq kv dim"],
    value: Float[Array, "batch seq kv out"],
    segments: Int[Array, "batch seq"],
    *,
    window: int | None = None,
    cap: float | None = None,
    interpret: bool = False,
) -> Float[Array, "batch seq heads out"]:
    def padded_width(x: Array) -> int:
        return max(pl.next_power_of_2(x.shape[3]), _SMALLEST_SIDE)

    # The sizes keep the blocks within an A100's shared memory, and the running sums within a program's registers.
    row_bytes = max(padded_width(key), padded_width(value)) * key.dtype.itemsize
    held = min(max(2**15 // row_bytes, 2 * _SMALLEST_SIDE), 128 if key.dtype.itemsize == 2 else 64)
    seq = query.shape[1]
    padding = [(0, 0), (0, -seq % held)]
    inputs = (jnp.pad(x, [*padding, (0, 0), (0, padded_width(x) - x.shape[3])]) for x in (query, key, value))
    settings = _Settings(query.shape[3] ** -0.5, cap and cap * _LOG2_E, held, held // 2, interpret)
    out = _attend(settings, *inputs, *_reach(jnp.pad(segments, padding, mode="edge"), window))
    return out[:, :seq, :, : value.shape[3]]


def _reach(segments: Array, window: int | None) -> tuple[Array, Array]:
    """Return for each token the first key that it sees, and the last query that sees it. Neither ever decreases."""
    seq, index = segments.shape[1], lax.broadcasted_iota(jnp.int32, segments.shape, 1)
    first = lax.cummax(jnp.where(segments != jnp.roll(segments, 1, axis=1), index, 0), axis=1)
    last = lax.cummin(jnp.where(segments != jnp.roll(segments, -1, axis=1), index, seq - 1), axis=1, reverse=True)
    return (jnp.maximum(first, index - window + 1), jnp.minimum(last, index + window - 1)) if window else (first, last)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(settings: _Settings, query: Array, key: Array, value: Array, first: Array, last: Array) -> Array:
    return _forward(settings, query, key, value, first, last)[0]


def _forward(settings: _Settings, query: Array, key: Array, value: Array, first: Array, last: Array) -> Any:
    batch, seq, heads, _ = query.shape
    out = jax.ShapeDtypeStruct((batch, seq, heads, value.shape[3]), query.dtype)
    log_total = jax.ShapeDtypeStruct((batch, heads, seq), jnp.float32)
    held, whole = _specs_by_query(settings, heads // key.shape[2])
    inputs = [(query, held), (key, whole), (value, whole), (first, held)]
    out, log_total = as_operand(_launch(flash_forward, settings, heads, inputs, [(out, held), (log_total, held)]))
    return out, (query, key, value, first, last, out, log_total)


def _backward(settings: _Settings, saved: Any, d_out: Array) -> tuple[Any, ...]:
    query, key, value, first, last, out, log_total = saved
    expected = jnp.sum(d_out.astype(jnp.float32) * out.astype(jnp.float32), axis=-1).mT
    heads, kv = query.shape[2], key.shape[2]
    by_query = query, d_out, log_total, expected

    held, whole = _specs_by_query(settings, heads // kv)
    inputs = [*((each, held) for each in by_query), (key, whole), (value, whole), (first, held)]
    (d_query,) = _launch(flash_query_gradient, settings, heads, inputs, [(query, held)])

    group = partial(_spec, heads=heads // kv)
    inputs = [*((each, group) for each in by_query), (key, held), (value, held), (last, held)]
    d_key, d_value = _launch(flash_key_gradient, settings, kv, inputs, [(key, held), (value, held)])
    return d_query, d_key, d_value, None, None


_attend.defvjp(_forward, _backward)


def flash_forward(settings: _Settings, query: Any, key: Any, value: Any, first: Any, out: Any, log_total: Any) -> None:
    q, firsts, queries = query[...], first[...], _held_tokens(settings)

    def visit(block: Array, running: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        (mixed, total, peak), keys = running, pl.ds(block * settings.visited, settings.visited)
        scores = _scores_of_queries(settings, q, key[keys, :], firsts, queries, block)
        new_peak = jnp.maximum(peak, jnp.max(scores, axis=1))
        weights, rescale = jnp.exp2(scores - new_peak[:, None]), jnp.exp2(peak - new_peak)
        mixed = mixed * rescale[:, None] + triton.dot(weights.astype(q.dtype), value[keys, :])
        return mixed, total * rescale + jnp.sum(weights, axis=1), new_peak

    start = jnp.zeros(out.shape), jnp.zeros(settings.held), jnp.full(settings.held, _MASKED, jnp.float32)
    mixed, total, peak = lax.fori_loop(*_blocks_of_keys(settings, firsts), visit, start)
    out[...] = (mixed / total[:, None]).astype(out.dtype)
    log_total[...] = peak + jnp.log2(total)


def flash_query_gradient(settings: _Settings, *refs: Any) -> None:
    *by_query, key, value, first, d_query = refs
    q, d_out, log_total, expected, firsts = (ref[...] for ref in (*by_query, first))
    queries = _held_tokens(settings)

    def visit(block: Array, d_q: Array) -> Array:
        keys = pl.ds(block * settings.visited, settings.visited)
        k = key[keys, :]
        scores = _scores_of_queries(settings, q, k, firsts, queries, block)
        d_weights = triton.dot(d_out, value[keys, :], trans_b=True) - expected[:, None]
        d_scores = _through_cap(settings, scores, jnp.exp2(scores - log_total[:, None]) * d_weights)
        return d_q + triton.dot(d_scores.astype(k.dtype), k)

    d_q = lax.fori_loop(*_blocks_of_keys(settings, firsts), visit, jnp.zeros(q.shape))
    d_query[...] = (d_q * settings.scale).astype(d_query.dtype)


def flash_key_gradient(settings: _Settings, *refs: Any) -> None:
    """Hold a block of keys and values, and visit the queries of each head in their group. Scores are transposed."""
    query, d_out, log_total, expected, key, value, last, d_key, d_value = refs
    k, v, lasts = key[...], value[...], last[...]
    step = max(settings.visited // 2, _SMALLEST_SIDE)  # This kernel has two running sums, so it visits less at a time.
    start, keys = pl.program_id(0) * settings.held, _held_tokens(settings)

    def visit(head: Array, block: Array, sums: tuple[Array, Array]) -> tuple[Array, Array]:
        span, queries = pl.ds(block * step, step), block * step + jnp.arange(step)
        q, d_o = query[span, head, :], d_out[span, head, :]
        visible = (queries[None, :] >= keys[:, None]) & (queries[None, :] <= lasts[:, None])
        scores = _scores(settings, k, q, visible)
        weights = jnp.exp2(scores - log_total[head, span][None, :])
        d_scores = weights * (triton.dot(v, d_o, trans_b=True) - expected[head, span][None, :])
        d_scores = _through_cap(settings, scores, d_scores)
        return sums[0] + triton.dot(d_scores.astype(q.dtype), q), sums[1] + triton.dot(weights.astype(q.dtype), d_o)

    def one_head(head: Array, sums: tuple[Array, Array]) -> tuple[Array, Array]:
        return lax.fori_loop(start // step, jnp.max(lasts) // step + 1, partial(visit, head), sums)

    d_k, d_v = lax.fori_loop(0, query.shape[1], one_head, (jnp.zeros(k.shape), jnp.zeros(v.shape)))
    d_key[...], d_value[...] = (d_k * settings.scale).astype(k.dtype), d_v.astype(v.dtype)


def _held_tokens(settings: _Settings) -> Array:
    return pl.program_id(0) * settings.held + jnp.arange(settings.held)


def _blocks_of_keys(settings: _Settings, firsts: Array) -> tuple[Array, Array]:
    return jnp.min(firsts) // settings.visited, (pl.program_id(0) + 1) * (settings.held // settings.visited)


def _scores_of_queries(settings: _Settings, q: Array, k: Array, firsts: Array, queries: Array, block: Array) -> Array:
    keys = block * settings.visited + jnp.arange(settings.visited)
    visible = (keys[None, :] <= queries[:, None]) & (keys[None, :] >= firsts[:, None])
    return _scores(settings, q, k, visible)


def _scores(settings: _Settings, rows: Array, columns: Array, visible: Array) -> Array:
    scores = triton.dot(rows, columns, trans_b=True) * (settings.scale * _LOG2_E)
    return jnp.where(visible, soft_capped(scores, settings.cap), _MASKED)


def _through_cap(settings: _Settings, scores: Array, d_scores: Array) -> Array:
    return d_scores if settings.cap is None else d_scores * soft_cap_slope(scores, settings.cap)


def _specs_by_query(settings: _Settings, group: int) -> tuple[Any, Any]:
    """Return how a program sees the block that it holds, and how it sees the whole of its group's keys or values."""
    return partial(_spec, tokens=settings.held), partial(_spec, group=group)


def _spec(array: Any, *, tokens: int | None = None, heads: int | None = None, group: int = 1) -> pl.BlockSpec:
    """Describe a program's view of `array`: so many tokens (or all) of so many heads (or one, with no axis)."""
    axes = {2: "bs", 3: "bhs", 4: "bshd"}[array.ndim]
    sizes = {"b": None, "s": tokens or array.shape[axes.index("s")], "h": heads, "d": array.shape[-1]}

    def place(block: Array, head: Array, row: Array) -> tuple[Any, ...]:
        return tuple({"b": row, "s": block if tokens else 0, "h": head // group, "d": 0}[axis] for axis in axes)

    return pl.BlockSpec(tuple(sizes[axis] for axis in axes), place)


def _launch(kernel: Any, settings: _Settings, heads: int, inputs: list[Any], outputs: list[Any]) -> Any:
    """Run a program for each block of tokens, head and sequence. Each array comes with the maker of its `_spec`."""
    batch, seq = inputs[0][0].shape[:2]
    return pl.pallas_call(
        partial(kernel, settings),
        [jax.ShapeDtypeStruct(array.shape, array.dtype) for array, _ in outputs],
        grid=(seq // settings.held, heads, batch),
        in_specs=[spec(array) for array, spec in inputs],
        out_specs=[spec(array) for array, spec in outputs],
        compiler_params=triton.CompilerParams(num_warps=8, num_stages=2),
        interpret=settings.interpret,
        name=kernel.__name__,
    )(*(array for array, _ in inputs))
