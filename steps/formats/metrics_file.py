"""Read and encode `metrics.jsonl`, which has a row for each step that a run logged."""

import json
import math
from typing import Any

from infra import InputError
from infra.storage import store_for

Row = dict[str, Any]

LAYERS = "layer/"  # The statistics of the layers are named `layer/LAYER/NAME`. Only some rows have them.


def metrics_url(run: str) -> str:
    return f"{run}/metrics.jsonl"


def without_layers(row: Row) -> Row:
    return {name: value for name, value in row.items() if not name.startswith(LAYERS)}


def to_line(row: Row) -> bytes:
    """JSON has no NaN and no infinity, so those become null."""
    finite = {
        name: None if isinstance(value, float) and not math.isfinite(value) else value for name, value in row.items()
    }
    return json.dumps(finite).encode() + b"\n"


def read_lines(run: str) -> bytes:
    """Return the file unparsed. A run that has logged nothing yet has none."""
    return store_for(run).read(metrics_url(run)) or b""


def read_rows(run: str) -> list[Row]:
    try:
        return [json.loads(line) for line in read_lines(run).splitlines()]
    except ValueError:
        raise InputError(f"{metrics_url(run)} is damaged; restore it, or redo that run with --force") from None
