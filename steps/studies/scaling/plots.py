"""The figures of scaling studies, as Plotly's JSON."""

import html
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from infra.units import format_count, format_flops
from steps.studies.figures import DASHES, Figure, dots, figure_of, line
from steps.studies.scaling.law import Law, Run
from steps.studies.scaling.optimum import interpolate
from steps.studies.scaling.speedup import LARGEST_SPEEDUP


def law_against_runs(runs: Sequence[Run], law: Law) -> Figure:
    measured, fitted = [run.loss for run in runs], [law.loss_at(run.parameters, run.tokens) for run in runs]
    sizes = [f"{format_count(run.parameters)} parameters, {format_count(run.tokens)} tokens" for run in runs]
    ends = [min(measured), max(measured)]
    traces = [line(ends, ends, 0, name="a perfect fit"), dots(fitted, measured, 1, name="runs", text=sizes)]
    return figure_of("The law against the runs", "fitted loss", "measured loss", traces, x_type="linear")


def isoflop_curves(optima: Mapping[str, dict[str, Any]]) -> Figure:
    """`optima` holds the result of `describe_optima` for each arm."""
    traces = []
    for arm, (label, found) in enumerate(optima.items()):
        for colour, budget in enumerate(found["budgets"]):
            name = html.escape(f"{label} {format_flops(budget['flops'])}".strip())
            about: dict[str, Any] = {"legendgroup": name, "name": name}
            sizes, losses = zip(*budget["sizes"], strict=True)
            traces.append(dots(sizes, losses, colour, showlegend=False, **about))
            if len(budget["sizes"]) > 1:
                traces.append(line(*interpolate(budget["sizes"], 64), colour, dash=DASHES[arm % len(DASHES)], **about))
            if not budget["at_edge"]:
                best = [budget["parameters"]], [budget["loss"]]
                traces.append(dots(*best, colour, symbol="star", size=13, showlegend=False, **about))
    return figure_of("IsoFLOP curves", "parameters", "held-out loss", traces)


def loss_against_compute(verdicts: Sequence[dict[str, Any]]) -> Figure:
    """There is a verdict for each variant, and all have the same baseline."""
    traces = []
    for colour, (verdict, role) in enumerate([(verdicts[0], "baseline"), *((each, "variant") for each in verdicts)]):
        name, law = html.escape(verdict[role]), verdict["laws"][role]
        points = [(each[role]["flops"], loss) for each in verdict["budgets"] for loss in each[role]["losses"]]
        flops = np.geomspace(points[0][0] / 1.3, points[-1][0] * 2, 64)
        fitted = law["E"] + law["A"] * flops ** -law["alpha"]
        spent, losses = zip(*points, strict=True)
        traces.append(dots(spent, losses, colour, name=name, legendgroup=name))
        traces.append(line(flops.tolist(), fitted.tolist(), colour, name=name, legendgroup=name, showlegend=False))
    measure = verdicts[0]["measure"].replace("_", " ")
    return _over_budgets(verdicts[0], "Loss against compute, with the fits", measure, traces)


def speedup_against_scale(verdicts: Sequence[dict[str, Any]]) -> Figure:
    flops = np.array([each["flops"] for each in verdicts[0]["budgets"]])
    traces = [line([flops[0] / 1.3, flops[-1] * 1.3], [1, 1], 0, name=html.escape(verdicts[0]["baseline"]))]
    measured, reach = [1.0], 1.0
    for number, verdict in enumerate(verdicts):
        factors = [each["speedup"] for each in verdict["budgets"]]
        low, high = np.array([each["interval"] or [each["speedup"]] * 2 for each in verdict["budgets"]]).T
        bars = {"array": (high - factors).tolist(), "arrayminus": (factors - low).tolist(), "symmetric": False}
        apart = flops * 1.03 ** (number - (len(verdicts) - 1) / 2)  # The bars would hide each other.
        traces.append(dots(apart.tolist(), factors, number + 1, name=html.escape(verdict["variant"]), error_y=bars))
        measured, reach = measured + factors, max(reach, high.max(), 1 / low.min())
    figure = _over_budgets(verdicts[0], "Speed-up against scale, with 95% intervals", "effective speed-up", traces)
    figure["layout"]["yaxis"]["type"] = "log"
    if reach > LARGEST_SPEEDUP / 2:  # Such a bar has no end, and would flatten all others if it were drawn in full.
        figure["layout"]["yaxis"]["range"] = np.log10([min(measured) / 4, max(measured) * 4]).tolist()
    return figure


def _over_budgets(verdict: dict[str, Any], title: str, y_title: str, traces: list[dict[str, Any]]) -> Figure:
    """Mark only the budgets on the axis of FLOPs, where Plotly's own labels would run into each other."""
    budgets = [each["flops"] for each in verdict["budgets"]]
    figure = figure_of(title, "FLOPs", y_title, traces)
    figure["layout"]["xaxis"] |= {"tickvals": budgets, "ticktext": [format_flops(each) for each in budgets]}
    return figure
