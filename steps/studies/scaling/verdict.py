"""Turn the finished runs of a ladder into a verdict on each variant."""

import statistics
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from infra import InputError
from steps.analysis.common_text import ScoredAgain
from steps.analysis.fairness import MEASURES, measure_of, unequal_budgets, unequal_tokenizers
from steps.analysis.like_results import like_results
from steps.formats.metrics_file import read_rows
from steps.formats.run_result import RunResult
from steps.studies.scaling.looks import Look
from steps.studies.scaling.speedup import Ladder, estimate_speedups, fit_power_law, seeds_to_decide

_CONCLUSIONS = {1: "better", -1: "worse", 0: "undecided"}
_TRENDS = {1: "grows", -1: "shrinks", 0: "unclear"}

Arm = list[list[RunResult]]  # A row for each budget, with a run for each seed.


def reach_verdicts(
    runs: Mapping[str, Mapping[str, list[str]]], look: Look, again: ScoredAgain, tuning: Mapping[str, Any]
) -> list[dict[str, Any]]:
    """Return a verdict for each variant.

    `runs` holds the folders of the baseline and then of the variants, by the label of their budget. `tuning` is as
    `verdict.json` has it, or empty.
    """
    baseline, *variants = runs
    budgets = sorted(runs[baseline], key=float)
    by_path = like_results((path for arm in runs.values() for row in arm.values() for path in row), again)
    arms = {label: [[by_path[path] for path in arm[each]] for each in budgets] for label, arm in runs.items()}
    measure = measure_of([result for result in by_path.values() if result.outcome == "success"])
    shared = look.shared_by(len(variants))
    return [
        _verdict({label: arms[label] for label in (baseline, variant)}, budgets, measure, shared, tuning)
        for variant in variants
    ]


def _verdict(
    arms: dict[str, Arm], budgets: list[str], measure: str, look: Look, tuning: Mapping[str, Any]
) -> dict[str, Any]:
    (baseline_label, baseline), (variant_label, variant) = arms.items()
    results = [result for arm in (baseline, variant) for row in arm for result in row]
    verdict = {"speedup": None, "interval": None, "conclusion": "undecided"}
    about = {"baseline": baseline_label, "variant": variant_label, "seeds": look.seeds}
    if diverged := [result.folder.rpartition("/")[2] for result in results if result.outcome != "success"]:
        reason = f"{', '.join(diverged)} diverged, and the other seeds alone would flatter that arm"
        return verdict | about | {"warnings": [reason]}

    losses = [np.array([[run.require_score(measure) for run in row] for row in arm]) for arm in (baseline, variant)]
    flops = [np.array([float(row[0].size.flops) for row in arm]) for arm in (baseline, variant)]
    ladder = Ladder(losses[0], losses[1], flops[0], flops[1], _rates(variant) / _rates(baseline))
    if tuning:  # A regret is a share of the loss, so that it holds in either measure.
        shares = np.array([[each["regret"] for each in tuning["arms"][label]["budgets"]] for label in arms])
        ladder = replace(ladder, regrets=shares * np.mean(losses, axis=2), tuned_settings=len(tuning["settings"]))
    found, risk = estimate_speedups(ladder), look.risk_left
    warnings = list(unequal_tokenizers(results))
    for rows in zip(baseline, variant, strict=True):
        warnings += (
            f"{text}; the speed-up allows for that" for text in unequal_budgets(dict(zip(arms, rows, strict=True)))
        )
    if not found.baseline_falls:
        warnings.append(
            "the baseline's loss does not clearly fall with compute, so the factor is loose; widen the budgets"
        )
    if unlike := _why_times_are_unlike(baseline, variant):
        warnings.append(f"there is no speed-up in time, since {unlike}")
    conclusion = _CONCLUSIONS[found.in_flops.sign(look.risk_to_decide)]

    def arm_at(number: int) -> Iterator[tuple[str, dict[str, Any]]]:
        for role, arm, scores in zip(("baseline", "variant"), (baseline, variant), losses, strict=True):
            size = arm[number][0].size
            yield (
                role,
                {
                    "flops": size.flops,
                    "parameters": size.parameters,
                    "tokens": size.tokens,
                    "losses": scores[number].tolist(),
                },
            )

    return {
        "speedup": found.in_flops.factor,
        "interval": found.in_flops.interval(risk),
        "conclusion": conclusion,
        **about,
        "more_seeds": seeds_to_decide(ladder, risk) if conclusion == "undecided" else None,
        "time_speedup": None if unlike else found.in_time.factor,
        "time_interval": None if unlike else found.in_time.interval(risk),
        "trend": _TRENDS[found.trend.sign(risk)],
        "trend_factor": found.trend.factor,
        "trend_interval": found.trend.interval(risk),
        "measure": MEASURES[measure],
        "budgets": [
            {"flops": float(budget), "speedup": each.factor, "interval": each.interval(risk), **dict(arm_at(number))}
            for number, (budget, each) in enumerate(zip(budgets, found.by_budget, strict=True))
        ],
        "laws": {role: fit_power_law(flops[n], losses[n])._asdict() for n, role in enumerate(("baseline", "variant"))},
        "warnings": warnings,
    }


def _why_times_are_unlike(baseline: Arm, variant: Arm) -> str | None:
    """The hardware may change from one budget to the next, since only the ratio at each budget counts."""
    for runs in map(list.__add__, baseline, variant):
        if not all(run.hardware for run in runs):
            return "an earlier release trained some of the runs, and did not record their hardware"
        if len(kinds := sorted({kind for run in runs for kind in run.hardware})) > 1:
            return f"runs of one budget were trained on different hardware: {' and '.join(kinds)}"
    return None


def _rates(arm: Arm) -> np.ndarray:
    """Return the FLOPs a second in each run's median step, which leaves out compiling, evaluating and restarts."""

    def rate_of(folder: str) -> float:
        if not (rates := [rate for row in read_rows(folder) if (rate := row.get("throughput/flops_per_second"))]):
            raise InputError(f"{folder} has no metrics.jsonl; restore it, or redo that run with --force")
        return statistics.median(rates)

    return np.array([[rate_of(run.folder) for run in row] for row in arm])
