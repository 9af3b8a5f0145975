"""What the page says of each step. States, reasons and drift come from the planner's own code, run on the store."""

import re
import shlex
from collections import defaultdict
from typing import Any

from executor.display.plan_table import work_lines
from executor.display.summary import describe_hours
from executor.planning.costs import hours_left
from executor.planning.entry import Entry
from executor.planning.replanning import StoredPlan
from executor.records.activity import read_activity
from executor.records.layout import stored_fields
from executor.records.logs import end_of_log
from executor.records.status import attempts_at, seconds_spent

Row = dict[str, Any]

_MOST_LOGS = 20
_LOG_LINES = 60
_TRACEBACK_LINES = 300  # A traceback is shown from its start, if that is no further back.
_LOG_CHARACTERS = 2**15


def step_rows(plan: StoredPlan, run: dict[str, Any]) -> list[Row]:
    """Bring the steps of a run's record up to date.

    Beyond a plan's states, a row can be "done", "failed", "blocked", "unreadable", or an outcome such as "diverged".
    """
    entries, rows = {entry.node.key: entry for entry in plan.entries.values()}, dict[str, Row]()
    for step in run["steps"]:
        if entry := entries.get(step["key"]):
            row = step | _verdict(plan, entry, step, run["time"]) | _attempts(entry)
            row["drift"] = [str(change) for change in entry.drift] if "snapshot" in run else step["drift"]
            row["stale_input"] = entry.stale_input and entry.stale_input.node.name
            row["figures"] = list(work_lines(step["work"] | {"warnings": []}, is_brief=True))
            row["warnings"] = step["work"].get("warnings", [])
        elif winner := rows.get(step.get("search", {}).get("winner")):
            row = step if winner["state"] == "cached" and step["state"] == "done" else step | {"state": winner["state"]}
        else:
            row = step
        rows[step["key"]] = row
    for row in [row for row in rows.values() if row["state"] == "failed"][:_MOST_LOGS]:
        row["repeat"] = _how_to_repeat(row["name"], run.get("command"))
        if row.get("attempts"):
            row["log"] = _end_with_traceback(entries[row["key"]].node.path, row["attempts"][-1]["epoch"])
    return list(rows.values())


def _how_to_repeat(name: str, command: list[str] | None) -> dict[str, str] | None:
    """A notebook has no command."""
    pattern = "^" + re.sub(r"[^\w/-]", lambda found: re.escape(found[0]), name) + "$"
    if not command:
        return None
    return {
        "command": shlex.join(["python", *command, "--run-only", pattern]),
        "debug": shlex.join(["--debug", pattern]),
    }


def _end_with_traceback(path: str, attempt_number: int) -> str:
    lines = end_of_log(path, attempt_number, _TRACEBACK_LINES).split("\n")
    starts = [number for number, line in enumerate(lines) if "Traceback (most recent call last)" in line]
    return "\n".join(lines[min([max(len(lines) - _LOG_LINES, 0), *starts[-1:]]) :])[-_LOG_CHARACTERS:]


def describe_costs(plan: StoredPlan, rows: list[Row]) -> dict[str, str]:
    """Say what all attempts have spent, and what is still to pay. A step whose row lacks `devices` is left out."""
    by_key = {row["key"]: row for row in rows}
    spent, to_pay = defaultdict[str, float](float), defaultdict[str, float](float)
    for entry in plan.entries.values():
        row = by_key[entry.node.key]
        count, kind = row.get("devices", (0, ""))
        if count and row.get("seconds"):
            spent[kind] += row["seconds"] * count / 3600
        if count and entry.to_run and (left := hours_left(entry, row["work"])):
            to_pay[kind] += left
    return {"spent": describe_hours(spent), "to_pay": describe_hours(to_pay)}


def _verdict(plan: StoredPlan, entry: Entry, recorded: Row, recorded_at: float) -> Row:
    if problem := plan.unreadable.get(entry.node.path):
        return {"state": "unreadable", "reason": problem, "hints": []}
    verdict = {"state": entry.state, "reason": entry.reason, "hints": entry.hints}
    if entry.state == "cached":
        if recorded["state"] not in ("cached", "unneeded"):
            cause = recorded.get("cause")
            verdict |= {
                "state": "done",
                "reason": f"finished; it ran for this reason: {cause}" if cause else "finished",
            }
        return verdict if entry.outcome == "success" else verdict | {"state": entry.outcome}
    if entry.state not in ("todo", "resume"):
        return verdict
    if entry.stored and entry.stored.failure and not entry.redo:
        return verdict | {"state": "failed"}
    # The driver knows some things that no state records: that an input failed, or why a step has a new path.
    is_unchanged = entry.stored is None or entry.stored.updated <= recorded_at
    is_held_up = any(plan.entries[other].to_run for other in entry.node.needs)
    if (recorded["state"] == "failed" and is_unchanged) or (recorded["state"] == "blocked" and is_held_up):
        return verdict | {"state": recorded["state"], "reason": recorded["reason"]}
    if entry.reason:
        return verdict
    if recorded["state"] == "todo" and is_unchanged:
        return verdict | {"reason": recorded["reason"], "hints": recorded.get("hints", [])}
    return verdict | {"reason": "it has no output"}


def _attempts(entry: Entry) -> Row:
    if entry.stored is None:
        return {}
    attempts = attempts_at(entry.node.path, entry.stored)
    found: Row = {"attempts": [*map(stored_fields, attempts)], "seconds": seconds_spent(entry.stored, attempts) or None}
    if entry.state == "running" and (activity := read_activity(entry.node.path, entry.stored)):
        found |= {"progress": str(activity), "seconds": (found["seconds"] or 0) + activity.time - activity.began}
    return found
