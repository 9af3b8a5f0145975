"""Work out the state of each step in a graph: cached, to do, running and so on."""

import traceback
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from executor.graph import Graph, Node
from executor.identity.equivalence import KEY_LENGTH
from executor.masking import Mask, hidden_variables
from executor.planning.changes import PLANNED, Change, summarise
from executor.planning.drift import DriftChecker, untracked, vouched_for
from executor.planning.selection import Selection
from executor.records import layout
from executor.records.lease import known_dead
from executor.records.results import recall
from executor.records.state import Ending, State, StepSpec, read_outcome, read_state
from executor.records.status import is_running
from executor.search import DeferredStep, Finished, Search, SearchStep
from executor.step import ExecutorStep
from infra import InputError
from infra.storage import read_each, store_for

StepState = Literal["unneeded", "todo", "resume", "running", "cached", "done", "failed", "blocked"]

ASK = "pass --accept to carry on from it, or --force to start again"


@dataclass(eq=False, slots=True)
class Entry:
    node: Node
    stored: State | None
    state: StepState = "unneeded"
    reason: str = ""
    drift: list[Change] = field(default_factory=list)
    hints: list[str] = field(default_factory=list)
    cause: str = ""  # Why there was no output to use, if that is worth knowing after the step has run.
    redo: str = ""  # Why the output found at planning must be redone; empty if it need not be.
    accept: bool = False
    was_stopped: bool = False  # Whether an interrupt or `stepstone stop` has ended it during this run.
    endings: list[Ending] = field(default_factory=list)  # How each of this run's attempts ended.
    compiled: dict[str, Any] = field(default_factory=dict)  # The result of the `compile_work` hook.
    _described: tuple[StepState, dict[str, Any]] | None = None

    @property
    def work(self) -> dict[str, Any]:
        """The result of the `describe_work` hook. It may read the store, so it is cached until the state changes."""
        if not self._described or self._described[0] != self.state:
            self._described = self.state, self.node.hooks.describe_work()
        return self._described[1] | self.compiled

    @property
    def to_run(self) -> bool:
        return self.state in ("todo", "resume", "running")

    @property
    def outcome(self) -> str | None:
        finished = self.stored and self.state in ("cached", "done")
        return self.stored.result.outcome if finished and self.stored and self.stored.result else None


class Plan:
    """The state of every step in a graph. With `as_stored`, searches use stored results even if those are forced."""

    def __init__(self, graph: Graph, selection: Selection, *, as_stored: bool = False) -> None:
        self.graph, self._selection, self._as_stored = graph, selection, as_stored
        self.entries: dict[Node, Entry] = {}
        self.states: dict[str, State | None] = {}
        self.halted: str | None = None  # Why all searches were stopped, if they were.
        self.errors: list[str] = []  # Errors from searches that have not been shown yet.
        self._forced: dict[Node, str] = {}
        self._overridden: set[str] = set()
        self.orphaned: set[Entry] = set()  # Inputs of cached steps that were deleted and left no record.
        store_for(graph.prefix).children(layout.shared_folder(graph.prefix, "runs"))  # Fails for a missing bucket.
        self._add_entries()
        self._advance_searches()
        self._selected = self._find_needed()
        # Forcing a trial hides the steps that follow it, but the flags may still name those steps.
        self.before_force = self
        if selection.force and graph.unplaced and not as_stored:
            self.before_force = Plan(Graph(graph.roots, graph.prefix), selection, as_stored=True)
        if not as_stored:
            selection.run_only.check([step.name for step in (*graph.by_step, *graph.unplaced)])
            self._check_force_and_accept()

    @property
    def has_broken_search(self) -> bool:
        return bool(self.halted) or any(search.failure for search in self.graph.searches.values())

    def grow(self) -> list[Entry]:
        """Resume the searches whose trials have finished. Return the entries that are new or newly needed."""
        if self.halted or not self._ready_searches():
            return []
        decided = {entry for entry in self.entries.values() if entry.state != "unneeded"}
        self.states |= {entry.node.path: entry.stored for entry in decided}
        self._advance_searches()
        self._find_needed()
        return [entry for entry in self.entries.values() if entry.state != "unneeded" and entry not in decided]

    def read(self, path: str) -> State | None:
        return read_outcome(path) if path in self._overridden else read_state(path)

    def spec(self, node: Node) -> StepSpec:
        return self.drift_checker.spec(node, self.states)

    def drift(self, entry: Entry) -> list[Change]:
        return self.drift_checker.drift(entry.node, entry.stored, self.spec(entry.node)) if entry.stored else []

    def untracked(self, entry: Entry) -> list[str]:
        notes = [] if entry.state == "unneeded" else untracked(entry.node)
        if entry in self.orphaned and not entry.accept:
            notes.append(
                "its folder was deleted with the only record of how it was made, so the steps that were made from it "
                "cannot be checked. If they are right, pass --accept with its name."
            )
        return [*map(self.mask, notes)]

    def made_by_other_source(self) -> list[Entry]:
        """List the cached steps that show no drift but were made by another version of Stepstone's source."""
        digest = self.graph.own_source.digest
        return [
            entry
            for entry in self.entries.values()
            if entry.state == "cached" and not entry.drift and entry.stored and entry.stored.spec
            if all(spec.stepstone != digest for spec in (entry.stored.spec, *entry.stored.accepted))
        ]

    def judge_again(self) -> list[Entry]:
        """Check for drift again after a run, which may have remade inputs. Return the entries with new drift."""
        inputs = {other.path for node in self.entries for other in node.inputs}
        self.states |= {path: state for path, state in read_each(self.read, inputs).items() if _has_record(state)}
        changed = []
        for entry in [*(each for each in self.entries.values() if each.outcome), *self._missing_inputs()]:
            # A step that just ran used its non-blocking inputs as they were then, so later changes are not reported.
            watched = [other.key for other in entry.node.watches if entry.state == "done"]
            entry.drift = [change for change in entry.drift if change.new != PLANNED]
            if new := [each for each in self.drift(entry) if each.field not in watched and each not in entry.drift]:
                entry.drift = [each for each in entry.drift if each.field not in {c.field for c in new}] + new
                changed.append(entry)
        return changed

    def note_error(self, error: Exception) -> str:
        """Save an error from a search to be shown later, and return a short description of it."""
        expected = isinstance(error, InputError | OSError)
        self.errors.append(self.mask(f"error: {error}" if expected else "".join(traceback.format_exception(error))))
        return self.mask(str(error) if expected else f"a search raised {error!r}")

    def _check_force_and_accept(self) -> None:
        plans = dict.fromkeys([self, self.before_force])
        later = [step.name for step in self.graph.unplaced if type(step) is not SearchStep]
        self._selection.force.check(
            [node.name for plan in plans for node in plan.entries if node in plan._selected] + later
        )
        self._selection.accept.check([node.name for plan in plans for node in plan.entries] + later)

    def _add_entries(self) -> None:
        """Read the stored state of each node that has no entry yet, and create its entry."""
        nodes, selection = self.graph.nodes[len(self.entries) :], self._selection
        self.mask = Mask(
            {
                name: text
                for node in self.graph.nodes
                if node.step.env_vars
                for name, text in hidden_variables(node.step).items()
            }
        )
        self.drift_checker = self._new_drift_checker()
        self._overridden |= {node.path for node in nodes if node.step.override_output_path is not None}
        self.states |= (found := read_each(self.read, [node.path for node in nodes]))
        emptied = read_each(self._files_were_deleted, [path for path, state in found.items() if state and state.result])
        forced, accepted = ({*map(self.graph.by_step.get, each.steps)} for each in (selection.force, selection.accept))
        for node in nodes:
            self.entries[node] = entry = Entry(
                node, found[node.path], accept=node in accepted or selection.accept(node.name)
            )
            refuse_clash(node, entry.stored)
            if emptied.get(node.path):
                entry.redo = "its files were deleted"
            elif entry.stored and entry.stored.forced and not entry.accept:
                entry.redo = "an earlier --force did not get to it"
            if node in forced or selection.force(node.name):
                self._forced[node] = "forced"
            elif self._forced and (cause := next((other for other in node.keyed_on if other in self._forced), None)):
                self._forced[node] = f"input {cause.name} is forced"
        self._load_deleted_inputs(nodes)

    def _new_drift_checker(self) -> DriftChecker:
        return DriftChecker(self.mask, self.graph.own_source)

    def _load_deleted_inputs(self, nodes: list[Node]) -> None:
        """Load the backup record of each deleted input that a step with a record was made from."""
        while nodes:
            dependents = [node for node in nodes if _has_record(self.states[node.path])]
            gone = {
                each.path: each
                for node in dependents
                for each in node.inputs
                if not _has_record(self.states[each.path])
            }
            copies = read_each(lambda path: recall(self.graph.prefix, gone[path].key), gone)  # noqa: B023 (called at once)
            nodes = [node for node in gone.values() if copies[node.path]]
            for node in nodes:
                copy, entry = copies[node.path], self.entries[node]
                assert copy is not None
                known = {"removed": copy.removed, "removed_id": copy.removed_id, "accepted": copy.accepted}
                entry.stored = self.states[node.path] = replace(entry.stored or copy, **known)  # type: ignore[arg-type]

    def _advance_searches(self) -> None:
        while ready := self._ready_searches():
            for search in ready:
                try:
                    search.resume(self._chosen if isinstance(search.step, DeferredStep) else self._finished)
                except InputError as error:
                    search.failure = self.note_error(InputError(f"step {search.step.name!r}: {error}"))
                except Exception as error:
                    search.failure = self.note_error(error)
            self.graph.grow()
            self._add_entries()

    def _ready_searches(self) -> list[Search]:
        def is_ready(search: Search) -> bool:
            is_known = self.graph.by_step.__contains__ if isinstance(search.step, DeferredStep) else self._is_finished
            return not search.decision and not search.failure and all(map(is_known, search.inputs))

        return [*filter(is_ready, self.graph.searches.values())]

    def _is_finished(self, step: ExecutorStep) -> bool:
        if (node := self.graph.by_step.get(step)) is None:
            return False
        entry = self.entries[node]
        if entry.state != "unneeded":  # Its state has been decided.
            return entry.outcome is not None
        return bool(entry.stored and entry.stored.result) and (
            self._as_stored or not (entry.redo or node in self._forced)
        )

    def _chosen(self, step: ExecutorStep) -> ExecutorStep:
        return self.graph.by_step[step].step

    def _finished(self, step: ExecutorStep) -> Finished:
        entry = self.entries[self.graph.by_step[step]]
        assert entry.stored and entry.stored.result
        return Finished(entry.node.step, entry.node.path, entry.stored.result.outcome)

    def _find_needed(self) -> set[Node]:
        """Decide the state of each entry that is not yet known to be needed. Return the nodes within the selection."""
        self.wanted = self._find_targets()
        needed = set(self.wanted)
        selected = set(self.entries if self._as_stored and not self._selection.run_only else needed)
        for node, entry in reversed(self.entries.items()):
            if node in selected:
                selected.update(node.needs)
            if entry.state == "unneeded":
                if node in self._forced and node in selected:
                    entry.redo = self._forced[node]
                    needed.add(node)
                self._decide_state(entry, node in needed)
                if entry.to_run:
                    needed.update(node.needs)
        self._add_input_drift(selected)
        return selected

    def _add_input_drift(self, selected: set[Node]) -> None:
        """Add the drift that comes from inputs: a deleted input has drifted, or this run will remake an input."""
        missing = self._missing_inputs()
        for entry in missing:
            entry.drift = self.drift(entry)
        self.orphaned = {entry for entry in missing if not _has_record(entry.stored)}
        for entry in (*missing, *(entry for entry in self.entries.values() if entry.state == "cached")):
            if entry.node in selected and entry.stored and (specs := vouched_for(entry.stored)):
                used, listed = specs[-1].inputs, {change.field for change in entry.drift}
                entry.drift += [
                    Change("input", other.key, used[other.key], PLANNED)
                    for other in entry.node.needs
                    if self.entries[other].to_run and other.key in used and other.key not in listed
                ]

    def _missing_inputs(self) -> list[Entry]:
        """List the steps that are neither cached nor to be run, but that a cached step was made from."""
        used, found = set[Node](), []
        for node, entry in reversed(self.entries.items()):
            if entry.state == "unneeded" and node in used:
                found.append(entry)
            elif not entry.outcome:
                continue
            if entry.stored and (spec := entry.stored.spec or entry.stored.removed):
                used.update(other for other in node.needs if other.key in spec.inputs)
        return found

    def _find_targets(self) -> set[Node]:
        """Set `targets`, and `awaited` for the steps with no path yet. Return the targets and the nodes awaited."""
        graph, run_only = self.graph, self._selection.run_only
        steps = [step for step in (*graph.by_step, *graph.unplaced) if run_only(step.name)] if run_only else graph.roots
        self.targets = list(dict.fromkeys(graph.by_step[step] for step in steps if step in graph.by_step))
        self.awaited, needed = set(steps) & graph.unplaced.keys(), set(self.targets)
        for step, inputs in reversed(graph.unplaced.items()):
            for other in inputs if step in self.awaited else ():
                if (node := graph.by_step.get(other)) is None:
                    self.awaited.add(other)
                # A waiting step may turn out to be cached, and then its cleaned-up inputs need not be remade.
                elif step in graph.searches or not ((stored := self.states[node.path]) and stored.removed):
                    needed.add(node)
        return needed

    def _files_were_deleted(self, path: str) -> bool:
        state = self.states[path]
        if not (state and state.result and state.result.outputs):
            return False
        return not _has_output(path)

    def _decide_state(self, entry: Entry, needed: bool) -> None:
        node, stored = entry.node, entry.stored
        if stored and stored.result and not entry.redo:
            entry.state, entry.drift = "cached", self.drift(entry)
            entry.reason = _why_cached(node, stored)
        elif not needed:
            entry.reason = "nothing that has to run needs it"
        elif stored and stored.holder and is_running(stored):
            entry.state, entry.reason = "running", f"held by {stored.holder.who}, pid {stored.holder.pid}"
            entry.drift = self.drift(entry) if stored.spec else []
        elif entry.redo:
            entry.state, entry.reason, entry.cause, entry.drift = "todo", entry.redo, entry.redo, []
        elif stored and stored.spec:
            self._decide_unfinished_state(entry, stored)
        elif node.path in self._overridden and _has_output(node.path):
            entry.state = "cached" if entry.accept else "todo"
            entry.reason = "adopted" if entry.accept else "its folder has files but no record of success"
            entry.hints = [] if entry.accept else ["it will run on top of them; if they are complete, pass --accept"]
        else:
            entry.state, entry.reason, entry.drift = "todo", "", []

    def _decide_unfinished_state(self, entry: Entry, stored: State) -> None:
        drift = self.drift(entry)
        before = f"failed before: {stored.failure}" if stored.failure else "stopped before it finished"
        if stored.holder and not known_dead(stored.holder):
            entry.hints.append(f"its holder, {stored.holder.who}, has sent no heartbeat for too long")
        if stored.checkpoint:
            entry.state, entry.reason = "resume", f"from its checkpoint at step {stored.checkpoint.step:,}"
            entry.drift = drift
            entry.reason += f"; {before}" if stored.failure else ""
            if drift and not entry.accept:
                entry.hints.append(f"it will stop, since that checkpoint was made differently: {ASK}")
        elif drift and not entry.accept and stored.found_files:
            entry.state, entry.reason, entry.drift = "todo", before, drift
            entry.hints.append(f"it will stop, since its folder also holds files that it did not make: {ASK}")
        elif drift and not entry.accept:
            entry.state, entry.reason = "todo", f"{before}; starts clean, since {summarise(drift)}"
        else:
            entry.state, entry.reason = "todo" if stored.failure else "resume", before


def refuse_clash(node: Node, stored: State | None) -> None:
    if stored and stored.digest != node.digest and stored.digest[:KEY_LENGTH] == node.digest[:KEY_LENGTH]:
        raise InputError(
            f"{node.path} holds another step whose hash begins alike ({stored.digest}, not {node.digest}); "
            f"give {node.name!r} another version="
        )


def _has_record(state: State | None) -> bool:
    return bool(state and state.has_record)


def _has_output(path: str) -> bool:
    folders, files = store_for(path).children(path)
    return bool(files) or any(map(layout.is_output, folders))


def _why_cached(node: Node, stored: State) -> str:
    assert stored.result is not None
    if adopted := stored.result.provenance.get("adopted"):
        return f"adopted {adopted}"
    if node.step.override_output_path is None and not node.key.endswith(node.digest[:KEY_LENGTH]):
        return "declared equivalent"
    return "finished earlier"
