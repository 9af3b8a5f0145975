"""Look at a step's inputs once more, just before it starts. Planning may have been days ago."""

import time
from collections.abc import Mapping

from executor.graph import Node
from executor.planning.entry import Entry
from executor.records.state import State
from executor.running.decisions import record_acceptances
from executor.running.driver import Driver
from infra.storage import read_each

_JUST_MADE_SECONDS = 1  # An input that this run has made so lately is not looked at again.


def unsound_input(driver: Driver, node: Node, states: Mapping[str, State | None]) -> Entry | None:
    """Return an input that must not be built on. `states` are those of the inputs, which are all finished."""
    for entry in (driver.plan.entries[other] for other in node.inputs if other in node.needs):
        if entry.outcome and (state := states[entry.node.path]):
            _judge_again(driver, entry, state)
        if entry.stale_source or entry.state == "blocked":
            return entry
    return None


def _judge_again(driver: Driver, entry: Entry, state: State) -> None:
    """Somebody else may have redone the step in another way, or it may have lost a file."""
    assert state.result and entry.stored and entry.stored.result
    plan, outcomes = driver.plan, driver.outcomes
    if entry.stored.result.id != state.result.id:
        entry.stored = state
        outcomes.note_other_output(entry, [])
        outcomes.note_drift(entry, plan.judge(entry, read_each(plan.read, [other.path for other in entry.node.inputs])))
    is_just_made = entry.state == "done" and time.time() - state.result.finished < _JUST_MADE_SECONDS
    if not entry.drift and not is_just_made and (damage := plan.damage(entry)):
        outcomes.note_drift(entry, damage)
        if entry.accept:
            record_acceptances(plan, [entry])
