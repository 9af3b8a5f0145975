"""A recipe's values, by Megatron's names and with Megatron's defaults, and the status of each key."""

import contextlib
import math
import os
from collections.abc import Sequence
from typing import Any

from infra import InputError
from infra.errors import suggest
from steps.recipes.idle_keys import IDLE_NAMES, why_idle
from steps.recipes.known_keys import HONOURED, OPTIONAL, UNSUPPORTED
from steps.recipes.loading import DROPS_NOTHING, Key, Status, load

_KINDS = {int: "a whole number, 0 or more", float: "a number, 0 or more", bool: "true or false", str: "text"}


class Settings:
    """A recipe's keys. `errors` lists faults in the recipe, and `warnings` lists conflicts that Megatron allows."""

    def __init__(self, file: str, overrides: Sequence[str]) -> None:
        self.name, self.keys = load(file, overrides)
        self.warnings: list[str] = []
        self.errors: list[str] = []
        self._given: dict[str, Key] = {}
        for key in self.keys:
            if key.status in ("unknown", "missing"):
                self._classify(key)

    def __getitem__(self, name: str) -> Any:
        key = self._given.get(name)
        return HONOURED[name][1] if key is None or key.status == "missing" else key.value

    def __contains__(self, name: str) -> bool:
        return name in self._given

    def mark(self, name: str, status: Status, note: str) -> None:
        """Set a key's status. A key that the file lacks is added to the list if it is refused or missing."""
        keys = [key for key in self.keys if key.name == name and key.status in ("honoured", "refused")]
        if name not in self and status in ("refused", "missing"):
            default = HONOURED[name][1]
            full_note = f"{note} (it is Megatron's default)" if status == "refused" else note
            self._given[name] = Key(name, default, status, full_note)
            self.keys.append(self._given[name])
        for key in keys:
            key.status, key.note = status, note

    def ignore(self, note: str, *names: str) -> None:
        for name in names:
            self.mark(name, "no effect", note)

    def refuse(self, name: str, note: str) -> None:
        self.mark(name, "refused", note)

    def need(self, *names: str) -> bool:
        """Return whether all the named keys have values, and mark those without one as missing."""
        for name in names:
            if self[name] is None:
                self.mark(name, "missing", f"pass {name}=...")
        return all(self[name] is not None for name in names)

    def problems(self, *statuses: Status) -> list[str]:
        found = [key for key in self.keys if key.status in statuses]
        return [*self.errors, *(f"{key.key} is {key.status}: {key.note}" for key in found)]

    def _classify(self, key: Key) -> None:
        name = key.name
        is_known = name in HONOURED or name in UNSUPPORTED
        if not name.isidentifier():  # YAML reads `{lr:0.1}` and `{split: 98,2}` as keys that have no value.
            key.status, key.note = "unknown", "it is no name; put a space after a colon, and commas in quotes"
        elif reason := why_idle(name):
            key.status, key.note = "no effect", reason
            key.value = "(hidden)" if name == "wandb_api_key" else key.value
        elif (key.value is None or key.value == "") and (is_known or key.note != DROPS_NOTHING):
            key.status, key.note = "no effect", "it is null, as if left out"
        elif not is_known:
            nearest = suggest(name, [*HONOURED, *IDLE_NAMES, *UNSUPPORTED])
            key.status, key.note = "unknown", nearest if nearest.startswith("did") else f"to drop it, pass {name}=null"
        elif key.status == "missing" and name in OPTIONAL:
            key.status, key.note = "no effect", f"it is not filled in; {key.note}"
        elif key.status == "missing":
            self._given.setdefault(name, key)
        elif name in UNSUPPORTED and (key.value is False or key.value in ([], UNSUPPORTED[name])):
            key.status, key.note = "no effect", "it is off, or at its default"
        elif name in UNSUPPORTED:
            key.status, key.note = "refused", f"{key.value!r} would change the result, and Stepstone has no such option"
        else:
            key.status, key.value = "honoured", _convert(HONOURED[name][0], key)
            earlier, self._given[name] = self._given.get(name, key), key
            if earlier.value != key.value:
                self.errors.append(
                    f"{earlier.key} is {earlier.value!r:.60}, but {key.key} is {key.value!r:.60}; "
                    f"remove one, or pass {name}=..."
                )
                earlier.status, earlier.note = "no effect", f"{key.key} comes later"


def _convert(kind: type, key: Key) -> Any:
    value = key.value
    if kind is list:
        # An existing path is not split, even if it has spaces in it.
        if isinstance(value, list) or os.path.exists(f"{value}.idx"):
            return [str(item) for item in (value if isinstance(value, list) else [value])]
        return str(value).split()
    if isinstance(value, bool) == (kind is bool) and not isinstance(value, list):
        if kind in (bool, str):
            return kind(value)
        with contextlib.suppress(ValueError):
            if 0 <= (number := float(value)) < math.inf and (kind is float or number.is_integer()):
                return kind(number)
    raise InputError(f"{key.key} must be {_KINDS[kind]}, not {value!r}")
