"""The planner's layout search and micro-batch search as steps, and the tables that show their results."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from executor import ExecutorStep, Hooks, IdentityConfig, runtime_field, this_output_path
from infra.storage import store_for
from infra.table import columns
from infra.units import format_seconds
from steps.formats.summary_file import write_summary
from steps.planner import Estimate, Hardware, Job, Layout, largest_micro_batch, rank_layouts
from steps.planner.hardware import GIB
from steps.shipped import OPTIONS, shipped_step

FORMAT = 1
_HEADINGS = {"micro_batch": "micro-batch", "micro_batches": "× micro-batches"}


@dataclass(frozen=True)
class SearchConfig(IdentityConfig):
    job: Job
    hardware: Hardware
    margin_gib: float
    layout: Layout | None  # The layout for which to find the largest micro-batch; None to rank all layouts.
    devices: int
    fixed: Mapping[str, Sequence[Any]]
    output_path: str = runtime_field(default=this_output_path())

    def check_config(self) -> None:
        self.job.check_config()


def layout_search_step(
    name: str, job: Job, hardware: Hardware, devices: int, *, margin_gib: float = 0, **fixed: Any
) -> ExecutorStep:
    """Make a step that writes the layouts that fit, fastest first, to `plans.json` and `summary.txt`.

    A keyword that names a field of `Layout`, as `tp=[1, 2]` does, limits the search to those values. The options of
    `ExecutorStep` may be given too.
    """
    options = {option: fixed.pop(option) for option in OPTIONS if option in fixed}
    return _search_step(name, SearchConfig(job, hardware, margin_gib, None, devices, fixed), options)


def micro_batch_search_step(
    name: str, job: Job, hardware: Hardware, layout: Layout, *, margin_gib: float = 0, **options: Any
) -> ExecutorStep:
    """Make a step that finds the largest micro-batch with which `layout` fits, and writes that plan."""
    return _search_step(name, SearchConfig(job, hardware, margin_gib, layout, layout.devices, {}), options)


def _search_step(name: str, config: SearchConfig, options: Mapping[str, Any]) -> ExecutorStep:
    hooks = Hooks(check_config=SearchConfig.check_config)
    # Raise the version for the searches that a change in the planner's arithmetic affects.
    has_fsdp = "fsdp" in ([config.layout.sharding] if config.layout else config.fixed.get("sharding", ()))
    version = 3 if config.job.runtime == "jax" else 2 if has_fsdp else 1
    return shipped_step(name, _search, config, options, version=version, hooks=hooks)


def plans_table(plans: Sequence[dict[str, Any]]) -> list[str]:
    """Format the plans as a table, followed by a breakdown of the first plan's time and memory."""
    names = [
        name
        for name in ("tp", "pp", "cp", "ep", "dp", "fsdp", "micro_batch", "micro_batches", "recompute", "sharding")
        if name in plans[0]
    ]
    rows = [(*(_HEADINGS.get(name, name) for name in names), "step", "GiB", "tokens/s/device", "MFU")]
    for plan in plans:
        figures = (
            f"{plan['step_seconds']:.3g} s",
            f"{plan['peak_memory_gib']:.3g}",
            f"{plan['tokens_per_second_per_device']:,.0f}",
        )
        rows.append((*(str(plan[name]) for name in names), *figures, f"{plan['mfu']:.0%}"))
    best = plans[0]
    lines = [*columns(rows), "", f"The first: a step, in seconds: {_format_breakdown(best['seconds_by_cause'])}"]
    for number, stage in enumerate(best["stages"], 1):
        totals = f"{stage['allocated_gib']:.3g} GiB allocated, {stage['reserved_gib']:.3g} reserved"
        where = f"stage {number}, {stage['layers']} layers on {stage['hardware']}"
        lines.append(f"  {where}: {totals}: {_format_breakdown(stage['gib_by_cause'])}")
    if best["run_seconds"]:
        lines.append(f"  the run: {format_seconds(best['run_seconds'])}, {best['device_hours']:,.1f} device-hours")
    return lines


def _format_breakdown(amounts: dict[str, float]) -> str:
    return ", ".join(
        f"{cause} {amount:.3g}" for cause, amount in sorted(amounts.items(), key=lambda each: -each[1]) if amount
    )


def _search(config: SearchConfig) -> None:
    job, hardware, margin = config.job, config.hardware, config.margin_gib * GIB
    found: list[Estimate]
    if config.layout:
        title, found = (
            "The largest micro-batch",
            [largest_micro_batch(job, hardware, config.layout, margin_bytes=margin)],
        )
    else:
        title, found = "Layouts", rank_layouts(job, hardware, config.devices, margin_bytes=margin, **config.fixed)
    plans, store = [each.as_json() for each in found], store_for(config.output_path)
    store.write(f"{config.output_path}/plans.json", json.dumps({"format": FORMAT, "plans": plans}, indent=1).encode())
    lines = [f"{title} on {config.devices} × {hardware.name} (estimates):", *plans_table(plans[:10])]
    write_summary(config.output_path, lines)
