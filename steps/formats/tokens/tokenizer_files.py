"""Read and copy tokenizers, which are folders in Hugging Face's layout. This needs only JSON, so plans can use it."""

import hashlib
import json
import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from infra import InputError
from infra.storage import store_for
from infra.text import decode_text
from infra.typed_json import parse_object, too_deep
from steps.formats.tokens.cache_description import Vocabulary

if TYPE_CHECKING:
    from tokenizers import Tokenizer

TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json")
SEPARATOR = "<|endoftext|>"
# How Qwen splits a text into words.
QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_USUAL_SEPARATORS = (SEPARATOR, "<|end_of_text|>", "</s>", "<eos>", "[SEP]")
_ROLES = ("bos_token", "eos_token", "pad_token", "unk_token", "sep_token", "cls_token", "mask_token")


@dataclass(frozen=True)
class TokenizerFiles:
    folder: str
    pipeline: dict[str, Any]  # The content of tokenizer.json.
    settings: dict[str, Any]  # The content of tokenizer_config.json.

    @cached_property
    def ids(self) -> dict[str, int]:
        vocab = self.pipeline["model"]["vocab"]
        # A Unigram model lists its pieces with their scores.
        ids = {piece: index for index, (piece, _) in enumerate(vocab)} if isinstance(vocab, list) else dict(vocab)
        # The library numbers added tokens in order after the vocabulary, whatever ids the file gives them.
        new = [token for token in self.added_tokens if token not in ids]
        return ids | {token: index for index, token in enumerate(new, len(vocab))}

    @cached_property
    def added_tokens(self) -> dict[str, dict[str, Any]]:
        return {token["content"]: token for token in self.pipeline.get("added_tokens") or []}

    @cached_property
    def tokens(self) -> dict[int, str]:
        return {index: token for token, index in self.ids.items()}

    @cached_property
    def merges(self) -> list[list[str]]:
        """The pairs that a BPE model merges. Older files write each pair as one string."""
        return [pair.split(" ") if isinstance(pair, str) else pair for pair in self.pipeline["model"].get("merges", [])]

    @cached_property
    def separator(self) -> int | None:
        """The id that ends a document."""
        named = _content(self.settings.get("eos_token"))
        return next((self.ids[name] for name in ([named] if named else _USUAL_SEPARATORS) if name in self.ids), None)

    @cached_property
    def leading_ids(self) -> tuple[int, ...]:
        """The ids that transformers puts before a text."""
        return tuple(_leading_ids(self.pipeline.get("post_processor")))

    @cached_property
    def special_tokens(self) -> set[str]:
        """The tokens that either file calls special. A token of one character is the only way to spell that text."""
        listed = [*self.added_tokens.values(), *self.settings.get("added_tokens_decoder", {}).values()]
        named = [self.settings.get(role) for role in _ROLES]
        for key in ("additional_special_tokens", "extra_special_tokens"):
            further = self.settings.get(key) or []
            named += further.values() if isinstance(further, dict) else further
        named += [token for token in listed if token.get("special")]
        named += [self.tokens.get(index) for index in (self.separator, *self.leading_ids) if index is not None]
        return {name for name in map(_content, named) if name and name in self.ids and len(name) > 1}

    @cached_property
    def token_bytes(self) -> list[int]:
        """The number of bytes of text that each id usually stands for. A special token stands for none."""
        decoder = json.dumps(self.pipeline.get("decoder"), ensure_ascii=False)
        sizes = [0] * (max(self.ids.values()) + 1)
        for token, index in self.ids.items():
            if token in self.special_tokens:
                continue
            if token in self.added_tokens:
                sizes[index] = len(token.encode())
            elif "ByteLevel" in decoder:
                sizes[index] = len(token)
            elif re.fullmatch("<0x[0-9A-F]{2}>", token):
                sizes[index] = 1
            else:
                sizes[index] = len((token.replace("▁", " ") if "▁" in decoder else token).encode())
        return sizes

    @cached_property
    def named_tokens(self) -> dict[str, str]:
        """The text of each token that has a role, such as `eos_token`."""
        named = {role: _content(self.settings[role]) for role in _ROLES if self.settings.get(role)}
        return ({} if self.separator is None else {"eos_token": self.tokens[self.separator]}) | named

    def load(self, changes: dict[str, Any] | None = None) -> "Tokenizer":
        """Return the library's tokenizer, which neither cuts a text nor adds anything to it."""
        from tokenizers import Tokenizer

        plain = {"truncation": None, "padding": None, "post_processor": None}
        try:
            return Tokenizer.from_str(json.dumps(self.pipeline | plain | (changes or {})))
        except Exception as error:  # The library raises nothing more specific.
            raise unreadable(self.folder, error) from None

    @cached_property
    def digest(self) -> str:
        """It is equal for tokenizers whose ids mean the same."""
        return hashlib.sha256(json.dumps([self.separator, sorted(self.ids.items())]).encode()).hexdigest()

    def begin_ids(self) -> tuple[int, ...]:
        """Return the ids with which a document begins in a cache that asks for a begin token."""
        named = _content(self.settings.get("bos_token"))
        begin = self.leading_ids or ((self.ids[named],) if named in self.ids else ())
        if not begin:
            raise InputError(
                f"the tokenizer in {self.folder} has no begin token; "
                "name a bos_token in its tokenizer_config.json, or drop begin_token=True"
            )
        if self.separator in begin:
            raise InputError(
                f"the begin token in {self.folder} is its separator, which already stands between documents; "
                "drop begin_token=True"
            )
        return begin


def read_tokenizer(folder: str) -> TokenizerFiles | None:
    """Return None if the folder has no tokenizer.json."""
    pipeline, settings = (read_json(f"{folder}/{name}") for name in TOKENIZER_FILES)
    if pipeline is None:
        return None
    files = TokenizerFiles(folder, pipeline, settings or {})
    try:
        files.special_tokens  # noqa: B018 (This reads every part that is used later.)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise unreadable(folder, error) from None
    return files


def require_tokenizer(folder: str) -> TokenizerFiles:
    if (files := read_tokenizer(folder)) is None:
        raise InputError(f"{folder} has no tokenizer.json; save the model's tokenizer there")
    return files


def unreadable(folder: str, error: Exception) -> InputError:
    cause = f"it lacks the key {error}" if isinstance(error, KeyError) else error
    return InputError(f"the tokenizer in {folder} cannot be read ({cause}); save it again")


def read_json(url: str) -> dict[str, Any] | None:
    """Read one of the JSON files in a model's folder. Return None if it is missing."""
    if (data := store_for(url).read(url)) is None:
        return None
    text = decode_text(data, url)
    try:
        # People edit these two by hand. The other files are large, and programs write them.
        is_typed = url.endswith(("/config.json", "/generation_config.json"))
        content = parse_object(text) if is_typed else json.loads(text)
    except InputError as error:
        raise InputError(f"{url}: {error}") from None
    except RecursionError:
        raise InputError(f"{url}: {too_deep()}") from None
    except json.JSONDecodeError as error:
        raise InputError(f"{url} cannot be read as JSON ({error}); fix it, or save it again") from None
    if not isinstance(content, dict):
        raise InputError(f"{url} must hold a JSON object, not {content!r:.60}; save it again")
    return content


def write_json(url: str, content: dict[str, Any]) -> None:
    store_for(url).write(url, json.dumps(content, indent=1, ensure_ascii=False).encode())


def copy_tokenizer_files(folder: str, target: str) -> None:
    for name in TOKENIZER_FILES:
        store_for(target).write(f"{target}/{name}", store_for(folder).read(f"{folder}/{name}") or b"{}")


def copy_tokenizer(files: TokenizerFiles, cache: str, begin: tuple[int, ...]) -> Vocabulary:
    """Copy a tokenizer into a token cache, write `token_bytes.bin`, and return the vocabulary."""
    if files.separator is None:
        raise InputError(f"documents need a separator; name an eos_token in {files.folder}/tokenizer_config.json")
    sizes = files.token_bytes
    copy_tokenizer_files(files.folder, cache)
    store_for(cache).write(f"{cache}/token_bytes.bin", struct.pack(f"<{len(sizes)}H", *sizes))
    return Vocabulary(len(sizes), files.separator, files.digest, begin)


def _content(token: Any) -> Any:
    """A token is written either as its text, or as an object with the text in `content`."""
    return token["content"] if isinstance(token, dict) else token


def _leading_ids(processor: dict[str, Any] | None) -> Iterator[int]:
    if not processor:
        return
    for inner in reversed(processor.get("processors", [])):
        yield from _leading_ids(inner)
    if "cls" in processor:  # This is BERT's or RoBERTa's processor.
        yield processor["cls"][1]
    for item in processor.get("single", []):
        if "SpecialToken" not in item:
            return
        yield from processor["special_tokens"][item["SpecialToken"]["id"]]["ids"]
