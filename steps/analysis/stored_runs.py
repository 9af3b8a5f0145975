"""Read the training runs under a prefix, for analysis in Python."""

import dataclasses
import json
import os
import re
import warnings
from collections.abc import Iterator
from typing import Any

from executor.flags import choose_prefix
from executor.identity.literals import tag_of
from executor.identity.texts import decode
from executor.identity.values import ROOT
from executor.records.layout import path_of
from executor.records.state import StepSpec, read_state
from executor.upkeep.inventory import Inventory, Stored
from executor.upkeep.stored_drift import stored_drift
from infra import IdentityConfig, InputError
from infra.fields import ADDED
from infra.storage import read_each, store_for
from steps.config.model.settings import ModelConfig
from steps.config.optimizer import OptimizerConfig
from steps.formats.metrics_file import read_rows
from steps.formats.run_result import read_result
from steps.training.model_source import is_stored_run

_BASES_OF_OWN_CLASSES = {"model": ModelConfig, "optimizer": OptimizerConfig}
_SEQUENCES = {"list": list, "tuple": tuple}


class Run(dict[str, Any]):
    """One training run. It is a dict, whose items can also be read as attributes, and it can stand for its path.

    Attributes:
        name: The name of its step.
        path: Its folder.
        state: "done", "diverged", "running", "failed" or "unfinished".
        config: Its values by dotted name, such as "optimizer.learning_rate". A dataclass gives its class's name.
        metrics: The rows of its `metrics.jsonl`, as far as it has got.
        result: The content of its `result.json`, or None if it has not finished.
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
    matches = {step.path for step in inventory.matching(pattern)}
    matches |= {step.path for step in inventory.steps if re.search(pattern or "", names.get(step.key, step.key))}
    steps = {step.path: step for step in inventory.steps if step.path in matches and is_stored_run(step.state.spec)}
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
    config = _config_of(step.state.spec, prefix, step.path)
    return Run(
        name=name or step.state.name, path=step.path, state=step.label, config=config, metrics=metrics, result=result
    )


def _config_of(spec: StepSpec, prefix: str, path: str) -> dict[str, Any]:
    texts = spec.identity | spec.recorded | spec.runtime
    values = {field: _value_of(text, prefix) for field, text in texts.items() if text != "dict"}
    for field in sorted(texts, key=len, reverse=True):
        if sequence := _SEQUENCES.get(texts[field]):
            count = next(index for index in range(len(texts)) if f"{field}[{index}]" not in texts)
            values[field] = sequence(values.pop(f"{field}[{index}]", None) for index in range(count))
    values = dict(_added_defaults(texts)) | values | {"output_path": path}
    return {field: values[field] for field in sorted(values) if field != ROOT}


def _value_of(text: str, prefix: str) -> Any:
    kind, value = decode(text)
    if kind == "input":
        return path_of(prefix, value)
    if text in ("inf", "-inf", "nan"):
        return float(text)
    return text if kind == "file" else value


def _added_defaults(texts: dict[str, str]) -> Iterator[tuple[str, Any]]:
    """A record leaves out each field that was added to its class later, as long as that field has its default."""
    classes = {tag_of(cls): cls for cls in _subclasses(IdentityConfig) if cls.__module__.startswith("steps.")}
    for field, text in texts.items():
        cls = classes.get(text) or _BASES_OF_OWN_CLASSES.get(field)
        for inner in dataclasses.fields(cls) if cls and dataclasses.is_dataclass(cls) else ():
            if ADDED in inner.metadata:
                yield inner.name if field == ROOT else f"{field}.{inner.name}", inner.metadata[ADDED]


def _subclasses(cls: type[IdentityConfig]) -> Iterator[type]:
    for child in cls.__subclasses__():
        yield child
        yield from _subclasses(child)
