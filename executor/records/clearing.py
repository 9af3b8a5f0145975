"""Empty a step's folder, by setting its files aside or by deleting them, in a way that survives a crash."""

import os
import posixpath
import time

from executor.records import layout
from executor.records.lease import Lease
from executor.records.outputs import own_files
from executor.records.state import Clearing, State, new_id
from infra.storage import read_each, store_for
from infra.storage.schemes import is_remote


def begin_clearing(state: State, reason: str, *, keep: bool = True) -> None:
    """Mark a state for clearing. Once it is written, the step is no longer cached, though its files are still there."""
    aside = f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{new_id()[:8]}" if keep else None
    stored = layout.stored_fields(state)
    former = {name: stored[name] for name in ("recipe", "accepted", "checkpoint", "result", "found_files") if keep}
    state.clearing = state.clearing or Clearing(aside, reason, former)
    if state.result and not keep:
        state.removed, state.removed_id = state.spec, state.result.id
    elif keep or state.spec:
        state.removed, state.removed_id, state.accepted = None, None, []
    state.spec, state.checkpoint, state.result, state.forced, state.found_files = None, None, None, False, False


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
    lease.update(lambda state: setattr(state, "clearing", None))
    return target and f"{target}/files"
