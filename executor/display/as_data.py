"""A plan, or the result of a run, as plain data: for `--json`, and for the record that the report is made from."""

from typing import Any

from executor.planning.costs import hours_spent, hours_to_pay
from executor.planning.entry import Entry
from executor.planning.plan import Plan
from executor.planning.searches import Placeholder, placeholders
from executor.records.layout import stored_fields
from infra.units import plural


def as_json(plan: Plan) -> dict[str, Any]:
    steps = [
        *(_entry_as_json(plan, entry) for entry in plan.entries.values()),
        *map(_placeholder_as_json, placeholders(plan)),
    ]
    spent, in_all = hours_spent(plan.entries.values())
    hours = {"to_pay": hours_to_pay(plan.entries.values()), "spent": spent, "spent_in_all_attempts": in_all}
    return {"prefix": plan.graph.prefix, "steps": steps, "warnings": source_warnings(plan), "device_hours": hours}


def _entry_as_json(plan: Plan, entry: Entry) -> dict[str, Any]:
    return {
        **entry.work,
        "name": entry.node.name,
        "output_path": entry.node.path,
        "state": entry.state,
        "reason": entry.reason,
        "drift": [{**vars(change), "message": str(change)} for change in entry.drift],
        "untracked": plan.untracked(entry),
        "hints": entry.hints,
        "resources": str(entry.node.resources),
        "outcome": entry.outcome,
        "attempts": [stored_fields(ending) for ending in entry.endings],
    }


def _placeholder_as_json(each: Placeholder) -> dict[str, Any]:
    path = each.winner and each.winner.path
    return {
        "name": each.name,
        "output_path": path,
        "state": each.state,
        "reason": each.reason,
        "drift": [],
    } | _search_fields(each)


def _search_fields(each: Placeholder) -> dict[str, Any]:
    if not each.is_search:
        return {}
    decided = {"summary": each.decision.summary, "warnings": list(each.decision.warnings)} if each.decision else {}
    return {"search": {"trials": each.inputs, "winner": each.winner and each.winner.key, **decided}}


def as_record(plan: Plan) -> list[dict[str, Any]]:
    """Return the plan's steps in the form that a `RunRecord` stores."""
    steps = [
        {
            "key": node.key,
            "name": node.name,
            "description": node.step.description,
            "inputs": [other.key for other in node.needs + node.watches],
            "state": entry.state,
            "reason": entry.reason,
            "drift": [] if entry.accept else [str(change) for change in entry.drift],
            "is_only_damaged": bool(entry.drift) and all(change.kind == "damage" for change in entry.drift),
            "work": entry.work,
            "cause": entry.cause,
            "hints": entry.hints,
            "untracked": plan.untracked(entry),
            "devices": [max(node.resources.chips, 1), node.resources.device_kind],
        }
        for node, entry in plan.entries.items()
    ]
    shown = ("key", "name", "description", "inputs", "state", "reason")
    others = [
        {name: getattr(each, name) for name in shown} | _search_fields(each) | _scores(plan, each)
        for each in placeholders(plan)
    ]
    return steps + others


def _scores(plan: Plan, each: Placeholder) -> dict[str, Any]:
    if not (each.decision and each.decision.scores):
        return {}
    nodes = plan.graph.by_step
    scores = {nodes[step].key: score for step, score in each.decision.scores.items() if step in nodes}
    return {"metric": each.decision.metric, "scores": scores}


def source_warnings(plan: Plan) -> list[str]:
    if not (outdated := [entry for entry in plan.made_by_other_source() if not entry.accept]):
        return []
    return [
        f"Stepstone's own source has changed since it made {plural(len(outdated), 'cached step')}; --accept hides this."
    ]
