"""Put the page together: its data, its scripts, and Plotly if there is anything to plot."""

import importlib.util
import json
import re
import string
from pathlib import Path
from typing import Any

from infra.storage import store_for
from steps.report.content import gather

_HERE = Path(__file__).parent
_SCRIPTS = ("dom.js", "charts.js", "heat_map.js", "graph.js", "page.js")


def write_page(prefix: str, run: dict[str, Any], url: str | None = None) -> str:
    """Write an experiment's page, in place of its earlier page, and return the page's location."""
    stem = re.sub(r"[^\w.-]", "_", Path(run["script"] or "experiment").stem, flags=re.ASCII)
    url = url or f"{prefix}/_reports/{stem}-{run['id'][:8]}.html"
    store_for(url).write(url, render(gather(prefix, run)).encode())
    return url


def render(content: dict[str, Any]) -> str:
    """Render the page as HTML. Users' text is embedded only as JSON, and the scripts display it only as text."""
    has_charts = content["arms"] or any("plotly" in figure for figure in content["figures"])
    return string.Template(_read("page.html")).substitute(
        style=_read("page.css"),
        data=json.dumps(content, separators=(",", ":"), default=str).replace("<", "\\u003c"),
        plotly=_plotly() if has_charts else "",
        script="\n".join(map(_read, _SCRIPTS)),
    )


def _read(name: str) -> str:
    return (_HERE / name).read_text(encoding="utf-8")


def _plotly() -> str:
    """Read the plotly.js that comes with the Python package, without importing that package, which is slow."""
    spec = importlib.util.find_spec("plotly")
    assert spec and spec.origin
    return (Path(spec.origin).parent / "package_data" / "plotly.min.js").read_text(encoding="utf-8")
