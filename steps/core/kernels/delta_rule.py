"""The gated delta rule (Yang et al., arXiv 2412.06464), a chunk of tokens at a time, in float32.

For each token, a head's state S decays, and is then corrected so that the token's key finds more of its value:

    S ← exp(log_decay) · S,    update = strength · (value - Sᵀ key),    S ← S + key updateᵀ,    result = Sᵀ query

Within a chunk, each update depends linearly on the earlier ones, so one triangular solve finds them all. A chunk of one
token is the recurrence itself.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from steps.config.model.delta_net import CHUNK

State = Float[Array, "batch heads key value"]
PerHead = Float[Array, "batch seq heads"]


@jax.checkpoint  # The arrays within the chunks are several times as large as the inputs, and cheap to compute again.
def delta_rule(
    query: Float[Array, "batch seq heads key"],
    key: Float[Array, "batch seq heads key"],
    value: Float[Array, "batch seq heads value"],
    log_decay: PerHead,
    strength: PerHead,
    starts: Bool[Array, "batch seq"],
    state: State,
) -> tuple[Float[Array, "batch seq heads value"], State]:
    """Return each token's result, and the last state. The state is cleared before each token that `starts` marks."""
    batch, seq = starts.shape
    size = min(CHUNK, seq)

    def split(x: Array) -> Array:
        """Give (chunk, batch, heads, token, ...). Padding has no decay or strength, so it changes no state."""
        x = jnp.pad(x, [(0, 0), (0, -seq % size)] + [(0, 0)] * (x.ndim - 2))
        return jnp.moveaxis(x.reshape(batch, -1, size, *x.shape[2:]), (1, 3), (0, 2))

    query, key, value, log_decay, strength = (
        split(each.astype(jnp.float32)) for each in (query, key, value, log_decay, strength)
    )
    from_start, between = _decays(log_decay, jnp.cumsum(split(starts[..., None]), axis=-1))
    overlaps = strength[..., None] * between * (key @ key.mT)
    targets = strength[..., None] * jnp.concatenate([value, from_start[..., None] * key], axis=-1)
    solved = lax.linalg.triangular_solve(overlaps, targets, left_side=True, lower=True, unit_diagonal=True)

    def advance(state: Array, chunk: tuple[Array, ...]) -> tuple[Array, Array]:
        query, key, solved, from_start, between = chunk
        own, from_state = jnp.split(solved, [value.shape[-1]], axis=-1)
        updates = own - from_state @ state
        results = from_start[..., None] * (query @ state) + (between * (query @ key.mT)) @ updates
        return from_start[..., -1, None, None] * state + (between[..., -1, :, None] * key).mT @ updates, results

    state, results = lax.scan(advance, state, (query, key, solved, from_start, between))
    results = jnp.moveaxis(results, (0, 2), (1, 3))
    return results.reshape(batch, -1, *results.shape[3:])[:, :seq], state


def _decays(log_decay: Array, documents: Array) -> tuple[Array, Array]:
    """Return what is left at token i of the chunk's first state, and at [i, j] what is left of token j's update.

    Each span is summed by itself, since a difference of running sums would carry rounding errors across documents.
    """
    index = jnp.arange(log_decay.shape[-1])
    distances = (index[:, None] - index[None, :])[None, None, None]
    spans = jnp.cumsum(jnp.where(distances > 0, log_decay[..., None], 0), axis=-2)
    is_reached = (distances >= 0) & (documents[..., None] == documents[..., None, :])
    return jnp.where(documents == 0, jnp.exp(jnp.cumsum(log_decay, axis=-1)), 0), jnp.where(
        is_reached, jnp.exp(spans), 0
    )
