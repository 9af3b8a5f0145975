"""Attention a pair of blocks at a time, with a running softmax (Dao et al., FlashAttention), in plain JAX.

Blocks in the future, and blocks that lie wholly in earlier documents or before the window, are skipped in both passes.
Inside, arrays are (block number, batch, kv, rows, dim); the query heads of a group are folded into the rows.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from steps.core.kernels.activations import soft_cap_slope, soft_capped
from steps.core.kernels.saving import as_operand

_MASKED = -1e30


def blockwise_attention(
    query: Float[Array, "batch seq heads dim"],
    key: Float[Array, "batch seq kv dim"],
    value: Float[Array, "batch seq kv out"],
    segments: Int[Array, "batch seq"],
    block: int,
    window: int | None = None,
    cap: float | None = None,
) -> Float[Array, "batch seq heads out"]:
    batch, seq, heads, dim = query.shape
    kv, block = key.shape[2], min(block, seq)
    blocks, padding = -(-seq // block), -seq % block

    def split(x: Array) -> Array:
        x = jnp.pad(x, [(0, 0), (0, padding), (0, 0), (0, 0)]).reshape(batch, blocks, block, kv, -1, x.shape[-1])
        return x.transpose(1, 0, 3, 4, 2, 5).reshape(blocks, batch, kv, -1, x.shape[-1])

    segments = jnp.pad(segments, [(0, 0), (0, padding)], mode="edge").reshape(batch, blocks, block).swapaxes(0, 1)
    out = _attend(window, cap, split(query * dim**-0.5), split(key), split(value), segments)
    out = out.reshape(blocks, batch, heads, block, -1).transpose(1, 0, 3, 2, 4)
    return out.reshape(batch, blocks * block, heads, -1)[:, :seq]


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _attend(window: int | None, cap: float | None, query: Array, key: Array, value: Array, segments: Array) -> Array:
    return _forward(window, cap, query, key, value, segments)[0]


def _forward(
    window: int | None, cap: float | None, query: Array, key: Array, value: Array, segments: Array
) -> tuple[Array, Any]:
    def row(inputs: tuple[Array, Array]) -> tuple[Array, Array]:
        i, q = inputs

        def visit(j: Array, running: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            out, total, peak = running
            scores = _scores(q, key[j], segments, i, j, window, cap)
            new_peak = jnp.maximum(peak, jnp.max(scores, axis=-1, keepdims=True))
            weights, rescale = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
            out = out * rescale + _product("qk,kd->qd", weights.astype(q.dtype), value[j])
            return out, total * rescale + jnp.sum(weights, axis=-1, keepdims=True), new_peak

        column = jnp.zeros((*q.shape[:-1], 1), jnp.float32)
        start = jnp.zeros((*q.shape[:-1], value.shape[-1]), jnp.float32), column, column + _MASKED
        out, total, peak = lax.fori_loop(_first_block(segments, i, window), i + 1, visit, start)
        return (out / total).astype(q.dtype), peak + jnp.log(total)

    out, log_total = as_operand(lax.map(row, (jnp.arange(len(query)), query)))
    return out, (query, key, value, segments, out, log_total)


def _backward(window: int | None, cap: float | None, saved: Any, d_out: Array) -> tuple[Array, Array, Array, None]:
    query, key, value, segments, out, log_total = saved
    expected = jnp.sum(d_out.astype(jnp.float32) * out.astype(jnp.float32), axis=-1, keepdims=True)

    def row(sums: tuple[Array, Array], inputs: tuple[Array, ...]) -> tuple[tuple[Array, Array], Array]:
        i, q, d_o, log_total, expected = inputs
        q_transposed, d_o_transposed = lax.optimization_barrier((q.mT, d_o.mT))

        def visit(j: Array, running: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            d_q, d_key, d_value = running
            scores = _scores(q, key[j], segments, i, j, window, cap)
            weights = jnp.exp(scores - log_total)
            d_scores = weights * (_product("qd,kd->qk", d_o, value[j]) - expected)
            d_scores = (d_scores if cap is None else d_scores * soft_cap_slope(scores, cap)).astype(q.dtype)
            d_value = d_value.at[j].add(_product("dq,qk->dk", d_o_transposed, weights.astype(q.dtype)))
            d_key = d_key.at[j].add(_product("dq,qk->dk", q_transposed, d_scores))
            return d_q + _product("qk,kd->qd", d_scores, key[j]), d_key, d_value

        first = _first_block(segments, i, window)
        d_q, d_key, d_value = lax.fori_loop(first, i + 1, visit, (jnp.zeros(q.shape), *sums))
        return (d_key, d_value), d_q.astype(q.dtype)

    # The key and value gradients are summed transposed, so that no matmul has a transposed left operand.
    zeros = jnp.zeros(key.mT.shape, jnp.float32), jnp.zeros(value.mT.shape, jnp.float32)
    (d_key, d_value), d_query = lax.scan(row, zeros, (jnp.arange(len(query)), query, d_out, log_total, expected))
    return d_query, d_key.mT.astype(key.dtype), d_value.mT.astype(value.dtype), None


_attend.defvjp(_forward, _backward)


def _scores(q: Array, k: Array, segments: Array, i: Array, j: Array, window: int | None, cap: float | None) -> Array:
    block = segments.shape[-1]
    offsets = jnp.arange(block)
    distance = (i * block + offsets)[:, None] - (j * block + offsets)[None, :]
    causal = (distance >= 0) & (distance < window) if window else distance >= 0
    allowed = causal[None] & (segments[i][:, :, None] == segments[j][:, None, :])
    scores = soft_capped(_product("qd,kd->qk", q, k), cap)
    return jnp.where(jnp.tile(allowed, (1, q.shape[2] // block, 1))[:, None], scores, _MASKED)


def _first_block(segments: Array, i: Array, window: int | None) -> Array:
    """Return the earliest block that the first token of block `i` can see, in any sequence."""
    reaches = jnp.any(segments[:, :, -1] == segments[i, None, :, 0], axis=1)
    first, block = jnp.argmax(reaches | (jnp.arange(len(segments)) == i)), segments.shape[-1]
    return jnp.maximum(first, (i * block - window + 1) // block) if window else first


def _product(rule: str, left: Array, right: Array) -> Array:
    return jnp.einsum(
        "bh" + rule.replace(",", ",bh").replace("->", "->bh"), left, right, preferred_element_type=jnp.float32
    )
