"""Estimate one layout's memory and step time."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from infra import InputError
from infra.errors import require_choice, require_int
from steps.planner.communication import gradient_sync, layer_communication, stage_to_stage, table_communication
from steps.planner.compute import Kernels
from steps.planner.hardware import GIB, Hardware, in_slices_of
from steps.planner.layout import RECOMPUTE, SHARDING, Job, Layout, Stage, micro_batches, objection, stages_of
from steps.planner.memory import (
    WeightCounts,
    jax_memory,
    megatron_memory,
    optimized_weights,
    stage_weights,
    trained_weights,
    with_frozen_model,
)

ALLOCATED_SHARE = 0.94  # The share of an allocator's reserved memory that is allocated. The figure is SimuMax's.


@dataclass(frozen=True)
class StageMemory:
    layers: int
    hardware: Hardware
    bytes_by_cause: dict[str, float]

    @property
    def allocated_bytes(self) -> float:
        return sum(self.bytes_by_cause.values())

    @property
    def reserved_bytes(self) -> float:
        return self.allocated_bytes / ALLOCATED_SHARE

    @property
    def free_bytes(self) -> float:
        return self.hardware.memory_bytes - self.reserved_bytes


@dataclass(frozen=True)
class Estimate:
    """The memory of each pipeline stage, and the time of one step, for a job in one layout."""

    job: Job
    layout: Layout
    stages: list[StageMemory]
    seconds_by_cause: dict[str, float]

    @property
    def step_seconds(self) -> float:
        """The time of one training step."""
        return sum(self.seconds_by_cause.values())

    @property
    def peak_bytes(self) -> float:
        """The memory that is allocated on the fullest device."""
        return max(stage.allocated_bytes for stage in self.stages)

    @property
    def tightest(self) -> StageMemory:
        return min(self.stages, key=lambda stage: stage.free_bytes)

    def as_json(self) -> dict[str, Any]:
        """Return the figures as `stepstone plan --json` gives them for one layout."""
        job, layout = self.job, self.layout
        rate = job.global_batch * job.seq_len / self.step_seconds / layout.devices
        peak = sum(stage.hardware.flops_per_second for stage in self.stages) / len(self.stages)
        unused = ("sharding", "sequence_parallel", "stage_layers") if job.runtime == "jax" else ("fsdp", "stage_layers")
        run_seconds = job.steps and job.steps * self.step_seconds
        return {
            **{name: value for name, value in layout._asdict().items() if name not in unused},
            "dp": layout.dp,
            "micro_batches": micro_batches(job, layout),
            "step_seconds": self.step_seconds,
            "peak_memory_gib": self.peak_bytes / GIB,
            "tokens_per_second_per_device": rate,
            "mfu": job.flops_per_token * rate / peak,
            "run_seconds": run_seconds,
            "device_hours": run_seconds and run_seconds * layout.devices / 3600,
            "seconds_by_cause": self.seconds_by_cause,
            "stages": [
                {
                    "layers": stage.layers,
                    "hardware": stage.hardware.name,
                    "allocated_gib": stage.allocated_bytes / GIB,
                    "reserved_gib": stage.reserved_bytes / GIB,
                    "gib_by_cause": {cause: size / GIB for cause, size in stage.bytes_by_cause.items()},
                }
                for stage in self.stages
            ],
        }


def estimate(job: Job, layout: Layout, hardware: Hardware | Sequence[Hardware]) -> Estimate:
    """Check a layout and estimate its costs. Several kinds of `hardware` share the stages equally, in order."""
    job.check_config()
    check_layout(layout)
    if reason := objection(job, layout) or hardware_objection(layout, hardware):
        raise InputError(reason)
    return estimate_allowed(job, layout, hardware)


def check_layout(layout: Layout) -> None:
    for name in ("devices", "tp", "pp", "cp", "ep", "micro_batch", "fsdp"):
        require_int(name, getattr(layout, name))
    for count in layout.stage_layers or ():
        require_int("a stage's layers", count)
    require_choice("recompute", layout.recompute, RECOMPUTE)
    require_choice("sharding", layout.sharding, SHARDING)


def hardware_objection(layout: Layout, hardware: Hardware | Sequence[Hardware]) -> str | None:
    kinds = [hardware] if isinstance(hardware, Hardware) else hardware
    if layout.pp % len(kinds):
        return f"pp ({layout.pp}) must be a multiple of the kinds of hardware ({len(kinds)}); change one of them"
    chips = kinds[0].devices_per_node
    if kinds[0].kind == "tpu" and layout.devices > chips and chips % (layout.tp * layout.ep * layout.weight_shards):
        return f"only data parallelism crosses slices, so tp × cp × ep × fsdp must divide a slice's {chips} chips"
    return None


def estimate_allowed(job: Job, layout: Layout, hardware: Hardware | Sequence[Hardware]) -> Estimate:
    kinds, batches = [hardware] if isinstance(hardware, Hardware) else hardware, micro_batches(job, layout)
    placed = [(stage, at * len(kinds) // layout.pp) for at, stage in enumerate(stages_of(job.shape, layout))]
    costs = {(stage, kind): _costs(job, layout, kinds[kind], stage) for stage, kind in dict.fromkeys(placed)}
    memories = [
        # Under the 1F1B schedule, a stage keeps one micro-batch in flight for itself and each later stage.
        StageMemory(stage.dense + stage.routed, kinds[kind], costs[stage, kind].memory(min(layout.pp - at, batches)))
        for at, (stage, kind) in enumerate(placed)
    ]
    slowest = max(costs.values(), key=lambda each: each.micro_batch_seconds)
    seconds = defaultdict(float, {cause: batches * each for cause, each in slowest.per_micro_batch.items()})
    seconds["pipeline bubble"] = sum(costs[each].micro_batch_seconds for each in placed) - slowest.micro_batch_seconds
    for cause, each in max((each.per_step for each in costs.values()), key=lambda step: sum(step.values())).items():
        seconds[cause] += each
    return Estimate(job, layout, memories, {cause: each for cause, each in seconds.items() if each > 0})


@dataclass
class _Costs:
    per_micro_batch: dict[str, float]
    per_step: dict[str, float]
    bytes_with_one_in_flight: dict[str, float]

    @property
    def micro_batch_seconds(self) -> float:
        return sum(self.per_micro_batch.values())

    def memory(self, in_flight: int) -> dict[str, float]:
        return self.bytes_with_one_in_flight | {"activations": in_flight * self.bytes_with_one_in_flight["activations"]}


def _costs(job: Job, layout: Layout, hardware: Hardware, stage: Stage) -> _Costs:
    if hardware.torus_axes and layout.devices < hardware.devices_per_node:
        hardware = in_slices_of(hardware, layout.devices)
    kernels, weights = Kernels(job, layout, hardware), stage_weights(job, layout, stage)
    optimized = optimized_weights(job, layout, weights)
    if job.adapter_weights:
        weights, optimized = (
            WeightCounts(job.adapter_weights // layout.tp, 0, 0),
            trained_weights(job, layout, optimized),
        )
    parts = [(1, {"pipeline parallel": stage_to_stage(job, layout, hardware)})]
    if job.runtime == "jax" and micro_batches(job, layout) > 1:
        parts.append((1, kernels.accumulation(optimized)))
    for routed, count in stage.kinds:
        layer = kernels.layer(routed)
        parts += [(count, layer), (count, layer_communication(job, layout, hardware, routed, sum(layer.values())))]
    for present, table in ((stage.is_first, kernels.embedding), (stage.is_last, kernels.output)):
        if present:
            parts += [(1, table()), (1, table_communication(job, layout, hardware))]
    seconds: dict[str, float] = defaultdict(float)
    for count, part in parts:
        for cause, each in part.items():
            seconds[cause] += count * each
    per_step = {
        "data parallel": gradient_sync(job, layout, hardware, weights),
        "optimizer": kernels.optimizer(optimized if layout.sharding == "fsdp" else sum(weights), optimized),
    }
    memory = (
        jax_memory(job, layout, stage, hardware.kind) if job.runtime == "jax" else megatron_memory(job, layout, stage)
    )
    if job.has_objective:
        seconds["recomputation"] += sum(kernels.output().values()) / 3
    if job.frozen:
        plain = layout._replace(recompute="none")
        frozen = _costs(job.of_frozen, plain, hardware, stages_of(job.frozen, plain)[0])
        seconds["frozen model"] = frozen.micro_batch_seconds / 3
        memory = with_frozen_model(memory, frozen.bytes_with_one_in_flight, job, layout)
    return _Costs(seconds, per_step, memory)
