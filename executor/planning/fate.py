"""Decide what becomes of the files in a step's folder. A plan says so, and a run does it."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from executor.planning.changes import Change
from executor.records.state import State

Fate = Literal[
    "keep",  # The result stands, and the step does not run.
    "reopen",  # A redo leaves the files in place, and carries on from them.
    "redo",  # The files are set aside, since a redo was asked for.
    "resume",  # The step carries on from what an earlier attempt has left.
    "refuse",  # What an earlier attempt has left was made differently, and only the user may decide about it.
    "start clean",  # The files are set aside, since they were made differently or nothing says how.
    "run on top",  # The user chose the folder, so the files that it already has stay there.
    "start",  # There are no files.
]

_ASK = "pass --accept to carry on from it as it is, or --force to redo it"


class Redo(NamedTuple):
    """A request to make a step's output again."""

    reason: str
    only_if_changed: bool = False  # It is dropped if the step shows no drift once its inputs are finished.


def fate_of(
    state: State | None,
    drift: Sequence[Change],
    *,
    redo: Redo | None = None,
    is_accepted: bool = False,
    can_carry_on: bool = False,
    has_unrecorded_files: bool = False,
    is_overridden: bool = False,
) -> Fate:
    """Say whether a step is kept, resumed, refused or started clean. This reads and changes nothing.

    Unless the user asks for it, two specs are never mixed, and no checkpoint or foreign file is cleared.
    """
    is_finished = bool(state and state.result)
    if redo and can_carry_on:
        return "reopen"
    if redo and (not redo.only_if_changed or is_finished or (state and state.spec and drift)):
        return "redo"
    if is_finished:
        return "keep"
    if state and state.spec:
        if not drift or is_accepted:
            return "resume"
        return "refuse" if state.checkpoint or state.found_files else "start clean"
    if has_unrecorded_files:
        return "run on top" if is_overridden else "start clean"
    return "start"


def why_refused(state: State) -> str:
    if state.checkpoint:
        return f"its checkpoint at step {state.checkpoint.step:,} was made differently; {_ASK}"
    return f"it was begun differently, among files that it did not make; {_ASK}"
