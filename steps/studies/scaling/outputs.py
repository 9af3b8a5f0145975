"""Write the files of a scaling step."""

import json
from collections.abc import Mapping
from typing import Any

from infra.storage import store_for
from steps.formats.summary_file import write_summary

FORMAT = 1


def write_findings(folder: str, name: str, findings: dict[str, Any]) -> None:
    store_for(folder).write(f"{folder}/{name}", json.dumps({"format": FORMAT, **findings}, indent=1).encode())


def write_for_people(folder: str, summary: list[str], figures: Mapping[str, dict[str, Any]]) -> None:
    for name, figure in figures.items():
        store_for(folder).write(f"{folder}/{name}.plotly.json", json.dumps(figure).encode())
    write_summary(folder, summary)
