"""Load a stored model of format 1 whose class has a field with the name of one of `ModelConfig`'s options.

In that format's release, such a field was the user's own: their code saw its value, and Stepstone's saw the default.
"""

import copy
import sys
from dataclasses import dataclass
from typing import Any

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


def as_trained(model: ModelConfig) -> ModelConfig:
    """Change the model's class, which must have come from a pickle, so that each side sees what it saw in training."""
    cls: type = type(model)
    for name, default in redeclared_options(cls).items():
        setattr(cls, name, _OwnField(name, default))
    if not hasattr(cls, "stock"):
        setattr(cls, "stock", property(_stock_view))  # noqa: B010 (stored code may read it, and no class declares it)
    return model


def _stock_view(model: ModelConfig) -> ModelConfig:
    cls: type = type(model)
    view = copy.copy(model)
    vars(view).update(redeclared_options(cls))
    return view
