"""Tell whether a step that was redone has written the same bytes, so that the steps made from it can stay cached.

A dependent records the *content id* of each input. A result with the same files as the last takes over its id.
"""

import hashlib
import json
import os
from collections.abc import Mapping

from executor.records.outputs import links_in
from executor.records.state import Former, Result, StepSpec
from infra.folder_names import DATASET_CARD_FILE
from infra.storage import read_each, store_for

_LARGEST_SEARCHED_BYTES = 2**24


def former_of(result: Result, spec: StepSpec | None) -> Former:
    sizes = _digest(result.outcome, _compared(result.outputs))
    return Former(result.content_id, sizes, _digest_of_files(result), spec.inputs if spec else {}, result.checks_itself)


def content_id_of(path: str, result: Result, inputs: Mapping[str, str], former: Former | None) -> str:
    """A result with no files, or with links, may stand for anything elsewhere. It equals no other."""
    if not result.outputs or links_in(path, result):
        return result.id
    if former and former.is_made_alike and result.checks_itself and not former.checks_itself:
        return former.content_id  # An earlier release gave the parts of a token cache other names in each attempt.
    if not former or not _has_same_files(path, result, former):
        return _digest_of_files(result) or result.id
    changed = [key for key, content_id in inputs.items() if former.inputs.get(key) != content_id]
    return (
        result.id if changed and not result.checks_itself and _names_any(path, result, changed) else former.content_id
    )


def _has_same_files(path: str, result: Result, former: Former) -> bool:
    if former.sizes != _digest(result.outcome, _compared(result.outputs)):
        return False
    if former.files and (files := _digest_of_files(result)):
        return files == former.files
    # Some files were too large to be checksummed without need.
    store, names = store_for(path), _compared(result.outputs).keys()
    return former.aside is not None and store.checksums(path, names) == store.checksums(former.aside, names)


def _names_any(path: str, result: Result, keys: list[str]) -> bool:
    """Whether the output names one of these inputs, as a list of files does. Its readers may go on to read those."""
    urls = [f"{path}/{name}" for name, size in result.outputs.items() if size <= _LARGEST_SEARCHED_BYTES]
    wanted = [os.fsencode(key.rpartition("/")[2]) for key in keys]
    found = read_each(lambda url: any(map((store_for(url).read(url) or b"").__contains__, wanted)), urls)
    return any(found.values())


def _digest_of_files(result: Result) -> str | None:
    is_complete = result.checks_itself or result.checksums.keys() == result.outputs.keys()
    return _digest(result.outcome, _compared(result.outputs), _compared(result.checksums)) if is_complete else None


def _compared(by_file: Mapping[str, object]) -> dict[str, object]:
    """No step reads a data set's card, and earlier releases wrote none."""
    return {name: value for name, value in by_file.items() if name != DATASET_CARD_FILE}


def _digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:24]
