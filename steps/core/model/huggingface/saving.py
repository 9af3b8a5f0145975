"""Save weights as a Hugging Face model, one tensor at a time."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from steps.config.model.multi_token import depth_of
from steps.core.axes import by_name
from steps.core.model.huggingface.pieces import Piece, join_pieces, joined_shape, pieces_by_tensor
from steps.core.model.parts import Weights
from steps.core.model.transformer import Transformer
from steps.formats.huggingface.family_records import FAMILIES
from steps.formats.huggingface.model_families import to_huggingface
from steps.formats.huggingface.tensor_files import Declared, write_tensors
from steps.formats.tokens.tokenizer_files import write_json

ReadPart = Callable[[tuple[int, ...]], np.ndarray]  # It gives a weight at an index along its first axes.
OpenWeight = Callable[[str], ReadPart]  # It takes a weight's stored name.


def save_weights(
    folder: str,
    model: Transformer,
    weights: Weights,
    about: dict[str, Any] | None = None,
    open_weight: OpenWeight | None = None,
) -> None:
    """Write the weights, and `about` as their config.json. With `open_weight`, `weights` may be abstract."""
    about = about or to_huggingface(model.config)
    family = FAMILIES[about["model_type"]]
    if "predictors.join" not in family.tensors:
        weights = replace(weights, predictors=None)
    elif weights.predictors:
        about = about | {"num_nextn_predict_layers": depth_of(model.config.multi_token)}
    named, tensors = by_name(weights), pieces_by_tensor(family, model, weights)
    declared = {
        tensor: Declared(joined_shape(list(pieces.values())), named[next(iter(pieces))].dtype)
        for tensor, pieces in tensors.items()
    }
    write_tensors(
        folder, declared, _values_of(tensors, open_weight or (lambda name: np.asarray(named[name]).__getitem__))
    )
    write_json(f"{folder}/config.json", about | {"dtype": str(weights.embedding.dtype)})


def _values_of(tensors: dict[str, dict[str, Piece]], open_weight: OpenWeight) -> Iterator[np.ndarray]:
    """The tensors of a weight follow each other, so only those weights are open that the present tensor joins."""
    opened: dict[str, ReadPart] = {}
    for pieces in tensors.values():
        if opened.keys() != pieces.keys():
            opened.clear()
            opened.update((name, open_weight(name)) for name in pieces)
        yield join_pieces([(piece, piece.view(opened[name](piece.at))) for name, piece in pieces.items()])
