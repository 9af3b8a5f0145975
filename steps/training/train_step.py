"""Training as a step."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

from executor import (
    ExecutorStep,
    InputError,
    InputName,
    Preempted,
    current_attempt,
    this_output_path,
    unwrap_versioned_value,
)
from executor.process.credentials import Credentials
from executor.records.layout import META, SUMMARY_FILE
from infra import ResourceConfig
from infra.signing import adopt_key
from infra.storage import store_for
from steps.config.mixture import Component, Mixture, Portion
from steps.config.run import TrainConfig
from steps.data.sources.source import as_input
from steps.formats.run_result import RunResult, require_result
from steps.shipped import shipped_step
from steps.training.canonical import canonical
from steps.training.chat_runs import training_version, with_chat_settings
from steps.training.checks.leaks import refusing_leaks
from steps.training.inheritance import fit_branch
from steps.training.own_code.stored_blocks import prepare_to_store
from steps.training.plan_hooks import hooks_for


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
    if isinstance(getattr(config.initial_weights, "config", None), TrainConfig):
        raise InputError("initial_weights is for Hugging Face models; for a run, use branch_step(weights_only=True)")
    config = with_chat_settings(canonical(config))
    run_id = unwrap_versioned_value(config.run_id) or name
    trainer = config.trainer
    if getattr(trainer, "compile_cache", "") is None:
        trainer = dataclasses.replace(trainer, compile_cache=InputName.hardcoded(f"{META}/compiled"))
    config = dataclasses.replace(
        config,
        output_path=this_output_path(),
        run_id=f"{os.environ['STEPSTONE_RUN_ID']}-{run_id}" if os.environ.get("STEPSTONE_RUN_ID") else run_id,
        resources=options.pop("resources", None) or config.resources,
        data=_with_caps(config.data),
        initial_weights=as_input(config.initial_weights),
        trainer=trainer,
        branch=config.branch and fit_branch(config.branch, unwrap_versioned_value(config)),
    )
    tracker_variables = [
        name for tracker in unwrap_versioned_value(config).trackers for name in getattr(tracker, "variables", ())
    ]
    hooks = refusing_leaks(hooks_for(config), unwrap_versioned_value(config))
    version = training_version(config)
    return shipped_step(name, _train, config, options, version=version, hooks=hooks, variables=tracker_variables)


def join_gang(resources: ResourceConfig, *, compile_cache: str | None = None) -> None:
    """Start JAX on `resources`, joined with the step's other hosts. Call this in a step that you write yourself."""
    from steps.core.mesh.hosts import start_jax

    attempt = current_attempt()
    start_jax(
        resources,
        coordinator=attempt.coordinator,
        hosts=attempt.hosts,
        rank=attempt.rank,
        certificate=adopt_credentials().certificate,
        compile_cache=compile_cache,
    )


def adopt_credentials() -> Credentials:
    """Make this worker sign code, and check signatures, with the key of the user who started it."""
    credentials = current_attempt()._job.credentials
    assert credentials
    adopt_key(credentials.signing_key)
    return credentials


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
    current_attempt().doing("loading JAX and the data")
    join_gang(config.resources, compile_cache=config.trainer.compile_cache)
    import jax

    from steps.core.loop.main_loop import Control, train

    attempt = current_attempt()
    store_code = prepare_to_store(config.model) if config.model.has_own_block else None

    def progress(step: int, row: dict[str, Any]) -> None:
        attempt.progress(
            step, config.steps, f"loss {row['train/loss']:.3f}, {row['throughput/tokens_per_second']:,.0f} tokens/s"
        )

    control = Control(
        attempt=attempt.epoch,
        checkpoints=attempt.checkpoint.data if attempt.checkpoint else [],
        commit=attempt.commit,
        should_stop=attempt.catch_stop(),
        progress=progress,
        steps_to_keep=attempt.held_checkpoints,
        doing=attempt.doing,
        changed=attempt.carried_over,
    )
    if (outcome := train(config, control)) == "stopped":
        raise Preempted
    attempt.outcome = outcome
    if jax.process_index() == 0:  # That process wrote the result. On a TPU slice it need not be rank 0.
        _write_summary(config, require_result(config.output_path))
        if store_code:
            store_code(config.output_path)


def _write_summary(config: TrainConfig, result: RunResult) -> None:
    shown = [name for name in ("train/loss", "eval/loss", "eval/bpb") if result.metrics.get(name)]
    figures = [f"{name} {result.metrics[name]:.4f}" for name in shown]
    summary = ", ".join([f"{config.run_id}: {result.outcome} at step {result.step:,}", *figures])
    store_for(config.output_path).write(f"{config.output_path}/{SUMMARY_FILE}", f"{summary}\n".encode())
