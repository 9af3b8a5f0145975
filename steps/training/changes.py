"""Change fields deep inside a config, by their dotted names."""

import dataclasses
from collections.abc import Mapping
from typing import Any, TypeVar

from executor.step import ExecutorStep, UnversionedValue, VersionedValue, unwrap_versioned_value
from infra import InputError
from infra.errors import suggest

T = TypeVar("T")

_WRAPPERS = (VersionedValue, UnversionedValue)


def with_changes(config: T, changes: Mapping[str, Any]) -> T:
    """Return a copy of `config` with new values for the fields that `changes` gives by dotted name.

    For example: `with_changes(config, {"optimizer.learning_rate": 1e-3, "data.components.code.weight": 2.0})`.
    """
    if not isinstance(changes, Mapping) or not all(isinstance(path, str) for path in changes):
        raise InputError(f"changes are values by field, such as {{'optimizer.decay': 100}}, not {changes!r:.80}")
    for path, value in changes.items():
        config = _replace_field(config, path.split("."), value, path)
    return config


def value_of(config: Any, path: str) -> Any:
    """Return the field with this dotted name, without its wrappers."""
    value = unwrap_versioned_value(config)
    for name in path.split("."):
        if isinstance(value, ExecutorStep) or name not in _fields_of(value):
            with_changes(config, {path: None})  # This raises, and says what is wrong with the name.
        value = _fields_of(value)[name]
    return value


def _fields_of(value: Any) -> dict[Any, Any]:
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return dict(value) if isinstance(value, Mapping) else {}


def _replace_field(old: Any, names: list[str], value: Any, path: str) -> Any:
    # A new value keeps the `versioned` or `unversioned` wrapper of the old value.
    if isinstance(old, _WRAPPERS) and (names or not isinstance(value, _WRAPPERS)):
        return type(old)(_replace_field(old.value, names, value, path))
    if not names:
        return value
    if isinstance(old, ExecutorStep):
        raise InputError(f"cannot change {path} inside the step {old.name!r}; change a config, or use branch_step")
    if not (parts := _fields_of(old)) and not isinstance(old, Mapping):
        raise InputError(f"cannot change {path}, since {old!r:.60} has no fields; give that part a whole new value")
    if (name := names[0]) not in parts:
        deeper = [f"{outer}.{name}" for outer, part in parts.items() if name in _fields_of(part)]
        raise InputError(
            f"cannot change {path}, since there is no {name!r}; {suggest(name, deeper or map(str, parts))}"
        )
    new = {name: _replace_field(parts[name], names[1:], value, path)}
    return parts | new if isinstance(old, Mapping) else dataclasses.replace(old, **new)
