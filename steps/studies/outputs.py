"""Write the files of a study's step, and read its findings back."""

import json
from collections.abc import Mapping
from typing import Any

from infra import InputError
from infra.errors import require_format
from infra.storage import store_for
from steps.formats.summary_file import write_summary
from steps.formats.tokens.tokenizer_files import read_json

FORMAT = 1


def write_findings(folder: str, name: str, findings: dict[str, Any]) -> None:
    store_for(folder).write(f"{folder}/{name}", json.dumps({"format": FORMAT, **findings}, indent=1).encode())


def read_findings(folder: str, name: str) -> dict[str, Any]:
    if (findings := read_json(f"{folder}/{name}")) is None:
        raise InputError(f"{folder} has no {name}; redo that step with --force")
    require_format(folder, findings["format"], FORMAT)
    return findings


def write_figures(folder: str, figures: Mapping[str, dict[str, Any]]) -> None:
    for name, figure in figures.items():
        store_for(folder).write(f"{folder}/{name}.plotly.json", json.dumps(figure).encode())


def write_for_people(folder: str, summary: list[str], figures: Mapping[str, dict[str, Any]]) -> None:
    write_figures(folder, figures)
    write_summary(folder, summary)
