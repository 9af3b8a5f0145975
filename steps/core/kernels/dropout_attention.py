"""Attention with dropout on its weights. It takes a block of queries at a time, and recomputes it for the gradients."""

import math

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from steps.core.kernels.activations import soft_capped

_MOST_QUERIES = 128


def dropout_attention(
    query: Float[Array, "batch seq heads dim"],
    key: Float[Array, "batch seq kv dim"],
    value: Float[Array, "batch seq kv value"],
    *,
    segments: Int[Array, "batch seq"] | None,
    random_keys: Array,
    rate: float,
    window: int | None = None,
    cap: float | None = None,
) -> Float[Array, "batch seq heads value"]:
    """`random_keys` has a key for each sequence. A head's mask depends on its number in the whole model."""
    batch, seq, heads, dim = query.shape
    size, places = math.gcd(seq, _MOST_QUERIES), jnp.arange(seq)
    segments = jnp.zeros((batch, seq), jnp.int32) if segments is None else segments
    key, value = (jnp.repeat(each, heads // each.shape[2], axis=2) for each in (key, value))
    numbers = lax.axis_index(("tensor", "context")) * heads + jnp.arange(heads)

    @jax.checkpoint
    def attend_block(start: Array) -> Array:
        def draw(random_key: Array, head: Array) -> Array:
            return jax.random.bernoulli(
                jax.random.fold_in(jax.random.fold_in(random_key, head), start), 1 - rate, (size, seq)
            )

        queries, own_segments = (lax.dynamic_slice_in_dim(each, start, size, axis=1) for each in (query, segments))
        distance = start + places[:size, None] - places[None]
        is_visible = ((distance >= 0) & (distance < (window or seq)))[None] & (
            own_segments[:, :, None] == segments[:, None]
        )
        scores = jnp.einsum("bqhd,bkhd->bhqk", queries, key, preferred_element_type=jnp.float32) * dim**-0.5
        weights = jax.nn.softmax(jnp.where(is_visible[:, None], soft_capped(scores, cap), -jnp.inf))
        is_kept = jax.vmap(jax.vmap(draw, (None, 0)), (0, None))(random_keys, numbers)
        return jnp.einsum("bhqk,bkhd->bqhd", jnp.where(is_kept, weights / (1 - rate), 0).astype(value.dtype), value)

    return lax.map(attend_block, places[::size]).swapaxes(0, 1).reshape(batch, seq, heads, -1)
