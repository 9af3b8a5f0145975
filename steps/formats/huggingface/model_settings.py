"""What a Hugging Face model has besides its weights, and how that travels through training runs to an export.

A run keeps these files of the model that it started from in its folder `initial_model`, and a branch copies them.
"""

import fnmatch
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from infra.storage import store_for
from steps.config.model.settings import ModelConfig
from steps.config.model.structure import differences_in_structure
from steps.formats.huggingface.model_families import from_huggingface, to_huggingface
from steps.formats.tokens.chat_template import INITIAL_MODEL, TEMPLATE_FILES, read_chat_format
from steps.formats.tokens.tokenizer_files import TOKENIZER_FILES, TokenizerFiles, read_json, read_tokenizer, write_json

_CONFIGS = ("config.json", "generation_config.json")
_CHAT_TEMPLATES = ("chat_template.*", "additional_chat_templates/*")
_OTHER_TOKENIZER_FILES = ("special_tokens_map.json", "added_tokens.json", "vocab.*", "merges.txt", "tokenizer.model*")
SMALL_FILES = (*_CONFIGS, *TOKENIZER_FILES, *_CHAT_TEMPLATES, *_OTHER_TOKENIZER_FILES)


def keep_initial_model(source: str, run: str) -> None:
    _copy(source, f"{run}/{INITIAL_MODEL}", SMALL_FILES)


def stop_ids(folder: str, separator: int | None) -> list[int]:
    """Return every id that ends a text of the run or Hugging Face model in `folder`."""
    configs = [read_json(f"{place}/{name}") for place in (folder, f"{folder}/{INITIAL_MODEL}") for name in _CONFIGS]
    own = _trained_stops(folder, separator)
    return [index for config in configs for index in _joined((config or {}).get("eos_token_id"), own)]


def generation_settings(folder: str) -> dict[str, Any]:
    """Return the generation settings of a model, or those that a run keeps of the model that it started from."""
    urls = [f"{place}/{name}" for place in (folder, f"{folder}/{INITIAL_MODEL}") for name in reversed(_CONFIGS)]
    return next((found for url in urls if (found := read_json(url)) is not None), {})


def exported_config(
    run: str, model: ModelConfig, tokenizer: TokenizerFiles | None, begin: Sequence[int]
) -> dict[str, Any]:
    """Return an export's config.json, with the family, token ids and context length of the run's initial model."""
    initial = read_json(f"{run}/{INITIAL_MODEL}/config.json") or {}
    # Fine-tuning on short sequences does not shorten a model's context, but a change to RoPE voids it.
    if initial and not differences_in_structure(model, before := from_huggingface(initial)):
        model = replace(model, max_seq_len=max(before.max_seq_len, model.max_seq_len))
    ids = {key: value for key, value in initial.items() if key.endswith("_token_id")}
    about = to_huggingface(model, initial.get("model_type"))
    # Without a value, transformers would take the family's own padding id, and never train that token.
    return about | _token_ids(run, {"pad_token_id": None} | ids, tokenizer, begin)


def export_small_files(run: str, target: str, tokenizer: TokenizerFiles | None, begin: Sequence[int]) -> None:
    """Write the initial model's generation settings, and those of its tokenizer's files that still hold."""
    source = f"{run}/{INITIAL_MODEL}"
    if (generation := read_json(f"{source}/generation_config.json")) is not None:
        write_json(f"{target}/generation_config.json", _token_ids(run, generation, tokenizer, begin))
    if chat := read_chat_format(run):
        for name, template in chat.templates.items():
            store_for(target).write(f"{target}/{TEMPLATE_FILES[name]}", template.encode())
    else:
        _copy(source, target, _CHAT_TEMPLATES)
    initial = read_tokenizer(source)
    if initial and tokenizer and (initial.ids, initial.separator) == (tokenizer.ids, tokenizer.separator):
        _copy(source, target, _OTHER_TOKENIZER_FILES)


def _token_ids(
    run: str, given: dict[str, Any], tokenizer: TokenizerFiles | None, begin: Sequence[int]
) -> dict[str, Any]:
    """Add the ids that training used to the settings that were `given`."""
    stops = _joined(given.get("eos_token_id"), _trained_stops(run, tokenizer.separator if tokenizer else None))
    stop = stops if len(stops) > 1 or isinstance(given.get("eos_token_id"), list) else next(iter(stops), None)
    return given | {"bos_token_id": begin[0] if begin else given.get("bos_token_id"), "eos_token_id": stop}


def _trained_stops(run: str, separator: int | None) -> list[int | None]:
    return [separator, chat.stop] if (chat := read_chat_format(run)) else [separator]


def _joined(given: int | list[int] | None, further: list[int | None]) -> list[int]:
    listed = given if isinstance(given, list) else [given]
    return [index for index in dict.fromkeys([*listed, *further]) if index is not None]


def _copy(source: str, target: str, patterns: tuple[str, ...]) -> None:
    store = store_for(source)
    for pattern in patterns:
        inner, slash, names = pattern.rpartition("/")
        for name in fnmatch.filter(store.children(f"{source}{slash}{inner}").files, names):
            path = f"{inner}{slash}{name}"
            store_for(target).write(f"{target}/{path}", store.read(f"{source}/{path}") or b"")
