"""What a tuning has found, in words and in figures."""

import html
from collections.abc import Iterator, Mapping
from typing import Any

from infra.table import columns
from steps.studies.figures import Figure, dots, figure_of


def summarise_tuning(found: dict[str, Any]) -> list[str]:
    rows = [(*(name.rpartition(".")[2] for name in found["best"]), found["metric"], "")]
    for trial in sorted(found["trials"], key=lambda trial: list(trial["values"].values())):
        score = "diverged" if trial["score"] is None else f"{trial['score']:.4f}"
        mark = "best" if trial["values"] == found["best"] else ""
        rows.append((*(f"{value:g}" for value in trial["values"].values()), score, mark))
    return [*columns(rows), *sensitivity_lines(found)]


def sensitivity_lines(found: dict[str, Any]) -> Iterator[str]:
    for name, rise in found["sensitivity"].items():
        yield f"Halving or doubling {name} costs about {rise:.2%}."


def limit_warnings(found: dict[str, Any]) -> Iterator[str]:
    for name, side in found["at_limit"].items():
        yield f"the best {name}, {found['best'][name]:g}, is at a limit: it is the {side} that the search can take"


def tuning_figures(tunings: Mapping[str, dict[str, Any]], subject: str = "") -> dict[str, Figure]:
    """Return a figure for each setting, with a colour for each of the tunings, which are given by label."""
    figures = {}
    for name in next(iter(tunings.values()))["best"]:
        traces = [
            trace
            for colour, (label, found) in enumerate(tunings.items())
            for trace in _traces(found, name, colour, html.escape(label))
        ]
        title = html.escape(f"Tuning {name}{subject}")
        figure = figures[f"tuning-{name}"] = figure_of(title, html.escape(name), "% worse than the best trial", traces)
        values = [value for trace in traces for value in trace["x"]]
        if 5 < max(values) / min(values) < 100:  # Here Plotly would label every digit, and the labels would overlap.
            figure["layout"]["xaxis"]["dtick"] = "D2"
    return figures


def _traces(found: dict[str, Any], name: str, colour: int, label: str) -> Iterator[dict[str, Any]]:
    finished = [trial for trial in found["trials"] if trial["score"] is not None]
    gaps = [100 * abs(trial["score"] - found["score"]) / (abs(found["score"]) or 1) for trial in finished]
    texts = [html.escape(", ".join(f"{key}={value:g}" for key, value in each["values"].items())) for each in finished]
    yield dots([trial["values"][name] for trial in finished], gaps, colour, name=label, legendgroup=label, text=texts)
    further: dict[str, Any] = {"legendgroup": label, "showlegend": False}
    chosen = found.get("chosen", found["best"])[name]
    yield dots([chosen], [0], colour, symbol="star", size=14, name="chosen", **further)
    if diverged := [trial["values"][name] for trial in found["trials"] if trial["score"] is None]:
        yield dots(
            diverged, [1.1 * max(gaps, default=0) or 1] * len(diverged), colour, symbol="x", name="diverged", **further
        )
