"""Build a run's optax transformation for one step: with its groups, its ramps, and a user's rule layer by layer."""

import math
from dataclasses import replace
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, PyTree

from steps.config.batch_ramp import stages_of
from steps.config.model.settings import ModelConfig
from steps.config.optimizer import OptimizerConfig, is_stock
from steps.config.optimizer_settings import OTHERS, WeightGroup, group_of
from steps.config.run_length import RunLength
from steps.core.axes import name_of, widening_of
from steps.core.model.parts import weight_name
from steps.core.update.by_layer import layer_by_layer


def transformation_at(
    step: Any,
    learning_rate: Any,
    optimizer: OptimizerConfig,
    length: RunLength,
    params: PyTree,
    model: ModelConfig | None = None,
) -> optax.GradientTransformation:
    def build(rule: OptimizerConfig, rate: Any, declared: PyTree) -> optax.GradientTransformation:
        now = settings_at(step, rule, length)
        built = (
            now.build(rate, declared)
            if is_stock(rule)
            else layer_by_layer(lambda each: now.build(rate, each), declared)
        )
        return _under_mup(built, rule, declared, model) if model and model.mup else built

    if not optimizer.groups:
        return build(optimizer, learning_rate, params)

    labels = jax.tree.map_with_path(
        lambda path, each: group_of(weight_name(name_of(path)), each.role, optimizer.groups), params
    )

    def members(label: str, tree: PyTree) -> PyTree:
        return jax.tree.map(lambda own, leaf: leaf if own == label else None, labels, tree)

    groups = {OTHERS: WeightGroup(), **optimizer.groups}
    parts = {
        label: build(groups[label].rule or optimizer, groups[label].rate_factor * learning_rate, members(label, params))
        for label in sorted(set(jax.tree.leaves(labels)))
    }

    def init(weights: PyTree) -> Any:
        return {label: part.init(members(label, weights)) for label, part in parts.items()}

    def update(gradients: PyTree, state: Any, weights: PyTree = None) -> tuple[PyTree, Any]:
        found = {
            label: part.update(members(label, gradients), state[label], members(label, weights))
            for label, part in parts.items()
        }
        return eqx.combine(*(each[0] for each in found.values())), {label: each[1] for label, each in found.items()}

    return optax.GradientTransformation(init, update)


def _under_mup(
    inner: optax.GradientTransformation, rule: OptimizerConfig, params: PyTree, model: ModelConfig
) -> optax.GradientTransformation:
    """The rule sees a weight magnified by as much as its update is shrunk, so weight decay is the same at any width."""
    factors = jax.tree.map_with_path(
        lambda path, each: widening_of(name_of(path), each, model) ** rule.mup_exponent(each), params
    )

    def update(gradients: PyTree, state: Any, weights: PyTree = None) -> tuple[PyTree, Any]:
        updates, state = inner.update(gradients, state, jax.tree.map(jnp.multiply, weights, factors))
        return jax.tree.map(jnp.divide, updates, factors), state

    return optax.GradientTransformation(
        lambda weights: inner.init(jax.tree.map(jnp.multiply, weights, factors)), update
    )


def settings_at(step: Any, rule: OptimizerConfig, length: RunLength) -> OptimizerConfig:
    """Return the rule with the value that each ramp has at `step`, which may be traced."""
    changes: dict[str, Any] = {}
    for name, ramp in rule.ramps.items():
        (first, last), own = ramp.span(length.steps), getattr(rule, name)
        start, end = (own if value is None else value for value in (ramp.start, ramp.end))
        changes[name] = _between(start, end, jnp.clip((step - first) / (last - first), 0, 1), ramp.curve)
    if decay := rule.weight_decay_ramp:
        changes["weight_decay"] = _between(
            decay.start, rule.weight_decay, _share_read_before(step, length), decay.curve
        )
    return replace(rule, **changes) if changes else rule


def _between(start: float, end: float, done: Array, curve: str) -> Array:
    return start + (done if curve == "linear" else (1 - jnp.cos(math.pi * done)) / 2) * (end - start)


def _share_read_before(step: Any, length: RunLength) -> Array:
    bends = [stage.steps_before for stage in stages_of(length.batch_size, length.batch_ramp)]
    steps = [*(bend for bend in bends if bend < length.steps), length.steps]
    shares = [length.sequences_by(each) / length.sequences_by(length.steps) for each in steps]
    return jnp.interp(jnp.float32(step - 1), jnp.array(steps, jnp.float32), jnp.array(shares, jnp.float32))
