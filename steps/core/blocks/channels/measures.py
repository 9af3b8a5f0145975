"""Measure a part's activations in training, for the statistics of each layer."""

from collections import defaultdict
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from steps.core.blocks.channels.nesting import Level
from steps.core.blocks.place import Measuring
from steps.core.kernels.largest_score import largest_score
from steps.core.mesh.split_rows import own_tokens, whole_rows


class Meter:
    """Without `measuring`, or inside a JAX transformation of a user's own, it measures nothing."""

    def __init__(self, measuring: Measuring | None) -> None:
        self._measuring = measuring
        self._level = Level()
        self._squares: dict[str, list[Array]] = defaultdict(list)
        self._scores: list[Array] = []

    def add_activation(self, name: str, x: Float[Array, "batch seq width"]) -> None:
        if measuring := self._measuring_of(x):
            self._squares[name].append(
                measuring.tokens.sum_of_means(jnp.square(lax.stop_gradient(x).astype(jnp.float32)))
            )

    def add_attention(self, query: Array, key: Array, segments: Int[Array, "batch seq"], **limits: Any) -> None:
        """These arrays have whole rows, as attention itself does."""
        if measuring := self._measuring_of(own_tokens(query)):
            is_counted = whole_rows(measuring.tokens.shares > 0) & measuring.has_scores
            self._scores.append(largest_score(*lax.stop_gradient((query, key)), segments, is_counted, **limits))

    @property
    def squares(self) -> dict[str, Array]:
        """The mean square of each activation, summed over the sequences."""
        return {name: sum(values[1:], values[0]) / len(values) for name, values in self._squares.items()}

    @property
    def largest_score(self) -> Array | None:
        return jnp.max(jnp.stack(self._scores)) if self._scores else None

    def _measuring_of(self, x: Array) -> Measuring | None:
        """A user's block may have rearranged its tokens, and then it is not known which of them are padding."""
        is_in_reach = self._measuring and not self._level.is_left and x.shape[:2] == self._measuring.tokens.shares.shape
        return self._measuring if is_in_reach else None
