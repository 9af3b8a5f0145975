"""Train a baseline and its variants at several budgets, and end in a verdict."""

import itertools
import math
import zlib
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from executor import ExecutorStep, InputError, search_step
from executor.search import Deciding
from infra.errors import require_int
from infra.units import format_flops
from steps.analysis.common_text import scored_again
from steps.studies.outputs import read_findings
from steps.studies.scaling.arms import differ_beyond, differences, families_of, remaining_differences
from steps.studies.scaling.checks import budget_label, sorted_budgets
from steps.studies.scaling.looks import Look, looks_between
from steps.studies.scaling.rules import ScalingRules, checked_rules
from steps.studies.scaling.size_search import MOST_ADDED_SIZES, Curve, Family, best_width, search_sizes
from steps.studies.scaling.tuned_arms import ArmTuner, Curves, Key
from steps.studies.scaling.verdict_step import Rounds, Runs, VerdictConfig, verdict_step
from steps.training.config import TrainConfig
from steps.training.given_runs import after_mixtures


@after_mixtures
def ladder_step(
    name: str,
    arms: Mapping[str, TrainConfig],
    budgets: Iterable[float],
    *,
    seeds: int = 3,
    max_seeds: int | None = None,
    sizes: int = 1,
    tune: Sequence[str] = (),
    max_trials: int | None = None,
    rules: ScalingRules | None = None,
    runs_in: str | None = None,
    **options: Any,
) -> ExecutorStep:
    """Make a step that trains the arms at each budget of FLOPs, and writes each variant's speed-up to `verdict.json`.

    The baseline is the arm called "baseline", or else the first. `rules` scale all arms by the same factor of width.

    Args:
        seeds: The runs of each arm at each budget.
        max_seeds: While a verdict is undecided, the seeds are doubled, up to this many.
        sizes: With 3 or more, each arm first searches for its own best width at each budget, as in `isoflop_step`.
        tune: The dotted names of settings that are tuned for each arm, as in `tune_step`.
        max_trials: The most trials for the tuning of one arm at one budget.
        runs_in: The folder of the runs, by default `name`. Ladders with the same folder share equal runs.
        options: Those of `train_step`, for the runs.
    """
    require_int("seeds", seeds)
    require_int("max_seeds", most := seeds if max_seeds is None else max_seeds, minimum=seeds)
    require_int("sizes, unless it is 1,", sizes, minimum=1 if sizes == 1 else 3)
    families = families_of(runs_in or name, arms, checked_rules(rules), options)
    curves = _curves(families, sorted_budgets(budgets, 2), sizes)
    looks = looks_between(max(seeds, min(most, 2)), most)  # One seed can never decide.
    middles = {key: curve.middle_width for key, curve in curves.items()}
    # What can be refused is refused before any size or setting is tried.
    scored_again(curve.run(curve.middle_width) for curve in curves.values())
    _require_differences(families, _rounds(curves, middles, 1))
    tuner = ArmTuner(curves, tune, max_trials) if tune else None
    if max_trials is not None and not tune:
        raise InputError("max_trials limits the tuning, and there is none; pass tune=['optimizer.learning_rate']")
    unfair = _variants_without_fair_rate(families, tune)

    def verdict(look: Look, curves: Curves, widths: Mapping[Key, int], size_trials: Runs, tuning: Any) -> ExecutorStep:
        rounds = _rounds(curves, widths, look.seeds)
        baseline, variant, *further = families
        config = VerdictConfig(
            baseline, variant, rounds, size_trials, look, True, list(_erased_differences(families, rounds, tune))
        )
        return verdict_step(name, replace(config, further_variants=tuple(further), tuning=tuning, untuned=unfair))

    if sizes == 1 and len(looks) == 1 and not tuner:
        return verdict(looks[0], curves, middles, {}, {})

    def decide() -> Deciding:
        tuned, tuning = (yield from tuner.tune(middles)) if tuner else (curves, {})
        widths, size_trials = (yield from _choose_widths(tuned)) if sizes > 1 else (middles, {})
        if tuner and widths != middles:
            tuned, tuning = yield from tuner.check_again(tuned, tuning, widths)
        for look in looks[:-1]:
            final = verdict(look, tuned, widths, size_trials, tuning)
            interim = replace(final, name=f"{name}/{look.seeds}-seeds", config=replace(final.config, is_final=False))
            if _is_settled((yield interim).path):
                return final
        return verdict(looks[-1], tuned, widths, size_trials, tuning)

    return search_step(name, decide)


def _curves(families: dict[str, Family], budgets: list[float], sizes: int) -> Curves:
    baseline, curves = next(iter(families.values())), {}
    for budget in budgets:
        factor = baseline.rules.width_for(baseline.config, budget) / baseline.config.model.hidden_dim
        for label, family in families.items():
            widths = family.widths_around(factor * family.config.model.hidden_dim, sizes)
            curves[label, budget_label(budget)] = Curve(family, budget, widths)
    return curves


def _choose_widths(curves: Curves) -> Generator[Any, Any, tuple[dict[Key, int], Runs]]:
    found = dict(zip(curves, (yield from search_sizes(list(curves.values()), MOST_ADDED_SIZES)), strict=True))
    by_arm: dict[str, dict[str, list[ExecutorStep]]] = {}
    for (label, budget), trials in found.items():
        if trials[best_width(trials)].loss == math.inf:
            raise InputError(f"every size of {label} diverged at {budget} FLOPs; lower the learning rate")
        by_arm.setdefault(label, {})[budget] = [trial.step for trial in trials.values()]
    return {key: best_width(trials) for key, trials in found.items()}, by_arm


def _rounds(curves: Curves, widths: Mapping[Key, int], seeds: int) -> Rounds:
    by_budget: dict[str, list[list[ExecutorStep]]] = {}
    for key, curve in curves.items():
        by_budget.setdefault(key[1], []).append(_seeded_runs(curve, widths[key], seeds))
    return {budget: list(zip(*arms, strict=True)) for budget, arms in by_budget.items()}


def _seeded_runs(curve: Curve, width: int, count: int) -> list[ExecutorStep]:
    """Each budget has its own seeds, so its noise is independent of the others', and of any tuning or search."""
    first = curve.family.config.seed + zlib.crc32(budget_label(curve.budget).encode())
    return [curve.run(width, seed=(first + number) % 2**32, suffix=f"-seed{number}") for number in range(1, count + 1)]


def _lost_and_kept(families: dict[str, Family], rounds: Rounds) -> Iterator[tuple[str, set[str], set[str]]]:
    """Rounding can scale two different configs to the same one, whose runs would then say nothing about either."""
    (baseline, first), *variants = families.items()
    for (number, (label, family)), (budget, (runs, *_)) in itertools.product(enumerate(variants, 1), rounds.items()):
        declared = [first.config, family.config]
        kept = remaining_differences(declared, [runs[0].config, runs[number].config])
        arms = "both arms" if len(variants) == 1 else f"{baseline} and {label}"
        yield f"at {format_flops(float(budget))} FLOPs {arms} scale to the same", differences(*declared) - kept, kept


def _require_differences(families: dict[str, Family], rounds: Rounds) -> None:
    for problem, lost, kept in _lost_and_kept(families, rounds):
        if lost and not kept:
            raise InputError(
                f"{problem} {', '.join(sorted(lost))}, so nothing is left to compare; "
                "use a larger budget, or other rules="
            )


def _erased_differences(families: dict[str, Family], rounds: Rounds, tuned: Sequence[str]) -> Iterator[str]:
    if not tuned:  # Tuning may rightly give two arms the same value.
        _require_differences(families, rounds)
    for problem, lost, _ in _lost_and_kept(families, rounds):
        if names := sorted(lost - set(tuned)):
            yield f"{problem} {', '.join(names)}"


def _variants_without_fair_rate(families: dict[str, Family], tuned: Sequence[str]) -> tuple[str, ...]:
    """A variant that differs only in its rate is a question about the rate, and so needs no tuning."""
    if (rate := "optimizer.learning_rate") in tuned:
        return ()
    (_, baseline), *variants = families.items()
    return tuple(label for label, each in variants if differ_beyond(baseline.config, each.config, rate))


def _is_settled(folder: str) -> bool:
    """More seeds cannot help a variant once it has a verdict, or once a run has diverged."""
    found = read_findings(folder, "verdict.json")
    verdicts = found["variants"].values() if "variants" in found else [found]
    return all(each["conclusion"] != "undecided" or each["speedup"] is None for each in verdicts)
