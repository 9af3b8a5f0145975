"""A model as the planner takes it, from a `ModelConfig` or from a Hugging Face config."""

from dataclasses import dataclass, fields, replace
from typing import Any, Self

from steps.config.model.architecture import Architecture
from steps.config.model.architecture import Latent as Latent
from steps.config.model.settings import ModelConfig, architecture_of, states_flops
from steps.formats.huggingface.model_families import nearest_model


@dataclass(frozen=True, kw_only=True)
class Shape(Architecture):
    """The sizes of a model, as the planner needs them."""

    @classmethod
    def of(cls, model: ModelConfig) -> Self:
        """Take the sizes of a model, including those of a block of its own."""
        architecture = architecture_of(model)
        shape = cls(**{field.name: getattr(architecture, field.name) for field in fields(Architecture)})
        if not (model.has_own_block and states_flops(model)):
            return shape
        uncounted = round(model.flops_per_token) - shape.flops_per_token(model.max_seq_len)
        return replace(shape, own_flops=shape.own_flops + uncounted)

    @classmethod
    def from_huggingface(cls, config: dict[str, Any]) -> Self:
        """Read the config.json of a model whose family is known."""
        return cls.of(nearest_model(config))
