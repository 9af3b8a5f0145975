"""Attention of a few new tokens to the keys and values of all tokens so far."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from steps.core.kernels.activations import soft_capped


def cached_attention(
    query: Float[Array, "batch new heads dim"],
    keys: Float[Array, "batch length kv dim"],
    values: Float[Array, "batch length kv out"],
    positions: Int[Array, "batch new"],
    window: int | None,
    cap: float | None,
) -> Float[Array, "batch new heads out"]:
    """The keys and values lie at their positions. Whatever lies after a query's own position is not seen."""
    batch, new, heads, dim = query.shape
    length, kv = keys.shape[1:3]
    grouped = query.reshape(batch, new, kv, heads // kv, dim)
    scores = jnp.einsum("bqhgd,bkhd->bhgqk", grouped, keys, preferred_element_type=jnp.float32) * dim**-0.5
    distances = positions[:, None, None, :, None] - jnp.arange(length).reshape(1, 1, 1, 1, length)
    is_visible = (distances >= 0) & (distances < (window or length))
    weights = jax.nn.softmax(jnp.where(is_visible, soft_capped(scores, cap), -jnp.inf))
    return jnp.einsum("bhgqk,bkhd->bqhgd", weights.astype(values.dtype), values).reshape(batch, new, heads, -1)
