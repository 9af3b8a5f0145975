"""Try every layout that the caller's choices allow, and rank those that fit."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from infra import InputError
from infra.errors import require_choice, require_int, require_number
from steps.planner.estimate import Estimate, check_layout, estimate_allowed, hardware_objection
from steps.planner.hardware import GIB, Hardware
from steps.planner.layout import RECOMPUTE, Job, Layout, objection

_REMEDIES = {
    "activations": "a smaller micro-batch, full recomputation, or more tensor or context parallelism",
    "backward pass": "a smaller micro-batch, or more tensor or context parallelism",
    "optimizer": "more devices to shard it over",
}


def rank_layouts(
    job: Job, hardware: Hardware | Sequence[Hardware], devices: int, *, margin_bytes: float = 0, **fixed: Sequence[Any]
) -> list[Estimate]:
    """Return the layouts that leave `margin_bytes` of each device unreserved, fastest first.

    `fixed` gives the values to try for any field of `Layout`, as in `tp=[1, 2]`.
    """
    require_number("the margin", margin_bytes)
    found = estimate_all(job, hardware, devices, **fixed)
    if not (fitting := [each for each in found if each.tightest.free_bytes >= margin_bytes]):
        raise InputError(_explain_shortfall(max(found, key=lambda each: each.tightest.free_bytes), margin_bytes))
    return sorted(fitting, key=lambda each: each.step_seconds)


def largest_micro_batch(
    job: Job, hardware: Hardware | Sequence[Hardware], layout: Layout, *, margin_bytes: float = 0
) -> Estimate:
    """Estimate `layout` with the largest micro-batch that fits and divides the global batch."""
    fixed = {name: [value] for name, value in layout._asdict().items() if name not in ("devices", "micro_batch")}
    return max(
        rank_layouts(job, hardware, layout.devices, margin_bytes=margin_bytes, **fixed),
        key=lambda each: each.layout.micro_batch,
    )


def estimate_all(
    job: Job, hardware: Hardware | Sequence[Hardware], devices: int, **fixed: Sequence[Any]
) -> list[Estimate]:
    job.check_config()
    require_int("devices", devices)
    for name, values in fixed.items():
        require_choice("a field of a layout", name, Layout._fields[1:])
        for value in values:
            check_layout(Layout(devices)._replace(**{name: value}))
    found, reasons = [], Counter[str]()
    for layout in _candidates(job, hardware if isinstance(hardware, Hardware) else hardware[0], devices, fixed):
        if reason := objection(job, layout) or hardware_objection(layout, hardware):
            reasons[reason] += 1
            continue
        for size in fixed.get("micro_batch") or divisors(job.global_batch // layout.dp):
            if reason := objection(job, sized := layout._replace(micro_batch=size)):
                reasons[reason] += 1
                continue
            found.append(estimate_allowed(job, sized, hardware))
            if found[-1].tightest.free_bytes < 0 and "micro_batch" not in fixed:
                break
    if not found:
        raise InputError(f"no layout is possible: {next(iter(reasons))}")
    return found


def _explain_shortfall(nearest: Estimate, margin_bytes: float) -> str:
    stage, layout, is_jax = nearest.tightest, nearest.layout, nearest.job.runtime == "jax"
    causes = sorted(stage.bytes_by_cause.items(), key=lambda cause: -cause[1])
    remedy = "more devices" if is_jax else "more devices for tensor or pipeline parallelism, or FSDP"
    names = ("tp", "cp", "ep", "fsdp", "micro_batch", "recompute") if is_jax else layout._fields[1:7]
    where = f" on stage {nearest.stages.index(stage) + 1}" if layout.pp > 1 else ""
    return (
        f"nothing fits{'' if is_jax else ' in megatron (the runtime jax is our own core)'}. "
        f"The nearest layout ({', '.join(f'{name} {getattr(layout, name)}' for name in names)}) is "
        f"{(margin_bytes - stage.free_bytes) / GIB:.1f} GiB over{where}: "
        f"it reserves {stage.reserved_bytes / GIB:.1f} of {stage.hardware.memory_bytes / GIB:.1f} GiB, "
        f"with {margin_bytes / GIB:.1f} to be kept free. "
        f"Most is {', '.join(f'{cause} ({size / GIB:.1f})' for cause, size in causes[:3])}; "
        f"what would help is {_REMEDIES.get(causes[0][0], remedy)}"
    )


def _candidates(job: Job, hardware: Hardware, devices: int, fixed: dict[str, Sequence[Any]]) -> Iterator[Layout]:
    """Yield the layouts to try, each with a micro-batch of one. By default, tensor parallelism stays within a node."""
    shape, is_jax = job.shape, job.runtime == "jax"

    def common_divisors(size: int, within: int = devices) -> list[int]:
        return divisors(math.gcd(size, devices, within))

    uneven = sorted({len(layers) for layers in fixed.get("stage_layers", ()) if layers})
    choices: dict[str, Sequence[Any]] = {
        "tp": common_divisors(shape.kv_heads, hardware.devices_per_node),
        "pp": [1] if is_jax else uneven or common_divisors(shape.layers),
        "cp": common_divisors(shape.heads if is_jax else shape.kv_heads),
        "ep": common_divisors(shape.experts or 1),
        "fsdp": common_divisors(shape.hidden) if is_jax else [1],
        "recompute": RECOMPUTE,
        **{name: values for name, values in fixed.items() if name != "micro_batch"},
    }
    for values in itertools.product(*choices.values()):
        yield Layout(devices, **dict(zip(choices, values, strict=True)))


def divisors(number: int) -> list[int]:
    small = [each for each in range(1, math.isqrt(number) + 1) if number % each == 0]
    return sorted({*small, *(number // each for each in small)})
