"""Refuse held-out text that is also trained on."""

from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Any

from executor import ExecutorStep, Hooks, InputError, unwrap_versioned_value
from steps.training.checks.text_origins import as_portion, origin_of
from steps.training.config import TrainConfig
from steps.training.given_runs import config_of
from steps.training.model_source import model_source


def find_leak(config: TrainConfig, sets: Mapping[str, Any]) -> str | None:
    """Return an error message if a run, or one of its ancestors, trains on text of `sets`. Both are as declared."""
    for component, trained in _trained_on(config, config.steps, "") if sets else ():
        for name, held in sets.items():
            if problem := _overlap(trained, held):
                rule = "held-out text must not be trained on"
                return f"{rule}, and the set {name!r} shares text with {component}; {problem}"
    return None


def require_no_leak(run: ExecutorStep, sets: Mapping[str, Any] | None = None) -> None:
    """Check `sets`, or by default the run's validation sets."""
    _check_runs([run], sets)


def refusing_leaks_of(runs: Iterable[ExecutorStep], sets: Mapping[str, Any] | None = None) -> Hooks[Any]:
    """Return hooks for a step that uses the runs' scores. An earlier release may have trained them with a leak."""
    given = list(runs), sets
    return Hooks(
        check_inputs=partial(_check_runs, *given),
        describe_work=partial(_announce_refusal, *given),
        check_earlier_output=partial(_first_leak, *given),
    )


def _announce_refusal(runs: list[ExecutorStep], sets: Mapping[str, Any] | None, _: Any) -> dict[str, Any]:
    return {"warnings": [problem]} if sets and (problem := _first_leak(runs, sets)) else {}


def _check_runs(runs: list[ExecutorStep], sets: Mapping[str, Any] | None, _: Any = None) -> None:
    if problem := _first_leak(runs, sets):
        raise InputError(problem)


def _first_leak(runs: list[ExecutorStep], sets: Mapping[str, Any] | None, _: Any = None) -> str | None:
    for run in runs:
        config = config_of(run, "a comparison")
        if problem := find_leak(config, config.data.validation if sets is None else unwrap_versioned_value(sets)):
            return f"{run.name}: {problem}"
    return None


def _trained_on(config: TrainConfig, until: int, owner: str) -> Iterator[tuple[str, Any]]:
    """Yield the description and the tokens of each component that went into the weights at step `until`."""
    while True:
        for name, share in config.data.shares(until, after=config.inherited_steps).items():
            if share:
                yield f"the component {name!r}{owner}", config.data.components[name].tokens
        parent = model_source(config.branch.parent_step if config.branch else config.initial_weights)
        if parent.kind == "search" or not parent.run or not (earlier := parent.config):
            return
        until = config.branch.step if config.branch else earlier.steps
        config, owner = earlier, f" of its ancestor {parent.run.name}"


def _overlap(trained: Any, held: Any) -> str | None:
    """Return the remedy if the two share text."""
    one, other = origin_of(trained), origin_of(held)
    if one.cache == other.cache or one.text == other.text:
        ours, theirs = as_portion(trained), as_portion(held)
        if max(ours.start, theirs.start) >= min(ours.end, theirs.end):
            return None
        return "train on Portion(tokens, end=0.95) and hold out Portion(tokens, start=0.95), or hold out other files"
    if one.shares_documents_with(other):
        return "both come from the same files or their copies, so give each its own, or take Portions of one cache"
    return None
