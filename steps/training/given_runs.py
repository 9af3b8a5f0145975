"""Helpers for the steps that take training runs as their input."""

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ParamSpec

from executor import ExecutorStep, InputError, unwrap_versioned_value
from executor.search import Deciding, DeferredStep, SearchStep
from executor.step import UnversionedValue, VersionedValue, substitute
from infra.errors import require_int, require_type
from steps.config.objectives import kind_read_by
from steps.training.changes import with_changes
from steps.training.config import TrainConfig
from steps.training.model_source import model_source, training_config

P = ParamSpec("P")
# Training runs by label. Several runs under one label differ only in their seed.
Runs = Mapping[str, ExecutorStep | Sequence[ExecutorStep]]


def config_of(run: Any, taker: str) -> TrainConfig:
    if not isinstance(run, ExecutorStep) or (config := training_config(run)) is None:
        raise InputError(f"{taker} takes a training step, not {run!r:.80}")
    return config


def plain_config(config: Any, taker: str) -> TrainConfig:
    """Return a user's config without its `versioned` and `unversioned` wrappers, to read values from it."""
    require_type(f"the config of {taker}", plain := unwrap_versioned_value(config), TrainConfig)
    return plain


def by_label(runs: Runs, taker: str) -> dict[str, list[ExecutorStep]]:
    if (
        not isinstance(runs, Mapping)
        or not runs
        or not all(isinstance(label, str) and each for label, each in runs.items())
    ):
        raise InputError(f"{taker} takes training steps by label, such as {{'small': small_run}}, not {runs!r:.80}")
    return {label: list(each) if isinstance(each, Sequence) else [each] for label, each in runs.items()}


def require_plain_training(config: TrainConfig, taker: str) -> None:
    if unwrap_versioned_value(config.objective) or unwrap_versioned_value(config.adapter):
        raise InputError(f"{taker} measures next-token prediction by all weights; drop the objective and the adapter")


def require_held_out(config: TrainConfig, name: str, metric: str = "eval/loss") -> None:
    """Check that runs can be compared by a held-out `metric`."""
    if (kind := kind_read_by(config.objective)) != "text" and metric.endswith(("loss", "bpb")):
        raise InputError(
            f"{metric} is a cross-entropy, which {name!r} does not aim to lower, since it trains on {kind}; "
            'compare task_steps of the runs, or give a search another metric, such as "eval/accuracy"'
        )
    if not config.data.validation:
        raise InputError(f"runs are compared on held-out text, and {name!r} has none; add validation to its Mixture")


def after_searches(make: Callable[P, ExecutorStep]) -> Callable[P, ExecutorStep]:
    """Let `make(name, runs, ...)` accept searches in place of runs. It is then called later, with the chosen runs."""
    signature = inspect.signature(make)
    _, runs, *_ = signature.parameters

    @functools.wraps(make)
    def wrapper(*args: P.args, **options: P.kwargs) -> ExecutorStep:
        call, given = signature.bind(*_copy_containers(args), **_copy_containers(options)), list[Any]()
        substitute(call.arguments[runs], given.append)
        if not any(isinstance(each, SearchStep) for each in given):
            return make(*args, **options)
        name, subject = call.args[:2]

        def make_with(choices: Iterable[Any]) -> ExecutorStep:
            call.arguments[runs] = substitute(subject, dict(zip(given, choices, strict=True)).__getitem__)
            return make(*call.args, **call.kwargs)

        def decide() -> Deciding:
            return make_with((yield given))

        if (at := call.arguments.get("at")) is not None:
            require_int("at", at, minimum=0)
        elif isinstance(skip := call.arguments.get("skip"), Sequence) and skip and isinstance(first := skip[0], int):
            at = first - 1  # If they are not in order, the branch replays.
        stand_ins = [_stand_in(each) for each in given]
        like = make_with(stand_ins) if all(stand_ins) else None
        return DeferredStep(name, decide, None, like=like, starts_from=at)  # type: ignore[arg-type]

    return wrapper


def _stand_in(step: Any) -> Any:
    return _stand_in(step.like) if isinstance(step, SearchStep) else step


def after_mixtures(make: Callable[P, ExecutorStep]) -> Callable[P, ExecutorStep]:
    """Let `make(name, config, ...)` accept a search as a config's `data`, which stands for its chosen run's mixture.

    The second argument may also hold several configs by label.
    """
    signature = inspect.signature(make)
    _, configs, *_ = signature.parameters

    @functools.wraps(make)
    def wrapper(*args: P.args, **options: P.kwargs) -> ExecutorStep:
        call = signature.bind(*_copy_containers(args), **_copy_containers(options))
        given = call.arguments[configs]
        found = [_search_in(each) for each in (given.values() if isinstance(given, Mapping) else [given])]
        if not (searches := list(dict.fromkeys(filter(None, found)))):
            return make(*args, **options)

        def make_with(runs: Iterable[Any]) -> ExecutorStep:
            chosen = dict(zip(searches, runs, strict=True))

            def with_data(config: Any) -> Any:
                search = _search_in(config)
                return with_changes(config, {"data": config_of(chosen[search], "data=").data}) if search else config

            several = isinstance(given, Mapping)
            call.arguments[configs] = {key: with_data(given[key]) for key in given} if several else with_data(given)
            return make(*call.args, **call.kwargs)

        def decide() -> Deciding:
            return make_with((yield searches))

        stand_ins = [model_source(search).run for search in searches]
        like = make_with(stand_ins) if all(stand_ins) else None
        return DeferredStep(call.args[0], decide, None, like=like)  # type: ignore[arg-type]

    return wrapper


def _search_in(config: Any) -> SearchStep | None:
    data = getattr(config, "data", None)
    while isinstance(data, VersionedValue | UnversionedValue):
        data = data.value
    return data if isinstance(data, SearchStep) else None


def _copy_containers(value: Any) -> Any:
    """Copy nested dicts, lists and tuples, since the caller may change them before the deferred call."""
    if type(value) is dict:
        return {key: _copy_containers(item) for key, item in value.items()}
    return type(value)(map(_copy_containers, value)) if type(value) in (list, tuple) else value
