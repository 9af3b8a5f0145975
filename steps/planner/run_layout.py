"""Choose how a run is laid over devices. The planner decides whatever the run's config leaves open."""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Generic, NamedTuple, TypeVar

from infra import InputError, ResourceConfig
from infra.hardware import GPUS
from infra.resources import ANY_GPU
from steps.config.mesh import MeshConfig, MeshShape
from steps.config.model.settings import ModelConfig
from steps.config.precision import Precision
from steps.config.resolved_run import LayoutRequest, UpdateRule
from steps.planner.estimate import ALLOCATED_SHARE, Estimate
from steps.planner.hardware import Hardware, find_hardware
from steps.planner.layout import Job, share_of
from steps.planner.search import divisors, estimate_all
from steps.planner.shape import Shape

T = TypeVar("T")

_BYTES_OF = {"float32": 4, "bfloat16": 2, "float16": 2}
_MOST_SEQUENCES_SCORED_AT_ONCE = 8  # The limit is per device.
_MEMORY_MARGIN = 0.25  # The share of a device's memory that is kept free, in case the estimate is too low.
_PRICE_OF_MARGIN = 1.1  # An accelerator does without that margin if it would make a step longer by this factor.
# On an accelerator, layouts within this factor of the fastest count as equally fast. So small a gain is not worth the
# risk of running out of memory.
_TOLERATED_SLOWDOWN = 1.01
# The most tokens in a micro-batch on a CPU. More is no faster, and other steps share the machine's memory.
_MOST_TOKENS_ON_CPU = 2**12
_GUESSED_EXCESS = 1.25  # How much of a device's memory a step is taken to need if the compiler refuses it.


def job_of(rule: UpdateRule) -> Job:
    return Job(
        shape=Shape.of(rule.model),
        seq_len=rule.model.max_seq_len,
        global_batch=rule.length.batch_size,
        steps=max(rule.length.own_steps, 1),
        compute_bytes=_BYTES_OF[rule.precision.compute],
        vocab_multiple=rule.layout.mesh.vocab_multiple,
        weight_bytes=_BYTES_OF[rule.precision.params],
        has_average=rule.ema_beta is not None,
        adapter_weights=rule.adapter.parameters_for(rule.model) if rule.adapter else 0,
        has_objective=rule.objective is not None,
        frozen=Shape.of(rule.frozen.model) if rule.frozen else None,
        frozen_is_base=rule.compares_with_base,
        has_float8=rule.precision.matmul == "float8",
    )


def training_layout(rule: UpdateRule, hardware: Hardware, devices: int) -> Estimate:
    return choose_layout(job_of(rule), hardware, devices, rule.layout)


def scoring_layout(
    model: ModelConfig, precision: Precision, hardware: Hardware, devices: int, preferred: MeshConfig
) -> Estimate:
    """A layout for scoring text on any number of devices, with the `preferred` mesh if that fits them.

    It is chosen as if for training, which takes more memory than scoring does. So rows need not be split.
    """
    if preferred.context:
        preferred = replace(preferred, fsdp=preferred.fsdp and preferred.fsdp * preferred.context, context=None)
    mesh = preferred if preferred.fits(devices) else MeshConfig(vocab_multiple=preferred.vocab_multiple)
    job = Job(
        shape=Shape.of(model),
        seq_len=model.max_seq_len,
        global_batch=_MOST_SEQUENCES_SCORED_AT_ONCE * devices,
        compute_bytes=_BYTES_OF[precision.compute],
        vocab_multiple=mesh.vocab_multiple,
        weight_bytes=_BYTES_OF[precision.params],
    )
    return choose_layout(job, hardware, devices, LayoutRequest(mesh))


class Trial(NamedTuple, Generic[T]):
    """A layout for which a step was compiled."""

    estimate: Estimate
    compiled: T
    needed_bytes: float  # This is infinite if the compiler refused the step for its size.
    has_room: bool
    leaner: Estimate | None  # The layout that is tried next.


def try_layouts(
    request: LayoutRequest, first: Estimate, compile_for: Callable[[Estimate], tuple[T, float]]
) -> Iterator[Trial[T]]:
    """Compile ever leaner layouts, until one has room or none is left. `compile_for` also returns the bytes needed."""
    estimate: Estimate | None = first
    while estimate:
        compiled, needed = compile_for(estimate)
        has_room = needed <= ALLOCATED_SHARE * estimate.tightest.hardware.memory_bytes
        leaner = None if has_room else leaner_layout(request, estimate, needed)
        yield Trial(estimate, compiled, needed, has_room, leaner)
        estimate = leaner


def leaner_layout(request: LayoutRequest, tried: Estimate, needed_bytes: float) -> Estimate | None:
    """Return the layout to try after one that did not fit, if the run's settings allow a leaner one.

    What the compiler needed beyond the estimate is taken to shrink with the micro-batch, and no further.
    """
    hardware = tried.stages[0].hardware
    allowed = _allowed(tried.job, hardware, tried.layout.devices, request)
    leaner = [each for each in allowed if each.peak_bytes < tried.peak_bytes]
    excess = (
        needed_bytes if math.isfinite(needed_bytes) else _GUESSED_EXCESS * hardware.memory_bytes
    ) - tried.peak_bytes

    def room(each: Estimate) -> float:
        return each.tightest.free_bytes - excess * each.layout.micro_batch / tried.layout.micro_batch

    if fitting := [each for each in leaner if room(each) >= 0]:
        return min(fitting, key=lambda each: each.step_seconds)
    return min(leaner, key=lambda each: each.peak_bytes, default=None)


@functools.lru_cache(256)
def choose_layout(job: Job, hardware: Hardware, devices: int, request: LayoutRequest) -> Estimate:
    """Return a fast layout that fits, or else the layout that takes the least memory.

    A tight fit on an accelerator is no great risk, since a run compiles its step first, and can move to a leaner one.
    """
    found, is_cpu = _allowed(job, hardware, devices, request), hardware.kind == "cpu"
    roomy = [each for each in found if each.tightest.free_bytes >= _MEMORY_MARGIN * hardware.memory_bytes]
    fitting = [each for each in found if each.tightest.free_bytes >= 0]
    if good := roomy if is_cpu or _least_seconds(roomy) <= _PRICE_OF_MARGIN * _least_seconds(fitting) else fitting:
        limit = _least_seconds(good) * (1 if is_cpu else _TOLERATED_SLOWDOWN)
        found = [each for each in good if each.step_seconds <= limit]
    return min(found, key=lambda each: each.peak_bytes)


def _least_seconds(estimates: list[Estimate]) -> float:
    return min((each.step_seconds for each in estimates), default=math.inf)


def _allowed(job: Job, hardware: Hardware, devices: int, request: LayoutRequest) -> list[Estimate]:
    mesh, micro_batch_size = request.mesh, request.micro_batch_size
    taken = math.prod(mesh.given.values())
    if not mesh.fits(devices):
        sizes = " × ".join(f"{axis}={size}" for axis, size in mesh.given.items())
        raise InputError(f"the mesh {sizes} takes {taken} devices, and there are {devices}; make the sizes fit")
    fixed: dict[str, list] = {"tp": [mesh.tensor or 1], "ep": [mesh.expert or 1]} if mesh.given else {}
    if mesh.given or not request.may_split_rows or hardware.kind == "cpu":
        fixed["cp"] = [mesh.context or 1]
    if mesh.fsdp or mesh.data:
        fixed["fsdp"] = [mesh.fsdp or devices // taken]
    if request.recompute:
        fixed["recompute"] = [request.recompute]
    if micro_batch_size:
        fixed["micro_batch"] = [micro_batch_size]
    elif hardware.kind == "cpu":
        fixed["micro_batch"] = [
            n for n in divisors(job.global_batch) if n == 1 or n * job.seq_len <= _MOST_TOKENS_ON_CPU
        ]
    try:
        return estimate_all(job, hardware, devices, **fixed)
    except InputError:
        _check_batch(job.global_batch, devices // mesh.devices_per_row, micro_batch_size)
        raise


def mesh_of(estimate: Estimate) -> MeshShape:
    layout = estimate.layout
    return MeshShape(layout.dp // (layout.fsdp * layout.ep), layout.fsdp, layout.ep, layout.cp, layout.tp)


def padded_vocab_of(estimate: Estimate) -> int:
    return share_of(estimate.job, estimate.layout).vocab * estimate.layout.tp


def describe_layout(estimate: Estimate) -> str:
    parts = [f"{axis} {size}" for axis, size in mesh_of(estimate)._asdict().items() if size > 1]
    parts.append(f"micro-batch {estimate.layout.micro_batch}")
    if estimate.layout.recompute != "none":
        parts.append("remat" if estimate.layout.recompute == "full" else "selective remat")
    return ", ".join(parts)


def hardware_for(resources: ResourceConfig) -> Hardware:
    """Return the planner's hardware for `resources`. For a GPU of no stated type, it is fit only to check a mesh."""
    return find_hardware(resources.tpu or {None: "cpu", "auto": "a100"}.get(resources.gpu, str(resources.gpu)))


def why_no_estimate(resources: ResourceConfig) -> str | None:
    if resources.gpu == ANY_GPU:
        return f"the planner cannot tell what a GPU of any type holds or takes; name one of {', '.join(GPUS)}"
    return None


def _check_batch(batch_size: int, shards: int, micro_batch_size: int | None) -> None:
    unit = shards * (micro_batch_size or 1)
    if batch_size % unit:
        below = batch_size // unit * unit
        each = f" in micro-batches of {micro_batch_size}" if micro_batch_size else ""
        remedy = f"{below} or {below + unit}" if below else unit
        raise InputError(f"batch_size {batch_size} does not divide over {shards} data shards{each}; use {remedy}")
