"""Our version of a step, beside the user's."""

import dataclasses
from collections.abc import Callable
from typing import Any

from executor import ExecutorStep, InputError

_OPTIONS = [field.name for field in dataclasses.fields(ExecutorStep) if field.name not in ("name", "fn", "config")]


def shipped_step(name: str, fn: Callable[[Any], object], config: Any, ours: int, /, **options: Any) -> ExecutorStep:
    """A user's `version=` is added to `ours`, so that it never hides a change in what the step makes."""
    if unknown := next((option for option in options if option not in _OPTIONS), None):
        remedy = f"put that in its config or changes, or use one of {', '.join(_OPTIONS)}"
        raise InputError(f"{name!r} takes no option {unknown}=; {remedy}")
    theirs = options.pop("version", None)
    return ExecutorStep(name, fn, config, version=ours if theirs is None else f"{ours}/{theirs}", **options)
