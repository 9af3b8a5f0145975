"""A module of multi-token prediction, which predicts one token further ahead than what comes before it."""

from dataclasses import replace
from typing import Self

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array

from steps.config.model.settings import ModelConfig
from steps.core.axes import param
from steps.core.blocks.block import Block
from steps.core.blocks.context import Context
from steps.core.blocks.ends import Head
from steps.core.blocks.place import Place
from steps.core.blocks.primitives import Hidden, Norm, linear
from steps.core.mesh.split_rows import own_tokens, whole_rows


class Predictor(eqx.Module):
    """It shares the model's embedding and output table. As in Megatron, its input has passed a final norm."""

    embedding_norm: Norm
    hidden_norm: Norm
    join: Array
    block: Block
    final_norm: Norm

    @classmethod
    def declare(cls, config: ModelConfig) -> Self:
        norm, join = Norm.declare(config), param(embed=2 * config.hidden_dim, width=config.hidden_dim)
        return cls(norm, norm, join, Block.declare(config), norm)

    def __call__(self, hidden: Hidden, embedded: Hidden, context: Context) -> Hidden:
        """`embedded` has the token that `hidden` predicts. The result has yet to pass `final_norm`."""
        parts = self.embedding_norm(embedded, context.config), self.hidden_norm(hidden, context.config)
        return self.block(linear(jnp.concatenate(parts, axis=-1), self.join), context)[0]

    def head_like(self, head: Head) -> Head:
        return replace(head, norm=self.final_norm)


def place_ahead(place: Place, by: int) -> Place:
    """Give each place the token `by` places on, and drop every target that belongs to another document."""
    assert place.targets
    positions = whole_rows(place.positions)

    def has_later(distance: int) -> Array:
        is_in_row = jnp.arange(positions.shape[1])[None] + distance < positions.shape[1]
        return (jnp.roll(positions, -distance, axis=1) == positions + distance) & is_in_row

    tokens = own_tokens(jnp.where(has_later(by), jnp.roll(whole_rows(place.tokens), -by, axis=1), 0))
    return place._replace(tokens=tokens, targets=place.targets._replace(shares=place.targets.shares * has_later(1)))
