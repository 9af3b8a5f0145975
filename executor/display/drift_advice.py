"""Tell the user what has drifted, what a redo would cost, and how to go on. On a terminal, ask."""

import os
import select
import shlex
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

from executor.display.summary import describe_hours
from executor.planning.changes import summarise
from executor.planning.costs import Hours
from executor.planning.entry import Entry
from executor.planning.plan import Plan
from executor.planning.staleness import undecided_drift
from executor.records.status import attempts_at, seconds_spent
from executor.secrets import without_secrets_in_flags
from infra.table import printable
from infra.units import plural

_MOST_LISTED = 10
_DRY_RUN = ("--dry-run", "--dry_run")
_PATIENCE_SECONDS = 60  # Nobody may be watching the terminal, and independent steps should not wait for long.


class Remedies(NamedTuple):
    force: str
    accept: str
    one_by_one: str

    @classmethod
    def for_command(cls, arguments: Sequence[str]) -> "Remedies":
        """`arguments` are those that the experiment was given. A dry run's remedies are those of a real one."""
        is_dry = any(each.partition("=")[0] in _DRY_RUN for each in arguments)
        with_value = _DRY_RUN if is_dry else (*_DRY_RUN, "--force")  # A real run has carried out its --force.
        kept, skips_value = [], False
        for each in arguments:
            flag, is_joined, _ = each.partition("=")
            is_dropped = flag in (*with_value, "--force-drifted", "--accept-drifted", "--compile", "--json")
            if not is_dropped and not (skips_value and not each.startswith("-")):
                kept.append(each)
            skips_value = flag in with_value and not is_joined
        count = len(sys.orig_argv) - len(arguments)
        is_from_shell = count > 1 and sys.orig_argv[count:] == list(arguments)
        start = [_python(), *sys.orig_argv[1:count]] if is_from_shell else []
        command = shlex.join([*start, *without_secrets_in_flags(kept)])
        return cls(
            f"{command} --force-drifted".strip(),
            f"{command} --accept-drifted".strip(),
            "--force REGEX and --accept REGEX",
        )

    @classmethod
    def for_call(cls) -> "Remedies":
        return cls("run_steps(..., force_drifted=True)", "run_steps(..., accept_drifted=True)", "force= and accept=")


def drift_advice(plan: Plan, remedies: Remedies) -> str:
    """Return the whole message, or nothing if no drift stands in the way."""
    if not (drifted := undecided_drift(plan.entries.values())):
        return ""
    held = [entry for entry in plan.entries.values() if entry.stale_input and entry.state != "unneeded"]
    also = " Nor will the steps that depend on such a step." if held else ""
    lines = [f"Drift: {plural(len(drifted), 'step')} would now be made differently, and will not be used.{also}"]
    lines += [f"  {entry.node.name}: {summarise(entry.drift)}" for entry in drifted[:_MOST_LISTED]]
    lines += [f"  and {len(drifted) - _MOST_LISTED:,} more"] if len(drifted) > _MOST_LISTED else []
    lines += _describe_cost(plan, drifted, [entry for entry in held if not entry.has_drifted])
    lines += [f"To redo:  {remedies.force}", f"To keep:  {remedies.accept}"]
    lines += [f"{remedies.one_by_one} decide for single steps."]
    kinds = {change.kind for entry in drifted for change in entry.drift}
    if kinds & {"file", "variable", "order"}:
        lines += [
            "If a file, a variable or a global has no bearing on a step's result, list it in the step's unversioned=."
        ]
    if "order" in kinds:
        lines += ["A dict that is made from a set has another order in each process; make it from sorted(...)."]
    return "\n".join(map(printable, lines))


def ask_about_drift() -> Literal["force", "accept"] | None:
    """Ask, if this process has a terminal to itself. Without an answer, nothing is redone or accepted."""
    try:
        if not (sys.stdin.isatty() and sys.stdout.isatty() and os.tcgetpgrp(sys.stdin.fileno()) == os.getpgrp()):
            return None
    except (OSError, ValueError, AttributeError):  # It has no standard input, or no controlling terminal.
        return None
    print("Type redo or keep, or press Enter to run only the other steps: ", end="", flush=True)
    answer = sys.stdin.readline().strip().lower() if select.select([sys.stdin], [], [], _PATIENCE_SECONDS)[0] else ""
    print()
    return "force" if answer in ("r", "redo") else "accept" if answer in ("k", "keep", "accept") else None


def _describe_cost(plan: Plan, drifted: list[Entry], held: list[Entry]) -> Iterator[str]:
    can_carry_on = plan.drift_checker.can_carry_on
    in_place = {entry.node.path for entry in drifted if can_carry_on(entry.node, entry.stored, entry.drift)}
    anew = [entry for entry in drifted if entry.node.path not in in_place]
    if hours := _hours_spent(anew):
        yield f"A redo would cost {describe_hours(hours)}, to judge by the last time."
    elif anew:
        yield "A redo would cost as much as the last time, of which no record is left."
    for entry in anew:
        if entry.stored and can_carry_on(entry.node, replace(entry.stored, accepted=[]), entry.drift):
            yield f"{entry.node.name} would start from nothing, since a change to it was accepted earlier."
    if in_place:
        yield (
            f"A redo would cost little for {plural(len(in_place), 'step')}, whose checkpoints are kept. "
            "A run is only scored again, and loses its earlier scores on text that has changed."
        )
    if hours := _hours_spent([entry for entry in held if in_place.isdisjoint(entry.node.hooks.reads_checkpoints_of())]):
        yield f"If the files come out differently, the steps made from them are redone too: {describe_hours(hours)}."
    if plan.graph.unplaced:
        yield "The steps that a search chooses afterwards may add to that."


def _hours_spent(entries: list[Entry]) -> Hours:
    hours: Hours = defaultdict(float)
    for entry in entries:
        if entry.stored and (seconds := seconds_spent(entry.stored, attempts_at(entry.node.path, entry.stored))):
            hours[entry.node.resources.device_kind] += seconds * max(entry.node.resources.chips, 1) / 3600
    return dict(hours)


def _python() -> str:
    """Return the interpreter by its bare name, if the shell would find this one under that name."""
    import shutil

    name = os.path.basename(sys.executable)
    return name if shutil.which(name) == sys.executable else sys.executable
