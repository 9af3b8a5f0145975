"""For the steps that take training runs as their input."""

import functools
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Concatenate, ParamSpec

from executor import ExecutorStep, InputError, search_step, unwrap_versioned_value
from executor.search import Deciding, SearchStep
from executor.step import substitute
from steps.core.config import TrainConfig

P = ParamSpec("P")
Runs = Mapping[str, ExecutorStep | Sequence[ExecutorStep]]  # By label. Several under one label differ in their seed.
Maker = Callable[Concatenate[str, Any, P], ExecutorStep]


def config_of(run: Any, taker: str) -> TrainConfig:
    if not isinstance(config := unwrap_versioned_value(getattr(run, "config", None)), TrainConfig):
        raise InputError(f"{taker} takes a training step, not {run!r:.80}")
    return config


def by_label(runs: Runs, taker: str) -> dict[str, list[ExecutorStep]]:
    if (
        not isinstance(runs, Mapping)
        or not runs
        or not all(isinstance(label, str) and each for label, each in runs.items())
    ):
        raise InputError(f"{taker} takes training steps by label, such as {{'small': small_run}}, not {runs!r:.80}")
    return {label: list(each) if isinstance(each, Sequence) else [each] for label, each in runs.items()}


def require_held_out(config: TrainConfig, name: str) -> None:
    if not unwrap_versioned_value(config.data).validation:
        raise InputError(f"runs are compared on held-out text, and {name!r} has none; add validation to its Mixture")


def scored_alike(results: Iterable[dict[str, Any]]) -> bool:
    return len({json.dumps([each["held_out"], each["held_out_sets"]], sort_keys=True) for each in results}) <= 1


def after_searches(make: Maker[P]) -> Maker[P]:
    """Lets `make(name, runs, ...)` be given searches for runs. It is then called later, with what they chose."""

    @functools.wraps(make)
    def wrapper(name: str, runs: Any, /, *args: P.args, **options: P.kwargs) -> ExecutorStep:
        given: list[Any] = []
        substitute(runs, given.append)
        if not any(isinstance(each, SearchStep) for each in given):
            return make(name, runs, *args, **options)

        def decide() -> Deciding:
            chosen = dict(zip(given, (yield given), strict=True))
            return make(name, substitute(runs, lambda each: chosen[each].step), *args, **options)

        return search_step(name, decide)

    return wrapper
