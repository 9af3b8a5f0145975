"""Our version of a step, beside the user's."""

from collections.abc import Callable
from typing import Any

from executor import ExecutorStep


def shipped_step(name: str, fn: Callable[[Any], object], config: Any, ours: int, /, **options: Any) -> ExecutorStep:
    """A user's `version=` is added to `ours`, so that it never hides a change in what the step makes."""
    theirs = options.pop("version", None)
    return ExecutorStep(name, fn, config, version=ours if theirs is None else f"{ours}/{theirs}", **options)
