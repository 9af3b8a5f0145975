"""Change fields deep inside a config, by their dotted names."""

import dataclasses
from collections.abc import Mapping
from typing import Any, TypeVar

from executor.step import ExecutorStep, UnversionedValue, VersionedValue
from infra import InputError
from infra.errors import suggest

T = TypeVar("T")


def with_changes(config: T, changes: Mapping[str, Any]) -> T:
    """`with_changes(config, {"optimizer.learning_rate": 1e-3, "data.components.code.weight": 2.0})`."""
    if not isinstance(changes, Mapping) or not all(isinstance(path, str) for path in changes):
        raise InputError(f"changes are values by field, such as {{'optimizer.decay': 100}}, not {changes!r:.80}")
    for path, value in changes.items():
        config = _changed(config, path.split("."), value, path)
    return config


def _changed(old: Any, names: list[str], value: Any, path: str) -> Any:
    if not names:
        return value
    if isinstance(old, VersionedValue | UnversionedValue):
        return type(old)(_changed(old.value, names, value, path))
    if isinstance(old, Mapping):
        parts = dict(old)
    elif dataclasses.is_dataclass(old) and not isinstance(old, ExecutorStep):
        parts = {field.name: getattr(old, field.name) for field in dataclasses.fields(old)}
    else:
        raise InputError(f"cannot change {path}, since {old!r:.60} has no fields; give that part a whole new value")
    if (name := names[0]) not in parts:
        raise InputError(f"cannot change {path}, since there is no {name!r}; {suggest(name, map(str, parts))}")
    new = {name: _changed(parts[name], names[1:], value, path)}
    return parts | new if isinstance(old, Mapping) else dataclasses.replace(old, **new)
