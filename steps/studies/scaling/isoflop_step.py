"""Find the best model size at each compute budget, as a step."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from executor import ExecutorStep, IdentityConfig, InputError, added_field, runtime_field, search_step, this_output_path
from executor.search import Deciding
from infra.errors import require_int
from steps.analysis.common_text import ScoredAgain, scored_again
from steps.analysis.fairness import left_out_for_diverging, measure_of
from steps.analysis.like_results import like_results
from steps.shipped import shipped_step
from steps.studies.outputs import write_findings, write_for_people
from steps.studies.scaling.checks import budget_label, sorted_budgets
from steps.studies.scaling.rules import ScalingRules, checked_rules, scalable
from steps.studies.scaling.size_search import MOST_ADDED_SIZES, Curve, Family, search_sizes
from steps.training.config import TrainConfig
from steps.training.given_runs import after_mixtures, require_held_out


@dataclass(frozen=True)
class IsoflopConfig(IdentityConfig):
    runs: Mapping[str, list[Any]]  # By budget.
    output_path: str = runtime_field(default=this_output_path())
    scored_again: ScoredAgain = added_field(())


@after_mixtures
def isoflop_step(
    name: str,
    config: TrainConfig,
    budgets: Iterable[float],
    *,
    sizes: int = 3,
    max_added_sizes: int = MOST_ADDED_SIZES,
    rules: ScalingRules | None = None,
    **options: Any,
) -> ExecutorStep:
    """Make a search that trains `sizes` widths of `config` at each budget of FLOPs, and writes `isoflop.json`.

    The widths lie around the one that `rules` choose. While a budget's best width is at an edge, the next one is
    trained too, up to `max_added_sizes` times. `options` go to the runs.
    """
    require_int("sizes", sizes, minimum=3)
    require_int("max_added_sizes", max_added_sizes, minimum=0)
    family = Family(name, scalable(config), checked_rules(rules), options)
    require_held_out(family.config, name)
    curves = [
        Curve(family, budget, family.widths_around(family.rules.width_for(family.config, budget), sizes))
        for budget in sorted_budgets(budgets, 1)
    ]

    def decide() -> Deciding:
        found = yield from search_sizes(curves, max_added_sizes)
        runs = {
            budget_label(curve.budget): [trial.step for trial in trials.values()]
            for curve, trials in zip(curves, found, strict=True)
        }
        again = scored_again(run for group in runs.values() for run in group)
        return shipped_step(name, _find_optima, IsoflopConfig(runs, scored_again=again), {})

    return search_step(name, decide)


def optima_of(runs: Mapping[str, list[str]], again: ScoredAgain) -> dict[str, Any]:
    """Describe the optima of finished runs, given as their folders by the label of their budget."""
    from steps.studies.scaling.optimum import Point, describe_optima

    by_path = like_results((path for paths in runs.values() for path in paths), again)
    results = {float(label): [by_path[path] for path in paths] for label, paths in runs.items()}
    measure = measure_of([result for result in by_path.values() if result.outcome == "success"])
    points = [
        Point(budget, result.size.parameters, result.require_score(measure))
        for budget, group in results.items()
        for result in group
        if result.outcome == "success"
    ]
    if not points:
        raise InputError("there is no optimum, since every size diverged; lower the learning rate")
    found = describe_optima(points)
    found["warnings"] += left_out_for_diverging([result for group in results.values() for result in group])
    return found


def _find_optima(config: IsoflopConfig) -> None:
    from steps.studies.scaling.optimum import summarise_optima
    from steps.studies.scaling.plots import isoflop_curves

    found = optima_of(config.runs, config.scored_again)
    write_findings(config.output_path, "isoflop.json", found)
    write_for_people(config.output_path, summarise_optima(found), {"isoflop": isoflop_curves({"": found})})
