"""A ladder's verdicts in words."""

import statistics
from collections.abc import Iterator, Sequence
from typing import Any

from infra.table import columns
from infra.units import format_flops, plural
from steps.studies.scaling.speedup import LARGEST_SPEEDUP

Verdict = dict[str, Any]


def summarise_verdicts(verdicts: Sequence[Verdict], tuning: dict[str, Any]) -> list[str]:
    scored = [each for each in verdicts if each["speedup"] is not None]
    warnings = dict.fromkeys(warning for each in verdicts for warning in each["warnings"])
    return [
        *(_tuning_lines(tuning) if tuning else ()),
        *(_loss_lines(scored) if scored else ()),
        *(_speedup_lines(scored, len(verdicts)) if scored else ()),
        *(f"WARNING: {warning}." for warning in warnings),
        *(f"Verdict: {conclusion_in_words(each)}" for each in verdicts),
    ]


def headline_of(verdict: Verdict) -> str:
    if verdict["speedup"] is None:
        return conclusion_in_words(verdict)
    return f"{conclusion_in_words(verdict)} Speed-up: {_format_factor(verdict['speedup'], verdict['interval'])}."


def conclusion_in_words(verdict: Verdict) -> str:
    baseline, variant, caveat = verdict["baseline"], verdict["variant"], verdict["caveat"]
    if verdict["conclusion"] != "undecided":
        sentence = f"{variant} is {verdict['conclusion']} than {baseline} at equal FLOPs"
        return f"{sentence}, but that {caveat}." if caveat else f"{sentence}."
    sentence = f"{variant} against {baseline} is undecided" + (f", and even that {caveat}." if caveat else ".")
    if verdict["speedup"] is None:
        return sentence
    if verdict["interval"] is None:
        return f"{sentence} One seed gives no interval; use two or more."
    if verdict["more_seeds"] is None:
        return f"{sentence} The arms are so close that no practical number of seeds would decide."
    return f"{sentence} If the gap is real, about {plural(verdict['more_seeds'], 'more seed')} would decide."


def _tuning_lines(tuning: dict[str, Any]) -> Iterator[str]:
    rows = [("arm", "FLOPs", "trials", *(name.rpartition(".")[2] for name in tuning["settings"]), "")]
    for label, arm in tuning["arms"].items():
        for each in arm["budgets"]:
            values = (f"{each['chosen'][name]:g} (+{each['sensitivity'][name]:.2%})" for name in tuning["settings"])
            carried = ", ".join(f"{value:g}" for value in each.get("carried", {}).values())
            note = carried and f"checked; the rule gave {carried}"
            rows.append((label, format_flops(each["flops"]), str(each["trial_count"]), *values, note))
    yield "Tuned values, each with the rise in loss if it is halved or doubled:"
    yield from columns(rows)
    costs = ", ".join(f"{format_flops(arm['flops'])} for {label}" for label, arm in tuning["arms"].items())
    yield f"Tuning took these FLOPs: {costs}. Other seeds gave the losses below."
    yield ""


def _loss_lines(verdicts: Sequence[Verdict]) -> Iterator[str]:
    first = verdicts[0]
    rows = [["FLOPs", first["baseline"], *(title for each in verdicts for title in (each["variant"], "speed-up"))]]
    for budgets in zip(*(each["budgets"] for each in verdicts), strict=True):
        rows.append([format_flops(budgets[0]["flops"]), _mean_loss(budgets[0]["baseline"])])
        for each in budgets:
            rows[-1] += [_mean_loss(each["variant"]), _format_factor(each["speedup"], each["interval"])]
    measure = "Held-out loss" if first["measure"] == "loss" else "Bits per byte"
    yield f"{measure}, as the mean of {plural(first['seeds'], 'seed')}:"
    yield from columns(rows)
    yield ""


def _speedup_lines(verdicts: Sequence[Verdict], variants: int) -> Iterator[str]:
    titles, first = ("in FLOPs", "in measured time", "with 10× the compute"), verdicts[0]
    if variants == 1:
        yield f"Effective speed-up of {first['variant']} over {first['baseline']}, with 95% intervals:"
        yield from columns(list(zip(titles, _factors(first), strict=True)))
    else:
        yield f"Effective speed-up over {first['baseline']}, with intervals that all hold with a chance of 95%:"
        ranked = sorted(verdicts, key=lambda each: -each["speedup"])
        rows = [(each["variant"], each["conclusion"], *_factors(each)) for each in ranked]
        yield from columns([("variant", "verdict", *titles), *rows])
    yield ""


def _factors(verdict: Verdict) -> tuple[str, str, str]:
    trend = "no clear trend" if verdict["trend"] == "unclear" else f"it {verdict['trend']}"
    timed = verdict["time_speedup"]
    return (
        _format_factor(verdict["speedup"], verdict["interval"]),
        "unknown" if timed is None else _format_factor(timed, verdict["time_interval"]),
        f"{trend}, {_format_factor(verdict['trend_factor'], verdict['trend_interval'])}",
    )


def _mean_loss(arm: dict[str, Any]) -> str:
    return f"{statistics.fmean(arm['losses']):.4f}"


def _format_factor(factor: float, interval: list[float] | None) -> str:
    def spelled(value: float) -> str:
        if max(value, 1 / value) > 0.99 * LARGEST_SPEEDUP:
            return "∞" if value > 1 else "0"
        return f"{value:.3f}" if 0.95 < value < 1.05 or value < 0.1 else f"{value:.2f}"

    return f"{spelled(factor)}×" + (f" ({spelled(interval[0])} to {spelled(interval[1])})" if interval else "")
