"""All that one pass through the model knows of its tokens."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from steps.core.blocks.positions import positions_in
from steps.core.blocks.token_weights import TokenWeights
from steps.core.kernels.cross_entropy import weighted_loss
from steps.core.mesh.split_rows import own_tokens

PerToken = Int[Array, "batch seq"]


class Targets(NamedTuple):
    """What a training step asks the model to predict. No hook shows it to a user's code."""

    ids: PerToken
    shares: Float[Array, "batch seq"]  # Each target's share of the loss of the global batch.
    loss_scale: Any
    sequences: Any  # In the global batch.
    weighted_loss: Callable[..., Any] = weighted_loss


class Measuring(NamedTuple):
    """What a training step measures."""

    tokens: TokenWeights  # It leaves out padding, and rows that only fill up a batch.
    has_scores: Bool[Array, ""]  # Attention's scores must be computed a second time, so only some steps ask for them.


class Place(NamedTuple):
    tokens: PerToken
    segments: PerToken  # The documents of each row, numbered from 0.
    positions: PerToken
    step: Int[Array, ""]
    has_documents: bool = True  # False if each row is known to be one document.
    # These four are for training.
    targets: Targets | None = None
    random_keys: Array | None = None  # One for each sequence.
    token_weights: TokenWeights | None = None
    measuring: Measuring | None = None
    is_generating: bool = False  # If so, `positions` say how many tokens of each row came before.

    @classmethod
    def in_rows(cls, tokens: PerToken, segments: PerToken | None, step: Any) -> "Place":
        """A document is a run of equal `segments`. With None, each row is one document."""
        positions = positions_in(jnp.zeros_like(tokens) if segments is None else segments)
        numbers = jnp.cumsum(positions == 0, axis=1, dtype=jnp.int32) - 1
        return cls(tokens, numbers, positions, jnp.asarray(step, jnp.int32), segments is not None)

    @classmethod
    def after(cls, seen: Int[Array, " batch"], tokens: PerToken, step: Any) -> "Place":
        """The next tokens of texts that are being generated. `seen` tokens of each have passed through the model."""
        positions = seen[:, None] + jnp.arange(tokens.shape[1])[None]
        return cls(tokens, jnp.zeros_like(tokens), positions, jnp.asarray(step, jnp.int32), False, is_generating=True)

    def of_own_tokens(self) -> "Place":
        """Return this device's stretch of each row. The targets stay whole, since a loss may look ahead in them."""
        return self._replace(
            tokens=own_tokens(self.tokens),
            segments=own_tokens(self.segments),
            positions=own_tokens(self.positions),
            token_weights=self.token_weights and self.token_weights.of_own_tokens(),
            measuring=self.measuring and self.measuring._replace(tokens=self.measuring.tokens.of_own_tokens()),
        )
