"""Fit a scaling law to finished runs, as a step."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from executor import (
    ExecutorStep,
    IdentityConfig,
    InputError,
    added_field,
    runtime_field,
    this_output_path,
)
from executor.step import substitute
from infra.errors import require_number, require_type
from steps.analysis.common_text import ScoredAgain, scored_again
from steps.analysis.fairness import MEASURES, left_out_for_diverging, measure_of, unequal_tokenizers
from steps.analysis.like_results import like_results
from steps.shipped import shipped_step
from steps.studies.outputs import write_findings, write_for_people
from steps.studies.scaling.checks import check_sizes
from steps.studies.scaling.isoflop_step import IsoflopConfig
from steps.training.checks.leaks import refusing_leaks_of
from steps.training.given_runs import after_searches, config_of, require_held_out
from steps.training.model_source import training_config


@dataclass(frozen=True)
class FitConfig(IdentityConfig):
    runs: list[Any]
    predict: Mapping[str, tuple[float, float]]
    same_exponent: bool
    output_path: str = runtime_field(default=this_output_path())
    scored_again: ScoredAgain = added_field(())


@after_searches
def fit_step(
    name: str, runs: Any, *, predict: Mapping[str, Any] | None = None, same_exponent: bool = False, **options: Any
) -> ExecutorStep:
    """Make a step that fits L = E + A/N^α + B/D^β to the runs' held-out losses, and writes `fit.json`.

    `runs` are training steps in any lists and dicts, such as a grid; an `isoflop_step` stands for all that it trained.
    `predict` gives larger runs by label, each as a `TrainConfig` or as `(parameters, tokens)`. With `same_exponent`,
    α = β, which extrapolates more safely from few runs.
    """
    given: list[Any] = []
    substitute(runs, given.append)
    steps = [run for each in given for run in _runs_of(each)]
    for run in steps:
        require_held_out(config_of(run, "fit_step"), run.name)
    if not steps:
        raise InputError(f"fit_step takes training steps, in lists or dicts, not {runs!r:.80}")
    check_sizes([_size_of(config_of(run, "fit_step")) for run in steps], same_exponent)
    require_type("predict", predict or {}, Mapping)
    sizes = {label: _size_of(each) for label, each in (predict or {}).items()}
    config = FitConfig(_in_fixed_order(steps), sizes, bool(same_exponent), scored_again=scored_again(steps))
    return shipped_step(name, _fit, config, options, hooks=refusing_leaks_of(steps))


def _runs_of(step: Any) -> list[Any]:
    config = getattr(step, "config", None)
    return [run for runs in config.runs.values() for run in runs] if isinstance(config, IsoflopConfig) else [step]


def _in_fixed_order(steps: list[ExecutorStep]) -> list[ExecutorStep]:
    """The order in which runs are listed must not move the step's path."""
    return sorted(dict.fromkeys(steps), key=lambda run: run.name)


def _size_of(given: Any) -> tuple[float, float]:
    if config := training_config(given):
        return float(config.model.parameters), float(config.spent_by(config.steps)[0])
    if not isinstance(given, tuple | list) or len(given) != 2:
        raise InputError(f"a run to predict is a TrainConfig or (parameters, tokens), not {given!r:.80}")
    require_number("the parameters of a run to predict", given[0], low=1)
    require_number("the tokens of a run to predict", given[1], low=1)
    return float(given[0]), float(given[1])


def _fit(config: FitConfig) -> None:
    from steps.studies.scaling.law import Run, describe_fit, fit_law, summarise_fit
    from steps.studies.scaling.plots import law_against_runs

    results = list(like_results(config.runs, config.scored_again).values())
    finished = [result for result in results if result.outcome == "success"]
    measure = measure_of(finished)
    runs = [Run(each.size.parameters, each.size.tokens, each.require_score(measure)) for each in finished]
    fit = fit_law(runs, same_exponent=config.same_exponent)
    found = describe_fit(runs, fit, config.predict)
    found["warnings"] += [*left_out_for_diverging(results), *unequal_tokenizers(finished)]
    write_findings(config.output_path, "fit.json", found | {"measure": MEASURES[measure]})
    write_for_people(config.output_path, summarise_fit(found), {"fit": law_against_runs(runs, fit.law)})
