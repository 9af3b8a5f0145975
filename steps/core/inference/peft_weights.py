"""Save an adapter as the peft library loads it."""

from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy

from infra.storage import store_for
from steps.config.adapter import Lora
from steps.core.axes import by_name
from steps.core.model.adapter import Adapter
from steps.core.model.huggingface.pieces import Piece, join_pieces, pieces_of
from steps.core.model.transformer import Transformer
from steps.formats.huggingface.family import Family
from steps.formats.tokens.tokenizer_files import write_json


class _Part(NamedTuple):
    """One matrix in one of their tensors, with its pair in peft's layout."""

    piece: Piece
    a: np.ndarray | None  # None if the matrix has no pair.
    b: np.ndarray


def save_adapter(
    folder: str, model: Transformer, family: Family, adapter: Adapter, lora: Lora, about: dict[str, Any]
) -> None:
    """Write the weights and adapter_config.json, to which `about` adds the base's name."""
    tensors, ranks = {}, {}
    for name, parts in _parts_by_tensor(model, family, adapter).items():
        if inputs := [part.a for part in parts if part.a is not None]:
            module = name.removesuffix(".weight")
            tensors[f"base_model.model.{module}.lora_A.weight"] = np.concatenate(inputs)
            tensors[f"base_model.model.{module}.lora_B.weight"] = _joined_outputs(parts, lora.rank)
            ranks[module] = lora.rank * len(inputs)
    data = safetensors.numpy.save(
        {name: np.ascontiguousarray(each) for name, each in tensors.items()}, {"format": "pt"}
    )
    store_for(folder).write(f"{folder}/adapter_model.safetensors", data)
    wider = {module: rank for module, rank in ranks.items() if rank != lora.rank}
    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "r": lora.rank,
        "lora_alpha": lora.scale * lora.rank,
        "target_modules": sorted(ranks),
        "rank_pattern": wider,
        "alpha_pattern": {module: lora.scale * rank for module, rank in wider.items()},
        "fan_in_fan_out": not family.transposes,
        "inference_mode": True,
    }
    write_json(f"{folder}/adapter_config.json", settings | about)


def _parts_by_tensor(model: Transformer, family: Family, adapter: Adapter) -> dict[str, list[_Part]]:
    found = defaultdict(list)
    stored = by_name(model.parts.params)
    for name, (ours, layers, declared) in zip(stored, model.named_weights(model.parts.params), strict=True):
        if not declared.is_matrix or not name.startswith("blocks.") or "experts" in declared.axes:
            continue
        pair = adapter.get(name)
        b = np.asarray(pair.b) if pair else np.zeros((len(layers), 0, declared.shape[-1]), np.float32)
        for row, piece in enumerate(pieces_of(family, ours, layers, b.shape, model.config)):
            a = np.asarray(pair.a[row]).T if pair else None
            found[piece.tensor].append(_Part(piece._replace(axis=0), a, b[row].T))
    return found


def _joined_outputs(parts: list[_Part], rank: int) -> np.ndarray:
    """A tensor that joins several matrices gets the sum of their ranks, and each uses only its own columns."""
    total, start, widened = rank * sum(part.a is not None for part in parts), 0, []
    for part in parts:
        end = start + part.b.shape[1]
        widened.append((part.piece, np.pad(part.b, [(0, 0), (start, total - end)])))
        start = end
    return join_pieces(widened)
