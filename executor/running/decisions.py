"""Record what the user has decided about steps: to accept them, adopt them, redo them, or branch from them."""

import contextlib
import os
import time
from collections.abc import Iterable, Iterator
from functools import partial

from executor.graph import Node
from executor.planning.drift import vouched_for
from executor.planning.entry import Entry
from executor.planning.plan import Plan
from executor.records.keep_requests import request_keeping
from executor.records.outputs import own_files
from executor.records.results import remember
from executor.records.state import REDUCED, Result, State, new_id, update_state
from executor.running.outcomes import Outcomes
from executor.search import DeferredStep
from executor.step import ExecutorStep
from infra import InputError, machine
from infra.storage import read_each

_COMPLETED = ("recorded", "code", "details", "reads", "orders", "omitted")


def record_acceptances(plan: Plan, entries: Iterable[Entry]) -> None:
    outdated = set(plan.made_by_other_source())
    for entry in entries:
        stored = entry.stored
        if entry.to_run:
            continue
        is_adopted = entry.state == "cached" and (not stored or not stored.result or stored.forced)
        if entry.accept and (entry.drift or is_adopted or entry in outdated or entry in plan.orphaned):
            _store_acceptance(plan, entry)
        elif stored and stored.result and not stored.spec:
            # Marin made this result. Record a spec, so that later changes to the step show as drift.
            with contextlib.suppress(OSError):
                _store_acceptance(plan, entry)


def accept_remade_inputs(plan: Plan, outcomes: Outcomes, drifted: Iterable[Entry]) -> None:
    """Extend --accept to drift from inputs that this run remade, but not to what other runs changed meanwhile."""
    remade = {node.key for node, entry in plan.entries.items() if entry.state == "done"}
    for entry in drifted:
        is_accepted = entry.accept or plan.selection.accept_drifted
        is_accepted = is_accepted and all(change.field in remade for change in plan.drift(entry))
        outcomes.note_acceptance(entry, is_accepted=is_accepted)
        if is_accepted:
            _store_acceptance(plan, entry)


def complete_old_records(plan: Plan) -> None:
    """Record a cached step anew if its spec lacks some of today's fields, so that later changes to those are drift."""

    def complete(entry: Entry, state: State | None) -> State | None:
        from executor.running.observations import files_named_by

        if not state or not entry.stored or state.result != entry.stored.result:
            return None
        now = plan.spec(entry.node)
        for spec, vouched in zip([state.spec, *state.accepted], vouched_for(state), strict=False):
            if spec and spec.omitted is None and not plan.drift_checker.differences(entry.node, vouched, now):
                vars(spec).update({name: getattr(now, name) for name in _COMPLETED})
                spec.observed = files_named_by(
                    entry.node, plan.graph.prefix, state.result.started if state.result else 0
                )
        return state

    def update(path: str) -> None:
        entry = old[path]
        if state := update_state(path, partial(complete, entry)):
            entry.stored = plan.states[path] = state
            remember(plan.graph.prefix, entry.node.key, state)

    old = {
        node.path: entry
        for node, entry in plan.entries.items()
        if entry.state == "cached" and not entry.drift and entry.stored and (specs := vouched_for(entry.stored))
        if all(spec.omitted is None for spec in specs)
    }
    with contextlib.suppress(OSError):  # Cached steps must work on a read-only prefix too.
        read_each(update, old)


def record_forces(entries: Iterable[Entry]) -> None:
    """Mark the results to redo before work starts, so that an interrupted run leaves no dependent looking current."""

    def mark(entry: Entry, state: State | None) -> State | None:
        if not (state and state.result and entry.stored and state.result == entry.stored.result):
            return None
        state.forced, state.only_if_changed = True, bool(entry.redo and entry.redo.only_if_changed)
        return state

    results: dict[str, Entry] = {}
    for entry in entries:
        if entry.to_run and entry.redo and (stored := entry.stored):
            if stored.pinned and (stored.result or stored.checkpoint):
                raise InputError(
                    f"{entry.node.name} is pinned; to redo it, first run: stepstone pin --remove {entry.node.key}"
                )
            if stored.result:
                results.setdefault(entry.node.path, entry)
    read_each(lambda path: update_state(path, partial(mark, results[path])), results)


def withdraw_force(entry: Entry) -> None:
    """Take back the mark on a result whose inputs have come out the same."""

    def unmark(state: State | None) -> State | None:
        if not (state and state.only_if_changed and entry.stored and state.result == entry.stored.result):
            return None
        state.forced = state.only_if_changed = False
        return state

    entry.stored = update_state(entry.node.path, unmark) or entry.stored


def record_keep_requests(plan: Plan, entries: Iterable[Entry]) -> None:
    """Ask to keep the checkpoints that unfinished steps start from.

    This includes steps that this run leaves out, since their parents may be about to pass those checkpoints.
    """
    unfinished = {entry.node: None for entry in entries if entry.state != "cached"}
    requests = [(path, step, node.key) for node in unfinished for path, step in node.hooks.starts_from().items()]
    for step in plan.graph.unplaced:
        if isinstance(step, DeferredStep) and step.starts_from:
            requests += [
                (node.path, step.starts_from, step.name) for node in _trial_nodes(plan, step) if node in unfinished
            ]
    for path, checkpoint, requester in requests:
        # Without write access, this run cannot delete the checkpoint either.
        with contextlib.suppress(PermissionError):
            request_keeping(path, checkpoint, requester)


def _trial_nodes(plan: Plan, step: ExecutorStep) -> Iterator[Node]:
    for trial in plan.graph.searches[step].trials:
        if trial in plan.graph.by_step:
            yield plan.graph.by_step[trial]
        elif trial in plan.graph.searches and not isinstance(trial, DeferredStep):
            yield from _trial_nodes(plan, trial)


def _store_acceptance(plan: Plan, entry: Entry) -> None:
    if state := update_state(entry.node.path, partial(_accepted_state, plan, entry)):
        entry.stored = plan.states[entry.node.path] = state
        if state.result or state.removed:
            remember(plan.graph.prefix, entry.node.key, state)


def _accepted_state(plan: Plan, entry: Entry, state: State | None) -> State | None:
    node, seen, spec = entry.node, entry.stored, plan.spec(entry.node)
    spec = plan.drift_checker.with_observed(node, seen, spec) if seen else spec
    if entry in plan.orphaned:
        if state and state.has_record:
            return None
        state = state or State(node.name, node.digest, key=node.key)
        state.removed = spec
        return state
    if seen and seen.has_record:
        state = state or seen
        if not state.has_record:  # Only the backup record outside the folder was left.
            state.removed, state.removed_id, state.accepted = seen.removed, seen.removed_id, seen.accepted
        if (state.result, state.spec, state.removed) != (seen.result, seen.spec, seen.removed):
            return None  # The step was redone since planning, so this is not the output that the user accepted.
        if state.result and (lost := {change.field for change in entry.drift if change.kind == "damage"}):
            _accept_files_as_they_are(node.path, state.result, lost)
        if state.spec or state.removed:
            state.accepted.append(spec)
        else:
            state.name, state.digest, state.spec, state.updated = node.name, node.digest, spec, time.time()
        state.forced = state.only_if_changed = False
        return state
    if state and (state.holder or state.result):
        return None
    result = Result(new_id(), "success", 0, time.time(), own_files(node.path), {"adopted": f"by {machine.whoami()}"})
    return State(node.name, node.digest, updated=time.time(), spec=spec, result=result, key=node.key)


def _accept_files_as_they_are(path: str, result: Result, lost: set[str]) -> None:
    """Steps that were made from the whole result stay cached. Those made from now on drift if it is repaired."""
    present = {
        name: size for name, size in own_files(path).items() if name in lost and not os.path.islink(f"{path}/{name}")
    }
    result.content = f"{result.content_id}{REDUCED}{new_id()}"
    result.outputs = {name: size for name, size in result.outputs.items() if name not in lost} | present
    result.checksums = {name: each for name, each in result.checksums.items() if name not in lost}
    result.checks_itself = False
