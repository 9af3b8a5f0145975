"""Tell the documents in a step's folder from its other files."""

import functools
from collections.abc import Collection

from executor.process.attempt import running_job
from executor.records.outputs import is_staged
from executor.records.state import State, read_state
from infra import InputError
from infra.folder_names import META, SUMMARY_FILE
from infra.storage import read_each, store_for
from infra.storage.schemes import is_in_bucket, is_remote

COUNTS_FILE, DROPPED_FILE = "counts.json", "dropped.json"
_FIGURES = (".plotly.json", ".svg", ".png", ".jpg")


def is_no_document(url: str) -> bool:
    """Whether a file is a step's summary, counts or figure, or what a killed write has left behind."""
    folder, _, name = url.rpartition("/")
    if is_staged(name):
        return True
    if name not in (SUMMARY_FILE, COUNTS_FILE, DROPPED_FILE) and not name.lower().endswith(_FIGURES):
        return False
    return (is_in_bucket(url) or not is_remote(url)) and META in store_for(folder).children(folder).folders


def check_step_files(urls: Collection[str]) -> set[str]:
    """Refuse a file in a finished step's folder that the step did not make. Return the files that lie in any step."""
    around = functools.cache(_folders_around)
    above = {url: around(url.rpartition("/")[0]) for url in urls if is_in_bucket(url) or not is_remote(url)}
    states = read_each(_state_of, {folder for folders in above.values() for folder in folders})
    in_steps = set()
    for url, folders in above.items():
        if not (steps := [(folder, state) for folder in folders if (state := states[folder])]):
            continue
        in_steps.add(url)
        # A step may have made a link to a folder, or have copied in another step's folder.
        if not any(_may_have_made(state, folder, [url, *folders]) for folder, state in steps):
            raise InputError(
                f"a source reads only the files that a step made, and {url} is not in the record of "
                f"{steps[0][1].name}; move it out of that step's folder"
            )
    return in_steps


def _may_have_made(state: State, folder: str, paths: list[str]) -> bool:
    if state.result is None or state.result.id == "marin":  # Marin keeps no list of a step's files.
        return True
    return any(path.removeprefix(f"{folder}/") in state.result.outputs for path in paths)


def _folders_around(folder: str) -> list[str]:
    """List a folder and those around it, innermost first. Neither the root nor a whole bucket is among them."""
    parts = folder.split("/")
    return ["/".join(parts[:length]) for length in range(len(parts), 3 if is_remote(folder) else 1, -1)]


def _state_of(folder: str) -> State | None:
    try:
        return read_state(folder)
    except OSError:
        if (job := running_job()) and folder.startswith(f"{job.prefix}/"):
            raise
        return None  # Access to a corpus need not extend to the folders above it.
