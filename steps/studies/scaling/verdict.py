"""Turn the finished runs of a ladder into a verdict, as JSON and in words."""

import statistics
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from infra import InputError
from infra.table import columns
from infra.units import format_flops, plural
from steps.analysis.common_text import ScoredAgain
from steps.analysis.fairness import MEASURES, measure_of, unequal_budgets, unequal_tokenizers
from steps.analysis.like_results import like_results
from steps.formats.metrics_file import read_rows
from steps.formats.run_result import RunResult
from steps.studies.scaling.looks import Look
from steps.studies.scaling.speedup import LARGEST_SPEEDUP, Ladder, estimate_speedups, fit_power_law, seeds_to_decide

_CONCLUSIONS = {1: "better", -1: "worse", 0: "undecided"}
_TRENDS = {1: "grows", -1: "shrinks", 0: "unclear"}

Arm = list[list[RunResult]]  # A row for each budget, with a run for each seed.


def reach_verdict(runs: Mapping[str, Mapping[str, list[str]]], look: Look, again: ScoredAgain) -> dict[str, Any]:
    """`runs` holds the folders of the baseline and then of the variant, by the label of their budget."""
    (baseline_label, by_budget), (variant_label, _) = runs.items()
    budgets = sorted(by_budget, key=float)
    by_path = like_results((path for arm in runs.values() for row in arm.values() for path in row), again)
    baseline, variant = ([[by_path[path] for path in arm[each]] for each in budgets] for arm in runs.values())
    results = [result for arm in (baseline, variant) for row in arm for result in row]
    verdict = {"speedup": None, "interval": None, "conclusion": "undecided"}
    about = {"baseline": baseline_label, "variant": variant_label, "seeds": look.seeds}
    if diverged := [result.folder.rpartition("/")[2] for result in results if result.outcome != "success"]:
        reason = f"{', '.join(diverged)} diverged, and the other seeds alone would flatter that arm"
        return verdict | about | {"warnings": [reason]}

    measure = measure_of(results)
    losses = [np.array([[run.require_score(measure) for run in row] for row in arm]) for arm in (baseline, variant)]
    flops = [np.array([float(row[0].size.flops) for row in arm]) for arm in (baseline, variant)]
    ladder = Ladder(losses[0], losses[1], flops[0], flops[1], _rates(variant) / _rates(baseline))
    found, risk = estimate_speedups(ladder), look.risk_left
    warnings = list(unequal_tokenizers(results))
    for rows in zip(baseline, variant, strict=True):
        warnings += (
            f"{text}; the speed-up allows for that" for text in unequal_budgets(dict(zip(runs, rows, strict=True)))
        )
    if not found.baseline_falls:
        warnings.append(
            "the baseline's loss does not clearly fall with compute, so the factor is loose; widen the budgets"
        )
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
        "more_seeds": seeds_to_decide(ladder) if conclusion == "undecided" else None,
        "time_speedup": found.in_time.factor,
        "time_interval": found.in_time.interval(risk),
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


def summarise_verdict(verdict: dict[str, Any]) -> list[str]:
    baseline, variant = verdict["baseline"], verdict["variant"]
    warnings = [f"WARNING: {warning}." for warning in verdict["warnings"]]
    if verdict["speedup"] is None:
        return [*warnings, f"Verdict on {variant} against {baseline}: undecided."]
    rows: list[tuple[str, ...]] = [("FLOPs", baseline, variant, "speed-up")]
    for each in verdict["budgets"]:
        means = (f"{statistics.fmean(each[role]['losses']):.4f}" for role in ("baseline", "variant"))
        rows.append((format_flops(each["flops"]), *means, _format_factor(each["speedup"], each["interval"])))
    measure = "Held-out loss" if verdict["measure"] == "loss" else "Bits per byte"
    trend = "no clear trend" if verdict["trend"] == "unclear" else f"it {verdict['trend']}"
    factors = [
        ("in FLOPs", _format_factor(verdict["speedup"], verdict["interval"])),
        ("in measured time", _format_factor(verdict["time_speedup"], verdict["time_interval"])),
        ("with 10× the compute", f"{trend}, {_format_factor(verdict['trend_factor'], verdict['trend_interval'])}"),
    ]
    return [
        f"{measure}, as the mean of {plural(verdict['seeds'], 'seed')}:",
        *columns(rows),
        "",
        f"Effective speed-up of {variant} over {baseline}, with 95% intervals:",
        *columns(factors),
        "",
        *warnings,
        f"Verdict: {_conclusion_in_words(verdict)}",
    ]


def _conclusion_in_words(verdict: dict[str, Any]) -> str:
    if verdict["conclusion"] != "undecided":
        return f"{verdict['variant']} is {verdict['conclusion']} than {verdict['baseline']} at equal FLOPs."
    if verdict["interval"] is None:
        return "undecided. One seed gives no interval; use two or more."
    if verdict["more_seeds"] is None:
        return "undecided. The arms are so close that no practical number of seeds would decide."
    return f"undecided. If the gap is real, about {plural(verdict['more_seeds'], 'more seed')} would decide."


def _format_factor(factor: float, interval: list[float] | None) -> str:
    def spelled(value: float) -> str:
        if max(value, 1 / value) > 0.99 * LARGEST_SPEEDUP:
            return "∞" if value > 1 else "0"
        return f"{value:.3f}" if 0.95 < value < 1.05 or value < 0.1 else f"{value:.2f}"

    return f"{spelled(factor)}×" + (f" ({spelled(interval[0])} to {spelled(interval[1])})" if interval else "")


def _rates(arm: Arm) -> np.ndarray:
    """Return the FLOPs a second in each run's median step, which leaves out compiling, evaluating and restarts."""

    def rate_of(folder: str) -> float:
        if not (rates := [rate for row in read_rows(folder) if (rate := row.get("throughput/flops_per_second"))]):
            raise InputError(f"{folder} has no metrics.jsonl; restore it, or redo that run with --force")
        return statistics.median(rates)

    return np.array([[rate_of(run.folder) for run in row] for row in arm])
