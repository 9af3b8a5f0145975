"""One optimizer step: unscale and clip the gradients, update the weights, and average them."""

import math
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array

from steps.config.resolved_run import UpdateRule
from steps.core.blocks import unit_scaling
from steps.core.blocks.channels.reports import Report
from steps.core.model.block_state import with_next_state
from steps.core.model.parts import Weights
from steps.core.model.transformer import Transformer
from steps.core.update.optimizers import transformation_at
from steps.core.update.rounding import round_weights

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


def initial_state(weights: Weights, params: Weights, rule: UpdateRule) -> TrainState:
    """Return the initial state of a run that begins with these weights."""
    wide = _in_float32(weights)
    scale = _FIRST_DYNAMIC_SCALE if rule.loss_scale == "dynamic" else rule.loss_scale
    return TrainState(
        weights,
        transformation_at(1, 0.0, rule.optimizer, rule.length, params, rule.model).init(wide),
        None if rule.ema_beta is None else jax.tree.map(jnp.copy, wide),
        None if scale is None else LossScale(jnp.float32(scale), jnp.int32(0)),
    )


def loss_scale_of(state: TrainState) -> Array:
    return state.loss_scale.scale if state.loss_scale else jnp.float32(1)


def apply_gradients(
    state: TrainState,
    gradients: Weights,
    reports: list[Report],
    learning_rate: Array,
    step: Array,
    model: Transformer,
    rule: UpdateRule,
) -> tuple[TrainState, Array]:
    """Return the next state and the gradients' norm. The `gradients` are those of the scaled loss."""
    gradients, norm = unscale_and_clip(gradients, loss_scale_of(state), rule.optimizer.max_grad_norm)

    wide, params = _in_float32(state.weights), model.trained_params
    transformation = transformation_at(step, learning_rate, rule.optimizer, rule.length, params, rule.model)
    updates, optimizer = transformation.update(gradients, state.optimizer, wide)
    if rule.model.unit_scale:
        updates = unit_scaling.slow_vectors(updates, params)
    weights = optax.apply_updates(wide, updates)
    if not rule.adapter:  # Under an adapter, the model's states stay as they are, like its weights.
        weights = _with_next_states(round_weights(weights, rule.precision.params, step), state.weights, reports, model)

    average = moving_average(state.average, weights, rule.ema_beta)
    after = TrainState(weights, optimizer, average, state.loss_scale)

    if state.loss_scale:
        after = skip_on_overflow(state, after, jnp.isfinite(norm))
        if rule.loss_scale == "dynamic":
            after = after._replace(loss_scale=adapt_loss_scale(state.loss_scale, jnp.isfinite(norm)))
    return after, norm


def _with_next_states(trained: Weights, before: Weights, reports: list[Report], model: Transformer) -> Weights:
    trained = replace(trained, blocks=with_next_state(model.stacks, before.blocks, trained.blocks, reports))
    if stacks := model.parts.predictors:
        own = reports[-len(stacks.layers) :]
        trained = replace(trained, predictors=with_next_state(stacks, before.predictors, trained.predictors, own))
    return trained


def unscale_and_clip(gradients: Weights, loss_scale: Array, max_norm: float | None) -> tuple[Weights, Array]:
    """Return the unscaled gradients, clipped to `max_norm`, and their norm before clipping."""
    norm = jnp.sqrt(sum(jnp.sum(jnp.square(gradient / loss_scale)) for gradient in jax.tree.leaves(gradients)))
    limit = max_norm or math.inf
    factor = jnp.where(norm > limit, limit / norm, 1) / loss_scale
    return jax.tree.map(lambda gradient: gradient * factor, gradients), norm


def moving_average(average: Weights | None, weights: Weights, beta: float | None) -> Weights | None:
    if beta is None:
        return None
    return jax.tree.map(lambda old, new: beta * old + (1 - beta) * new.astype(jnp.float32), average, weights)


def skip_on_overflow(before: TrainState, after: TrainState, is_finite: Array) -> TrainState:
    """A step whose scaled gradients overflowed leaves the state as it was."""
    return jax.tree.map(partial(jnp.where, is_finite), after, before)


def adapt_loss_scale(current: LossScale, is_finite: Array) -> LossScale:
    """Halve the scale after an overflow, and double it after a long stretch without one."""
    good_steps = jnp.where(is_finite, current.good_steps + 1, 0)
    raised = jnp.where(good_steps == _STEPS_BEFORE_DOUBLING, 2 * current.scale, current.scale)
    scale = jnp.where(is_finite, raised, jnp.maximum(current.scale / 2, 1))
    return LossScale(scale, good_steps % _STEPS_BEFORE_DOUBLING)


def _in_float32(weights: Weights) -> Weights:
    return jax.tree.map(lambda weight: weight.astype(jnp.float32), weights)
