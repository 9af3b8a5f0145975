"""Load and save weights as Hugging Face's safetensors. Loading keeps one stacked weight in host memory at a time."""

import itertools
import json
import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import ml_dtypes
import numpy as np
import safetensors.numpy

from infra import InputError
from infra.storage import store_for
from steps.core.model.transformer import Transformer, Weights
from steps.formats.huggingface.family_records import FAMILIES, Family
from steps.formats.huggingface.model_families import check_weights_suit, to_huggingface
from steps.formats.tokens.tokenizer_files import read_json, write_json

_DTYPES = {"F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16, "F64": np.float64}
_INDEX, _SINGLE = "model.safetensors.index.json", "model.safetensors"
_SHARD_BYTES = 4 * 10**9
# Older models store RoPE's frequencies and the causal mask, which transformers also computes afresh.
_NOT_WEIGHTS = ("rotary_emb.inv_freq", ".attn.bias", ".attn.masked_bias")


class _Piece(NamedTuple):
    """The part of one of our weights that is, or is in, one of their tensors."""

    tensor: str
    view: np.ndarray  # It is laid out as their tensor is.
    axis: int  # Their tensor joins `parts` such pieces along this axis.
    place: int
    parts: int


def load_weights(folder: str, model: Transformer, target: Weights) -> Weights:
    """Load a Hugging Face model's weights, with the shapes, types and shardings of `target`."""
    config, family = model.config, check_weights_suit(folder, model.config)
    tensors, arrays = _Tensors(folder), []
    for ours, layers, leaf in model.named_weights(target):
        whole = np.zeros(leaf.shape, leaf.dtype)
        for piece in _pieces(family, ours, layers, whole, config.vocab_size):
            shape = list(piece.view.shape)
            shape[piece.axis] *= piece.parts
            piece.view[...] = np.split(tensors.take(piece.tensor, tuple(shape)), piece.parts, piece.axis)[piece.place]
        arrays.append(jax.make_array_from_callback(leaf.shape, leaf.sharding, whole.__getitem__))
    if config.tie_embeddings and (output := family.tensors["output"]) in tensors.unread:
        table = config.vocab_size, config.hidden_dim
        if not np.array_equal(tensors.take(output, table), tensors.take(family.tensors["embedding"], table)):
            raise InputError(
                f"the config.json in {folder} ties the embeddings, but its {output} differs from them; "
                'set "tie_word_embeddings" to false there'
            )
    if extra := [name for name in sorted(tensors.unread) if not name.endswith(_NOT_WEIGHTS)]:
        raise InputError(f"Stepstone's model has no place for the weight {extra[0]} in {folder}")
    return jax.tree.unflatten(jax.tree.structure(target), arrays)


def save_weights(folder: str, model: Transformer, weights: Weights, about: dict[str, Any] | None = None) -> None:
    """Write the weights, and `about` as their config.json."""
    store, about, joined = store_for(folder), about or to_huggingface(model.config), defaultdict(list)
    for ours, layers, weight in model.named_weights(weights):
        for piece in _pieces(FAMILIES[about["model_type"]], ours, layers, np.asarray(weight), model.config.vocab_size):
            joined[piece.tensor].append(piece)
    views = {name: _join(pieces) for name, pieces in joined.items()}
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


def _pieces(family: Family, ours: str, layers: list[int], whole: np.ndarray, vocab_size: int) -> Iterator[_Piece]:
    """Hugging Face has a separate tensor for each layer, and mostly for each expert."""
    if (template := family.tensors.get(ours)) is None:
        raise InputError(f"a Hugging Face model has nothing for the weight {ours}")
    if not layers:
        yield _Piece(template, whole[:vocab_size] if ours in ("embedding", "output") else whole, 0, 0, 1)
        return
    fused = [name for name, theirs in family.tensors.items() if theirs == template]
    for layer, part in zip(layers, whole, strict=True):
        for expert, view in enumerate(part if "{expert}" in template else [part]):
            flips = family.transposes and view.ndim > 1
            name = template.format(layer=layer, expert=expert)
            yield _Piece(name, view.mT if flips else view, -2 if flips else -1, fused.index(ours), len(fused))


def _join(pieces: list[_Piece]) -> np.ndarray:
    views = [piece.view for piece in sorted(pieces, key=lambda piece: piece.place)]
    return views[0] if len(views) == 1 else np.concatenate(views, pieces[0].axis)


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
