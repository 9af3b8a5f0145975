"""The locations and format versions of Stepstone's own files."""

import json
import posixpath
from typing import Any

from infra import InputError
from infra.errors import require_format
from infra.folder_names import META

# A record may gain a field without a new format, if a reader that ignores the field and writes it back does no harm.
# Readers of format 1 treated an unknown field in a state as damage, which is why states have their own format number.
FORMAT = 1
STATE_FORMAT = 2

# The stored key of each field whose name differs. The formats fix these keys, though the words mean something else in
# the rest of the code.
STORED_NAMES = {"spec": "recipe", "attempt_number": "epoch"}


def meta_folder(path: str) -> str:
    """Return the folder of a step's records. It is named after the step, so copying in an input cannot overwrite it."""
    return f"{path}/{META}/{path.rpartition('/')[2]}"


def state_url(path: str) -> str:
    return f"{meta_folder(path)}/state"  # No extension, so that a later step's `**/*.json` does not find it.


def shared_folder(prefix: str, kind: str) -> str:
    return f"{prefix}/{META}/{kind}"


def is_output(name: str) -> bool:
    """Whether a path inside a step's folder is the step's output, as opposed to one of Stepstone's records."""
    return not name.startswith(f"{META}/") and name != META


def path_of(prefix: str, key: str) -> str:
    return key if "://" in key else posixpath.join(prefix, key)


def stored_fields(part: object) -> dict[str, Any]:
    """Return the fields of a record's dataclass, under the names that they have in stored files and in JSON output."""
    if STORED_NAMES.keys().isdisjoint(fields := vars(part)):
        return fields.copy()
    return {STORED_NAMES.get(name, name): value for name, value in fields.items()}


def encode(record: dict[str, Any], version: int = FORMAT) -> bytes:
    return json.dumps({"format": version, **record}, default=stored_fields).encode()


def decode(data: bytes, url: str, newest: int = FORMAT) -> dict[str, Any]:
    try:
        record = json.loads(data)
        version = record.pop("format")
        if not isinstance(version, int | float):
            raise TypeError
    except (ValueError, KeyError, TypeError, AttributeError):
        raise damaged(url) from None
    require_format(url, version, newest)
    return record


def damaged(url: str) -> InputError:
    return InputError(f"the record {url} is damaged; restore it, or delete it to have its work done again")
