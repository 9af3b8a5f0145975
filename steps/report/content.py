"""Gather the page's content as plain data. The run's record gives the graph, and the store each step's progress."""

import time
from typing import Any

from executor.planning.replanning import StoredPlan
from executor.upkeep.inventory import Stored
from steps.report.arms import find_sweeps, read_arms
from steps.report.attachments import read_figures, read_summaries, read_verdicts
from steps.report.step_rows import describe_costs, step_rows

_FINDINGS = {"verdict.json", "isoflop.json", "fit.json", "tuning.json", "mixture.json"}


def gather(prefix: str, run: dict[str, Any]) -> dict[str, Any]:
    plan = StoredPlan(prefix, run)
    steps = step_rows(plan, run)
    stored = [Stored(node.key, node.path, entry.stored) for node, entry in plan.entries.items() if entry.stored]
    arms = read_arms(prefix, steps, {each.key: each.state.spec for each in stored if each.state.spec})
    trained = {arm["key"] for arm in arms}
    current = {node.key for node, entry in plan.entries.items() if entry.state == "cached" and not entry.stale_source}
    others = [each for each in reversed(stored) if each.key in current and each.key not in trained]
    return {
        **{name: run[name] for name in ("script", "description", "who")},
        "flags": given_flags(run),
        "time": time.time(),
        "warnings": run.get("warnings", []),
        "costs": describe_costs(plan, steps),
        "steps": [{name: value for name, value in step.items() if name != "work"} for step in steps],
        "verdicts": read_verdicts(others),
        "arms": arms,
        "sweeps": find_sweeps(_without_studies(steps, others), arms),
        **read_summaries(others),
        **read_figures(others),
    }


def given_flags(run: dict[str, Any]) -> list[str]:
    """A flag that was left at its default says nothing true, since the experiment may choose another value for it."""
    given = {name: value for name, value in run["arguments"].items() if name not in run.get("defaults", ())}
    return [f"{name}={value}" for name, value in given.items() if value not in ("None", "False")]


def _without_studies(steps: list[dict[str, Any]], finished: list[Stored]) -> list[dict[str, Any]]:
    """A scaling study, a tuning or a search for a mixture draws its own plots, and its runs suit no sweep's chart."""
    studies = {each.key for each in finished if each.state.result and _FINDINGS & each.state.result.outputs.keys()}
    return [
        step
        for step in steps
        if not {step["key"], *((step["search"].get("winner"), *step["inputs"]) if "search" in step else ())} & studies
    ]
