"""The maximal update parametrization, μP (Yang et al., arXiv 2203.03466), under which a rate suits every width.

It is written without factors in the forward pass, as in that paper's table 3: some weights start smaller and move more
slowly as the model widens. So a trained model is an ordinary one, which scores, samples and exports as any other.
"""

from dataclasses import dataclass
from typing import Any

from infra import IdentityConfig, InputError
from infra.errors import require_int, require_type


@dataclass(frozen=True, kw_only=True)
class Mup(IdentityConfig):
    """The `hidden_dim` and head size of the model whose rates are to carry over. That model is the same without μP."""

    width: int
    head_size: int


def check_mup(model: Any) -> None:
    require_type("mup, as in Mup(width=256, head_size=64),", model.mup, Mup)
    require_int("the width of mup", model.mup.width)
    require_int("the head_size of mup", model.mup.head_size)
    if model.tie_embeddings and model.norm_placement == "post":
        raise InputError('with tied embeddings μP scales the final norm, and "post" has none; untie them')


def attention_scale_of(model: Any) -> float | None:
    """Under μP the scores fall with the size of a head, and not with its square root. A stated scale stays as it is."""
    if model.attention_scale is None and model.mup and model.mup.head_size != model.head_size:
        return model.mup.head_size**0.5 / model.head_size
    return model.attention_scale
