"""Pickle a call for a worker. A worker does not run the script, so all that the script defines is pickled by value."""

import dataclasses
import dis
import functools
import inspect
import io
import marshal
import pickle
import pkgutil
import sys
import types
import typing
from collections.abc import Callable
from typing import Any

import cloudpickle

from executor.identity.functions import import_path, shared_method_path

_CACHED_FUNCTION = type(functools.cache(len))


def dumps(value: Any, number_of: Callable[[Any], int | None] | None = None, files: set[str] | None = None) -> bytes:
    """Pickle a value. If `number_of` returns a number for an object, that number is stored in place of the object.

    The name of each file whose code is in the pickle is added to `files`.
    """
    buffer = io.BytesIO()
    pickler = Pickler(buffer) if number_of is None else _NumberingPickler(buffer, number_of)
    pickler.files = set() if files is None else files
    pickler.dump(value)
    return buffer.getvalue()


class Pickler(cloudpickle.Pickler):
    """Handles the wrappers that cloudpickle would pickle by name, though it pickles the script's functions by value."""

    def __init__(self, file: io.BytesIO) -> None:
        self.files: set[str] = set()
        super().__init__(file)

    def reducer_override(self, value: Any) -> Any:
        if type(value) is types.CodeType:  # cloudpickle would drop the name of its file, which tracebacks need.
            self.files.add(value.co_filename)
            return marshal.loads, (marshal.dumps(value),)
        if type(value) is _CACHED_FUNCTION and (value.__module__ == "__main__" or not import_path(value)):
            return _cached, (value.__wrapped__, value.cache_parameters())
        if type(value) is functools.cached_property:  # Before Python 3.12 it holds a lock.
            return functools.cached_property, (value.func,), {"attrname": value.attrname}
        if path := shared_method_path(value):  # A copy would get its own random generator, and ignore `seed`.
            return pkgutil.resolve_name, (path,)
        reduction = super().reducer_override(value)
        if reduction is NotImplemented and _is_pickled_by_name_in_script(value):
            if isinstance(value, typing.NewType):
                return typing.NewType, (value.__name__, value.__supertype__), {"__module__": "__main__"}
            raise pickle.PicklingError(f"a worker cannot import {value!r} from the script; define it in a module")
        if reduction is not NotImplemented and type(value) is types.FunctionType:
            names = _read_by_class_bodies(value.__code__) & value.__globals__.keys()
            reduction[2][1]["__globals__"].update({name: value.__globals__[name] for name in sorted(names)})
        if reduction is not NotImplemented and _is_equinox_class(value):
            reduction[1][3].update(_declaration_of(value))  # This is the body of the class when it is created.
        return reduction


class _NumberingPickler(Pickler):
    def __init__(self, file: io.BytesIO, number_of: Callable[[Any], int | None]) -> None:
        self._number_of = number_of
        super().__init__(file)

    def persistent_id(self, value: Any) -> int | None:
        return self._number_of(value)


def _cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


@functools.lru_cache(4096)
def _read_by_class_bodies(code: types.CodeType) -> frozenset[str]:
    """Name the globals that the bodies of a function's classes read. cloudpickle misses those."""
    read, assigned = set[str](), set[str]()
    for instruction in () if code.co_flags & inspect.CO_OPTIMIZED else dis.get_instructions(code):
        if instruction.opname == "STORE_NAME":
            assigned.add(instruction.argval)
        elif instruction.opname == "LOAD_NAME" and instruction.argval not in assigned:
            read.add(instruction.argval)
    inner = (_read_by_class_bodies(each) for each in code.co_consts if isinstance(each, types.CodeType))
    return frozenset(read.union(*inner)) - {"__name__", "__annotations__"}


def _is_equinox_class(value: Any) -> bool:
    base = getattr(sys.modules.get("equinox"), "Module", None)
    return base is not None and isinstance(value, type) and issubclass(value, base)


def _declaration_of(cls: Any) -> dict[str, Any]:
    """Return a class's own fields. Equinox reads them when it creates a class, and cloudpickle adds them only later."""
    annotated = inspect.get_annotations(cls)
    own = {field.name: field for field in dataclasses.fields(cls) if field.name in annotated}
    body: dict[str, Any] = own | {"__annotations__": dict.fromkeys(own, object)}
    if "__init__" in vars(cls) and not cls.__dataclass_params__.init:
        body["__init__"] = _own_constructor
    return body


def _own_constructor(self: object) -> None:
    """Stands for a class's own `__init__` until that is set."""


def _is_pickled_by_name_in_script(value: Any) -> bool:
    if getattr(value, "__module__", None) != "__main__" or type(value) in cloudpickle.Pickler.dispatch_table:
        return False
    return not isinstance(value, type) and isinstance(value.__reduce_ex__(pickle.HIGHEST_PROTOCOL), str)
