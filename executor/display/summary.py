"""What is printed after a run, and the totals that end both a plan and a run."""

import os
import shlex
from collections import Counter
from collections.abc import Iterator

from executor.planning.costs import Hours, hours_spent
from executor.planning.entry import Entry
from executor.planning.plan import Plan
from executor.planning.searches import Placeholder, placeholders
from executor.records.state import Ending
from infra.folder_names import SUMMARY_FILE
from infra.storage import store_for
from infra.table import printable
from infra.units import format_hours, plural

INDENT = " " * 10
_MOST_DRIFT = 10


def run_summary(plan: Plan) -> str:
    """Summarise a run, listing only the steps that need attention: failures, restarts, drift and divergence."""
    lines, others = [""], placeholders(plan)
    for entry in plan.entries.values():
        notes = warnings_of(entry)
        if any(ending.cause != "done" for ending in entry.endings) and len(entry.endings) > 1:
            notes += [f"attempt {number}: {_describe_ending(ending)}" for number, ending in enumerate(entry.endings, 1)]
        if entry.state == "failed" and entry.endings:
            command = ["stepstone", "logs", entry.node.key, "--prefix", relative_prefix(plan.graph.prefix)]
            notes.append(f"its log: {shlex.join(command)}")
        if notes or entry.state in ("failed", "blocked") or (entry.endings[-1:] and entry.state == "resume"):
            reason = f": {entry.reason}" if entry.state not in ("done", "cached") else ""
            lines += [
                printable(f"{entry.state:8}  {entry.node.name}{reason}"),
                *(INDENT + printable(n) for n in notes),
            ]
    lines += [printable(f"blocked   {each.name}: {each.reason}") for each in others if each.state == "blocked"]
    return "\n".join([*lines, *totals(list(plan.entries.values()), others), *_spending(plan)])


def final_summaries(plan: Plan) -> Iterator[str]:
    """Yield what each search has decided, and the summary of each step that was asked for, under its name."""
    for each in placeholders(plan):
        if (
            each.decision
            and each.state != "blocked"
            and (lines := [*each.decision.summary.splitlines(), *search_warnings(each)])
        ):
            yield "\n".join([f"{each.name}:", *lines])
    for entry in map(plan.entries.__getitem__, plan.targets):
        result = entry.stored.result if entry.stored and entry.outcome and not entry.stale_source else None
        if result and SUMMARY_FILE in result.outputs:
            data = store_for(entry.node.path).read(f"{entry.node.path}/{SUMMARY_FILE}") or b""
            text, name = data.decode(errors="replace"), entry.node.name
            yield text if text.startswith(f"{name}: ") else f"{name}:\n{text}"


def describe_hours(hours: Hours) -> str:
    return " and ".join(f"{format_hours(amount)} device-hours on {kind}" for kind, amount in hours.items())


def _spending(plan: Plan) -> Iterator[str]:
    now, in_all = map(describe_hours, hours_spent(plan.entries.values()))
    if now:
        yield f"Spent: {now}" + ("." if now == in_all else f"; with earlier attempts at these steps, {in_all}.")


def search_warnings(each: Placeholder) -> list[str]:
    return [f"WARNING: {warning}" for warning in each.decision.warnings] if each.decision else []


def warnings_of(entry: Entry) -> list[str]:
    if not (drift := entry.drift) and not entry.stored:
        return []
    label = "accepted" if entry.accept else "drift"
    notes = [f"{label}: {change}" for change in drift[:_MOST_DRIFT]]
    if len(drift) > _MOST_DRIFT:
        notes.append(f"{label}: and {len(drift) - _MOST_DRIFT} more, which --json lists")
    if entry.outcome not in (None, "success"):
        notes.append(f"WARNING: its outcome is {entry.outcome}")
    return notes


def _describe_ending(ending: Ending) -> str:
    text = f"{ending.cause} ({ending.detail})" if ending.detail else ending.cause
    return text if ending.cause == "done" else f"{text}, {plural(ending.steps_lost, 'step')} lost"


def totals(entries: list[Entry], others: list[Placeholder]) -> list[str]:
    counts = Counter(entry.state for entry in entries) + Counter(each.state for each in others)
    return [f"{plural(counts.total(), 'step')}: " + ", ".join(f"{count:,} {state}" for state, count in counts.items())]


def relative_prefix(prefix: str) -> str:
    return prefix.removeprefix(os.getcwd() + "/")
