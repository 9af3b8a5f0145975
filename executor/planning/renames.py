"""Recognise a step that was only renamed, among the steps that the latest runs on the prefix had."""

import itertools

from executor.identity.equivalence import KEY_LENGTH
from executor.identity.texts import decode, input_text
from executor.identity.values import digest_of
from executor.planning.entry import Entry
from executor.planning.plan import Plan
from executor.records.layout import path_of
from executor.records.runs import read_runs
from executor.records.state import read_state
from infra import InputError
from infra.fields import IDENTITY

# A name is tried by hashing the step under it, so these limits keep a plan quick.
_MOST_STEPS = 50
_MOST_NAMES = 100


def explain_renames(plan: Plan, entries: list[Entry]) -> None:
    """Look for an earlier name of each entry. `entries` have no output, and each comes after its inputs."""
    present = {node.key for node in plan.entries}
    runs = reversed(read_runs(plan.graph.prefix, damaged=[])) if entries else ()
    recorded = (step["key"] for run in runs for step in run["steps"] if "work" in step)
    keys = dict.fromkeys(key for key in recorded if key not in present)
    names = list(dict.fromkeys(key[: -KEY_LENGTH - 1] for key in keys))[:_MOST_NAMES]
    former: dict[str, str] = {}  # By its present key, the key that a step will have once the lines are pasted.
    candidates = (
        entry
        for entry in entries
        if all(each.key in former or not plan.entries[each].to_run for each in entry.node.keyed_on)
    )
    for entry in itertools.islice(candidates, _MOST_STEPS if keys else 0):
        node = entry.node
        identity = _with_former_keys(node.values.by_kind[IDENTITY], former)
        for name in dict.fromkeys([node.name, *names]) if entry.reason == "never run" else [node.name]:
            old = digest_of(name, node.step.version, identity)[:KEY_LENGTH]
            if (key := f"{name}-{old}") in keys and _is_same_work(plan, entry, path_of(plan.graph.prefix, key)):
                former[node.key] = key
                if name != node.name:
                    new = digest_of(node.name, node.step.version, identity)[:KEY_LENGTH]
                    line = f'declare_equivalent({node.name!r}, old_name={name!r}, old="{old}", new="{new}")'
                    entry.planned.reason = f"it is {name} under a new name"
                    entry.planned.hints = [f"keep that step's output with: {line}"]
                break


def _with_former_keys(identity: dict[str, str], former: dict[str, str]) -> dict[str, str]:
    changed = {}
    for field, text in identity.items() if former else ():
        kind, path = decode(text)
        if kind == "input" and (key := next((key for key in former if f"{path}/".startswith(f"{key}/")), None)):
            changed[field] = input_text(former[key] + path.removeprefix(key))
    return identity | changed


def _is_same_work(plan: Plan, entry: Entry, path: str) -> bool:
    try:
        state = read_state(path)
    except InputError:
        return False
    if not (state and state.spec and (state.result or state.checkpoint)):
        return False
    drift = plan.drift_checker.drift(entry.node, state, plan.spec(entry.node))
    return all(change.kind == "input" or change.moves_input for change in drift)
