"""Attention of a few new tokens to the keys and values of all tokens so far."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from steps.core.kernels.activations import soft_capped


def cached_attention(
    query: Float[Array, "batch new heads dim"],
    keys: Float[Array, "batch kv dim length"],
    values: Float[Array, "batch kv length out"],
    positions: Int[Array, "batch new"],
    window: int | None,
    cap: float | None,
) -> Float[Array, "batch new heads out"]:
    """The keys and values lie at their positions. Whatever lies after a query's own position is not seen.

    Each is laid out as the right side of its product, which halves the time on a CPU.
    """
    (batch, new, heads, dim), (kv, length) = query.shape, values.shape[1:3]
    grouped = query.reshape(batch, new, kv, -1, dim).swapaxes(1, 2).reshape(batch, kv, -1, dim)
    scores = jnp.matmul(grouped, keys, preferred_element_type=jnp.float32) * dim**-0.5
    distances = jnp.repeat(positions, heads // kv, axis=1)[:, None, :, None] - jnp.arange(length)[None, None, None]
    is_visible = (distances >= 0) & (distances < (window or length))
    weights = jax.nn.softmax(jnp.where(is_visible, soft_capped(scores, cap), -jnp.inf))
    mixed = jnp.matmul(weights.astype(values.dtype), values).reshape(batch, kv, new, -1)
    return mixed.swapaxes(1, 2).reshape(batch, new, heads, -1)
