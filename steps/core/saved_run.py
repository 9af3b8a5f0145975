"""What a finished run leaves beside its checkpoints: `result.json`, and its tokenizer. No JAX here."""

import dataclasses
import json
from typing import TYPE_CHECKING, Any

from infra import InputError
from infra.errors import require_format
from infra.storage import store_for
from steps.core.cache_format import TOKENIZER_FILES, read_about
from steps.core.mixture import label_of
from steps.model_config import ModelConfig, model_from_json

if TYPE_CHECKING:
    from steps.core.config import TrainConfig

FORMAT = 1


def write(
    config: "TrainConfig", outcome: str, last_row: dict[str, Any], checkpoints: list[str], tokenizer: str
) -> None:
    store, folder = store_for(config.output_path), config.output_path
    for name in TOKENIZER_FILES:
        if data := store_for(tokenizer).read(f"{tokenizer}/{name}"):
            store.write(f"{folder}/{name}", data)
    result = {
        "format": FORMAT,
        "outcome": outcome,
        **last_row,
        "training": config.figures,
        "seed": config.seed,
        "tokenizer_digest": (read_about(tokenizer) or {}).get("tokenizer_digest"),
        "held_out": {
            "sequences": config.eval_sequences,
            "seq_len": config.model.max_seq_len,
            "overlap": config.overlap,
        },
        "held_out_sets": {name: label_of(tokens) for name, tokens in config.data.validation.items()},
        "checkpoint": f"checkpoints/{checkpoints[-1]}" if checkpoints else None,
        "checkpoints": checkpoints,
        "model": {field.name: getattr(config.model, field.name) for field in dataclasses.fields(ModelConfig)},
        "own_block": config.model.has_own_block,
    }
    store.write(f"{folder}/result.json", json.dumps(result, indent=1, default=vars).encode())


def read(folder: str) -> dict[str, Any] | None:
    if (data := store_for(folder).read(f"{folder}/result.json")) is None:
        return None
    result = json.loads(data)
    if not isinstance(result, dict) or "checkpoint" not in result:
        return None
    require_format(folder, result["format"], FORMAT)
    return result


def read_finished(folder: str) -> dict[str, Any]:
    if (result := read(folder)) is None or result["outcome"] != "success":
        fate = f"has {result['outcome']}" if result else "is not finished"
        raise InputError(f"the run in {folder} {fate}, so it has no final weights; use another run")
    return result


def checkpoints_in(result: dict[str, Any]) -> dict[int, str]:
    """Their names by step, oldest first."""
    return {step_of(name): name for name in result.get("checkpoints", [])}


def step_of(checkpoint_name: str) -> int:
    return int(checkpoint_name.split("-")[1])


def model_of(folder: str) -> ModelConfig:
    result = read_finished(folder)
    if result["own_block"]:
        raise InputError(f"the model in {folder} has a block of its own, which only its experiment can build")
    return model_from_json(result["model"])
