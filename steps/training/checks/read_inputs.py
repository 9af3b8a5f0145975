"""Tell whether a stored run's inputs are still what it read, so that its batches or its steps can be had again."""

import re
from collections.abc import Collection, Iterator

from executor.identity.equivalence import KEY_LENGTH
from executor.identity.syntax import same_code
from executor.records.layout import path_of
from executor.records.state import State, is_as_read, read_state


def prefix_of(folder: str, state: State) -> str | None:
    """Return None if an overridden path does not show it: one outside the prefix, or of format 1, which has no key."""
    key = re.escape(state.key) if state.key else re.escape(state.name) + "-" + "[0-9a-f]" * KEY_LENGTH
    return found[1] if (found := re.fullmatch(f"(.*)/{key}", folder)) else None


def changed_inputs(run: str, paths: Collection[str]) -> Iterator[tuple[str, bool]]:
    """Among the inputs that have these paths, yield each that is not as the run read it, and whether it is gone."""
    if not (state := read_state(run)) or not (spec := state.spec or state.removed):
        return
    prefix = prefix_of(run, state)
    for key, used in spec.inputs.items():
        if folder := _folder_among(paths, key, prefix):
            now = read_state(folder)
            if not now or not now.result:
                yield folder, True
            elif used != now.checkpoints_id and not is_as_read(used, now.result.content_id):
                yield folder, False


def _folder_among(paths: Collection[str], key: str, prefix: str | None) -> str | None:
    """Return a step's folder if one of the paths lies in it. If the prefix is not known, that path shows it."""
    for path in paths:
        folder = path_of(prefix or f"{path}/".rpartition(f"/{key}/")[0], key)
        if f"{path}/".startswith(f"{folder}/"):
            return folder
    return None


def accepted_edits(run: str) -> list[str]:
    """Name the code and the globals for which a user has accepted other values than a run was trained with."""
    if not (state := read_state(run)) or not (spec := state.spec) or not state.accepted:
        return []
    then, now = (each.code | (each.reads or {}) for each in (spec, state.accepted[-1]))
    return sorted(name for name in then.keys() & now.keys() if not same_code(then[name], now[name]))
