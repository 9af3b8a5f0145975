"""Work out what a branch can inherit from its parent, given both configs."""

import dataclasses
import math
import operator
from collections.abc import Iterator
from typing import Any

from executor import ExecutorStep, InputError, InputName
from executor.identity.comparison import same_identity
from executor.step import substitute
from infra.errors import require_int, require_type
from steps.config.adapter import Lora
from steps.config.branch import Branch
from steps.config.mixture import Mixture
from steps.config.model.multi_token import depth_of
from steps.config.model.settings import ModelConfig, declaring_methods, own_measures
from steps.config.model.structure import changeable_fields, differences_in_structure
from steps.config.objectives import Objective
from steps.config.optimizer import OptimizerConfig, rules_of
from steps.training.config import TrainConfig, origin_of
from steps.training.given_runs import config_of


def fit_branch(branch: Branch, config: TrainConfig) -> Branch:
    parent, name = config_of(branch.parent_step, "a branch"), branch.parent_step.name
    for each in (parent, config):
        require_type("model", each.model, ModelConfig)
        each.model.check_config()
    # RoPE has no weights, and a branch to a longer context changes it on purpose.
    changeable = "rope_theta", "rope_scaling", "local_rope_theta", *changeable_fields(config.model)
    if differing := differences_in_structure(config.model, parent.model, *changeable):
        raise InputError(f"a branch has the model of its parent, {name}; set {', '.join(differing)}")
    if declaring_methods(type(config.model)) != declaring_methods(type(parent.model)):
        raise InputError(
            f"a branch has the block of its parent, {name}; "
            f"make its model a {type(parent.model).__name__}, not a {type(config.model).__name__}"
        )
    models = config.model, parent.model
    if models[0] != models[1] and len({own_measures(each).kinds for each in models}) > 1:
        raise InputError(
            f"a branch has the block of its parent, {name}, and its settings give another class or other "
            "weights; keep the parent's"
        )
    if config.initial_weights:
        raise InputError("a branch starts from its parent's weights; drop initial_weights")
    if config.adapter is not None:
        require_type("adapter", config.adapter, Lora)
        config.adapter.check_config()
    branch = dataclasses.replace(branch, waits=getattr(branch.run, "block_on_step", True))
    branch = dataclasses.replace(branch, parent=_for_replay(branch, parent, config))
    if branch.weights_only:
        return branch
    if _kinds_of(config.optimizer) != _kinds_of(parent.optimizer):
        raise InputError(f"another optimizer cannot take over the state of {name}; pass weights_only=True")
    if problem := _why_state_differs(config, parent):
        raise InputError(f"{problem}, so it cannot take over the state of {name}; pass weights_only=True")
    ours, theirs = config.trainer, parent.trainer
    read, has_same_data = (*_read_before(config, parent, branch.step),), _has_same_data(config, parent)
    windows = {getattr(each.optimizer.skip_outliers, "window", None) for each in (config, parent)}
    shared = {
        "optimizer": True,
        "average": None not in (ours.ema_beta, theirs.ema_beta),
        "loss_scale": ours.loss_scale == theirs.loss_scale == "dynamic",
        "recent": has_same_data and len(windows) == 1 and None not in windows,
    }
    tokens, flops = parent.spent_by(branch.step)
    parts, warnings = (
        tuple(part for part, taken in shared.items() if taken),
        (*_discontinuities(config, parent, branch.step),),
    )
    origin = origin_of(parent) if config.adapter or _compares_with_start(config) else None
    branch = dataclasses.replace(branch, parts=parts, tokens=tokens, flops=flops, warnings=warnings, read_before=read)
    return dataclasses.replace(branch, origin=origin, has_same_data=has_same_data)


def _for_replay(branch: Branch, parent: TrainConfig, config: TrainConfig) -> TrainConfig | None:
    """Return the parent's config, unless the parent is sure to keep the checkpoint, or a replay would not do."""
    sure = {parent.steps, parent.optimizer.decay_start(parent.steps)} - {parent.inherited_steps}
    if branch.step in sure and branch.waits:
        return None
    if branch.weights_only and (config.adapter or _compares_with_start(config)):
        if not branch.waits:
            raise InputError(
                "an adapter or a reference needs weights that its parent keeps for good; drop nonblocking()"
            )
        return None  # Whoever loads such a branch reads the parent's checkpoint again.

    def not_waited_for(marker: Any) -> Any:
        return marker.nonblocking() if isinstance(marker, ExecutorStep | InputName) else marker

    earlier = parent.branch and dataclasses.replace(parent.branch, parent=None)
    return substitute(dataclasses.replace(parent, branch=earlier, tracker=None), not_waited_for)


def _why_state_differs(config: TrainConfig, parent: TrainConfig) -> str | None:
    ours, theirs = (each and (each.rank, each.scale, each.patterns) for each in (config.adapter, parent.adapter))
    if ours != theirs:
        return "the branch has another adapter"
    if depth_of(config.model.multi_token) != depth_of(parent.model.multi_token):
        return "the branch has another depth of multi_token"
    if _compares_with_start(config) and not _compares_with_start(parent):
        return "the branch's objective compares with its initial weights, and its parent's does not"
    return None


def _compares_with_start(config: TrainConfig) -> bool:
    return isinstance(config.objective, Objective) and config.objective.frozen is Objective.INITIAL_WEIGHTS


def _kinds_of(optimizer: OptimizerConfig) -> object:
    """Return all that decides the shape of an optimizer's state."""
    require_type("optimizer", optimizer, OptimizerConfig)
    optimizer.check_config()
    groups = {label: (group.patterns, group.role_names, type(group.rule)) for label, group in optimizer.groups.items()}
    return type(optimizer), groups


def _read_before(config: TrainConfig, parent: TrainConfig, step: int) -> Iterator[tuple[str, int | None]]:
    """The place in a component comes from the nearest ancestor that has a component of that name."""
    for each in (parent, config):
        require_type("data", each.data, Mixture)
        each.data.check_weights()
    for name, component in config.data.components.items():
        ancestor, until = parent, step
        while name not in ancestor.data.components and ancestor.branch and ancestor.inherited_steps:
            ancestor, until = config_of(ancestor.branch.parent_step, "a branch"), ancestor.inherited_steps
        if name in ancestor.data.components:
            continues = same_identity(component.tokens, ancestor.data.components[name].tokens)
            yield name, ancestor.read_by(until)[name] if continues else None


def _has_same_data(config: TrainConfig, parent: TrainConfig) -> bool:
    parts = operator.attrgetter("batch_size", "overlap", "model", "objective", "data.changes", "data.components")
    return all(map(same_identity, parts(config), parts(parent)))


def _discontinuities(config: TrainConfig, parent: TrainConfig, step: int) -> Iterator[str]:
    for each in (parent, config):
        require_int("steps", each.steps)
        each.optimizer.check_config()
    before, after = (each.optimizer.learning_rate_at(step, each.steps) for each in (parent, config))
    if not math.isclose(before, after, rel_tol=0.01):
        yield f"the learning rate jumps from {before:.3g} to {after:.3g} at step {step:,}, where it leaves its parent"
    for name in sorted({name for name, _ in _unsteady(parent, step) ^ _unsteady(config, step)}):
        yield f"{name} may jump at step {step:,}, where it leaves its parent"
    if len({(each.seed, each.overlap, each.model.max_seq_len) for each in (parent, config)}) > 1:
        yield "a new seed, overlap or max_seq_len shuffles the data anew, so it may repeat text that its parent read"


def _unsteady(config: TrainConfig, step: int) -> set[tuple[str, object]]:
    """Return each group's factor, and each ramp's place at `step`."""
    groups = config.optimizer.groups
    found: set[tuple[str, object]] = {(f"the rate of {label}", group.rate_factor) for label, group in groups.items()}
    for number, rule in enumerate(rules_of(config.optimizer)):
        for name, ramp in rule.ramps.items():
            first, last = ramp.span(config.steps)
            done = round(min(max((step - first) / (last - first), 0), 1), 2)
            found.add((name, (number, done, ramp.start if done < 1 else None, ramp.end if done else None)))
    return found
