"""The device-hours that a plan has still to pay, and those that its steps have spent, by kind of device."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from executor.planning.entry import Entry
from executor.records.state import Ending
from executor.records.status import attempts_at, seconds_spent

Hours = dict[str, float]


def hours_to_pay(entries: Iterable[Entry]) -> Hours:
    hours: Hours = defaultdict(float)
    for entry in entries:
        if entry.to_run and (left := hours_left(entry, entry.work)):
            hours[entry.node.resources.device_kind] += left
    return dict(hours)


def hours_left(entry: Entry, work: dict[str, Any]) -> float:
    """Return the estimate that a step gives through `describe_work`, less what its checkpoint has done."""
    estimate, steps = work.get("estimate", {}), work.get("training", {}).get("steps")
    whole = estimate.get("device_hours") or 0
    checkpoint = entry.stored.checkpoint if entry.stored and (entry.state == "resume" or not entry.redo) else None
    if checkpoint and steps and estimate.get("run_seconds"):
        seconds_left = max(steps - checkpoint.step, 0) * estimate.get("step_seconds", 0)
        return whole * min(seconds_left / estimate["run_seconds"], 1)
    return whole


def hours_spent(entries: Iterable[Entry]) -> tuple[Hours, Hours]:
    """Return what this run has spent, and what all attempts at the same steps have."""
    now: Hours = defaultdict(float)
    in_all: Hours = defaultdict(float)
    for entry in entries:
        if entry.endings and entry.stored:
            resources, attempts = entry.node.resources, attempts_at(entry.node.path, entry.stored)
            now[resources.device_kind] += _seconds_of(entry.endings) * max(resources.chips, 1) / 3600
            in_all[resources.device_kind] += seconds_spent(entry.stored, attempts) * max(resources.chips, 1) / 3600
    return dict(now), dict(in_all)


def _seconds_of(endings: Iterable[Ending]) -> float:
    return sum(ending.seconds or 0 for ending in endings)
