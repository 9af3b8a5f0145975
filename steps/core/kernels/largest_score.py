"""The largest score that an attention layer's softmax sees. No fused kernel gives it, so it is computed apart."""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from steps.core.kernels.activations import soft_capped

_SMALLEST_BLOCK, _LARGEST_BLOCK = 256, 1024


def largest_score(
    query: Float[Array, "batch seq heads dim"],
    key: Float[Array, "batch seq kv dim"],
    segments: Int[Array, "batch seq"],
    is_counted: Bool[Array, "batch seq"],
    *,
    window: int | None = None,
    cap: float | None = None,
) -> Float[Array, ""]:
    """Return the largest score of the queries that are counted. With none, it costs nothing, and is minus infinity."""
    # The masks are the same in each layer. Unless they seem to depend on the queries, JAX would compute them all
    # before the loop over the layers, and keep them.
    query, segments, is_counted = lax.optimization_barrier((query, segments, is_counted))
    batch, seq, _, dim = query.shape
    block, reach = min(max(seq // 16, _SMALLEST_BLOCK), _LARGEST_BLOCK, seq), window or seq
    starts = np.minimum(np.arange(0, seq, block), seq - block)  # The last block may overlap the one before.
    gaps = starts[:, None] - starts[None, :]
    pairs = jnp.asarray(starts[np.argwhere((gaps >= 0) & (gaps - block + 1 < reach))], jnp.int32)

    def visit(index: Array, largest: Array) -> Array:
        row, column = pairs[index]
        q, of_queries, counted = (
            lax.dynamic_slice_in_dim(each, row, block, 1) for each in (query, segments, is_counted)
        )
        k, of_keys = (lax.dynamic_slice_in_dim(each, column, block, 1) for each in (key, segments))
        grouped = q.reshape(batch, block, key.shape[2], -1, dim)
        scores = jnp.einsum("bqhgd,bkhd->bhgqk", grouped, k, preferred_element_type=jnp.float32)
        distance = row - column + np.subtract.outer(np.arange(block), np.arange(block))[None]
        is_seen = (distance >= 0) & (distance < reach) & (of_queries[:, :, None] == of_keys[:, None, :])
        is_seen &= counted[:, :, None]
        return jnp.maximum(largest, jnp.max(jnp.where(is_seen[:, None, None], scores, -jnp.inf)))

    # A GPU would ask the host after each turn of a loop of unknown length. For a condition it asks only once.
    nothing = jnp.float32(-jnp.inf)
    largest = lax.cond(jnp.any(is_counted), lambda: lax.fori_loop(0, len(pairs), visit, nothing), lambda: nothing)
    return jnp.where(largest == -jnp.inf, largest, soft_capped(largest * dim**-0.5, cap))
