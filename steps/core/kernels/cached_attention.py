"""Attention of a few new tokens to each other, and to the keys and values of the tokens before them."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from steps.core.kernels.activations import soft_capped

# Each is laid out as the right side of its product, which halves the time on a CPU.
Cached = tuple[Float[Array, "batch kv dim length"], Float[Array, "batch kv length out"]]


def cached_attention(
    query: Float[Array, "batch new heads dim"],
    new: Cached,
    earlier: Cached | None,
    positions: Int[Array, "batch new"],
    window: int | None,
    cap: float | None,
) -> Float[Array, "batch new heads out"]:
    """The earlier keys and values lie at their positions. Whatever lies there from the first new one on is not seen.

    The two kinds are never joined, since that would copy the whole cache for each token.
    """
    batch, count, heads, dim = query.shape
    grouped = query.reshape(batch, count, new[0].shape[1], -1, dim).swapaxes(1, 2)

    def product(left: Array, right: Array) -> Array:
        rows = left.reshape(*left.shape[:2], -1, left.shape[-1])
        return jnp.matmul(rows, right, preferred_element_type=jnp.float32).reshape(*left.shape[:-1], -1)

    def scores_of(keys: Array, places: Array, is_filled: Array) -> Array:
        scores = product(grouped, keys) * dim**-0.5
        distances = positions[:, :, None] - places[:, None, :]
        is_visible = is_filled[:, None, :] & (distances >= 0) & (distances < window if window else True)
        return jnp.where(is_visible[:, None, :, None, :], soft_capped(scores, cap), -jnp.inf)

    def mixed(weights: Array, values: Array) -> Array:
        return product(weights.astype(values.dtype), values)

    scores = scores_of(new[0], positions, jnp.ones(positions.shape, bool))
    if earlier is None:
        result = mixed(jax.nn.softmax(scores), new[1])
    else:
        places = jnp.arange(earlier[0].shape[3])[None]
        earlier_scores = scores_of(earlier[0], places, places < positions[:, :1])
        weights = jax.nn.softmax(jnp.concatenate([scores, earlier_scores], axis=-1))
        result = mixed(weights[..., :count], new[1]) + mixed(weights[..., count:], earlier[1])
    return result.astype(query.dtype).swapaxes(1, 2).reshape(batch, count, heads, -1)
