"""Train a baseline and a variant at several budgets, and end in a verdict."""

import itertools
import math
import zlib
from collections.abc import Generator, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from executor import (
    ExecutorStep,
    IdentityConfig,
    InputError,
    added_field,
    runtime_field,
    search_step,
    this_output_path,
)
from executor.search import Deciding
from infra.errors import require_format, require_int
from infra.units import format_flops
from steps.analysis.common_text import ScoredAgain, scored_again
from steps.formats.tokens.tokenizer_files import read_json
from steps.shipped import shipped_step
from steps.studies.scaling.arms import differences, families_of, remaining_differences
from steps.studies.scaling.checks import budget_label, sorted_budgets
from steps.studies.scaling.isoflop_step import optima_of
from steps.studies.scaling.looks import Look, looks_between
from steps.studies.scaling.outputs import FORMAT, write_findings, write_for_people
from steps.studies.scaling.rules import ScalingRules, checked_rules
from steps.studies.scaling.size_search import MOST_ADDED_SIZES, Curve, Family, best_width, search_sizes
from steps.training.checks.leaks import refusing_leaks_of
from steps.training.config import TrainConfig

Runs = Mapping[str, Mapping[str, list[Any]]]  # By arm, and then by budget.
# By budget, the baseline's and the variant's run for each seed. Steps start in this order, so both arms meet the same
# load on a shared machine.
Pairs = Mapping[str, list[tuple[Any, ...]]]


@dataclass(frozen=True)
class VerdictConfig(IdentityConfig):
    baseline: str
    variant: str
    runs: Pairs
    size_trials: Runs
    look: Look
    is_final: bool
    warnings: list[str] = runtime_field()
    output_path: str = runtime_field(default=this_output_path())
    scored_again: ScoredAgain = added_field(())
    trials_scored_again: Mapping[str, ScoredAgain] = added_field({})  # By arm.


def ladder_step(
    name: str,
    arms: Mapping[str, TrainConfig],
    budgets: Iterable[float],
    *,
    seeds: int = 3,
    max_seeds: int | None = None,
    sizes: int = 1,
    rules: ScalingRules | None = None,
    runs_in: str | None = None,
    **options: Any,
) -> ExecutorStep:
    """Make a step that trains two arms at each budget of FLOPs, and writes the variant's speed-up to `verdict.json`.

    The baseline is the arm called "baseline", or else the first. `rules` scale both arms by the same factor of width.

    Args:
        seeds: The runs of each arm at each budget.
        max_seeds: While the verdict is undecided, the seeds are doubled, up to this many.
        sizes: With 3 or more, each arm first searches for its own best width at each budget, as in `isoflop_step`.
        runs_in: The folder of the runs, by default `name`. Ladders with the same folder share equal runs.
        options: Those of `train_step`, for the runs.
    """
    require_int("seeds", seeds)
    require_int("max_seeds", most := seeds if max_seeds is None else max_seeds, minimum=seeds)
    require_int("sizes, unless it is 1,", sizes, minimum=1 if sizes == 1 else 3)
    families = families_of(runs_in or name, arms, checked_rules(rules), options)
    curves = _curves(families, sorted_budgets(budgets, 2), sizes)
    looks = looks_between(max(seeds, min(most, 2)), most)  # One seed can never decide.
    baseline, variant = families
    # Arms with no held-out text in common are refused before any size is tried.
    scored_again(curve.family.run(curve.budget, curve.first_widths[0]) for curve in curves.values())
    _check_middle_sizes(families, curves)

    def verdict(look: Look, widths: Mapping[Any, int], size_trials: Runs) -> ExecutorStep:
        runs = _by_arm({key: _seeded_runs(curve, widths[key], look.seeds) for key, curve in curves.items()})
        pairs = {budget: list(zip(row, runs[variant][budget], strict=True)) for budget, row in runs[baseline].items()}
        warnings = list(_design_warnings(families, pairs))
        seeded = [run for by_budget in runs.values() for row in by_budget.values() for run in row]
        trials = {label: scored_again(itertools.chain(*arm.values())) for label, arm in size_trials.items()}
        config = replace(
            VerdictConfig(baseline, variant, pairs, size_trials, look, True, warnings),
            scored_again=scored_again(seeded),
            trials_scored_again={label: again for label, again in trials.items() if again},
        )
        return shipped_step(name, _judge, config, {}, hooks=refusing_leaks_of(seeded))

    if sizes == 1 and len(looks) == 1:
        return verdict(looks[0], {key: curve.first_widths[0] for key, curve in curves.items()}, {})

    def decide() -> Deciding:
        widths, size_trials = yield from _choose_widths(curves, sizes)
        for look in looks[:-1]:
            final = verdict(look, widths, size_trials)
            interim = replace(final, name=f"{name}/{look.seeds}-seeds", config=replace(final.config, is_final=False))
            if _is_settled((yield interim).path):
                return final
        return verdict(looks[-1], widths, size_trials)

    return search_step(name, decide)


def _curves(families: dict[str, Family], budgets: list[float], sizes: int) -> dict[tuple[str, str], Curve]:
    baseline, curves = next(iter(families.values())), {}
    for budget in budgets:
        factor = baseline.rules.width_for(baseline.config, budget) / baseline.config.model.hidden_dim
        for label, family in families.items():
            widths = family.widths_around(factor * family.config.model.hidden_dim, sizes)
            curves[label, budget_label(budget)] = Curve(family, budget, widths)
    return curves


def _choose_widths(curves: dict[Any, Curve], sizes: int) -> Generator[Any, Any, tuple[dict[Any, int], Runs]]:
    if sizes == 1:
        return {key: curve.first_widths[0] for key, curve in curves.items()}, {}
    found = dict(zip(curves, (yield from search_sizes(list(curves.values()), MOST_ADDED_SIZES)), strict=True))
    for (label, budget), trials in found.items():
        if trials[best_width(trials)].loss == math.inf:
            raise InputError(f"every size of {label} diverged at {budget} FLOPs; lower the learning rate")
    steps = {key: [trial.step for trial in trials.values()] for key, trials in found.items()}
    return {key: best_width(trials) for key, trials in found.items()}, _by_arm(steps)


def _seeded_runs(curve: Curve, width: int, count: int) -> list[ExecutorStep]:
    """Each budget has its own seeds, so its noise is independent of the others' and of the search for a size."""
    first = curve.family.config.seed + zlib.crc32(budget_label(curve.budget).encode())
    return [
        curve.family.run(curve.budget, width, seed=(first + number) % 2**32, suffix=f"-seed{number}")
        for number in range(1, count + 1)
    ]


def _by_arm(steps: dict[tuple[str, str], list[ExecutorStep]]) -> Runs:
    nested: dict[str, dict[str, list[ExecutorStep]]] = {}
    for (label, budget), runs in steps.items():
        nested.setdefault(label, {})[budget] = runs
    return nested


def _check_middle_sizes(families: dict[str, Family], curves: dict[tuple[str, str], Curve]) -> None:
    """Refuse arms that scale to the same config before a search for their sizes is paid for."""
    by_budget: dict[str, list[ExecutorStep]] = {}
    for (_, budget), (family, flops, widths) in curves.items():
        by_budget.setdefault(budget, []).append(family.run(flops, widths[len(widths) // 2]))
    list(_design_warnings(families, {budget: [(first, second)] for budget, (first, second) in by_budget.items()}))


def _design_warnings(families: dict[str, Family], pairs: Pairs) -> Iterator[str]:
    """Rounding can scale two different configs to the same one, whose runs would then say nothing about either."""
    if len({str(each.options.get("resources") or each.config.resources) for each in families.values()}) > 1:
        yield "the arms ask for different hardware, so the speed-up in time compares that too"
    declared = [family.config for family in families.values()]
    wanted = differences(*declared)
    for budget, (pair, *_) in pairs.items():
        kept = remaining_differences(declared, [run.config for run in pair])
        if lost := wanted - kept:
            problem = f"at {format_flops(float(budget))} FLOPs both arms scale to the same {', '.join(sorted(lost))}"
            if not kept:
                raise InputError(f"{problem}, so nothing is left to compare; use a larger budget, or other rules=")
            yield problem


def _is_settled(folder: str) -> bool:
    """More seeds cannot help once there is a verdict, or once a run has diverged."""
    if (verdict := read_json(f"{folder}/verdict.json")) is None:
        raise InputError(f"{folder} has no verdict.json; redo that step with --force")
    require_format(folder, verdict["format"], FORMAT)
    return verdict["conclusion"] != "undecided" or verdict["speedup"] is None


def _judge(config: VerdictConfig) -> None:
    from steps.studies.scaling import plots
    from steps.studies.scaling.verdict import reach_verdict, summarise_verdict

    runs = {
        label: {budget: [pair[side] for pair in pairs] for budget, pairs in config.runs.items()}
        for side, label in enumerate((config.baseline, config.variant))
    }
    verdict = reach_verdict(runs, config.look, config.scored_again)
    verdict["warnings"] += config.warnings
    optima = {
        label: optima_of(runs, config.trials_scored_again.get(label, ())) for label, runs in config.size_trials.items()
    }
    for label, found in optima.items():
        verdict["warnings"] += [
            f"at {format_flops(each['flops'])} FLOPs the best size of {label} is the {each['at_edge']} tried"
            for each in found["budgets"]
            if each["at_edge"]
        ]
    write_findings(config.output_path, "verdict.json", verdict | {"isoflop": optima})
    if config.is_final:
        figures = {"isoflop": plots.isoflop_curves(optima)} if optima else {}
        if verdict["speedup"] is not None:
            figures |= {"loss": plots.loss_against_compute(verdict), "speedup": plots.speedup_against_scale(verdict)}
        write_for_people(config.output_path, summarise_verdict(verdict), figures)
