"""Where each of our weights lies in the tensors of a Hugging Face model."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from infra import InputError
from steps.config.model.settings import ModelConfig
from steps.core.axes import by_name
from steps.core.model.parts import Weights
from steps.core.model.transformer import Transformer
from steps.formats.huggingface.family import Family


class Piece(NamedTuple):
    """The part of one of our weights that is, or is in, one of their tensors."""

    tensor: str
    at: tuple[int, ...]  # The part's index along the weight's first axes: its layer, and perhaps its expert.
    axes: tuple[int | None, ...]  # For each axis of their tensor, that of our weight. None is a new axis.
    shape: tuple[int, ...]  # It is laid out as their tensor is, and has no padding.
    axis: int = 0  # Their tensor joins pieces along this axis,
    place: int = 0  # in the order of this number,
    heads: int = 1  # and does so for each of so many heads in turn.

    def view(self, part: np.ndarray) -> np.ndarray:
        """Lay `weight[self.at]` out as their tensor is, without a copy."""
        ordered = part.transpose([axis - len(self.at) for axis in self.axes if axis is not None])
        return ordered[
            tuple(None if axis is None else slice(size) for axis, size in zip(self.axes, self.shape, strict=True))
        ]


def pieces_of(
    family: Family, ours: str, layers: list[int], shape: tuple[int, ...], config: ModelConfig
) -> Iterator[Piece]:
    """Hugging Face has a separate tensor for each layer, and mostly for each expert."""
    has_delta_net, ours = layers and config.at_layer(layers[0]).delta_net, ours.replace("predictors.block.", "blocks.")
    names = family.delta_tensors if has_delta_net and ours in family.delta_tensors else family.tensors
    if (template := names.get(ours)) is None:
        raise InputError(f"a Hugging Face model has nothing for the weight {ours}")
    if not layers:
        rows = config.vocab_size if ours in ("embedding", "output") else shape[0]
        yield Piece(template, (), tuple(range(len(shape))), (rows, *shape[1:]))
        return
    place = list(names).index(ours)
    heads = next((count(config) for part, count in family.interleaved.items() if part in template), 1)
    stacked = 2 if "{expert}" in template else 1
    axes: tuple[int | None, ...] = tuple(range(stacked, len(shape)))
    if ours.endswith("_conv"):  # PyTorch lays a convolution out as (channels, 1, taps).
        axes, joined, heads = (axes[1], None, axes[0]), 0, 1
    elif family.transposes and len(axes) > 1:
        axes, joined = (*axes[:-2], axes[-1], axes[-2]), len(axes) - 2
    else:
        joined = len(axes) - 1
    sizes = tuple(1 if axis is None else shape[axis] for axis in axes)
    for at in np.ndindex(shape[:stacked]):
        yield Piece(template.format(layer=layers[at[0]], expert=at[-1]), at, axes, sizes, joined, place, heads)


def pieces_by_tensor(family: Family, model: Transformer, weights: Weights) -> dict[str, dict[str, Piece]]:
    """Return the pieces of each of their tensors, by the stored names of our weights. Only shapes are looked at."""
    found = defaultdict[str, dict[str, Piece]](dict)
    for name, (ours, layers, weight) in zip(by_name(weights), model.named_weights(weights), strict=True):
        for piece in pieces_of(family, ours, layers, weight.shape, model.config):
            found[piece.tensor][name] = piece
    return dict(found)


def joined_shape(pieces: Sequence[Piece]) -> tuple[int, ...]:
    shape, axis = pieces[0].shape, pieces[0].axis
    return *shape[:axis], sum(piece.shape[axis] for piece in pieces), *shape[axis + 1 :]


def places_in_tensor(piece: Piece, pieces: Sequence[Piece]) -> np.ndarray:
    """Return the indices that a piece has along its `axis`, in the tensor that joins `pieces`."""
    axis = piece.axis
    start = sum(other.shape[axis] for other in pieces if other.place < piece.place) // piece.heads
    by_head = np.arange(joined_shape(pieces)[axis]).reshape(piece.heads, -1)
    return by_head[:, start : start + piece.shape[axis] // piece.heads].ravel()


def join_pieces(views: Sequence[tuple[Piece, np.ndarray]]) -> np.ndarray:
    """Make one of their tensors from the view of each of its pieces."""
    first, shape = views[0][0], views[0][1].shape
    if len(views) == 1:
        return views[0][1]
    before, after = shape[: first.axis], shape[first.axis + 1 :]
    ordered = sorted(views, key=lambda each: each[0].place)
    by_head = [view.reshape(*before, first.heads, -1, *after) for _, view in ordered]
    return np.concatenate(by_head, first.axis + 1).reshape(*before, -1, *after)
