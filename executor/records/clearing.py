"""Empty a step's folder, by setting its files aside or by deleting them, in a way that survives a crash."""

import os
import posixpath
import time
from collections.abc import Iterable

from executor.identity.observed import PACKAGE
from executor.records import layout
from executor.records.content import former_of
from executor.records.lease import Lease
from executor.records.outputs import own_files
from executor.records.state import Clearing, State, StepSpec, new_id
from infra.storage import read_each, store_for
from infra.storage.schemes import is_remote


def begin_clearing(state: State, reason: str, *, keep: bool = True) -> None:
    """Mark a state for clearing. Once it is written, the step is no longer cached, though its files are still there."""
    aside = f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{new_id()[:8]}" if keep else None
    stored = layout.stored_fields(state)
    former = {name: stored[name] for name in ("recipe", "accepted", "checkpoint", "result", "found_files") if keep}
    state.clearing = state.clearing or Clearing(aside, reason, former)
    state.former, state.only_if_changed = former_of(state.result, state.spec) if state.result else state.former, False
    if state.result and not keep:
        state.removed, state.removed_id = state.spec, state.result.content_id
    elif keep or state.spec:
        state.removed, state.removed_id, state.accepted, state.checkpoints_id = None, None, [], None
    state.spec, state.checkpoint, state.result, state.forced, state.found_files = None, None, None, False, False


def reopen(state: State, spec: StepSpec, fields: Iterable[str]) -> None:
    """Let a step carry on from its last commit with a new `spec`, even if it has finished. Its files stay in place."""
    if state.result:
        state.former, state.checkpoints_id = (
            former_of(state.result, state.spec),
            state.checkpoints_id or state.result.content_id,
        )
    spec.observed = state.spec.observed if state.spec and not state.accepted else state.accepted[-1].observed
    if state.result and state.endings:
        state.endings[-1].is_reopened = True
    if state.result:  # What is left to do does not mix with the work of other packages.
        spec.observed = {key: text for key, text in spec.observed.items() if not key.startswith(PACKAGE)}
    state.carried_over |= dict.fromkeys(fields, state.checkpoint.step if state.checkpoint else 0)
    state.spec, state.accepted, state.result, state.forced, state.only_if_changed = spec, [], None, False, False


def aside_folder(prefix: str, path: str) -> str:
    """Return the folder for a step's set-aside files.

    It is on the same disk or bucket as the step, and outside every step, so that no later glob finds old files.
    """
    parent = posixpath.dirname(path)
    is_with_prefix = path.startswith(f"{prefix}/") and (
        is_remote(path) or os.stat(parent).st_dev == os.stat(prefix).st_dev
    )
    return layout.shared_folder(prefix if is_with_prefix else parent, "aside")


def finish_clearing(prefix: str, lease: Lease) -> str | None:
    """Set aside or delete the files of a step that is marked for clearing. Return where they went, if kept."""
    clearing, path, store = lease.state.clearing, lease.path, store_for(lease.path)
    assert clearing is not None
    files = own_files(path)
    target = f"{aside_folder(prefix, path)}/{clearing.aside}" if clearing.aside and files else None
    if target:
        about = {"name": lease.state.name, "folder": path.rpartition("/")[2], "reason": clearing.reason}
        store.write(f"{target}/about", layout.encode({**about, "time": time.time(), **clearing.former}))

    def remove(url: str) -> None:
        lease.check()
        if target:
            store.move(url, f"{target}/files{url.removeprefix(path)}")
        else:
            store.delete(url)

    read_each(remove, [f"{path}/{name}" for name in files])
    store.prune(path)

    def finish(state: State) -> None:
        state.clearing = None
        if state.former and target and clearing.former.get("result"):
            state.former.aside = f"{target}/files"

    lease.update(finish)
    return target and f"{target}/files"
