"""The parts of which studies make their figures, as Plotly's JSON."""

from typing import Any

Figure = dict[str, Any]

DASHES = ("solid", "dash", "dot", "dashdot")
_COLOURS = ("#4477aa", "#ee6677", "#228833", "#aa3377", "#66ccee", "#ccbb44")  # Paul Tol's bright scheme.


def dots(x: Any, y: Any, colour: int, symbol: str = "circle", size: int = 8, **further: Any) -> dict[str, Any]:
    marker = {"color": _COLOURS[colour % len(_COLOURS)], "symbol": symbol, "size": size}
    return {"type": "scatter", "mode": "markers", "x": list(x), "y": list(y), "marker": marker, **further}


def line(x: Any, y: Any, colour: int, dash: str = "solid", **further: Any) -> dict[str, Any]:
    line = {"color": _COLOURS[colour % len(_COLOURS)], "dash": dash, "width": 1.5}
    return {"type": "scatter", "mode": "lines", "x": list(x), "y": list(y), "line": line, **further}


def figure_of(title: str, x_title: str, y_title: str, traces: list[dict[str, Any]], x_type: str = "log") -> Figure:
    x_axis = {"title": {"text": x_title}, "type": x_type, "exponentformat": "e", "minorloglabels": "complete"}
    return {
        "data": traces,
        "layout": {"title": {"text": title}, "xaxis": x_axis, "yaxis": {"title": {"text": y_title}}},
    }
