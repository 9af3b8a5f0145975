"""List the variables in which a user's function could keep something from one call to the next."""

import contextlib
import functools
import sys
import types
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

from executor.identity import bytecode
from executor.identity.functions import is_users_code, module_of, shared_method_path
from executor.identity.modules import is_own, is_users
from executor.step import UnversionedValue

_DEEPEST = 4  # Below this depth, an object counts as one variable.
_MOST_ITEMS = 32  # So does a larger list or dict.


class Variable(NamedTuple):
    name: str  # What `unversioned=` calls it.
    owner: int  # The id of its function, class or module, since two of those may use one name.


class Variables:
    """Collects the globals, closures, defaults and attributes of a function, and of the user's code that it reaches.

    Attributes:
        values: The value of each variable. A small list or dict has only its keys, and a variable for each item.
    """

    def __init__(self, exempt: Collection[str]) -> None:
        self.values: dict[Variable, Any] = {}
        self._exempt = exempt
        self._followed: set[int] = set()

    def add(self, name: str, owner: object, value: Any, depth: int = 0) -> None:
        if name in self._exempt or name.rpartition(".")[2] in self._exempt or isinstance(value, UnversionedValue):
            return
        if isinstance(value, types.FunctionType | type | types.ModuleType):
            self.follow([value])
        elif depth < _DEEPEST and (parts := _parts_of(value)) is not None:
            for ending, part in parts:
                self.add(name + ending, owner, part, depth + 1)
        elif depth < _DEEPEST and type(value) in (list, tuple, dict) and 0 < len(value) <= _MOST_ITEMS:
            items = value if isinstance(value, dict) else dict(enumerate(value))
            self.values[Variable(name, id(owner))] = tuple(items)
            for key, item in items.items():
                self.add(f"{name}[{key!r}]", owner, item, depth + 1)
        else:
            self.values[Variable(name, id(owner))] = value

    def follow(self, code: Iterable[Any]) -> None:
        """Add the variables of those functions and classes that are the user's."""
        for each in code:
            if id(each) not in self._followed:
                self._followed.add(id(each))
                if isinstance(each, types.FunctionType):
                    self._add_function(each)
                elif isinstance(each, type) and is_users(module_of(each)):
                    self._add_class(each)

    def _add_function(self, function: types.FunctionType) -> None:
        if not is_users_code(function):
            self.follow([getattr(function, "__wrapped__", None)])
            return
        code, defaults = function.__code__, function.__defaults__ or ()
        held = dict(zip(reversed(code.co_varnames[: code.co_argcount]), reversed(defaults), strict=False))
        held |= function.__kwdefaults__ or {}
        held |= {f"{function.__name__}.{name}": value for name, value in vars(function).items()}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # The variable is not yet assigned.
                held[name] = cell.cell_contents
        for name, value in held.items():
            self.add(name, function, value)
        for read in dict.fromkeys(bytecode.reads_of(code, function.__globals__.get("__package__") or "")):
            if read.module is None:
                self._add_global(function.__globals__, read.names)
            elif read.module in sys.modules and is_users(read.module):
                self._add_global(vars(sys.modules[read.module]), read.names)

    def _add_global(self, namespace: dict[str, Any], names: tuple[str, ...]) -> None:
        if not names or names[0] not in namespace:
            return
        if not isinstance(value := namespace[names[0]], types.ModuleType):
            self.add(names[0], namespace, value)
        elif is_users_code(value):
            self._add_global(vars(value), names[1:])

    def _add_class(self, cls: type) -> None:
        self.follow(cls.__bases__)
        for name, value in list(vars(cls).items()):
            if isinstance(
                value, types.FunctionType | staticmethod | classmethod | property | functools.cached_property
            ):
                self.follow([value, *(getattr(value, inner, None) for inner in ("__func__", "fget", "func"))])
            elif not name.startswith("__") and name != "_abc_impl":
                self.add(f"{cls.__name__}.{name}", cls, value)


def is_from_a_library(value: Any) -> bool:
    """Whether a value is an object such as a model or a logger, which may have caches. Arrays are plain data."""
    module = module_of(type(value))
    package = module.partition(".")[0]
    return package != "numpy" and package not in sys.stdlib_module_names and not is_users(module) and not is_own(module)


def _parts_of(value: Any) -> Iterator[tuple[str, Any]] | None:
    """Return what a method, a wrapper or one of the user's objects holds, each with an ending for the value's name."""
    if isinstance(value, types.MethodType) and not shared_method_path(value):
        return iter([("", value.__self__), ("", value.__func__)])
    if isinstance(value, functools.partial):
        arguments = {f"[{number}]": each for number, each in enumerate(value.args)}
        return iter([("", value.func), *arguments.items(), *((f".{k}", v) for k, v in value.keywords.items())])
    if type(value).__name__ == "_lru_cache_wrapper":
        return iter([("", value.__wrapped__)])
    is_users_object = is_users(module_of(type(value))) and not isinstance(value, list | tuple | dict | set)
    if (is_users_object or isinstance(value, types.SimpleNamespace)) and hasattr(value, "__dict__"):
        return iter([("", type(value)), *((f".{name}", each) for name, each in vars(value).items())])
    return None
