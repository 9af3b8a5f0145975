"""Load and save weights as Hugging Face's safetensors. Loading keeps one stacked weight in host memory at a time."""

import itertools
import json
import math
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import ml_dtypes
import numpy as np
import safetensors.numpy

from infra import InputError, machine
from infra.storage import store_for
from steps.config.model.multi_token import depth_of
from steps.config.model.settings import ModelConfig
from steps.core.model.parts import Weights
from steps.core.model.transformer import Transformer
from steps.formats.huggingface.family import Family
from steps.formats.huggingface.family_records import FAMILIES
from steps.formats.huggingface.model_families import check_weights_suit, to_huggingface
from steps.formats.tokens.tokenizer_files import read_json, write_json

_DTYPES = {"F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16, "F64": np.float64}
_INDEX, _SINGLE = "model.safetensors.index.json", "model.safetensors"
_MOST_READERS = 8
_SHARD_BYTES = 4 * 10**9
# Older models store RoPE's frequencies and the causal mask, which transformers also computes afresh.
_NOT_WEIGHTS = ("rotary_emb.inv_freq", ".attn.bias", ".attn.masked_bias", ".attention.bias", ".attention.masked_bias")


class Piece(NamedTuple):
    """The part of one of our weights that is, or is in, one of their tensors."""

    tensor: str
    view: np.ndarray  # It is laid out as their tensor is.
    axis: int = 0  # Their tensor joins pieces along this axis,
    place: int = 0  # in the order of this number,
    heads: int = 1  # and does so for each of so many heads in turn.


def load_weights(folder: str, model: Transformer, target: Weights) -> Weights:
    """Load a Hugging Face model's weights, with the shapes, types and shardings of `target`."""
    config, family = model.config, check_weights_suit(folder, model.config)
    tensors, arrays, widths = _Tensors(folder), [], defaultdict[str, dict[int, int]](dict)
    for ours, layers, leaf in model.named_weights(target):
        for piece in pieces_of(family, ours, layers, np.broadcast_to(0, leaf.shape), config):
            widths[piece.tensor][piece.place] = piece.view.shape[piece.axis]

    def fill(piece: Piece) -> None:
        piece.view[...] = _cut_out(piece, widths[piece.tensor], tensors)

    for ours, layers, leaf in model.named_weights(target):
        whole = np.zeros(leaf.shape, leaf.dtype)
        with ThreadPoolExecutor(min(machine.cpu_count(), _MOST_READERS)) as pool:
            list(pool.map(fill, pieces_of(family, ours, layers, whole, config)))
        arrays.append(jax.make_array_from_callback(leaf.shape, leaf.sharding, whole.__getitem__))
    if config.tie_embeddings and (output := family.tensors["output"]) in tensors.unread:
        table = config.vocab_size, config.hidden_dim
        if not np.array_equal(tensors.take(output, table), tensors.take(family.tensors["embedding"], table)):
            raise InputError(
                f"the config.json in {folder} ties the embeddings, but its {output} differs from them; "
                'set "tie_word_embeddings" to false there'
            )
    unused = _further_predictors(folder, config)
    if extra := [
        name for name in sorted(tensors.unread) if not (name.endswith(_NOT_WEIGHTS) or name.startswith(unused))
    ]:
        raise InputError(f"Stepstone's model has no place for the weight {extra[0]} in {folder}")
    return jax.tree.unflatten(jax.tree.structure(target), arrays)


def save_weights(folder: str, model: Transformer, weights: Weights, about: dict[str, Any] | None = None) -> None:
    """Write the weights, and `about` as their config.json."""
    store, about, joined = store_for(folder), about or to_huggingface(model.config), defaultdict(list)
    if "predictors.join" not in FAMILIES[about["model_type"]].tensors:
        weights = replace(weights, predictors=None)
    elif weights.predictors:
        about = about | {"num_nextn_predict_layers": depth_of(model.config.multi_token)}
    for ours, layers, weight in model.named_weights(weights):
        for piece in pieces_of(FAMILIES[about["model_type"]], ours, layers, np.asarray(weight), model.config):
            joined[piece.tensor].append(piece)
    views = {name: join_pieces(pieces) for name, pieces in joined.items()}
    ends = itertools.accumulate(view.nbytes for view in views.values())
    shard_of = {name: (end - 1) // _SHARD_BYTES for name, end in zip(views, ends, strict=True)}
    shards = sorted(set(shard_of.values()))
    files = {shard: f"model-{number:05d}-of-{len(shards):05d}.safetensors" for number, shard in enumerate(shards, 1)}
    for shard, file in files.items():
        tensors = {name: np.ascontiguousarray(view) for name, view in views.items() if shard_of[name] == shard}
        store.write(
            f"{folder}/{file if len(files) > 1 else _SINGLE}", safetensors.numpy.save(tensors, {"format": "pt"})
        )
    if len(files) > 1:
        size = sum(view.nbytes for view in views.values())
        index = {
            "metadata": {"total_size": size},
            "weight_map": {name: files[shard] for name, shard in shard_of.items()},
        }
        store.write(f"{folder}/{_INDEX}", json.dumps(index, indent=1).encode())
    write_json(f"{folder}/config.json", about | {"dtype": str(weights.embedding.dtype)})


def has_predictors(folder: str, config: ModelConfig) -> bool:
    """Whether a Hugging Face model stores the weights for all of a model's multi-token prediction."""
    join, last = (
        check_weights_suit(folder, config).tensors.get("predictors.join"),
        config.num_layers + depth_of(config.multi_token) - 1,
    )
    return bool(join and config.multi_token and join.format(layer=last) in _Tensors(folder).unread)


def _further_predictors(folder: str, config: ModelConfig) -> tuple[str, ...]:
    """Return the prefixes of the layers that predict further tokens, which transformers leaves out too."""
    given = read_json(f"{folder}/config.json") or {}
    count = given.get("num_nextn_predict_layers") or given.get("num_mtp_layers") or 0
    return "mtp.", *(f"model.layers.{config.num_layers + n}." for n in range(count))


def pieces_of(family: Family, ours: str, layers: list[int], whole: np.ndarray, config: ModelConfig) -> Iterator[Piece]:
    """Hugging Face has a separate tensor for each layer, and mostly for each expert."""
    has_delta_net, ours = layers and config.at_layer(layers[0]).delta_net, ours.replace("predictors.block.", "blocks.")
    names = family.delta_tensors if has_delta_net and ours in family.delta_tensors else family.tensors
    if (template := names.get(ours)) is None:
        raise InputError(f"a Hugging Face model has nothing for the weight {ours}")
    if not layers:
        yield Piece(template, whole[: config.vocab_size] if ours in ("embedding", "output") else whole)
        return
    place = list(names).index(ours)
    heads = next((count(config) for part, count in family.interleaved.items() if part in template), 1)
    for layer, part in zip(layers, whole, strict=True):
        for expert, view in enumerate(part if "{expert}" in template else [part]):
            name = template.format(layer=layer, expert=expert)
            if ours.endswith("_conv"):  # PyTorch lays a convolution out as (channels, 1, taps).
                yield Piece(name, view.T[:, None], 0, place)
            elif family.transposes and view.ndim > 1:
                yield Piece(name, view.mT, view.ndim - 2, place, heads)
            else:
                yield Piece(name, view, view.ndim - 1, place, heads)


def _by_head(array: np.ndarray, piece: Piece) -> np.ndarray:
    return array.reshape(*array.shape[: piece.axis], piece.heads, -1, *array.shape[piece.axis + 1 :])


def _cut_out(piece: Piece, widths: dict[int, int], tensors: "_Tensors") -> np.ndarray:
    """`widths` has the width of each piece of the tensor, by its place."""
    shape = list(piece.view.shape)
    shape[piece.axis] = sum(widths.values())
    start = sum(width for place, width in widths.items() if place < piece.place) // piece.heads
    own = slice(start, start + widths[piece.place] // piece.heads)
    whole = _by_head(tensors.take(piece.tensor, tuple(shape)), piece)
    return whole[(slice(None),) * (piece.axis + 1) + (own,)].reshape(piece.view.shape)


def join_pieces(pieces: list[Piece]) -> np.ndarray:
    first, *others = pieces = sorted(pieces, key=lambda piece: piece.place)
    if not others:
        return first.view
    joined = np.concatenate([_by_head(piece.view, piece) for piece in pieces], first.axis + 1)
    return joined.reshape(*first.view.shape[: first.axis], -1, *first.view.shape[first.axis + 1 :])


class _Tensors:
    """Reads the tensors of a safetensors model by byte range, since the safetensors library opens only local files."""

    def __init__(self, folder: str) -> None:
        self._folder, self._store = folder, store_for(folder)
        self._places: dict[str, tuple[str, int, dict[str, Any]]] = {}
        present = self._store.children(folder).files
        # Like transformers, take the single file if a folder also has shards.
        index = None if _SINGLE in present else read_json(f"{folder}/{_INDEX}")
        for file in sorted(set(index["weight_map"].values())) if index else [_SINGLE]:
            if file not in present:
                raise InputError(f"{folder} has no {file}; only safetensors weights can be read")
            url = f"{folder}/{file}"
            try:
                length = int.from_bytes(self._store.read_range(url, 0, 8), "little")
                header = json.loads(self._store.read_range(url, 8, 8 + min(length, 10**8)))
            except ValueError:
                raise InputError(f"{url} is not a safetensors file; download it again") from None
            header.pop("__metadata__", None)
            if twice := sorted(header.keys() & self._places):
                raise InputError(f"{twice[0]} is in both {self._places[twice[0]][0]} and {url}; save the model again")
            self._places |= {name: (url, 8 + length, entry) for name, entry in header.items()}
        self.unread = {name for name, (_, _, entry) in self._places.items() if math.prod(entry["shape"])}

    def take(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        if name not in self._places:  # The original GPT-2 was saved without its prefix.
            name = name.removeprefix("transformer.")
        if name not in self._places:
            raise InputError(f"{self._folder} lacks the weight {name}, which its config.json calls for")
        url, base, entry = self._places[name]
        self.unread.discard(name)
        if entry["dtype"] not in _DTYPES or tuple(entry["shape"]) != shape:
            raise InputError(
                f"{name} in {url} is {entry['dtype']} {entry['shape']}, where floats of {list(shape)} belong"
            )
        data = self._store.read_range(url, base + entry["data_offsets"][0], base + entry["data_offsets"][1])
        if len(data) != math.prod(shape) * np.dtype(_DTYPES[entry["dtype"]]).itemsize:
            raise InputError(f"{url} is truncated; download it again")
        return np.frombuffer(data, _DTYPES[entry["dtype"]]).reshape(shape)
