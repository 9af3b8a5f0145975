"""Find the drift that a prefix shows without any experiment's source: replaced inputs, and what the last run found."""

import graphlib
from collections.abc import Mapping

from executor.planning.changes import UNDER_WAY, Change
from executor.planning.drift import vouched_for
from executor.records.results import recall
from executor.records.runs import read_runs
from executor.records.state import State, is_as_read
from executor.upkeep.inventory import Inventory
from infra.storage import read_each


def stored_drift(inventory: Inventory) -> dict[str, list[str]]:
    """Say, by each step's key, why its output is out of date. A step that was made from such a step is so too."""
    states = {step.key: step.state for step in inventory.steps}
    while gone := {key for state in states.values() for key in _inputs_of(state)} - states.keys():
        backups = read_each(lambda key: recall(inventory.prefix, key), gone)
        states |= {key: backup or State("", "") for key, backup in backups.items()}
    latest = {
        step["key"]: (run["time"], step) for run in read_runs(inventory.prefix, damaged=[]) for step in run["steps"]
    }
    found, outdated = dict[str, list[str]](), set[str]()
    for key in _inputs_first(states):
        recorded_at, recorded = latest.get(key, (0, {}))
        recorded = recorded if recorded_at >= states[key].updated else {}
        replaced = _replaced(states[key], states)
        inherited = [f"input {other} has drifted" for other in _inputs_of(states[key]) if other in outdated]
        if reasons := list(dict.fromkeys([*recorded.get("drift", []), *replaced])) or inherited:
            found[key] = reasons
            outdated.update([key] if replaced or inherited or not recorded.get("is_only_damaged") else [])
    return found


def _inputs_of(state: State) -> Mapping[str, str]:
    return specs[-1].inputs if (specs := vouched_for(state)) else {}


def _inputs_first(states: dict[str, State]) -> list[str]:
    try:
        return list(
            graphlib.TopologicalSorter({key: _inputs_of(state) for key, state in states.items()}).static_order()
        )
    except graphlib.CycleError:  # Steps with fixed paths may each have been made from the other.
        return list(states)


def _replaced(state: State, states: dict[str, State]) -> list[str]:
    """A step whose non-blocking input has advanced has had nothing replaced."""
    by_spec = [
        [
            str(Change("input", key, used, "" if states[key].result or states[key].removed else UNDER_WAY))
            for key, used in spec.inputs.items()
            if key in states and not used.startswith(("checkpoint", "nothing")) and _is_replaced(states[key], used)
        ]
        for spec in vouched_for(state)
    ]
    return by_spec[-1] if by_spec and all(by_spec) else []


def _is_replaced(state: State, used: str) -> bool:
    present = state.result.content_id if state.result else state.removed_id
    return used != state.checkpoints_id and not is_as_read(used, present or "") and bool(present or state.spec)
