"""One optimizer step: unscale and clip the gradients, update the weights, and average them."""

import math
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array

from steps.config.resolved_run import UpdateRule
from steps.core.blocks import unit_scaling
from steps.core.blocks.channels.reports import Report
from steps.core.model.block_state import with_next_state
from steps.core.model.loss import Losses
from steps.core.model.parts import Weights
from steps.core.model.transformer import Transformer
from steps.core.update.optimizers import transformation_at
from steps.core.update.outliers import Recent, empty_window, is_outlier, with_step
from steps.core.update.rounding import round_weights
from steps.core.update.weight_norms import Squares, squared_norms

_FIRST_DYNAMIC_SCALE = 2.0**16
_STEPS_BEFORE_DOUBLING = 1000


class LossScale(NamedTuple):
    scale: Array
    good_steps: Array


class TrainState(NamedTuple):
    weights: Any  # All that is trained: the `Weights`, or only an `Adapter`.
    optimizer: optax.OptState
    average: Weights | None
    loss_scale: LossScale | None
    recent: Recent | None = None  # With `skip_outliers`.


class StepMetrics(NamedTuple):
    losses: Losses
    grad_norm: Array
    loss_scale: Array | None
    is_skipped: Array | None  # Whether the state was left as it was. It is None for a run that never skips a step.
    squares: Squares | None  # None for a run without statistics of its layers.


def initial_state(weights: Weights, params: Weights, rule: UpdateRule) -> TrainState:
    """Return the initial state of a run that begins with these weights."""
    wide = _in_float32(weights)
    scale = _FIRST_DYNAMIC_SCALE if rule.loss_scale == "dynamic" else rule.loss_scale
    return TrainState(
        weights,
        transformation_at(1, 0.0, rule.optimizer, rule.length, params, rule.model).init(wide),
        None if rule.ema_beta is None else jax.tree.map(jnp.copy, wide),
        None if scale is None else LossScale(jnp.float32(scale), jnp.int32(0)),
        empty_window(rule.optimizer.skip_outliers) if rule.optimizer.skip_outliers else None,
    )


def loss_scale_of(state: TrainState) -> Array:
    return state.loss_scale.scale if state.loss_scale else jnp.float32(1)


def apply_gradients(
    state: TrainState,
    gradients: Weights,
    losses: Losses,
    learning_rate: Array,
    step: Array,
    is_measured: Array,
    model: Transformer,
    rule: UpdateRule,
) -> tuple[TrainState, StepMetrics]:
    """The `gradients` are those of the scaled loss. `is_measured` asks for the norms of the weights and the updates."""
    wide, params, scale = _in_float32(state.weights), model.trained_params, loss_scale_of(state)
    transformation = transformation_at(step, learning_rate, rule.optimizer, rule.length, params, rule.model)
    of_gradients = squared_norms(jax.tree.map(lambda gradient: gradient / scale, gradients), params)
    norm, limit = jnp.sqrt(jnp.sum(of_gradients)), rule.optimizer.max_grad_norm or math.inf
    factor = jnp.where(norm > limit, limit / norm, 1) / scale

    @jax.jit  # With jit, it is traced only once for its two uses below.
    def update(factor: Array) -> tuple[Weights, optax.OptState]:
        clipped = jax.tree.map(lambda gradient: gradient * factor, gradients)
        updates, optimizer = transformation.update(clipped, state.optimizer, wide)
        return unit_scaling.slow_vectors(updates, params) if rule.model.unit_scale else updates, optimizer

    squares = None
    if rule.measures_layers:
        # A measured step computes its update twice. To measure the real one, every step would have to store it.
        squares = lax.cond(
            is_measured | ~jnp.isfinite(norm),
            lambda: Squares(of_gradients, squared_norms(wide, params), squared_norms(update(factor)[0], params)),
            lambda: Squares(of_gradients, *[jnp.zeros_like(of_gradients)] * 2),
        )
        # This changes no value. It makes the update wait for the measurement, so that it can overwrite the state.
        factor = jnp.where(squares.weights[0] < 0, 0, factor)

    updates, optimizer = update(factor)
    weights = optax.apply_updates(wide, updates)
    if not rule.adapter:  # Under an adapter, the model's states stay as they are, like its weights.
        weights = round_weights(weights, rule.precision.params, step)
        weights = _with_next_states(weights, state.weights, losses.reports, model)
    average = moving_average(state.average, weights, rule.ema_beta)
    after, is_skipped = _unless_skipped(state, TrainState(weights, optimizer, average, None), losses.main, norm, rule)
    return after, StepMetrics(losses, norm, scale if state.loss_scale else None, is_skipped, squares)


def _unless_skipped(
    before: TrainState, after: TrainState, loss: Array, norm: Array, rule: UpdateRule
) -> tuple[TrainState, Array | None]:
    """A step that overflows, or is an outlier, changes only the loss scale and the window of recent steps."""
    loss_scale, recent, outliers = before.loss_scale, before.recent, rule.optimizer.skip_outliers
    if not loss_scale and not outliers:
        return after, None
    is_skipped = ~jnp.isfinite(norm)
    if loss_scale and rule.loss_scale == "dynamic":
        loss_scale = adapt_loss_scale(loss_scale, jnp.isfinite(norm))
    if outliers and recent is not None:
        figures = jnp.stack([loss, norm])
        is_skipped, recent = is_outlier(recent, figures, outliers), with_step(recent, figures)
    kept = jax.tree.map(partial(jnp.where, is_skipped), before._replace(loss_scale=None, recent=None), after)
    return kept._replace(loss_scale=loss_scale, recent=recent), is_skipped


def _with_next_states(trained: Weights, before: Weights, reports: list[Report], model: Transformer) -> Weights:
    trained = replace(trained, blocks=with_next_state(model.stacks, before.blocks, trained.blocks, reports))
    if stacks := model.parts.predictors:
        own = reports[-len(stacks.layers) :]
        trained = replace(trained, predictors=with_next_state(stacks, before.predictors, trained.predictors, own))
    return trained


def moving_average(average: Weights | None, weights: Weights, beta: float | None) -> Weights | None:
    if beta is None:
        return None
    return jax.tree.map(lambda old, new: beta * old + (1 - beta) * new.astype(jnp.float32), average, weights)


def adapt_loss_scale(current: LossScale, is_finite: Array) -> LossScale:
    """Halve the scale after an overflow, and double it after a long stretch without one."""
    good_steps = jnp.where(is_finite, current.good_steps + 1, 0)
    raised = jnp.where(good_steps == _STEPS_BEFORE_DOUBLING, 2 * current.scale, current.scale)
    scale = jnp.where(is_finite, raised, jnp.maximum(current.scale / 2, 1))
    return LossScale(scale, good_steps % _STEPS_BEFORE_DOUBLING)


def _in_float32(weights: Weights) -> Weights:
    return jax.tree.map(lambda weight: weight.astype(jnp.float32), weights)
