"""Normalise a training config, so that two configs that mean the same get the same path."""

import dataclasses
from typing import Any

from executor.step import with_fields
from steps.config.adapter import Lora
from steps.config.model.settings import ModelConfig
from steps.config.precision import Precision
from steps.training.config import TrainConfig

_FLOATS = (float, float | None, float | str | None)


def canonical(value: Any) -> Any:
    if type(value) is dict:
        return {key: canonical(item) for key, item in value.items()}
    if not dataclasses.is_dataclass(value) or isinstance(value, type) or type(value).__module__.startswith("executor."):
        return value
    changes = {}
    for field in dataclasses.fields(value):
        old = getattr(value, field.name)
        changes[field.name] = float(old) if type(old) is int and field.type in _FLOATS else canonical(old)
    if isinstance(value, TrainConfig) and isinstance(value.mp, str):
        changes["mp"] = str(Precision.parse(value.mp))
    if (
        isinstance(value, Lora)
        and isinstance(value.targets, str | list | tuple)
        and all(isinstance(each, str) for each in value.targets)
    ):
        changes["targets"] = value.patterns
        changes["alpha"] = None if value.alpha == value.rank else changes["alpha"]
    if isinstance(value, ModelConfig) and type(value.num_heads) is type(value.hidden_dim) is int:
        if value.num_kv_heads == value.num_heads:
            changes["num_kv_heads"] = None
        if type(value.head_dim) is int and value.head_dim * value.num_heads == value.hidden_dim:
            changes["head_dim"] = None
    return with_fields(value, changes)
