"""The figures of scaling studies, as Plotly's JSON."""

import html
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from infra.units import format_count, format_flops
from steps.studies.scaling.law import Law, Run
from steps.studies.scaling.optimum import interpolate
from steps.studies.scaling.speedup import LARGEST_SPEEDUP

Figure = dict[str, Any]

_COLOURS = ("#4477aa", "#ee6677", "#228833", "#aa3377", "#66ccee", "#ccbb44")  # Paul Tol's bright scheme.
_DASHES = ("solid", "dash")


def law_against_runs(runs: Sequence[Run], law: Law) -> Figure:
    measured, fitted = [run.loss for run in runs], [law.loss_at(run.parameters, run.tokens) for run in runs]
    sizes = [f"{format_count(run.parameters)} parameters, {format_count(run.tokens)} tokens" for run in runs]
    ends = [min(measured), max(measured)]
    traces = [_line(ends, ends, 0, name="a perfect fit"), _dots(fitted, measured, 1, name="runs", text=sizes)]
    return _figure("The law against the runs", "fitted loss", "measured loss", traces, x_type="linear")


def isoflop_curves(optima: Mapping[str, dict[str, Any]]) -> Figure:
    """`optima` holds the result of `describe_optima` for each arm."""
    traces = []
    for arm, (label, found) in enumerate(optima.items()):
        for colour, budget in enumerate(found["budgets"]):
            name = html.escape(f"{label} {format_flops(budget['flops'])}".strip())
            about: dict[str, Any] = {"legendgroup": name, "name": name}
            sizes, losses = zip(*budget["sizes"], strict=True)
            traces.append(_dots(sizes, losses, colour, showlegend=False, **about))
            if len(budget["sizes"]) > 1:
                traces.append(_line(*interpolate(budget["sizes"], 64), colour, dash=_DASHES[arm], **about))
            if not budget["at_edge"]:
                best = [budget["parameters"]], [budget["loss"]]
                traces.append(_dots(*best, colour, symbol="star", size=13, showlegend=False, **about))
    return _figure("IsoFLOP curves", "parameters", "held-out loss", traces)


def loss_against_compute(verdict: dict[str, Any]) -> Figure:
    traces = []
    for colour, role in enumerate(("baseline", "variant")):
        name, law = html.escape(verdict[role]), verdict["laws"][role]
        points = [(each[role]["flops"], loss) for each in verdict["budgets"] for loss in each[role]["losses"]]
        flops = np.geomspace(points[0][0] / 1.3, points[-1][0] * 2, 64)
        fitted = law["E"] + law["A"] * flops ** -law["alpha"]
        spent, losses = zip(*points, strict=True)
        traces.append(_dots(spent, losses, colour, name=name, legendgroup=name))
        traces.append(_line(flops.tolist(), fitted.tolist(), colour, name=name, legendgroup=name, showlegend=False))
    return _over_budgets(verdict, "Loss against compute, with the fits", verdict["measure"].replace("_", " "), traces)


def speedup_against_scale(verdict: dict[str, Any]) -> Figure:
    flops, factors = ([each[name] for each in verdict["budgets"]] for name in ("flops", "speedup"))
    # A bar that reaches the limit has no end, and would flatten all others if it were drawn in full.
    low, high = np.array([each["interval"] or [each["speedup"]] * 2 for each in verdict["budgets"]]).T
    bars = {"array": (high - factors).tolist(), "arrayminus": (factors - low).tolist(), "symmetric": False}
    traces = [
        _line([flops[0] / 1.3, flops[-1] * 1.3], [1, 1], 0, name=html.escape(verdict["baseline"])),
        _dots(flops, factors, 1, name=html.escape(verdict["variant"]), error_y=bars),
    ]
    figure = _over_budgets(verdict, "Speed-up against scale, with 95% intervals", "effective speed-up", traces)
    figure["layout"]["yaxis"]["type"] = "log"
    if max(high.max(), 1 / low.min()) > LARGEST_SPEEDUP / 2:
        figure["layout"]["yaxis"]["range"] = np.log10([min(*factors, 1) / 4, max(*factors, 1) * 4]).tolist()
    return figure


def _over_budgets(verdict: dict[str, Any], title: str, y_title: str, traces: list[dict[str, Any]]) -> Figure:
    """Mark only the budgets on the axis of FLOPs, where Plotly's own labels would run into each other."""
    budgets = [each["flops"] for each in verdict["budgets"]]
    figure = _figure(title, "FLOPs", y_title, traces)
    figure["layout"]["xaxis"] |= {"tickvals": budgets, "ticktext": [format_flops(each) for each in budgets]}
    return figure


def _dots(x: Any, y: Any, colour: int, symbol: str = "circle", size: int = 8, **further: Any) -> dict[str, Any]:
    marker = {"color": _COLOURS[colour % len(_COLOURS)], "symbol": symbol, "size": size}
    return {"type": "scatter", "mode": "markers", "x": list(x), "y": list(y), "marker": marker, **further}


def _line(x: Any, y: Any, colour: int, dash: str = "solid", **further: Any) -> dict[str, Any]:
    line = {"color": _COLOURS[colour % len(_COLOURS)], "dash": dash, "width": 1.5}
    return {"type": "scatter", "mode": "lines", "x": list(x), "y": list(y), "line": line, **further}


def _figure(title: str, x_title: str, y_title: str, traces: list[dict[str, Any]], x_type: str = "log") -> Figure:
    x_axis = {"title": {"text": x_title}, "type": x_type, "exponentformat": "e", "minorloglabels": "complete"}
    return {
        "data": traces,
        "layout": {"title": {"text": title}, "xaxis": x_axis, "yaxis": {"title": {"text": y_title}}},
    }
