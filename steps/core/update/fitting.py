"""Compile a run's step before it starts, and move to a leaner layout if the planner's choice does not fit."""

import math
from typing import Any

import jax

from steps.config.run import TrainConfig
from steps.core.mesh.devices import hardware_of
from steps.core.mesh.hosts import largest_among_hosts
from steps.core.update.trainer import Trainer
from steps.planner import Hardware
from steps.planner.hardware import GIB
from steps.planner.run_layout import describe_layout, has_room, leaner_layout


def trainer_that_fits(
    config: TrainConfig,
    devices: list[Any] | None = None,
    hardware: Hardware | None = None,
    *,
    has_conversations: bool = False,
) -> Trainer:
    """If the run's settings allow no layout that fits, return the leanest. All hosts end with the same one."""
    devices = devices or jax.devices()
    hardware = hardware or hardware_of(devices)
    trainer = Trainer(config, devices, hardware=hardware, has_conversations=has_conversations)
    while not has_room(hardware, needed := largest_among_hosts(_bytes_needed(trainer), devices)):
        leaner = leaner_layout(config, trainer.estimate, needed)
        amount = f"{needed / GIB:.3g} GiB of" if math.isfinite(needed) else "more than"
        remedy = f"trying {describe_layout(leaner)}" if leaner else "the run's settings allow no leaner layout"
        layout, memory = describe_layout(trainer.estimate), hardware.memory_bytes / GIB
        print(f"warning: with {layout}, the step needs {amount} a device's {memory:.3g} GiB; {remedy}", flush=True)
        if not leaner:
            break
        trainer = Trainer(config, devices, estimate=leaner, has_conversations=has_conversations)
    return trainer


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
