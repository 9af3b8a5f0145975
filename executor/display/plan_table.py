"""A plan as a table. A large plan folds the steps that need no attention, so that its costly ones stand out."""

import os
import shutil
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from executor.display.as_data import source_warnings
from executor.display.summary import INDENT, describe_hours, relative_prefix, search_warnings, totals, warnings_of
from executor.planning.costs import hours_to_pay
from executor.planning.entry import Entry
from executor.planning.plan import Plan
from executor.planning.searches import Placeholder, placeholders
from infra.table import columns, padded, printable, width_of
from infra.units import format_count, format_flops, plural

_COLOURS = {"cached": 32, "done": 32, "todo": 33, "resume": 33, "running": 36, "failed": 31, "blocked": 31}
_MOST_UNFOLDED = 15
_USUAL_WIDTH = 100


class _Row(NamedTuple):
    state: str
    path: str
    resources: str
    why: str
    notes: Sequence[str] = ()


def plan_table(plan: Plan, *, unfold: bool = False) -> str:
    entries, others = list(plan.entries.values()), placeholders(plan)
    is_brief = len(entries) > _MOST_UNFOLDED and not unfold
    folded, shown = _fold(plan, entries) if is_brief else ([], entries)
    rows = [_Row("STATE", f"PATH in {relative_prefix(plan.graph.prefix)}", "RESOURCES", "WHY"), *folded]
    shared = {id(entry.node.resources): entry.node.resources for entry in shown}  # Most steps share one object.
    names = {key: str(resources) for key, resources in shared.items()}
    for entry in shown:
        notes = _notes(plan, entry)
        if work := entry.work:
            notes = [*work_lines(work, is_brief=is_brief), *notes]
        rows.append(_Row(entry.state, entry.node.key, names[id(entry.node.resources)], _reason(entry), notes))
    rows += [_Row(each.state, each.key, "", each.reason, search_warnings(each)) for each in others]
    ending = ["--unfold lists every step."] if folded else []
    ending += [f"warning: {text}" for text in source_warnings(plan)]
    return "\n".join([*_lines(rows), "", *ending, *totals(entries, others), *_cost(entries, others)])


def _fold(plan: Plan, entries: list[Entry]) -> tuple[list[_Row], list[Entry]]:
    """Return a row for each group of steps that need no attention, and the other steps.

    Those are the steps that will not run and, in a plan with costly steps, new ones that give no figures.
    """
    has_figures = any(entry.work for entry in entries)
    groups: dict[tuple[str, str], list[Entry]] = defaultdict(list)
    for entry in entries:
        is_minor = has_figures and not entry.work and not entry.node.resources.chips and entry.reason == "never run"
        if (is_minor or not entry.to_run) and not entry.work.get("warnings") and not _notes(plan, entry):
            groups[entry.state, _reason(entry)].append(entry)
    groups = {key: group for key, group in groups.items() if len(group) > 1}
    folded = {entry for group in groups.values() for entry in group}
    rows = [_Row(state, _describe_group(group), "", reason) for (state, reason), group in groups.items()]
    return rows, [entry for entry in entries if entry not in folded]


def _reason(entry: Entry) -> str:
    return "an input is made again, and must come out the same" if entry.awaits_inputs else entry.reason


def _describe_group(group: list[Entry]) -> str:
    tops = list(dict.fromkeys("".join(entry.node.name.partition("/")[:2]) for entry in group))
    return f"{plural(len(group), 'step')}: {', '.join(tops[:3])}" + (", …" if len(tops) > 3 else "")


def _lines(rows: list[_Row]) -> Iterator[str]:
    """A reason that would not fit beside its step goes below it."""
    width, colour = (
        shutil.get_terminal_size((_USUAL_WIDTH, 0)).columns,
        sys.stdout.isatty() and not os.environ.get("NO_COLOR"),
    )
    starts = columns([(row.state.ljust(8), row.path, row.resources) for row in rows])
    column = max(map(width_of, starts)) + 2
    for start, row in zip(starts, rows, strict=True):
        fits = column + width_of(row.why) <= width
        line = (padded(start, column) + printable(row.why) if fits else start).rstrip()
        yield (
            f"\x1b[{_COLOURS.get(row.state, 2)}m{line[:8]}\x1b[0m{line[8:]}" if colour and row is not rows[0] else line
        )
        for note in row.notes if fits or row is rows[0] else (row.why, *row.notes):
            yield INDENT + printable(note)


def _notes(plan: Plan, entry: Entry) -> list[str]:
    return [*warnings_of(entry), *map("untracked: {}".format, plan.untracked(entry)), *entry.hints]


def work_lines(work: dict[str, Any], *, is_brief: bool) -> Iterator[str]:
    """Put the result of a `describe_work` hook into words."""
    for topic, figures in work.items():
        if topic == "warnings":
            yield from (f"WARNING: {warning}" for warning in figures)
        elif isinstance(figures.get("summary"), str):
            yield f"{topic}: {figures['summary']}"
        elif any(isinstance(inner, dict) for inner in figures.values()):
            yield from () if is_brief else (f"  {line}" for line in work_lines(figures, is_brief=False))
        elif figures:
            yield f"{topic}: " + ", ".join(_figure(name, value) for name, value in figures.items())


def _figure(name: str, value: Any) -> str:
    if name == "flops" and isinstance(value, int | float):
        value = format_flops(value)
    elif isinstance(value, int):
        value = f"{value:,}" if name == "steps" else format_count(value)
    elif isinstance(value, float):
        value = f"{value:.3g}"
    return f"{value} {name.replace('_', ' ').replace('flops', 'FLOPs')}"


def _cost(entries: list[Entry], others: list[Placeholder]) -> Iterator[str]:
    if hours := hours_to_pay(entries):
        unknown = sum(
            entry.to_run and entry.node.resources.chips > 0 and "estimate" not in entry.work for entry in entries
        )
        further = [f"{plural(unknown, 'step')} on accelerators with no estimate"] if unknown else []
        further += ["whatever the searches add"] if any(each.state == "todo" for each in others) else []
        yield f"Still to pay: {describe_hours(hours)}" + "".join(f", and {text}" for text in further) + "."
