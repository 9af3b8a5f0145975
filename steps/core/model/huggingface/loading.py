"""Load a Hugging Face model's weights. A host reads only its own shards, and keeps little of them in its memory."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import jax
import numpy as np

from infra import InputError, machine
from infra.storage.schemes import is_remote
from steps.config.model.multi_token import depth_of
from steps.config.model.settings import ModelConfig
from steps.core.axes import by_name, name_of
from steps.core.mesh.hosts import largest_among_hosts
from steps.core.model.huggingface.pieces import Piece, joined_shape, pieces_by_tensor, places_in_tensor
from steps.core.model.huggingface.placing import Box, place_weight
from steps.core.model.parts import Weights
from steps.core.model.transformer import Transformer
from steps.formats.huggingface.model_families import check_weights_suit
from steps.formats.huggingface.tensor_files import TensorFiles
from steps.formats.tokens.tokenizer_files import read_json

_MOST_READERS = 8
_READERS_OF_BUCKET = 16
_VALUES_PER_READ = 2**20
# Older models store RoPE's frequencies and the causal mask, which transformers also computes afresh.
_NOT_WEIGHTS = ("rotary_emb.inv_freq", ".attn.bias", ".attn.masked_bias", ".attention.bias", ".attention.masked_bias")


def load_weights(folder: str, model: Transformer, target: Weights) -> Weights:
    """Load the weights with the shapes, types and shardings of `target`. All its hosts must call this together."""
    stored = HuggingFaceWeights(folder, model, target)

    def load(path: Any, like: jax.ShapeDtypeStruct) -> jax.Array:
        return place_weight(like, partial(stored.read, name_of(path)), stored.axis_of_columns(name_of(path)))

    return jax.tree.map_with_path(load, target)


def has_predictors(folder: str, config: ModelConfig) -> bool:
    """Whether a Hugging Face model stores the weights for all of a model's multi-token prediction."""
    join = check_weights_suit(folder, config).tensors.get("predictors.join")
    last = config.num_layers + depth_of(config.multi_token) - 1
    return bool(join and config.multi_token and join.format(layer=last) in TensorFiles(folder).names)


class HuggingFaceWeights:
    """Reads any part of a model's weights, by our names and in the layout and types of `target`.

    All tensors are checked at the start, so that every host refuses a bad model, whichever parts it would read.
    """

    def __init__(self, folder: str, model: Transformer, target: Weights) -> None:
        config, family = model.config, check_weights_suit(folder, model.config)
        self._folder, self._files, self._target = folder, TensorFiles(folder), by_name(target)
        self._tensors = pieces_by_tensor(family, model, target)
        self._pieces = defaultdict[str, dict[tuple[int, ...], Piece]](dict)
        left_over = set(self._files.names)
        for tensor, pieces in self._tensors.items():
            left_over.discard(self._files.require(tensor, joined_shape(list(pieces.values()))))
            for name, piece in pieces.items():
                self._pieces[name][piece.at] = piece
        if config.tie_embeddings and (output := family.tensors["output"]) in left_over:
            left_over.discard(self._files.require(output, (config.vocab_size, config.hidden_dim)))
            self._check_tied(output, family.tensors["embedding"], config)
        unused = _further_predictors(folder, config)
        if extra := [name for name in left_over if not (name.endswith(_NOT_WEIGHTS) or name.startswith(unused))]:
            raise InputError(f"Stepstone's model has no place for the weight {min(extra)} in {folder}")

    def axis_of_columns(self, name: str) -> int | None:
        """Return the axis of a weight along which its tensors can only be read whole. A vector has none."""
        axes = self._first_piece(name).axes
        return axes[-1] if len(axes) > 1 else None

    def read(self, name: str, box: Box) -> np.ndarray:
        """Return a box of a weight. The padding of a vocabulary is zero."""
        values = np.zeros([len(indices) for indices in box], self._target[name].dtype)

        def fill(tensor: str, wanted: list[np.ndarray], view: np.ndarray) -> None:
            view[...] = self._files.read(tensor, wanted)

        readers = _READERS_OF_BUCKET if is_remote(self._folder) else min(machine.cpu_count(), _MOST_READERS)
        with ThreadPoolExecutor(readers) as pool:
            list(pool.map(lambda job: fill(*job), self._reads_for(name, box, values)))
        return values

    def _first_piece(self, name: str) -> Piece:
        return next(iter(self._pieces[name].values()))

    def _reads_for(self, name: str, box: Box, values: np.ndarray) -> Iterator[tuple[str, list[np.ndarray], np.ndarray]]:
        """Yield short reads: a tensor, its indices along each axis, and the view of `values` that they fill."""
        for at in itertools.product(*box[: len(self._first_piece(name).at)]):
            piece = self._pieces[name][at]
            along = [np.arange(size) for size in piece.shape]
            along[piece.axis] = places_in_tensor(piece, list(self._tensors[piece.tensor].values()))
            wanted = [
                indices if axis is None else indices[box[axis].start : box[axis].stop]
                for indices, axis in zip(along, piece.axes, strict=True)
            ]
            if not all(map(len, wanted)):
                continue
            part = values[tuple(index - indices.start for index, indices in zip(at, box, strict=False))]
            view = piece.view(part)[: len(wanted[0])]
            for rows in _stretches(len(view), math.prod(view.shape[1:])):
                yield piece.tensor, [wanted[0][rows], *wanted[1:]], view[rows]

    def _check_tied(self, output: str, embedding: str, config: ModelConfig) -> None:
        """Each host compares a share of the two tables."""
        devices = list(self._target["embedding"].sharding.device_set)
        hosts = sorted({device.process_index for device in devices})
        own = np.array_split(np.arange(config.vocab_size), len(hosts))[hosts.index(jax.process_index())]
        parts = ([own[rows], np.arange(config.hidden_dim)] for rows in _stretches(len(own), config.hidden_dim))
        is_tied = all(
            np.array_equal(self._files.read(output, each), self._files.read(embedding, each)) for each in parts
        )
        if largest_among_hosts(not is_tied, devices):
            raise InputError(
                f"the config.json in {self._folder} ties the embeddings, but its {output} differs from them; "
                'set "tie_word_embeddings" to false there'
            )


def _stretches(rows: int, values_per_row: int) -> list[slice]:
    step = max(_VALUES_PER_READ // values_per_row, 1)
    return [slice(start, start + step) for start in range(0, rows, step)]


def _further_predictors(folder: str, config: ModelConfig) -> tuple[str, ...]:
    """Return the prefixes of the layers that predict further tokens, which transformers leaves out too."""
    given = read_json(f"{folder}/config.json") or {}
    count = given.get("num_nextn_predict_layers") or given.get("num_mtp_layers") or 0
    return "mtp.", *(f"model.layers.{config.num_layers + n}." for n in range(count))
