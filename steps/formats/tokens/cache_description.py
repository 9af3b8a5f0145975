"""The files of a token cache: one stream of token ids, in which each document ends with a separator.

cache.json        format, type of an id, separator, counts, and the stretches of the .bin files in order
*.bin             ids, little-endian
*.bin.crc32c      the checksum of each block of a .bin file, where cache.json gives its `block_bytes`
token_bytes.bin   for each id, how many bytes of text it usually stands for, as uint16
*.bin.bytes       where a .bin file's text has other sizes than those: see `byte_corrections`
tokenizer*.json   the tokenizer that made it

A cache of conversations has no separators. It has `*.bin.marks` (see `conversations`) and `chat.json`.
In a cache of pairs, each chosen conversation is followed by its rejected one. A cache of samples also has
`*.bin.values`, with the float32 numbers that `SAMPLE_VALUES` names for each token, and their block checksums.
"""

import json
import os
from collections.abc import Collection
from dataclasses import asdict, dataclass, field, fields
from typing import Any

from infra import InputError
from infra.checksums import checksum
from infra.errors import require_format
from infra.storage import read_each, store_for

FORMAT = 1
CHAT_FORMAT = 2  # A reader of format 1 would score every token of a conversation.
KINDS_FORMAT = 3  # A reader of format 2 would train on pairs and samples as on plain conversations.
BLOCK_BYTES = 2**14  # A sequence may be read from anywhere in a file, so each block of this size has a checksum.
CHECKSUMS = ".crc32c"
CORRECTIONS = ".bytes"
MARKS = ".marks"
VALUES = ".values"
SAMPLE_VALUES = ("advantages", "sampled_log_probabilities", "temperatures")


@dataclass
class Stretch:
    """A contiguous range of ids in one file. For a Megatron pair `file` is None, since its ids stay in its `.bin`."""

    file: str | None
    tokens: int
    offset: int = 0  # Where the stretch starts in the file, in tokens.
    block_bytes: int | None = None  # None if the file has no checksums.
    corrections: str | None = None  # The checksum of the file's byte corrections, if it needs any.
    marks: str | None = None  # The checksum of the file's marks, if it holds conversations.


@dataclass(frozen=True)
class Vocabulary:
    size: int
    separator: int
    tokenizer_digest: str | None  # None if the ids came without a tokenizer.
    begin: tuple[int, ...] = ()  # The ids with which each document begins.


@dataclass(frozen=True)
class CacheDescription:
    """The content of `cache.json`."""

    vocabulary: Vocabulary
    dtype: str
    documents: int | None
    stretches: list[Stretch]
    # The checksum of `token_bytes.bin`, by file name. `write_description` fills this in.
    checksums: dict[str, str] = field(default_factory=dict)
    too_long: str | None = None  # In a cache of conversations, "cut" or "drop".
    has_separators: bool = True  # Only a Megatron pair can have none.
    holds: str | None = None  # "pairs" or "samples", if its conversations are more than that.

    @property
    def tokens(self) -> int:
        return sum(stretch.tokens for stretch in self.stretches)


def dtype_for(vocab_size: int) -> str:
    return "<u2" if vocab_size <= 2**16 else "<u4"


def read_description(folder: str) -> CacheDescription | None:
    """Read `cache.json`. Return None if the folder has no finished cache."""
    if os.path.isfile(folder):
        raise InputError(f"{folder} is a file, and no token cache; pass a step made by tokenize_step")
    if (data := store_for(folder).read(url := f"{folder}/cache.json")) is None:
        return None
    try:
        stored = json.loads(data)
        require_format(folder, stored["format"], KINDS_FORMAT)
        if "checksum" in stored and stored.pop("checksum") != _checksum_of(stored):
            raise damaged(url, "does not match its checksum")
        begin = tuple(stored.get("begin", ()))
        vocabulary = Vocabulary(stored["vocab_size"], stored["separator"], stored["tokenizer_digest"], begin)
        stretches = [
            Stretch(**{part.name: each[part.name] for part in fields(Stretch) if part.name in each})
            for each in stored["shards"]
        ]
        further = {
            name: stored[name] for name in ("checksums", "too_long", "has_separators", "holds") if name in stored
        }
        return CacheDescription(vocabulary, stored["dtype"], stored.get("documents"), stretches, **further)
    except (json.JSONDecodeError, UnicodeError, KeyError, TypeError):
        raise damaged(url, "cannot be read") from None


def write_description(folder: str, description: CacheDescription) -> None:
    """Write `cache.json`, which completes the cache."""
    store, vocabulary = store_for(folder), description.vocabulary
    stored = {
        "format": CHAT_FORMAT if description.too_long else FORMAT,
        "too_long": description.too_long,
        "has_separators": description.has_separators,
        "vocab_size": vocabulary.size,
        "separator": vocabulary.separator,
        "begin": list(vocabulary.begin),
        "tokenizer_digest": vocabulary.tokenizer_digest,
        "dtype": description.dtype,
        "documents": description.documents,
        "shards": [asdict(stretch) for stretch in description.stretches],
        "checksums": store.checksums(folder, ["token_bytes.bin"]),
    }
    if description.holds:
        stored |= {"format": KINDS_FORMAT, "holds": description.holds}
    store.write(f"{folder}/cache.json", json.dumps(stored | {"checksum": _checksum_of(stored)}, indent=1).encode())


def read_marks(folder: str, description: CacheDescription) -> list[bytes]:
    """Read the marks of each stretch in a cache of conversations."""
    urls = [f"{folder}/{stretch.file}{MARKS}" for stretch in description.stretches]
    files = read_each(lambda url: store_for(url).read(url) or b"", urls)
    for (url, data), stretch in zip(files.items(), description.stretches, strict=True):
        if checksum(data) != stretch.marks:
            raise damaged(url, "does not match its checksum")
    return list(files.values())


def block_checksums(data: bytes, block_bytes: int) -> bytes:
    return b"".join(bytes.fromhex(checksum(data[at : at + block_bytes])) for at in range(0, len(data), block_bytes))


def check_cache(folder: str, files: Collection[str]) -> tuple[list[str], set[str]]:
    """Check those `files` that have block checksums. Return the problems, and the names of the files checked."""
    store, description = store_for(folder), read_description(folder)
    stretches = description.stretches if description else []
    blocks = {
        name: each.block_bytes
        for each in stretches
        for name in (each.file, f"{each.file}{VALUES}")
        if name and each.block_bytes and name in files
    }
    problems = [
        f"{name} does not match its checksums"
        for name, size in blocks.items()
        if block_checksums(store.read(f"{folder}/{name}") or b"", size) != store.read(f"{folder}/{name}{CHECKSUMS}")
    ]
    return problems, {name + ending for name in blocks for ending in ("", CHECKSUMS)}


def damaged(url: str, problem: str) -> InputError:
    return InputError(f"a token cache is damaged: {url} {problem}; restore it, or redo that step with --force")


def check_separators(folder: str) -> None:
    """Check a cache for a model that keeps documents apart."""
    description = read_description(folder)
    if description and not description.has_separators and description.documents != 1:
        raise InputError(
            f"the separator {description.vocabulary.separator:,} never occurs in {folder}, so documents cannot be kept "
            "apart; name the right id (separator=, or in a recipe null_tokenizer_eod_id), or turn off mask_documents "
            "(reset_attention_mask)"
        )


def _checksum_of(stored: dict[str, Any]) -> str:
    return checksum(json.dumps(stored, sort_keys=True).encode())
