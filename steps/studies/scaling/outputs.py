"""Write the files of a scaling step."""

import json
from collections.abc import Mapping
from typing import Any

from executor.records.layout import SUMMARY_FILE
from infra.storage import store_for

FORMAT = 1


def write_findings(folder: str, name: str, findings: dict[str, Any]) -> None:
    store_for(folder).write(f"{folder}/{name}", json.dumps({"format": FORMAT, **findings}, indent=1).encode())


def write_for_people(folder: str, summary: list[str], figures: Mapping[str, dict[str, Any]]) -> None:
    for name, figure in figures.items():
        store_for(folder).write(f"{folder}/{name}.plotly.json", json.dumps(figure).encode())
    store_for(folder).write(f"{folder}/{SUMMARY_FILE}", "\n".join([*summary, ""]).encode())
