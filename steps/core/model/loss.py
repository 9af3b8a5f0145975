"""One device's share of a batch's loss and gradients."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PyTree

from steps.config.model.settings import ModelConfig
from steps.config.objectives import Objective, applies_dropout, kind_read_by
from steps.core.axes import BATCH_AXES, MESH_AXES, ROW_AXES, sum_copies, sum_over
from steps.core.batches.inputs import Batch
from steps.core.blocks.channels.reports import Report, Routing
from steps.core.blocks.ends import Logits
from steps.core.blocks.place import Measuring, Targets
from steps.core.blocks.primitives import as_rows
from steps.core.blocks.token_weights import TokenWeights, padding_in, real_tokens
from steps.core.blocks.unit_scaling import loss_factor
from steps.core.kernels.cross_entropy import losses_and_first_choices, token_losses, weighted_loss
from steps.core.mesh.split_rows import own_tokens, whole_rows
from steps.core.model.parts import Weights
from steps.core.model.predictions import Output, Predictions, sums_by_row, units_in
from steps.core.model.transformer import Transformer


class Losses(NamedTuple):
    """The losses of one step, averaged over the global batch."""

    main: Float[Array, ""]  # The cross-entropy, or the loss of the objective.
    reports: list[Report]  # For each group of layers, stacked by layer, and then for the other parts.
    padding: Int[Array, ""] | None = None  # With conversations, how many places of the global batch are padding.
    by_row: Float[Array, "batch 2"] | None = None  # Each row's summed loss, and its number of scored tokens or pairs.
    figures: dict[str, Array] | None = None  # The further figures of the objective.

    @property
    def routing(self) -> Routing | None:
        """The figures of all layers that have experts. It is for the host, once the losses have been fetched."""
        if not (routed := [routing for report in self.reports for routing in report.routings]):
            return None
        most = max(each.load.shape[-1] for each in routed)  # Two parts may differ in their number of experts.
        padded = [(*each[:2], np.pad(each.load, [(0, 0), (0, most - each.load.shape[-1])])) for each in routed]
        return Routing(*jax.tree.map(lambda *groups: np.concatenate(groups), *padded))


class Frozen(NamedTuple):
    """The model that an objective compares with."""

    model: Transformer
    weights: Weights
    step: Array


def loss_and_gradients(
    model: Transformer,
    weights: Weights,
    batch: Batch,
    loss_scale: Array,
    random_key: Array,
    has_scores: Array | None,
    step: Array,
    *,
    z_loss_weight: float,
    micro_batch_size: int,
    objective: Objective | None = None,
    frozen: Frozen | None = None,
) -> tuple[Losses, PyTree]:
    """Return the losses of the global batch, and the gradients of this device's share of the weights or the adapter.

    Each token's loss is divided by the global token count from the start, so micro-batches and devices simply add up.
    Unless `has_scores` is None, the layers are measured: see `Measuring`.
    """
    tokens = jnp.maximum(sum_over(BATCH_AXES, jnp.sum(batch.scored)), 1)
    units = jnp.maximum(sum_over(BATCH_AXES, jnp.sum(units_in(batch, objective))), 1) if objective else tokens
    sequences = sum_over(BATCH_AXES, len(batch.tokens))
    token_share = sequences / jnp.maximum(sum_over(BATCH_AXES, jnp.sum(real_tokens(batch))), 1)
    padding = sum_over(BATCH_AXES, padding_in(batch)) if model.has_conversations else None
    if model.config.unit_scale:
        loss_scale *= loss_factor(model.config, model.batch_tokens)

    # A sequence's key follows from its row in the global batch.
    rows = lax.axis_index(BATCH_AXES) * len(batch.tokens) + jnp.arange(len(batch.tokens))

    def cross_entropy(logits: Logits, micro: Batch) -> tuple[Array, dict[str, Array], Array]:
        settings = logits.settings(model.config, model.platform, z_loss_weight)
        targets, scored = own_tokens(micro.targets), own_tokens(micro.scored)
        shares = loss_scale * (scored / tokens).ravel()
        total, losses = weighted_loss(settings, as_rows(logits.x), logits.table, targets.ravel(), shares)
        total, by_row = sum_over("context", (total, jnp.sum(losses.reshape(scored.shape) * scored, axis=1)))
        return total, {"loss": by_row}, micro.scored

    def loss_of(trained: PyTree, micro: Batch, rows: Array) -> tuple[Array, Losses]:
        random_keys = jax.vmap(jax.random.fold_in, (None, 0))(random_key, rows) if applies_dropout(objective) else None
        token_weights = TokenWeights.of(micro, token_share)
        # A head's further losses would learn a pair or a sample as text to imitate.
        shares = micro.scored / tokens * (kind_read_by(objective) == "text")
        targets = Targets(micro.targets, shares, loss_scale, sequences)
        place = model.place_of(micro.tokens, micro.segments, step)
        place = place._replace(
            targets=targets,
            random_keys=random_keys,
            token_weights=token_weights if model.has_conversations else None,
            measuring=None if has_scores is None else Measuring(token_weights, has_scores),
        )
        logits, reports = model.run(replace(weights, adapter=trained) if model.adapter else trained, place)
        if objective:
            sums, counted = _sums_of(objective, model, logits, frozen, micro)
            total = loss_scale * jnp.sum(sums["loss"]) / units
        else:
            total, sums, counted = cross_entropy(logits, micro)
        for term in _further_terms(reports, model.config):
            total += loss_scale * jnp.sum(term) / sequences
        by_row = jnp.zeros((sequences, 2)).at[rows].set(jnp.stack([sums["loss"], counted.sum(axis=1)], axis=1))
        means = {name: jnp.sum(each) / units for name, each in sums.items()}
        return total / lax.axis_size(ROW_AXES), Losses(means.pop("loss"), reports, by_row=by_row, figures=means)

    def one_pass(inputs: tuple[Batch, Array]) -> tuple[Weights, Losses]:
        found = jax.grad(loss_of, has_aux=True)(weights.adapter if model.adapter else weights, *inputs)
        return jax.tree.map(lambda a: a.astype(jnp.float32), found)

    if len(batch.tokens) == micro_batch_size:
        gradients, losses = one_pass((batch, rows))
        scores = [report.largest_score for report in losses.reports]
    else:
        micro_batches = jax.tree.map(lambda a: a.reshape(-1, micro_batch_size, *a.shape[1:]), (batch, rows))
        zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(one_pass, jax.tree.map(lambda a: a[0], micro_batches)))

        def accumulate(sums: tuple[Weights, Losses], micro: tuple[Batch, Array]) -> tuple[Any, list[Array | None]]:
            found = one_pass(micro)
            return jax.tree.map(jnp.add, sums, found), [report.largest_score for report in found[1].reports]

        (gradients, losses), by_micro_batch = lax.scan(accumulate, zeros, micro_batches)
        scores = jax.tree.map(lambda each: jnp.max(each, axis=0), by_micro_batch)
    # A reported value may come from this device's heads or tokens alone, so it is averaged along those axes.
    copies = sequences * lax.axis_size(ROW_AXES)
    reports = jax.tree.map(lambda total: total / copies, sum_over(MESH_AXES, losses.reports))
    reports = [each._replace(largest_score=top) for each, top in zip(reports, lax.pmax(scores, MESH_AXES), strict=True)]
    main, by_row, figures = sum_over(BATCH_AXES, (losses.main, losses.by_row, losses.figures))
    return Losses(main, reports, padding, by_row, figures), sum_copies(gradients, model.trained_params)


def objective_sums(
    model: Transformer, weights: Weights, batch: Batch, step: Array, *, objective: Objective, frozen: Frozen | None
) -> tuple[dict[str, Array], Array]:
    """Return the sum of each of an objective's figures over a global batch, and the number of its tokens or pairs."""
    logits = model.run(weights, model.place_of(batch.tokens, batch.segments, step)).logits
    return sum_over(BATCH_AXES, jax.tree.map(jnp.sum, _sums_of(objective, model, logits, frozen, batch)))


def _sums_of(
    objective: Objective, model: Transformer, logits: Logits, frozen: Frozen | None, batch: Batch
) -> tuple[dict[str, Array], Array]:
    other = None
    if frozen:
        place = frozen.model.place_of(batch.tokens, batch.segments, frozen.step)
        other = Output.of(frozen.model, frozen.model.run(frozen.weights, place).logits)
    units = units_in(batch, objective)
    return sums_by_row(objective, Predictions(batch, Output.of(model, logits), other, model.platform), units), units


def _further_terms(reports: list[Report], config: ModelConfig) -> Iterator[Array]:
    for report in reports:
        for routing in report.routings:
            yield config.balance_loss_weight * routing.balance_loss + config.router_z_loss_weight * routing.z_loss
        yield from report.losses.values()


def log_probabilities(model: Transformer, weights: Weights, step: Array, batch: Batch) -> Float[Array, "batch seq"]:
    """The log-probability of each target, whether it is scored or not."""
    logits = model.run(weights, model.place_of(batch.tokens, batch.segments, step)).logits
    settings = logits.settings(model.config, model.platform)
    targets = own_tokens(batch.targets)
    return -whole_rows(token_losses(settings, as_rows(logits.x), logits.table, targets.ravel()).reshape(targets.shape))


def picked_log_probabilities(
    model: Transformer,
    weights: Weights,
    step: Array,
    tokens: Int[Array, "batch seq"],
    segments: Int[Array, "batch seq"],
    positions: Int[Array, "batch picks"],
    targets: Int[Array, "batch picks"],
) -> tuple[Float[Array, "batch picks"], Bool[Array, "batch picks"]]:
    """The log-probability of each target after the token at its position, and whether it is the likeliest there."""
    logits = model.run(weights, model.place_of(tokens, segments, step)).logits
    picked = logits._replace(x=jnp.take_along_axis(whole_rows(logits.x), positions[..., None], axis=1))
    settings = picked.settings(model.config, model.platform)
    losses, choices = losses_and_first_choices(settings, as_rows(picked.x), picked.table, targets.ravel())
    return -losses.reshape(targets.shape), choices.reshape(targets.shape) == targets
