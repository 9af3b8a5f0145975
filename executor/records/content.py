"""Tell whether a step that was redone has written the same bytes, so that the steps made from it can stay cached.

A dependent records the *content id* of each input. A result with the same files as the last takes over its id.
"""

import hashlib
import json

from executor.records.outputs import links_in
from executor.records.state import Former, Result
from infra.storage import store_for


def former_of(result: Result) -> Former:
    return Former(result.content_id, _digest(result.outcome, result.outputs), _digest_of_files(result))


def content_id_of(path: str, result: Result, former: Former | None) -> str:
    """A result with no files, or with links, may stand for anything elsewhere. It equals no other."""
    if not result.outputs or links_in(path, result):
        return result.id
    files = _digest_of_files(result)
    if former and former.sizes == _digest(result.outcome, result.outputs):
        if files and former.files:
            is_same = files == former.files
        else:  # Some files were too large to be checksummed without need.
            store, names = store_for(path), result.outputs.keys()
            is_same = bool(former.aside) and store.checksums(path, names) == store.checksums(former.aside or "", names)
        if is_same:
            return former.content_id
    return files or result.id


def _digest_of_files(result: Result) -> str | None:
    is_complete = result.checks_itself or result.checksums.keys() == result.outputs.keys()
    return _digest(result.outcome, result.outputs, result.checksums) if is_complete else None


def _digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:24]
