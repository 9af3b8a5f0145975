"""Read the training runs under a prefix, for analysis in Python."""

import json
import os
import warnings
from typing import Any

from executor.flags import choose_prefix
from executor.records.state import read_state
from executor.upkeep.inventory import Inventory, Stored
from executor.upkeep.stored_drift import stored_drift
from infra import InputError
from infra.storage import read_each, store_for
from steps.analysis.stored_config import StoredConfig
from steps.formats.metrics_file import read_rows
from steps.formats.run_result import read_result
from steps.formats.spikes_file import read_spikes
from steps.training.model_source import is_stored_run


class Run(dict[str, Any]):
    """One training run. It is a dict, whose items can also be read as attributes, and it can stand for its path.

    Attributes:
        name: The name of its step.
        path: Its folder.
        state: "done", "diverged", "running", "failed" or "unfinished".
        config: Its values by dotted name, such as "optimizer.learning_rate". A dataclass gives its class's name.
        metrics: The rows of its `metrics.jsonl`, as far as it has got.
        result: The content of its `result.json`, or None if it has not finished.
        spikes: For each spike and any divergence, a dict with its `step`, its `layer` and `what` happened.
        drift: Why it is out of date: an input was replaced, or the latest run of its experiment found drift.
    """

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"a run has no {name!r}, but {', '.join(self)}")
        return self[name]

    def __fspath__(self) -> str:
        return self["path"]

    def __repr__(self) -> str:
        state = self["state"] + (", drifted" if self.get("drift") else "")
        return f"<Run {self['path']}: {state}, {len(self['metrics']):,} rows>"


def load_runs(prefix: str | os.PathLike | None = None, pattern: str | None = None) -> list[Run]:
    """Return the training runs under `prefix`, by name. `pattern` is a regular expression for their names or paths.

    `pandas.json_normalize(runs)` has a row for each run, and `pandas.DataFrame(run.metrics)` has one for each step.
    """
    inventory = Inventory(choose_prefix(prefix))
    if inventory.unreadable:  # Leaving a run out in silence would skew whatever is computed from the rest.
        warnings.warn(f"some steps are left out: {'; '.join(inventory.unreadable)}", stacklevel=2)
    if read_state(inventory.prefix):
        raise InputError(
            f"{inventory.prefix} is one step's folder; pass the prefix above it, and a pattern for its name"
        )
    names = inventory.recorded_names()  # A step that was renamed keeps its folder, and its state has the old name.
    steps = {
        step.path: step for step in inventory.matching(pattern, by_new_names=True) if is_stored_run(step.state.spec)
    }
    drift = stored_drift(inventory)
    runs = read_each(lambda path: _read_run(steps[path], names.get(steps[path].key)), steps)
    for path, run in runs.items():
        run["drift"] = drift.get(steps[path].key, [])
    return sorted(runs.values(), key=lambda run: run.name)


def _read_run(step: Stored, name: str | None) -> Run:
    assert step.state.spec
    result = None
    if step.state.result and read_result(step.path):  # That reports a damaged file.
        result = json.loads(store_for(step.path).read(f"{step.path}/result.json") or b"")
    metrics = read_rows(step.path)
    prefix = step.path.removesuffix(f"/{step.state.key or step.key}")
    config = StoredConfig(step.state.spec, prefix).by_field() | {"output_path": step.path}
    about = {"name": name or step.state.name, "path": step.path, "state": step.label}
    spikes = [vars(spike) for spike in read_spikes(step.path)]
    return Run(**about, config=config, metrics=metrics, result=result, spikes=spikes)
