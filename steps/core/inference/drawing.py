"""Draw the next token of each row. A row's token follows from its own logits and its own key."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, UInt32

Logits = Float[Array, "rows vocab"]


@partial(jax.jit, static_argnames=("is_greedy", "has_top_k", "has_top_p"))
def draw(
    logits: Logits,
    keys: UInt32[Array, "rows 2"],
    counts: Int[Array, " rows"],
    settings: tuple[float, float, float],
    *,
    is_greedy: bool,
    has_top_k: bool,
    has_top_p: bool,
) -> tuple[Int[Array, " rows"], Float[Array, " rows"]]:
    """Return the tokens, and their log-probabilities at the temperature, before top-k and top-p.

    `counts` are the tokens that each row has drawn so far, and `settings` are the temperature, top-k and top-p.
    """
    temperature, top_k, top_p = settings
    kept = logits = logits if is_greedy else logits / temperature
    if has_top_k:
        kept = _with_highest(kept, jnp.ones_like(kept), top_k)
    if has_top_p:
        probabilities = jax.nn.softmax(kept)
        kept = _with_highest(kept, probabilities, top_p * jnp.sum(probabilities, axis=1, keepdims=True))
    if not is_greedy:
        keys = jax.vmap(jax.random.fold_in)(jax.random.wrap_key_data(keys, impl="threefry2x32"), counts)
        kept += jax.vmap(partial(jax.random.gumbel, shape=logits.shape[1:]))(keys)
    tokens = jnp.argmax(kept, axis=1)
    return tokens, jnp.take_along_axis(logits, tokens[:, None], axis=1)[:, 0] - jax.nn.logsumexp(logits, axis=1)


def _with_highest(logits: Logits, weights: Logits, wanted: Array | float) -> Logits:
    """Keep the fewest of the highest logits whose weights add up to `wanted`, and any that equal the last of them.

    The threshold is found bit by bit, which is many times quicker than sorting the vocabulary.
    """
    bits = lax.bitcast_convert_type(logits, jnp.uint32)
    ranks = jnp.where(bits >> 31 == 1, ~bits, bits | jnp.uint32(1 << 31))  # These have the order of the logits.

    def with_bit(bit: Array, threshold: Array) -> Array:
        raised = threshold | (jnp.uint32(1 << 31) >> bit.astype(jnp.uint32))
        is_enough = jnp.sum(jnp.where(ranks >= raised, weights, 0), axis=1, keepdims=True) >= wanted
        return jnp.where(is_enough, raised, threshold)

    threshold = lax.fori_loop(0, 32, with_bit, jnp.zeros((len(logits), 1), jnp.uint32))
    return jnp.where(ranks >= jnp.minimum(threshold, jnp.max(ranks, axis=1, keepdims=True)), logits, -jnp.inf)
