"""Say what kind of model a step was given. Nothing here is stored, and no file is read."""

import functools
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from executor import ExecutorStep, InputError, unwrap_versioned_value
from executor.records.state import StepSpec
from executor.search import SearchStep
from infra.storage.schemes import is_on_hub, is_remote
from steps.data.sources.source import as_input
from steps.training.config import TrainConfig

_FIELDS_OF_A_RUN = {"model", "data", "optimizer", "trainer", "steps", "batch_size"}


@dataclass(frozen=True)
class ModelSource:
    """A view of a step or a folder that stands for a model.

    Attributes:
        kind: "run" is a training step. "search" will stand for a step that is not chosen yet. "derived" is a step that
            is made from one run, such as an export. "other" is any other step or a folder.
        run: The training step behind it. For a search, that is one like those among which it chooses, if it says so.
        config: That run's declaration, without `versioned` and `unversioned` wrappers.
    """

    kind: Literal["run", "search", "derived", "other"]
    run: ExecutorStep | None = None
    config: TrainConfig | None = None


def model_source(given: Any) -> ModelSource:
    return _source_of_step(given) if isinstance(given, ExecutorStep) else ModelSource("other")


def as_model(model: Any) -> Any:
    """Check a step or a folder that is given as a model, and return it as a config holds it."""
    is_path = isinstance(model, str | os.PathLike) and not is_on_hub(str(model))
    if is_path and (is_remote(str(model)) or os.path.isdir(os.path.expanduser(model))):
        return as_input(model)
    if is_path or isinstance(model, str | list | tuple | Mapping) or model is None:
        raise InputError(
            f"a model is one step or one folder, and {model!r:.80} is neither; for the hub, use fetch_model_step"
        )
    return model


def training_config(given: Any) -> TrainConfig | None:
    """Return the declaration of a training step or a `TrainConfig`, without wrappers, or None for anything else."""
    if isinstance(given, ExecutorStep):
        source = model_source(given)
        return source.config if source.kind == "run" else None
    return config if isinstance(config := unwrap_versioned_value(given), TrainConfig) else None


def is_stored_run(spec: StepSpec | None) -> bool:
    """A record names only a config's own class, which may be a subclass, so a run is known by its fields."""
    return spec is not None and spec.identity.keys() >= _FIELDS_OF_A_RUN


@functools.lru_cache(4096)
def _source_of_step(step: ExecutorStep) -> ModelSource:
    if isinstance(step, SearchStep):
        like = model_source(step.like)
        return ModelSource("search", like.run, like.config) if like.kind != "derived" else ModelSource("search")
    if isinstance(config := unwrap_versioned_value(step.config), TrainConfig):
        return ModelSource("run", step, config)
    origin = model_source(getattr(config, "run", None))
    return ModelSource("derived", origin.run, origin.config) if origin.kind == "run" else ModelSource("other")
