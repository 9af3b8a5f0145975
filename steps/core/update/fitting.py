"""Compile a run's step before it starts, and move to a leaner layout if the planner's choice does not fit."""

import math
from typing import Any

import jax

from steps.config.resolved_run import UpdateRule
from steps.core.mesh.devices import hardware_of
from steps.core.mesh.hosts import largest_among_hosts
from steps.core.model.checks.stretches import check_stretches
from steps.core.update.trainer import Trainer
from steps.planner import Estimate, Hardware
from steps.planner.hardware import GIB
from steps.planner.run_layout import Trial, describe_layout, training_layout, try_layouts


def trainer_that_fits(
    rule: UpdateRule,
    devices: list[Any] | None = None,
    hardware: Hardware | None = None,
    *,
    has_conversations: bool = False,
) -> Trainer:
    """If the run's settings allow no layout that fits, return the leanest. All hosts end with the same one."""
    devices = devices or jax.devices()
    hardware = hardware or hardware_of(devices)

    def compile_for(estimate: Estimate) -> tuple[Trainer, float]:
        trainer = Trainer(rule, devices, estimate=estimate, has_conversations=has_conversations)
        for model in filter(None, (trainer.model, trainer.frozen_model)):
            check_stretches(model, rule.length.steps)
        return trainer, largest_among_hosts(_bytes_needed(trainer), devices)

    for trial in try_layouts(rule.layout, training_layout(rule, hardware, len(devices)), compile_for):
        if not trial.has_room:
            print(f"warning: {_describe_shortage(trial, hardware)}", flush=True)
    return trial.compiled


def _describe_shortage(trial: Trial[Trainer], hardware: Hardware) -> str:
    amount = f"{trial.needed_bytes / GIB:.3g} GiB of" if math.isfinite(trial.needed_bytes) else "more than"
    remedy = f"trying {describe_layout(trial.leaner)}" if trial.leaner else "the run's settings allow no leaner layout"
    layout, memory = describe_layout(trial.estimate), hardware.memory_bytes / GIB
    return f"with {layout}, the step needs {amount} a device's {memory:.3g} GiB; {remedy}"


def _bytes_needed(trainer: Trainer) -> float:
    try:
        return memory_of(trainer.compiled)
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        return math.inf


def memory_of(compiled: Any) -> int:
    """Return the bytes that a compiled function needs on one device."""
    sizes = compiled.memory_analysis()
    outputs = sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    return sizes.argument_size_in_bytes + sizes.temp_size_in_bytes + outputs
