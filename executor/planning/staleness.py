"""Follow drift through a plan. Nothing that depends on a drifted step is run or served."""

from collections.abc import Iterable, Mapping

from executor.graph import Node
from executor.planning.entry import Entry, Verdict


def drop_drift_from_coming_inputs(entries: Mapping[Node, Entry], entry: Entry) -> None:
    """An input that is about to be made again may come out as the step has read it. Until then that is no drift."""
    if entry.drift and (coming := {other.key for other in entry.node.needs if entries[other].to_run}):
        entry.planned.drift = [change for change in entry.drift if change.kind != "input" or change.field not in coming]


def hold_back(entries: Mapping[Node, Entry], entry: Entry, verdict: Verdict) -> None:
    """Block a step that depends on a drifted one, or have it await its inputs. Call this for its inputs first.

    `verdict` is the entry's latest one, which this changes.
    """
    if not entry.is_selected:
        return
    to_run = entry.to_run
    for other in map(entries.__getitem__, entry.node.inputs):
        if source := other.stale_source:
            # A step that was made before its input was damaged is as good as it was.
            is_spared = not to_run and not other.stale_input and all(each.kind == "damage" for each in other.drift)
            if not is_spared:
                verdict.block(source)
                return
        if not to_run and (other.to_run or other.awaits_inputs) and other.node in entry.node.needs:
            verdict.awaits_inputs = bool(entry.stored and entry.stored.has_record)


def undecided_drift(entries: Iterable[Entry]) -> list[Entry]:
    """List the drifted steps that were asked for, or that something which was asked for depends on."""
    selected = [entry for entry in entries if entry.is_selected]
    found = (each for entry in selected for each in (entry.stale_input, entry) if each and each.has_drifted)
    return list(dict.fromkeys(found))
