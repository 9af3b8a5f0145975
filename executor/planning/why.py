"""Say why a step has no output yet, by comparing it with the nearest earlier run of its name."""

import re
from collections import defaultdict
from collections.abc import Iterable

from executor.graph import Node
from executor.identity.equivalence import KEY_LENGTH
from executor.identity.texts import decode
from executor.identity.values import ROOT
from executor.planning.changes import Change, identity_changes, summarise, without_detail
from executor.planning.entry import Entry
from executor.planning.plan import Plan
from executor.planning.renames import explain_renames
from executor.records.state import State, read_state
from infra import InputError
from infra.storage import read_each, store_for
from infra.units import plural

# These limits keep planning time linear, however many steps have a new path or share a name.
_MOST_COUNTED = 50
_MOST_CANDIDATES = 200


def explain(plan: Plan, entries: Iterable[Entry], *, find_renames: bool = False) -> None:
    fresh = [entry for entry in entries if entry.state == "todo" and not entry.reason]
    earlier = _earlier_runs(plan, [entry.node for entry in fresh if entry.node.step.override_output_path is None])
    causes = []
    for entry in fresh:
        candidates = earlier.get(_stem(entry.node.path))
        if not candidates:
            entry.planned.reason = "never run" if entry.stored is None else "its output was cleared"
        elif _explain_by_nearest_run(plan, entry, candidates):
            causes.append(entry)
    _count_affected_steps(plan, causes[:_MOST_COUNTED])
    if find_renames:
        explain_renames(plan, [entry for entry in fresh if entry.node.step.override_output_path is None])


def _explain_by_nearest_run(plan: Plan, entry: Entry, candidates: dict[str, State]) -> bool:
    """Fill in the reason, and say whether the cause lies in this step rather than in one of its inputs."""
    now = plan.spec(entry.node)
    found = {path: identity_changes(state.spec, now) for path, state in candidates.items() if state.spec}
    path = min(found, key=lambda path: (len(found[path]), not candidates[path].result, -candidates[path].updated))
    changes = sorted(without_detail(found[path]), key=lambda change: change.moves_input)
    planned = entry.planned
    planned.reason = planned.cause = summarise(changes) or "a secret or an equivalence that it was keyed on changed"
    waiting = {other.key for other in entry.node.keyed_on if not ((state := plan.states[other.path]) and state.result)}
    if changes and all(change.moves_input and _points_into(change, waiting) for change in changes):
        return False
    planned.hints = planned.hints + _hints(entry.node, changes)
    if (advice := entry.node.hooks.advise({change.field for change in changes}, path)) is not None:
        planned.hints = [*planned.hints, *advice]
        return True
    old, new = path[-KEY_LENGTH:], entry.node.digest[:KEY_LENGTH]
    if entry.node.key.endswith(new) and (candidates[path].result or candidates[path].checkpoint):
        line = f'declare_equivalent({entry.node.name!r}, old="{old}", new="{new}")'
        planned.hints = [*planned.hints, f"if that leaves the result as it was, keep the earlier output with: {line}"]
    return True


def _points_into(change: Change, keys: set[str]) -> bool:
    """Whether the input that a field now names is in the folder of one of these steps."""
    return any(f"{decode(change.new).value}/".startswith(f"{key}/") for key in keys)


def _hints(node: Node, changes: list[Change]) -> list[str]:
    hints = []
    for change in changes:
        if change.old is None and change.field not in (ROOT, *node.values.grown) and change.field[-1] not in "]}":
            default = change.new if decode(change.new).kind in ("string", "scalar") else "..."
            name = change.field.rpartition(".")[2]
            hints.append(f"if {name} is a new field that keeps the old behaviour, declare it as added_field({default})")
    return hints[:3]


def _earlier_runs(plan: Plan, nodes: list[Node]) -> dict[str, dict[str, State]]:
    """Return earlier runs as `{path without hash: {path: state}}`. Steps of the current graph do not count."""
    stems = {_stem(node.path) for node in nodes}
    paths: dict[str, list[str]] = defaultdict(list)
    listings = read_each(lambda url: store_for(url).children(url).folders, {stem.rpartition("/")[0] for stem in stems})
    for folder, names in listings.items():
        for path in (f"{folder}/{name}" for name in names):
            if _stem(path) in stems and path not in plan.states and len(paths[_stem(path)]) < _MOST_CANDIDATES:
                paths[_stem(path)].append(path)
    earlier: dict[str, dict[str, State]] = defaultdict(dict)
    for path, state in read_each(_read_if_readable, [path for group in paths.values() for path in group]).items():
        if state and state.spec and re.search(f"-[0-9a-f]{{{KEY_LENGTH}}}$", path):
            earlier[_stem(path)][path] = state
    return earlier


def _read_if_readable(path: str) -> State | None:
    try:
        return read_state(path)
    except InputError:  # Somebody else's newer or damaged record does not concern this plan.
        return None


def _count_affected_steps(plan: Plan, causes: list[Entry]) -> None:
    """Add to each cause's reason how many steps must run because of it.

    This takes one pass, in which each step collects one bit for every cause upstream of it.
    """
    own = {entry.node: 1 << bit for bit, entry in enumerate(causes)}
    passed_on: dict[Node, int] = {}
    tally: dict[int, int] = defaultdict(int)
    for node, entry in plan.entries.items() if causes else ():
        upstream = 0
        for other in node.keyed_on:
            upstream |= passed_on[other]
        passed_on[node] = upstream | own.get(node, 0)
        if entry.to_run:
            tally[upstream] += 1
    for entry in causes:
        if count := sum(steps for bits, steps in tally.items() if bits & own[entry.node]):
            entry.planned.reason += f" ({plural(count, 'more step')} {'follows' if count == 1 else 'follow'} from this)"


def _stem(path: str) -> str:
    return path[: -KEY_LENGTH - 1]
