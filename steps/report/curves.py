"""Thin a `metrics.jsonl` of any length to what a chart can show. Only the rows that are kept are parsed."""

import itertools
import json
import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import Any

from steps.formats.metrics_file import LAYERS, without_layers

Columns = dict[str, list[Any]]

_LOSS = re.compile(rb'"train/loss": (-?\d[^,}]*)')
_UNDRAWN = ("throughput/flops_per_second", "moe/router_z_loss", "moe/max_load", "moe/balance_loss")
_FEWEST_POINTS, _MOST_POINTS = 20, 1000
_LAYERS = f'"{LAYERS}'.encode()
_MOST_COLUMNS = 120  # Of a heat map.


def thin(data: bytes, numbers: int) -> dict[str, Columns]:
    """Reduce the metrics to about `numbers` values, as columns for training and for evaluation, plus the last row.

    A point's training loss is the mean over the rows that it stands for, and `peak` is the highest of those losses.
    """
    data = data[: data.rfind(b"\n") + 1]
    first = data[: data.find(b"\n")]
    width = first.count(b":") - first.count(_LAYERS) or 1
    points = min(max(numbers // width, _FEWEST_POINTS), _MOST_POINTS)
    ends = sorted({data.find(b"\n", len(data) * part // points - 1) + 1 for part in range(1, points + 1)} - {0})
    training = []
    for start, end in itertools.pairwise([0, *ends]):
        row, losses = _row_at(data, end - 1), [*map(float, _LOSS.findall(data, start, end))]
        row = {
            name: value for name, value in row.items() if not name.startswith(("eval", LAYERS)) and name not in _UNDRAWN
        }
        training.append(row | ({"train/loss": sum(losses) / len(losses), "peak": max(losses)} if losses else {}))
    places = [*_ends_of_rows_with(b'"eval', data)]
    rows = (_row_at(data, place) for place in places[:: -max(math.ceil(len(places) / points), 1)][::-1])
    evaluations = [{name: value for name, value in row.items() if name.startswith(("eval", "step"))} for row in rows]
    last = without_layers(_row_at(data, len(data) - 1))
    return {"training": _columns(training), "evaluations": _columns(evaluations), "last": last}


def thin_layers(data: bytes, numbers: int, spikes: Collection[int]) -> dict[str, Any]:
    """Reduce the statistics of the layers to about `numbers` values. The rows of `spikes` are always kept.

    Each figure gets its `steps`, its `layers`, and for each layer a list of `values`. What was not finite is None.
    """
    data = data[: data.rfind(b"\n") + 1]
    if not (places := [*_ends_of_rows_with(_LAYERS, data)]):
        return {}
    columns = min(max(numbers // len(_row_at(data, places[0]) or [0]), _FEWEST_POINTS), _MOST_COLUMNS)
    starts = (data.find(b'{"step": %d,' % step) for step in spikes)
    places = places[:: -math.ceil(len(places) / columns)] + [data.find(b"\n", start) for start in starts if start >= 0]
    found: dict[str, dict[int, dict[str, Any]]] = defaultdict(lambda: defaultdict(dict))
    for row in (_row_at(data, place) for place in sorted(set(places))):
        for name, value in row.items():
            if name.startswith(LAYERS) and "step" in row:
                layer, _, figure = name.removeprefix(LAYERS).partition("/")
                found[figure][row["step"]][layer] = _round_for_chart(value)
    return {figure: _as_grid(by_step) for figure, by_step in found.items()}


def _as_grid(by_step: dict[int, dict[str, Any]]) -> dict[str, Any]:
    layers = list(dict.fromkeys(layer for by_layer in by_step.values() for layer in by_layer))
    values = [[by_layer.get(layer) for by_layer in by_step.values()] for layer in layers]
    return {"steps": list(by_step), "layers": layers, "values": values}


def _ends_of_rows_with(text: bytes, data: bytes) -> Iterator[int]:
    place = 0
    while (place := data.find(text, place)) >= 0:
        yield (place := data.find(b"\n", place))


def _row_at(data: bytes, newline: int) -> dict[str, Any]:
    try:
        row = json.loads(data[data.rfind(b"\n", 0, newline) + 1 : newline], parse_constant=lambda _: None)
    except ValueError:
        return {}
    return row if isinstance(row, dict) else {}


def _columns(rows: list[dict[str, Any]]) -> Columns:
    rows = [row for row in rows if "step" in row]
    names = dict.fromkeys(name for row in rows for name in row)
    return {name: [_round_for_chart(row.get(name)) for row in rows] for name in names}


def _round_for_chart(value: Any) -> Any:
    return float(f"{value:.5g}") if isinstance(value, float) else value
