"""Measure a model once, so that later plans need no JAX."""

import contextlib
import functools
import hashlib
import json
import os
import weakref
from pathlib import Path

from executor import versioned
from executor.identity.code import CodeReader
from executor.identity.reach import ReachReader
from executor.identity.values import Values
from infra.storage import store_for
from steps.config.model.measures import Measures
from steps.config.model.settings import ModelConfig
from steps.training.own_code.block_inputs import BlockInputs

# Every `ModelConfig` leads here, and this leads to the core. An edit to the core must not make a fetched model drift.
NOT_FOLLOWED_FOR_DRIFT = True
_MOST_REMEMBERED = 256
# By id, since a user's fields need not be hashable.
_remembered: dict[int, tuple[ModelConfig, BlockInputs, Measures]] = {}
_stored_classes: weakref.WeakSet[type] = weakref.WeakSet()


def measure_once(model: ModelConfig) -> Measures:
    if (known := _remembered.get(id(model))) and known[1] == BlockInputs(model):
        return known[2]
    if len(_remembered) >= _MOST_REMEMBERED:
        _remembered.clear()
    sizes = _read_or_measure(model)
    _remembered[id(model)] = model, BlockInputs(model), sizes  # Measuring may have imported the block's modules.
    return sizes


def mark_as_stored(model: ModelConfig) -> None:
    """Note that a model's code came from a run's folder, so that the user's files say nothing about its figures."""
    _stored_classes.add(type(model))


def _read_or_measure(model: ModelConfig) -> Measures:
    if file := _cache_file(model):
        with contextlib.suppress(OSError, ValueError, TypeError):
            return Measures(*json.loads(Path(file).read_bytes()))
    from steps.core.model.block_sizes import measure

    model.check_config()
    sizes = measure(model)
    if file and not sizes.uncounted:
        with contextlib.suppress(OSError):
            store_for(file).write(file, json.dumps(sizes).encode())
    return sizes


def _cache_file(model: ModelConfig) -> str | None:
    """Name a file for the model's values and all the code and globals that it reaches, unless some cannot be seen."""
    if type(model) in _stored_classes:
        return None
    (values := Values()).add(versioned(model))
    reach = ReachReader().read(type(model), values)
    if reach.untracked or reach.variables or reach.unversioned:
        return None
    code = CodeReader().record(type(model), values.code)
    known = [values.by_kind, code, reach.details, reach.reads, stock_source()]
    digest = hashlib.sha256(json.dumps(known, sort_keys=True).encode()).hexdigest()
    return f"{os.environ.get('XDG_CACHE_HOME') or os.path.expanduser('~/.cache')}/stepstone/blocks/{digest}"


@functools.cache
def stock_source() -> str:
    root = Path(__file__).parents[2]
    files = sorted([*root.glob("core/**/*.py"), *root.glob("config/**/*.py")])
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
