"""What an objective is shown of a batch, and the sums that a run takes of what it returns."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from infra import InputError
from steps.config.objectives import Objective
from steps.core.batches.inputs import FIRST_CONVERSATION, REJECTED, Batch
from steps.core.blocks.ends import Logits
from steps.core.blocks.primitives import as_rows
from steps.core.kernels.cross_entropy import (
    LossSettings,
    chunk_size,
    in_chunks,
    log_probabilities_of,
    logits_of,
    whole_vocabulary,
)
from steps.core.mesh.split_rows import own_tokens, whole_rows
from steps.core.model.transformer import Transformer

PerToken = Float[Array, "batch seq"]
PerPair = Float[Array, "batch pairs"]

_COPIES_OF_LOGITS = 4  # A comparison of two models' logits holds about so many times what the usual loss does.
_LARGEST_LOG_RATIO = 20.0  # Beyond this, a ratio's square would overflow in the optimizer.


class Output(NamedTuple):
    """One model's logits for this device's tokens, which are computed a chunk at a time."""

    x: Float[Array, "tokens width"]
    table: Array | None
    settings: LossSettings

    @classmethod
    def of(cls, model: Transformer, logits: Logits) -> "Output":
        # A table's gradient is summed over the chunks in the table's own type.
        table = None if logits.table is None else logits.table.astype(jnp.float32)
        return cls(as_rows(logits.x), table, logits.settings(model.config, model.platform))

    def whole_logits(self, x: Array, vocab_size: int) -> Array:
        return whole_vocabulary(logits_of(self.settings, x, self.table))[:, :vocab_size]


class Predictions:
    """What `Objective.loss` is given: some rows of a batch, and what the model predicts for them.

    Values for each token have the axes (batch, sequence), and are 0 where a token is not scored.

    Attributes:
        targets: The token that follows each place.
        scored: 1 where that token is scored, and otherwise 0.
    """

    def __init__(self, batch: Batch, own: Output, frozen: Output | None, platform: str) -> None:
        self.targets, self.scored = batch.targets, batch.scored + (batch.extras or {}).get(REJECTED, 0)
        self._batch, self._own, self._frozen, self._platform = batch, own, frozen, platform

    def log_probabilities(self, temperature: Any = 1.0) -> PerToken:
        """Return the log-probability of each target. `temperature` is a number, or has a value for each token."""
        return self._log_probabilities(self._own, temperature)

    def frozen_log_probabilities(self, temperature: Any = 1.0) -> PerToken:
        """Return the same for the objective's `frozen` model."""
        return self._log_probabilities(self._require_frozen(), temperature)

    def map_logits(self, function: Callable[[Array], Array]) -> PerToken:
        """Call `function(logits)` on some tokens at a time. It maps (tokens, vocabulary) to a value for each token."""
        return self._map_logits(function, [self._own])

    def compare_logits(self, function: Callable[[Array, Array], Array]) -> PerToken:
        """Call `function(logits, frozen_logits)` in the same way. Both have the ids that the two models share."""
        return self._map_logits(function, [self._own, self._require_frozen()])

    def sums_by_side(self, values: PerToken) -> tuple[PerPair, PerPair]:
        """For pairs: return the sums of `values` over each chosen reply, and over each rejected one."""
        self._extra(REJECTED, "pairs")
        return _sums_by_side(self._batch, self._where_scored(values))

    def means_by_side(self, values: PerToken) -> tuple[PerPair, PerPair]:
        """Return the means in the same way."""
        sums, lengths = self.sums_by_side(values), self.sums_by_side(self.scored)
        return sums[0] / jnp.maximum(lengths[0], 1), sums[1] / jnp.maximum(lengths[1], 1)

    @property
    def advantages(self) -> PerToken:
        """For samples: the advantage of each token's sample."""
        return self._where_scored(self._extra("advantages", "samples"))

    def sampling_ratios(self) -> PerToken:
        """For samples: return each token's probability, divided by the one with which it was drawn.

        Where that is not known, the ratio is 1, with the gradient of the log-probability.
        """
        now = self.log_probabilities(jnp.where(self.scored > 0, self._extra("temperatures", "samples"), 1))
        then = self._extra("sampled_log_probabilities", "samples")
        change = self._where_scored(now - jnp.where(jnp.isnan(then), lax.stop_gradient(now), then))
        return self._where_scored(jnp.exp(jnp.minimum(change, _LARGEST_LOG_RATIO)))

    def _log_probabilities(self, output: Output, temperature: Any) -> PerToken:
        def of_chunk(x: Array, targets: Array, temperatures: Array) -> Array:
            return log_probabilities_of(logits_of(output.settings, x, output.table) / temperatures[:, None], targets)

        temperatures = jnp.broadcast_to(jnp.asarray(temperature, jnp.float32), self.targets.shape)
        own = own_tokens(self.targets).ravel(), own_tokens(temperatures).ravel()
        return self._in_whole_rows(in_chunks(of_chunk, output.settings.chunk, output.x, *own))

    def _map_logits(self, function: Callable[..., Array], outputs: list[Output]) -> PerToken:
        vocab_size = min(each.settings.vocab_size for each in outputs)

        def of_chunk(*xs: Array) -> Array:
            found = function(*(each.whole_logits(x, vocab_size) for each, x in zip(outputs, xs, strict=True)))
            if jnp.shape(found) != xs[0].shape[:1]:
                raise InputError(f"a function of logits returns one value for each token, not {jnp.shape(found)}")
            return found

        chunk = chunk_size(len(self._own.x), _COPIES_OF_LOGITS * vocab_size, self._platform)
        return self._in_whole_rows(in_chunks(of_chunk, chunk, *(each.x for each in outputs)))

    def _in_whole_rows(self, own: Float[Array, " tokens"]) -> PerToken:
        return self._where_scored(whole_rows(own.reshape(len(self.targets), -1)))

    def _where_scored(self, values: Array) -> PerToken:
        return jnp.where(self.scored > 0, values, 0)

    def _extra(self, name: str, kind: str) -> Array:
        if name not in (self._batch.extras or {}):
            raise InputError(f'the objective asks for what only {kind} have; set reads = "{kind}" in its class')
        return self._batch.extras[name]

    def _require_frozen(self) -> Output:
        if self._frozen is None:
            raise InputError("the objective asks for a frozen model, and names none; give it a property `frozen`")
        return self._frozen


def units_in(batch: Batch, objective: Objective) -> Array:
    """Return 1 for each token or pair over which an objective's figures are averaged, and otherwise 0."""
    return jnp.sign(_sums_by_side(batch, batch.scored)[0]) if objective.reads == "pairs" else batch.scored


def sums_by_row(objective: Objective, predictions: Predictions, units: Array) -> dict[str, Float[Array, " batch"]]:
    figures, name = objective.loss(predictions), type(objective).__name__
    if not isinstance(figures, dict) or "loss" not in figures:
        raise InputError(f'{name}.loss returns a dict, as in {{"loss": values}}, not {figures!r:.60}')
    for key, values in figures.items():
        if not isinstance(key, str) or not key.isidentifier() or key in ("bpb", "objective", "macro_loss", "macro_bpb"):
            raise InputError(f"{name}.loss cannot call a figure {key!r}; use another plain word")
        if jnp.shape(values) != units.shape:
            unit = "pair" if objective.reads == "pairs" else "token"
            raise InputError(
                f"{name}.loss returns a value for each {unit}, of the shape {units.shape}, and its {key!r} has "
                f"{jnp.shape(values)}; leave the mean to the run"
            )
    return {key: jnp.sum(jnp.where(units > 0, values, 0), axis=1, dtype=jnp.float32) for key, values in figures.items()}


def _sums_by_side(batch: Batch, values: PerToken) -> tuple[PerPair, PerPair]:
    """A side has at least two tokens, and a row's conversations are numbered in turn."""
    most = (values.shape[1] + 1) // 4 + 1
    sums = jax.vmap(lambda row, sides: jax.ops.segment_sum(row, sides, 2 * most))(
        values, batch.segments - FIRST_CONVERSATION
    )
    return sums[:, 0::2], sums[:, 1::2]
