"""Tell quickly whether the code or the globals that a model's blocks use have changed in this process."""

import functools
import os
import sys
import types
from collections.abc import Iterator
from typing import Any

from executor.identity import bytecode
from executor.identity.fingerprints import SCALARS, fingerprint
from executor.identity.functions import is_users_code
from executor.identity.modules import is_users

_MOST_HASHED_BYTES = 2**20  # A larger value counts as changed only when it is replaced.


class BlockInputs:
    """A snapshot of all that a model reaches in the user's modules. A plan takes many, so it reads no source."""

    def __init__(self, model: object) -> None:
        self._objects: dict[int, Any] = {}  # Holding them keeps their ids from being used again.
        self._state: list[object] = []
        pending = [type(model), *(value for value in vars(model).values() if type(value) not in SCALARS)]
        modules: list[types.ModuleType] = []
        self._names: dict[str, None] = {}
        seen: set[tuple[int, str]] = set()
        while pending:
            while pending:
                value = pending.pop()
                self._state.append((type(value), value) if type(value) in SCALARS else id(value))
                if type(value) not in SCALARS and id(value) not in self._objects:
                    self._objects[id(value)] = value
                    pending += self._parts_of(value)
                    modules += [value] if isinstance(value, types.ModuleType) and is_users_code(value) else []
            for module in modules:  # A name in any function may be an attribute of any module.
                names = [name for name in self._names if name in vars(module) and (id(module), name) not in seen]
                seen.update((id(module), name) for name in names)
                pending += [vars(module)[name] for name in names]
        if not self._names.keys().isdisjoint(("environ", "getenv")):
            self._state.append(dict(os.environ))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, BlockInputs) and self._state == other._state

    def _parts_of(self, value: Any) -> Iterator[Any]:
        if isinstance(value, types.FunctionType):
            yield from self._parts_of_function(value) if is_users_code(value) else ()
        elif isinstance(value, type):
            if is_users(value.__module__):
                yield from value.__bases__
                yield from (each for name, each in vars(value).items() if callable(each) or name[:2] != "__")
        elif not isinstance(value, types.ModuleType | types.CodeType):
            found = fingerprint(value, most_bytes=_MOST_HASHED_BYTES)
            self._state.append(found.text)
            yield from found.code

    def _parts_of_function(self, function: types.FunctionType) -> Iterator[Any]:
        namespace = function.__globals__
        names, imports = _names_in(function.__code__, namespace.get("__package__") or "")
        self._names |= dict.fromkeys(names)
        yield from (function.__code__, function.__defaults__, function.__kwdefaults__)
        yield from (namespace[name] for name in names if name in namespace)
        yield from (sys.modules.get(name) for name in imports if is_users(name))
        for cell in function.__closure__ or ():
            try:
                yield cell.cell_contents
            except ValueError:  # The variable is not assigned yet.
                yield None


@functools.lru_cache(maxsize=4096)
def _names_in(code: types.CodeType, package: str) -> tuple[list[str], list[str]]:
    """Return the globals and attributes that a function may read, and the modules that it may import."""
    names = {name for each in (code, *bytecode.nested_in(code)) for name in each.co_names}
    imported = {name for name, _ in bytecode.imports_of(code, package)}
    parents = {name.rpartition(".")[0] for name in imported} | {name.partition(".")[0] for name in imported}
    return sorted(names), sorted((imported | parents) - {""})
