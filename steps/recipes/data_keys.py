"""A recipe's data: Megatron pairs with their weights, split for training, validation and test."""

import contextlib
import itertools
import os
import re
from fractions import Fraction
from typing import Any

from executor.step import LocalInput
from infra import InputError
from infra.storage.schemes import is_remote
from steps.config.mixture import Component, Mixture, Portion
from steps.data.tokens.megatron_pairs import megatron_tokens, pair_stem
from steps.formats.tokens.megatron_index import MegatronIndex
from steps.recipes.settings import Settings

_BY_SPLIT = ("train_data_path", "valid_data_path", "test_data_path")


def check_data_keys(settings: Settings) -> None:
    if "train_data_path" in settings:
        settings.ignore("train_data_path is given", "split")
    else:
        settings.need("data_path")
        _split_bounds(settings)
    if settings["data_path"] and (others := [name for name in _BY_SPLIT if settings[name]]):
        settings.errors.append(f"data_path and {others[0]} both name data; set one of them to null")


def pairs_of(settings: Settings) -> list[str]:
    return [path for name in ("data_path", *_BY_SPLIT) for path in _paths(settings[name] or [])]


def data_of(settings: Settings, tokenizer: dict[str, Any]) -> tuple[Mixture, dict[str, Any]]:
    """Return the recipe's mixture, with its validation sets, and the test sets. `tokenizer` is for each pair."""
    if settings["data_path"]:
        blend = _blend(settings, tokenizer, settings["data_path"])
        train, valid, test = (
            {name: (Portion(pair, start, end), weight) for name, (pair, weight) in blend.items() if start < end}
            for start, end in itertools.pairwise(_split_bounds(settings))
        )
    else:
        train, valid, test = (_blend(settings, tokenizer, settings[name] or []) for name in _BY_SPLIT)
    held_out = [_held_out(settings, part, purpose) for part, purpose in ((valid, "validation"), (test, "test"))]
    components = {name: Component(tokens=tokens, weight=weight) for name, (tokens, weight) in train.items()}
    mixture = Mixture(components=components, validation=held_out[0], drops_begin_token=settings["drops_begin_token"])
    return mixture, held_out[1]


def _held_out(settings: Settings, blend: dict[str, tuple[Any, float]], purpose: str) -> dict[str, Any]:
    kept = {}
    for name, (tokens, _) in blend.items() if settings["eval_iters"] else ():
        if isinstance(tokens, Portion) and isinstance(tokens.tokens.idx, LocalInput):
            first, end = MegatronIndex(tokens.tokens.idx.path).span(tokens.start, tokens.end)
            if end - first < 2:
                settings.warnings.append(f"split leaves no document of {name} for {purpose}, so that is left out")
                continue
        kept[name] = tokens
    return kept


def _split_bounds(settings: Settings) -> list[float]:
    """Return the four fractions that bound the training, validation and test parts of the data."""
    text = ",".join(settings["split"])
    with contextlib.suppress(ValueError, ZeroDivisionError):
        shares = [Fraction(share) for share in re.split(r"[,/]+", text.strip(","))]
        if len(shares) <= 3 and shares[0] > 0 and min(shares) >= 0:
            return [float(sum(shares[:count]) / sum(shares)) for count in range(4)]
    raise InputError(f"split must be shares for training, validation and test, such as 98,2,0, not {text!r}")


def _blend(settings: Settings, tokenizer: dict[str, Any], words: list[str]) -> dict[str, tuple[Any, float]]:
    """Return each Megatron pair with its weight, by name.

    `words` has either a weight before each path, or only paths, which are then weighted by their size.
    """
    weighted, paths = _is_weighted(words), _paths(words)
    if not weighted and len(paths) > 1 and any(map(is_remote, paths)):
        raise InputError("planning cannot see how large remote data is; put a weight before each path in data_path")
    sizes = [1 if is_remote(path) else MegatronIndex(f"{path}.idx").tokens for path in paths]
    shares = [Fraction(share) for share in (words[::2] if weighted else sizes)]
    total = sum(shares) or 1
    weights = [float(share / total) for share in shares]
    blend: dict[str, tuple[Any, float]] = {}
    for path, weight in zip(paths, weights, strict=True):
        name = re.sub(r"[^\w.-]", "_", os.path.basename(path)) or "data"
        if name in blend:
            name += f"-{len(blend) + 1}"
        pair = megatron_tokens(f"tokens/{name}", path, revision=settings["data_revision"], **tokenizer)
        blend[name] = pair, weight
    return blend


def _is_weighted(words: list[str]) -> bool:
    number = r"(\d+\.?\d*|\.\d+)([eE][-+]?\d{1,2})?"
    return len(words) % 2 == 0 and all(re.fullmatch(number, word) for word in words[::2])


def _paths(words: list[str]) -> list[str]:
    return [os.path.expanduser(pair_stem(path)) for path in (words[1::2] if _is_weighted(words) else words)]
