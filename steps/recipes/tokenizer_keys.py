"""The tokenizer that made a recipe's data."""

import contextlib
import os
import re
from typing import Any, NamedTuple

from infra import InputError
from steps.data.tokens.foreign_tokenizers import Foreign, converted_tokenizer_step, count_ids
from steps.data.tokens.megatron_pairs import last_token
from steps.data.tokens.tokenizer_steps import hub_tokenizer_step
from steps.formats.tokens.tokenizer_files import require_tokenizer
from steps.recipes.settings import Settings

_IN_A_FOLDER = """HuggingFaceTokenizer HFTokenizerFS HFTokenizersTokenizerFS Llama3TokenizerFS QwenTokenizerFS
    Qwen2TokenizerFS Llama2Tokenizer""".split()  # noqa: SIM905
_FILE_KEYS = ("vocab_file", "merge_file", "special_tokens_file")
_IN_FILES = {"GPT2BPETokenizer": _FILE_KEYS[:2], "AquilaTokenizerFS": _FILE_KEYS}
_FOLDER_KEYS = ("tokenizer_path", "tokenizer_model")


class Null(NamedTuple):
    """Megatron's NullTokenizer, which takes text that is already numbers."""

    ids: int
    separator: int


class RecipeTokenizer:
    """Reads the tokenizer's keys. `pairs` are the paths of the data, which may not exist yet."""

    def __init__(self, settings: Settings, pairs: list[str]) -> None:
        self._settings, kind = settings, settings["tokenizer_type"]
        self._null = self._read_null(pairs) if kind == "NullTokenizer" else None
        used = () if kind == "NullTokenizer" else _IN_FILES.get(kind, _FOLDER_KEYS)
        used += ("null_tokenizer_eod_id",) if kind == "NullTokenizer" else ()
        for key in settings.keys:
            if key.name in (*_FILE_KEYS, *_FOLDER_KEYS, "null_tokenizer_eod_id") and key.name not in used:
                key.status, key.note = "no effect", f"{kind or 'the tokenizer'} does not read it"
        place = settings["tokenizer_path"] or settings["tokenizer_model"] or ""
        self._place = os.path.expanduser(place).removesuffix("/tokenizer.json")
        self._foreign = None if kind == "NullTokenizer" else self._find_files(kind)

    def vocab_size(self) -> int | None:
        settings, given, ids = self._settings, self._settings["vocab_size"], None
        if settings["tokenizer_type"] == "NullTokenizer":
            return self._null.ids if self._null else None
        if self._foreign and all(map(os.path.isfile, self._foreign.files)):
            ids = count_ids(self._foreign)
        elif self._place and not self._foreign and os.path.isfile(f"{self._place}/tokenizer.json"):
            ids = max(require_tokenizer(self._place).tokens) + 1
        if given and ids and given != ids:
            mismatch = f"vocab_size is {given:,}, and the tokenizer has {ids:,} ids; to use those, pass vocab_size=null"
            (settings.errors if given < ids else settings.warnings).append(mismatch)
        return given or ids if ids or settings.need("vocab_size") else None

    def for_pairs(self) -> dict[str, Any]:
        """Return the arguments that tell `megatron_tokens` what the ids mean."""
        if null := self._null:
            return {
                "null_vocab_size": null.ids - 1,
                "separator": None if null.separator == null.ids - 1 else null.separator,
            }
        if self._foreign:
            return {"tokenizer": converted_tokenizer_step(self._foreign)}
        if os.path.isfile(f"{self._place}/tokenizer.json"):
            return {"tokenizer": self._place}
        if not os.path.exists(self._place) and (match := re.fullmatch(r"(\w[\w.-]*/[\w.-]+)(?:@(.+))?", self._place)):
            return {"tokenizer": hub_tokenizer_step(match[1], revision=match[2] or "main")}
        raise InputError(
            f"the tokenizer {self._place!r} is no folder with a tokenizer.json or a qwen.tiktoken, nor OWNER/NAME on "
            "the hub; or do without it, by tokenizer_type=NullTokenizer"
        )

    def _read_null(self, pairs: list[str]) -> Null | None:
        """Until April 2026 the separator was one more id, and since then it is the last. The data shows which."""
        if not self._settings.need("vocab_size"):
            return None
        size, separator = self._settings["vocab_size"], self._settings["null_tokenizer_eod_id"]
        if separator is None:
            separator = size
            with contextlib.suppress(InputError, OSError):  # A recipe is described without its data too.
                separator = size - 1 if {last_token(path) for path in pairs} == {size - 1} else size
        return Null(max(size, separator + 1), separator)

    def _find_files(self, kind: str | None) -> Foreign | None:
        settings, place = self._settings, self._place
        if kind in _IN_FILES:
            is_whole = settings.need(*_IN_FILES[kind])
            return (
                Foreign("bpe", tuple(os.path.expanduser(settings[name]) for name in _IN_FILES[kind]))
                if is_whole
                else None
            )
        if settings.need("tokenizer_type") and kind not in _IN_A_FOLDER:
            remedy = "use HuggingFaceTokenizer with a tokenizer.json, or NullTokenizer with vocab_size"
            settings.refuse("tokenizer_type", f"{kind} cannot be read; {remedy}")
        elif "tokenizer_model" not in settings:
            settings.need("tokenizer_path")
        if settings["tokenizer_path"]:
            settings.ignore("tokenizer_path is given", "tokenizer_model")
        if not place or os.path.isfile(f"{place}/tokenizer.json"):
            return None
        if kind == "Llama2Tokenizer":
            return Foreign("sentencepiece", (f"{place}/tokenizer.model" if os.path.isdir(place) else place,))
        return Foreign("qwen", (path,)) if os.path.isfile(path := f"{place}/qwen.tiktoken") else None
