"""Load a stored model of format 1 whose class has a field with the name of one of `ModelConfig`'s options.

In that format's release, such a field was the user's own: their code saw its value, and Stepstone's saw the default.
It also took every added option for such a field, if the class was a dataclass that a worker could not import.
"""

import copy
import sys
from dataclasses import dataclass, fields
from typing import Any

from infra.fields import ADDED
from steps.config.model.settings import ModelConfig, redeclared_options


@dataclass(frozen=True)
class _OwnField:
    name: str
    default: Any

    def __get__(self, model: ModelConfig | None, owner: type) -> Any:
        if model is None:
            return self
        is_ours = sys._getframe(1).f_globals.get("__name__", "").startswith("steps.")
        return self.default if is_ours else vars(model)[self.name]

    def __set__(self, model: ModelConfig, value: Any) -> None:
        vars(model)[self.name] = value


def options_once_ignored(model: ModelConfig) -> dict[str, Any]:
    """Return the default of each option that this model sets, and that release 9edbce0 would have trained without."""
    owner = next(each for each in type(model).__mro__ if "__dataclass_fields__" in vars(each))
    if owner.__module__ != "__main__" and "<locals>" not in owner.__qualname__:
        return {}
    added = {each.name: each.default for each in fields(ModelConfig) if ADDED in each.metadata}
    return {name: default for name, default in added.items() if vars(model).get(name, default) != default}


def as_trained(model: ModelConfig) -> ModelConfig:
    """Change the model's class, which must have come from a pickle, so that each side sees what it saw in training."""
    cls: type = type(model)
    for name, default in (redeclared_options(cls) | options_once_ignored(model)).items():
        setattr(cls, name, _OwnField(name, default))
    if not hasattr(cls, "stock"):
        setattr(cls, "stock", property(_stock_view))  # noqa: B010 (stored code may read it, and no class declares it)
    return model


def _stock_view(model: ModelConfig) -> ModelConfig:
    view = copy.copy(model)
    vars(view).update({name: each.default for name, each in vars(type(model)).items() if isinstance(each, _OwnField)})
    return view
