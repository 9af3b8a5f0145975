"""The model's two ends: from tokens to the first layer's input, and from the last layer's output to logits."""

from dataclasses import replace
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from infra import InputError
from infra.errors import require_int
from steps.config.model.settings import ModelConfig
from steps.core.axes import Initializer, param, sum_over
from steps.core.blocks import unit_scaling
from steps.core.blocks.context import Context
from steps.core.blocks.primitives import Hidden, Norm, as_rows
from steps.core.kernels.cross_entropy import LossSettings, chunk_size
from steps.core.mesh.split_rows import own_tokens, stretches, whole_rows


class Table(eqx.Module):
    """A table with a row for each token, or for any other id. Call it as `table(context.tokens, context)`."""

    rows: Array

    @classmethod
    def declare(
        cls, config: ModelConfig, *, rows: int | None = None, initializer: Initializer | None = None, **sizes: Any
    ) -> Self:
        """Declare `rows` rows, by default `vocab_size`. Their axes are named as for `param`, as in `heads=512`."""
        declared = param("embedding", initializer=initializer, rows=rows or config.vocab_size, **sizes)
        return cls(replace(declared, is_looked_up=True))

    def __call__(self, ids: Int[Array, "batch seq"], context: Context) -> Array:
        """Return the row of each id. An id beyond the table gives NaN."""
        return self.rows.at[ids].get(mode="fill", wrap_negative_indices=False).astype(context.dtype)


class Embedding(eqx.Module):
    """The start of the model. `embedding(context)` returns the first layer's input."""

    table: Array | None
    positions: Array | None
    norm: Norm | None

    @classmethod
    def declare(cls, config: ModelConfig, **further: Any) -> Self:
        """Declare the stock parts. A subclass passes its own fields as `further`, and `table=None` to do without it."""
        d, learned = config.hidden_dim, config.learned_positions
        parts = {
            "table": param("embedding", vocab=config.vocab_size, embed=d),
            "positions": param("embedding", positions=learned, embed=d) if learned else None,
            "norm": Norm.declare(config) if config.embedding_norm else None,
        }
        return cls(**parts | further)

    def __call__(self, context: Context) -> Hidden:
        """Look up the tokens, and apply the model's `embedding_scale`, `learned_positions` and `embedding_norm`."""
        if self.table is None:
            raise InputError("an embedding with table=None needs a __call__ of its own")
        rows = context.tokens - lax.axis_index("tensor") * len(self.table)
        found = self.table.at[rows].get(mode="fill", fill_value=0, wrap_negative_indices=False)
        x = sum_over("tensor", (found * context.config.embedding_scale).astype(context.dtype))
        if self.positions is not None:
            x += self.positions[context.positions].astype(x.dtype)
        return self.norm(x, context.config) if self.norm else x


class Logits(NamedTuple):
    """The logits `x @ table.T`. The loss computes them a chunk at a time, so they never take their full memory.

    Without a table, `x` holds the logits themselves. Either way, each device has its share of the axis `vocab`.
    """

    x: Float[Array, "batch seq width"]
    table: Float[Array, "vocab width"] | None = None

    def loss(self, context: Context, ahead: int = 1) -> Float[Array, ""]:
        """Return the cross-entropy of the token `ahead` places on, within the document, for `context.add_loss`.

        It is divided by the number of tokens that the main loss scores. Outside training it is 0.
        """
        require_int("ahead", ahead)
        if (targets := context.targets) is None:
            return jnp.float32(0)
        here = whole_rows(context.positions)
        ids, shares, there = (jnp.roll(each, 1 - ahead, axis=1) for each in (targets.ids, targets.shares, here))
        weights = targets.loss_scale * jnp.where(there == here + ahead - 1, shares, 0)
        weights = weights.at[:, max(ids.shape[1] + 1 - ahead, 0) :].set(0)
        ids, weights = own_tokens(ids), own_tokens(weights) * stretches()  # The stretches' losses are averaged.
        settings = self.settings(context.config, context.platform)
        total, _ = targets.weighted_loss(settings, as_rows(self.x), self.table, ids.ravel(), weights.ravel())
        return total / targets.loss_scale * targets.sequences / len(ids)  # `add_loss` takes it for a mean over rows.

    def settings(self, config: ModelConfig, platform: str, z_loss_weight: float = 0.0) -> LossSettings:
        vocab = self.x.shape[-1] if self.table is None else len(self.table)
        if vocab * lax.axis_size("tensor") < config.vocab_size:
            raise InputError(f"a head gives a logit for each of the {config.vocab_size:,} tokens, not for {vocab:,}")
        chunk = chunk_size(self.x.size // self.x.shape[-1], vocab, platform)
        return LossSettings(config.vocab_size, chunk, z_loss_weight, config.logit_cap)


class Head(eqx.Module):
    """The end of the model. `head(x, context)` returns `Logits`. With tied embeddings, `table` is the embedding's."""

    norm: Norm | None
    table: Array | None
    bias: Array | None

    @classmethod
    def declare(cls, config: ModelConfig, **further: Any) -> Self:
        """Declare the stock parts. A subclass passes its own fields, and any parts that it replaces, as `further`."""
        parts: dict[str, Any] = {
            "norm": Norm.declare(config) if config.norm_placement != "post" else None,
            "table": None
            if config.tie_embeddings
            else param("output", vocab=config.vocab_size, embed=config.hidden_dim),
            "bias": param("bias", vocab=config.vocab_size) if config.bias and config.output_bias else None,
        }
        return cls(**parts | further)

    def __call__(self, x: Hidden, context: Context) -> Logits:
        """Apply the final norm and the output layer. The loss applies `logit_cap`."""
        if self.table is None:
            raise InputError("a head with table=None needs a __call__ of its own")
        config = context.config
        x = context.watch(self.norm(x, config) if self.norm else x, "final").astype(context.dtype)
        x = unit_scaling.before_output(x, config) if config.unit_scale else x
        if self.bias is None:
            return Logits(x, self.table)
        table = jnp.concatenate([self.table, self.bias[:, None].astype(self.table.dtype)], axis=1)
        return Logits(jnp.concatenate([x, jnp.ones_like(x[..., :1])], axis=-1), table)
