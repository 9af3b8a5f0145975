"""Tell whether a stored run's inputs are still what it read, so that its batches or its steps can be had again."""

from collections.abc import Collection, Iterator

from executor.identity.syntax import same_code
from executor.records.layout import path_of
from executor.records.state import State, is_as_read, read_state


def prefix_of(folder: str, state: State) -> str:
    """A state of format 1 has no key."""
    return folder.removesuffix(f"/{state.key}" if state.key else folder[folder.rfind(f"/{state.name}-") :])


def changed_inputs(run: str, paths: Collection[str]) -> Iterator[tuple[str, bool]]:
    """Among the inputs that have these paths, yield each that is not as the run read it, and whether it is gone."""
    if not (state := read_state(run)) or not (spec := state.spec or state.removed):
        return
    for key, used in spec.inputs.items():
        folder = path_of(prefix_of(run, state), key)
        if any(f"{path}/".startswith(f"{folder}/") for path in paths):
            now = read_state(folder)
            if not now or not now.result:
                yield folder, True
            elif used != now.checkpoints_id and not is_as_read(used, now.result.content_id):
                yield folder, False


def accepted_edits(run: str) -> list[str]:
    """Name the code and the globals for which a user has accepted other values than a run was trained with."""
    if not (state := read_state(run)) or not (spec := state.spec) or not state.accepted:
        return []
    then, now = (each.code | (each.reads or {}) for each in (spec, state.accepted[-1]))
    return sorted(name for name in then.keys() & now.keys() if not same_code(then[name], now[name]))
