"""The verdicts, summaries and figures that steps leave, as many as a page can hold."""

import base64
import contextlib
import json
import math
from typing import Any, NamedTuple

from executor.upkeep.inventory import Stored
from infra.folder_names import SUMMARY_FILE
from infra.storage import read_each, store_for
from infra.units import format_bytes

_FIGURE_TYPES = {".plotly.json": "plotly", ".svg": "image/svg+xml", ".png": "image/png", ".jpg": "image/jpeg"}
_MOST_FIGURES, _FIGURE_BYTES = 40, 2**24  # The byte limit is for all figures together.
_MOST_SUMMARIES, _SUMMARY_BYTES = 40, 2**14  # The byte limit is for each summary.
_VERDICT_FILES = ("verdict.json", "comparison.json", "mixture.json", "rewards.json", "coordinates.json")
_MOST_VERDICTS = 10

# Plotly's WebGL traces need `eval`, and its maps need a server. The page allows neither.
_PLAIN_TRACES = {"scattergl": "scatter", "scatterpolargl": "scatterpolar"}
_UNDRAWABLE_TRACES = (
    "scatter3d",
    "surface",
    "mesh3d",
    "cone",
    "streamtube",
    "volume",
    "isosurface",
    "splom",
    "parcoords",
)
_UNDRAWABLE_TRACES_BY_PREFIX = ("scattermap", "densitymap", "choropleth", "scattergeo")


class FigureFile(NamedTuple):
    step: Stored
    name: str
    size: int


def read_verdicts(steps: list[Stored]) -> list[dict[str, Any]]:
    """Return the sentences with which each study ends, the weightiest kind of study first."""
    by_url = {
        f"{each.path}/{name}": each
        for name in _VERDICT_FILES
        for each in steps
        # A ladder's interim look has no summary.
        if _outputs(each).get(name, math.inf) < _FIGURE_BYTES
        and (name == "mixture.json" or SUMMARY_FILE in _outputs(each))
    }
    verdicts = []
    for url, data in read_each(lambda url: store_for(url).read(url) or b"", [*by_url][:_MOST_VERDICTS]).items():
        with contextlib.suppress(ValueError, LookupError, TypeError):  # A user's own step may write such a file too.
            if lines := [str(line)[:_SUMMARY_BYTES] for line in json.loads(data)["headline"]]:
                verdicts.append({"name": by_url[url].state.name, "lines": lines})
    return verdicts


def read_summaries(steps: list[Stored]) -> dict[str, Any]:
    by_url = {f"{each.path}/{SUMMARY_FILE}": each for each in steps if SUMMARY_FILE in _outputs(each)}
    summaries = []
    for url, data in read_each(lambda url: store_for(url).read(url) or b"", [*by_url][:_MOST_SUMMARIES]).items():
        summaries.append({"name": by_url[url].state.name, "text": data[:_SUMMARY_BYTES].decode(errors="replace")})
        if len(data) > _SUMMARY_BYTES:
            rest = format_bytes(len(data) - _SUMMARY_BYTES)
            summaries[-1]["notice"] = f"This is cut short. Another {rest} are in {by_url[url].key}/{SUMMARY_FILE}."
    return {"summaries": summaries, "summaries_left_out": len(by_url) - len(summaries)}


def read_figures(steps: list[Stored]) -> dict[str, Any]:
    outputs = (FigureFile(each, name, size) for each in steps for name, size in sorted(_outputs(each).items()))
    files = [file for file in outputs if file.name.lower().endswith(tuple(_FIGURE_TYPES))]
    shown, room = list[FigureFile](), _FIGURE_BYTES
    for file in files:
        if file.size <= room and len(shown) < _MOST_FIGURES:
            shown.append(file)
            room -= file.size
    figures = [{"step": file.step.state.name, "file": file.name} | _read_figure(file) for file in shown]
    return {"figures": figures, "figures_left_out": len(files) - len(shown)}


def _outputs(step: Stored) -> dict[str, int]:
    return step.state.result.outputs if step.state.result else {}


def _read_figure(file: FigureFile) -> dict[str, Any]:
    if (data := store_for(file.step.path).read(f"{file.step.path}/{file.name}")) is None:
        return {"problem": "This file has been deleted."}
    kind = next(kind for ending, kind in _FIGURE_TYPES.items() if file.name.lower().endswith(ending))
    if kind != "plotly":
        return {"image": f"data:{kind};base64,{base64.b64encode(data).decode()}"}
    try:
        figure = json.loads(data, parse_constant=lambda _: None)
        traces, layout = [dict(trace) for trace in figure["data"]], dict(figure.get("layout", {}))
    except (ValueError, KeyError, TypeError):
        return {"problem": "This is no Plotly figure: it must be a JSON object with a list under “data”."}
    for trace in traces:
        kind = str(trace.get("type", "scatter"))
        if kind in _UNDRAWABLE_TRACES or kind.startswith(_UNDRAWABLE_TRACES_BY_PREFIX):
            return {"problem": f"The report cannot draw a {kind} trace. Save this figure as a PNG or an SVG instead."}
        trace["type"] = _PLAIN_TRACES.get(kind, kind)
    return {"plotly": {"data": traces, "layout": layout}}
