"""Recognise files that Stepstone never made. No run could make them again, so clean-up must spare them."""

from collections.abc import Iterable

from executor.records.outputs import is_staged
from executor.records.state import Result


def why_foreign(files: Iterable[str], result: Result | None, *, found_files: bool) -> str | None:
    """Say why some of a step's `files` may not be its own work. Return None if all of them are."""
    if result and "adopted" in result.provenance:
        return "its files were adopted, and Stepstone did not make them"
    if found_files:
        return "its folder may have held files before the step first ran"
    added = sorted(name for name in files if result and name not in result.outputs and not is_staged(name))
    return f"{added[0]} was added after the step had finished" if added else None
