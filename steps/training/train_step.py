"""Training as a step."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

from executor import (
    ExecutorStep,
    InputError,
    InputName,
    this_output_path,
    unwrap_versioned_value,
)
from infra.folder_names import META
from steps.config.mixture import Component, Mixture, Portion
from steps.data.sources.source import as_input
from steps.shipped import shipped_step
from steps.training.canonical import canonical
from steps.training.chat_runs import check_declared_kinds, training_version, with_chat_settings
from steps.training.checks.declared_inputs import DeclaredInputs
from steps.training.config import TrainConfig, resolve
from steps.training.frozen_model import with_frozen_model, with_stored_frozen_model
from steps.training.given_runs import after_mixtures
from steps.training.inheritance import fit_branch
from steps.training.model_source import model_source
from steps.training.plan_hooks import hooks_for
from steps.training.replay import needs_replay
from steps.training.worker import train_in_worker


@after_mixtures
def train_step(name: str, config: TrainConfig, **options: Any) -> ExecutorStep:
    """Make a step that trains a model.

    `options` are those of `ExecutorStep`. If `STEPSTONE_RUN_ID` is set, it is prepended to the run's id.
    """
    if not isinstance(config, TrainConfig):
        raise InputError(f"train_step takes a TrainConfig, not {type(config).__name__}")
    if config.output_path not in (None, this_output_path()):
        raise InputError(
            f"a run's output_path is its step's folder; to choose it, pass override_output_path={config.output_path!r}"
        )
    if model_source(config.initial_weights).kind == "run":
        raise InputError("initial_weights is for Hugging Face models; for a run, use branch_step(weights_only=True)")
    config = dataclasses.replace(canonical(config), initial_weights=as_input(config.initial_weights))
    config = with_frozen_model(config)
    declared = unwrap_versioned_value(config)
    check_declared_kinds(declared)
    config = with_chat_settings(config, declared)
    run_id = declared.run_id or name
    trainer = config.trainer
    if getattr(trainer, "compile_cache", "") is None:
        trainer = dataclasses.replace(trainer, compile_cache=InputName.hardcoded(f"{META}/compiled"))
    config = dataclasses.replace(
        config,
        output_path=this_output_path(),
        run_id=f"{os.environ['STEPSTONE_RUN_ID']}-{run_id}" if os.environ.get("STEPSTONE_RUN_ID") else run_id,
        resources=options.pop("resources", None) or config.resources,
        data=_with_caps(config.data),
        trainer=trainer,
        branch=config.branch and fit_branch(config.branch, declared),
    )
    variables = [name for tracker in declared.trackers for name in getattr(tracker, "variables", ())]
    hooks, version = hooks_for(DeclaredInputs(declared)), training_version(declared)
    return shipped_step(
        name, _train, config, options, version=version, hooks=hooks, variables=variables, uses_core=True
    )


def _with_caps(data: Any) -> Any:
    def capped(component: Any) -> Any:
        if not isinstance(component, Component):
            return component
        step = component.tokens.tokens if isinstance(component.tokens, Portion) else component.tokens
        return dataclasses.replace(component, cap=getattr(getattr(step, "config", None), "max_tokens", None))

    if not isinstance(data, Mixture) or not isinstance(data.components, Mapping):
        return data
    return dataclasses.replace(data, components={name: capped(each) for name, each in data.components.items()})


def _train(config: TrainConfig) -> None:
    run = resolve(with_stored_frozen_model(config))
    if config.branch and needs_replay(run):
        run = dataclasses.replace(run, parent=resolve(with_stored_frozen_model(config.branch.parent)))
    train_in_worker(run)
