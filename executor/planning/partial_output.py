"""Decide what becomes of the files that an earlier attempt has left. A plan says so, and a run does it."""

from typing import Literal

from executor.planning.changes import Change
from executor.records.state import State

Fate = Literal["resume", "refuse", "start clean"]

_ASK = "pass --accept to carry on from it as it is, or --force to redo it"


def fate_of(state: State, drift: list[Change], *, is_accepted: bool) -> Fate:
    """Unless the user asks for it, two specs are never mixed, and no checkpoint or foreign file is cleared."""
    if not drift or is_accepted:
        return "resume"
    return "refuse" if state.checkpoint or state.found_files else "start clean"


def why_refused(state: State) -> str:
    if state.checkpoint:
        return f"its checkpoint at step {state.checkpoint.step:,} was made differently; {_ASK}"
    return f"it was begun differently, among files that it did not make; {_ASK}"
