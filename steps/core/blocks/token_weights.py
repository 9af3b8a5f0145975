"""How much each token counts in the figures of a layer, in a batch that has padding."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from steps.core.batches.inputs import FIRST_CONVERSATION, PADDING, Batch
from steps.core.mesh.split_rows import own_tokens, stretches


class TokenWeights(NamedTuple):
    """`shares` is 0 for padding, and the same for all other tokens of the global batch.

    It adds up to the number of sequences in that batch. So a sum that is weighted by it can stand wherever a batch
    without padding has a sum of each sequence's mean.
    """

    shares: Float[Array, "batch seq"]
    conversations: Int[Array, "batch seq"]  # The index of each token's conversation in its row. Plain text has 0.

    @classmethod
    def of(cls, batch: Batch, share: Array) -> "TokenWeights":
        is_real = real_tokens(batch)
        return cls(is_real * share, jnp.where(is_real, jnp.maximum(batch.segments - FIRST_CONVERSATION, 0), 0))

    def of_own_tokens(self) -> "TokenWeights":
        """Figures are averaged along the context axis, so each device's stretch of a row stands for the whole row."""
        return TokenWeights(own_tokens(self.shares) * stretches(), own_tokens(self.conversations))

    def sum_of_means(self, value: Float[Array, "batch seq ..."]) -> Array:
        by_token = jnp.mean(value.reshape(*self.shares.shape, -1), axis=-1)
        return jnp.sum(jnp.where(self.shares > 0, by_token, 0) * self.shares)


def real_tokens(batch: Batch) -> Bool[Array, "batch seq"]:
    """Mark the places that hold neither padding nor a row that only fills up a batch that is still growing."""
    return (batch.segments != PADDING) & _is_used(batch)


def padding_in(batch: Batch) -> Int[Array, ""]:
    """Count the places of padding in the rows that are trained on."""
    return jnp.sum((batch.segments == PADDING) & _is_used(batch))


def _is_used(batch: Batch) -> Bool[Array, "batch 1"]:
    return jnp.any(batch.scored > 0, axis=1, keepdims=True)
