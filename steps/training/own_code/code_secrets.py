"""Find the credentials among the values and the code that are about to be pickled."""

import inspect
import linecache
import types
from collections.abc import Iterable, Iterator
from typing import Any

from executor.secrets import REMOVED, SHORTEST_SECRET, may_be_secret, scrubbed, without_secrets

_LONGEST_TEXT_BYTES = 2**16  # Longer bytes are the content of arrays.


class Secrets:
    """Collects the texts that have a telling name somewhere, and then removes them wherever they occur."""

    def __init__(self) -> None:
        self.found: set[str] = set()
        self._cleaned_files: dict[str, tuple[str, str]] = {}

    def look_at(self, value: Any) -> None:
        for name, named in _named_parts(value):
            if isinstance(name, str):
                self.found |= {text for text in _texts_in(named) if may_be_secret(name, text)}
        if isinstance(value, types.CodeType):
            source, cleaned = self._source_of(value.co_filename)
            self.found |= {text for text in _texts_in(value.co_consts) if text in source and text not in cleaned}

    def remove_from(self, value: Any) -> Any:
        """Return a text, or a piece of compiled code, without secrets. Any other value is returned as it is."""
        if type(value) is str and len(value) >= SHORTEST_SECRET:
            for secret in sorted(self.found, key=len, reverse=True):
                value = value.replace(secret, REMOVED)
            return scrubbed(value)
        if type(value) is bytes and len(value) <= _LONGEST_TEXT_BYTES:
            return self.remove_from(value.decode(errors="surrogateescape")).encode(errors="surrogateescape")
        if type(value) in (tuple, frozenset):
            return type(value)(map(self.remove_from, value))
        if isinstance(value, types.CodeType):
            return value.replace(co_consts=self.remove_from(value.co_consts))
        return value

    def _source_of(self, file: str) -> tuple[str, str]:
        if file not in self._cleaned_files:
            source = "".join(linecache.getlines(file))  # In a worker, this is the text as it was at planning.
            self._cleaned_files[file] = source, without_secrets(source)
        return self._cleaned_files[file]


def _named_parts(value: Any) -> Iterable[tuple[Any, Any]]:
    """The attributes of objects, classes and modules are pickled as dicts, and so are the globals of functions."""
    if isinstance(value, dict):
        return list(value.items())
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return zip(value._fields, value, strict=True)
    if type(value) is tuple and len(value) == 2 and isinstance(value[1], str):
        return [] if value[1].replace("_", "").isalpha() else [value]  # Two words may be the names of two fields.
    if type(value) is types.FunctionType:
        code = value.__code__
        defaults = zip(reversed(code.co_varnames[: code.co_argcount]), reversed(value.__defaults__ or ()), strict=False)
        return [*defaults, *_closure_of(value)]
    return ()


def _closure_of(function: types.FunctionType) -> Iterable[tuple[str, Any]]:
    try:
        return inspect.getclosurevars(function).nonlocals.items()
    except ValueError:  # A variable is not assigned yet.
        return ()


def _texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, str) and len(value) >= SHORTEST_SECRET:
        yield value
    elif isinstance(value, bytes) and SHORTEST_SECRET <= len(value) <= _LONGEST_TEXT_BYTES:
        yield value.decode(errors="surrogateescape")
    elif isinstance(value, types.CodeType):
        yield from _texts_in(value.co_consts)
    elif isinstance(value, tuple | frozenset | set | list):
        for item in value:
            if not isinstance(item, list):  # A list can hold itself.
                yield from _texts_in(item)
