"""Make all that a prefix records older, as if time had passed."""

import base64
import json
import zlib
from functools import partial
from pathlib import Path

from executor.records.state import update_state
from executor.upkeep.inventory import Inventory


def let_days_pass(prefix, days):
    seconds = days * 86400
    for step in Inventory(prefix).steps:
        update_state(step.path, partial(_aged, seconds))
    for file in Path(prefix, ".stepstone/runs").iterdir():
        if not file.suffix:
            run = json.loads(file.read_text())
            run["time"] -= seconds
            if run.get("history"):
                history = json.loads(zlib.decompress(base64.b64decode(run["history"])))
                history["keys"] = {key: when - seconds for key, when in history["keys"].items()}
                run["history"] = base64.b64encode(zlib.compress(json.dumps(history).encode())).decode()
            file.write_text(json.dumps(run))


def _aged(seconds, state):
    state.updated -= seconds
    if state.result:
        state.result.finished -= seconds
    return state
