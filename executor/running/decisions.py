"""Record what the user has decided about steps: to accept them, adopt them, redo them, or branch from them."""

import contextlib
import time
from collections.abc import Iterable, Iterator
from functools import partial

from executor.graph import Node
from executor.planning.plan import Entry, Plan
from executor.records.clearing import own_files
from executor.records.holds import hold
from executor.records.state import Result, State, new_id, update_state
from executor.search import DeferredStep
from executor.step import ExecutorStep, ask
from infra import InputError, machine
from infra.storage import read_each, store_for


def record_acceptances(plan: Plan, entries: Iterable[Entry]) -> None:
    for entry in entries:
        stored = entry.stored
        if entry.to_run:
            continue
        if entry.accept and (
            entry.drift or (entry.state == "cached" and (not stored or not stored.result or stored.forced))
        ):
            _record(plan, entry)
        elif stored and stored.result and not stored.recipe:  # Marin's. From now on, a change to its step is drift.
            with contextlib.suppress(OSError):
                _record(plan, entry)


def record_forces(entries: Iterable[Entry]) -> None:
    """Before any work, so that a run which is cut short leaves no dependent looking current."""

    def mark(result_id: str, state: State | None) -> State | None:
        if not (state and state.result and state.result.id == result_id):
            return None
        state.forced = True
        return state

    results = {}
    for entry in entries:
        if entry.to_run and entry.redo and (stored := entry.stored):
            if stored.pinned and (stored.result or stored.checkpoint):
                raise InputError(
                    f"{entry.node.name} is pinned; to redo it, first run: stepstone pin --remove {entry.node.key}"
                )
            if stored.result:
                results[entry.node.path] = stored.result.id
    read_each(lambda path: update_state(path, partial(mark, results[path])), results)


def record_holds(plan: Plan, entries: Iterable[Entry]) -> None:
    """Also for a step that this run leaves out: its parent may be about to pass the checkpoint that it will need."""
    unfinished = {entry.node: None for entry in entries if entry.state != "cached"}
    holds = [
        (path, step, node.key) for node in unfinished for path, step in (ask(node.config, "starts_from") or {}).items()
    ]
    for step in plan.graph.unplaced:
        if isinstance(step, DeferredStep) and step.starts_from:
            holds += [(node.path, step.starts_from, step.name) for node in _tried(plan, step) if node in unfinished]
    for path, checkpoint, holder in holds:
        with contextlib.suppress(PermissionError):  # Then we cannot prune it either.
            hold(path, checkpoint, holder)


def _tried(plan: Plan, step: ExecutorStep) -> Iterator[Node]:
    for trial in plan.graph.searches[step].trials:
        if trial in plan.graph.by_step:
            yield plan.graph.by_step[trial]
        elif trial in plan.graph.searches and not isinstance(trial, DeferredStep):
            yield from _tried(plan, trial)


def _record(plan: Plan, entry: Entry) -> None:
    entry.stored = update_state(entry.node.path, partial(_accept, plan, entry)) or entry.stored
    plan.states[entry.node.path] = entry.stored


def _accept(plan: Plan, entry: Entry, state: State | None) -> State | None:
    node, seen, recipe = entry.node, entry.stored, plan.recipe(entry.node)
    if seen and (seen.result or seen.removed):
        state = state or seen
        if (state.result, state.removed) != (seen.result, seen.removed):
            return None  # Redone since planning, so this is not what the user looked at.
        if state.recipe or state.removed:
            state.accepted.append(recipe)
        else:
            state.name, state.digest, state.recipe, state.updated = node.name, node.digest, recipe, time.time()
        state.forced = False
        return state
    if state and (state.holder or state.result):
        return None
    outputs = own_files(store_for(node.path).sizes(node.path))
    result = Result(new_id(), "success", 0, time.time(), outputs, {"adopted": f"by {machine.whoami()}"})
    return State(node.name, node.digest, updated=time.time(), recipe=recipe, result=result)
