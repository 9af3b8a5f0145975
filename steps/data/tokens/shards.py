"""One task's share of tokenizing: some files, each from a position and up to a quota.

A shard writes its tokens in parts. After each part it saves how far it has read, so a later attempt resumes there.
"""

import itertools
import json
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from executor import InputError, current_attempt
from infra.checksums import checksum
from infra.storage import store_for
from steps.data.shard_map import parse_progress
from steps.data.sources.documents import Documents, Piece
from steps.data.sources.files import File
from steps.formats.text_encoding import TextEncoder
from steps.formats.tokens.byte_corrections import pack_corrections
from steps.formats.tokens.cache_description import (
    BLOCK_BYTES,
    CHECKSUMS,
    CORRECTIONS,
    FORMAT,
    MARKS,
    SAMPLE_VALUES,
    VALUES,
    Stretch,
    block_checksums,
    dtype_for,
)
from steps.formats.tokens.tokenizer_files import require_tokenizer

PART_TOKENS = 2**23
_BATCH_CHARACTERS = 2**21


@dataclass
class Reading:
    """How far a file has been read: `pieces` whole pieces, and then `offset` tokens of the next piece."""

    file: int
    quota: int | None = None  # Tokens still to take.
    pieces: int = 0
    offset: int = 0
    taken: int = 0  # Tokens written for this quota.
    is_cut: bool = False  # Whether the quota cut a document short, so that the last token is an added separator.
    at_end: bool = False
    etag: str | None = None


@dataclass
class Shard:
    name: str
    readings: list[Reading]
    parts: list[Stretch] = field(default_factory=list)
    documents: int = 0

    @property
    def tokens(self) -> int:
        return sum(part.tokens for part in self.parts)

    @property
    def unfinished(self) -> list[Reading]:
        return [reading for reading in self.readings if not reading.at_end and reading.quota != 0]

    def as_last_saved(self, folder: str, dtype: str) -> "Shard":
        """Return the shard as an earlier attempt left it, unless a part of that attempt is gone or cut short."""
        store = store_for(folder)
        if (saved := parse_progress(store.read(f"{folder}/progress/{self.name}.json"))) is None:
            return self
        if saved["format"] != FORMAT or [r["file"] for r in saved["readings"]] != [r.file for r in self.readings]:
            return self
        return Shard.from_json(saved) if has_all_parts(folder, dtype, saved, store.sizes(folder)) else self

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "Shard":
        readings, parts = [Reading(**each) for each in saved["readings"]], [Stretch(**each) for each in saved["parts"]]
        return cls(saved["name"], readings, parts, saved["documents"])


@dataclass(frozen=True)
class ShardTask:
    shard: Shard
    files: dict[int, File]
    text_field: str
    folder: str  # The token cache's folder, which already contains the tokenizer.
    begin: tuple[int, ...]
    threads: int


def fill(task: ShardTask) -> Shard:
    os.environ.setdefault("RAYON_NUM_THREADS", str(task.threads))
    return _Filler(task).run()


class _Filler:
    def __init__(self, task: ShardTask) -> None:
        self._task = task
        self._encoder = TextEncoder(files := require_tokenizer(task.folder), task.begin)
        self._separator, self._token_bytes = files.separator, np.array(files.token_bytes)
        self._dtype = np.dtype(dtype_for(len(self._token_bytes)))
        self._shard = task.shard.as_last_saved(task.folder, self._dtype.str)
        self._buffer, self._corrections = bytearray(), list[tuple[int, int, float]]()

    @property
    def _buffered(self) -> int:
        return len(self._buffer) // self._dtype.itemsize

    def run(self) -> Shard:
        if self._shard.tokens:
            print(f"keeping {self._shard.tokens:,} tokens of an earlier attempt")
        for reading in self._shard.unfinished:
            with Documents(file := self._task.files[reading.file], self._task.text_field) as documents:
                if reading.etag and documents.etag not in ("", reading.etag):
                    raise InputError(f"{file.name} changed while it was read; give its source a new revision")
                reading.etag = documents.etag
                self._read(reading, itertools.islice(documents, reading.pieces, None))
            if reading.at_end and not reading.pieces and file.slices == 1:
                print(f"warning: {file.url} holds no document")
        self._save()
        return self._shard

    def _read(self, reading: Reading, pieces: Iterator[Piece]) -> None:
        for piece, whole in self._encoded(pieces, reading):
            missing_bytes = len(piece.text.encode()) - int(self._token_bytes[whole].sum())
            ids, correction = whole[reading.offset :], missing_bytes / max(len(whole), 1)
            if reading.quota is not None and len(ids) >= reading.quota - (not piece.is_last):
                reading.taken += self._add(ids[: reading.quota - 1], correction, ends_document=True)
                reading.offset, reading.quota, reading.is_cut = reading.offset + reading.quota - 1, 0, True
                return
            added = self._add(ids, correction, ends_document=piece.is_last)
            reading.pieces, reading.offset, reading.taken = reading.pieces + 1, 0, reading.taken + added
            reading.quota = reading.quota and reading.quota - added
            if reading.quota == 0:
                return
            if self._buffered >= PART_TOKENS:
                self._save()
        reading.at_end = True

    def _encoded(self, pieces: Iterator[Piece], reading: Reading) -> Iterator[tuple[Piece, np.ndarray]]:
        """Yield each piece with its ids. A batch is encoded on other threads while the previous batch is stored."""
        size = _BATCH_CHARACTERS if reading.quota is None else min(reading.quota, _BATCH_CHARACTERS)
        with ThreadPoolExecutor(1) as pool:
            ready: Iterator[tuple[Piece, Any]] = iter(())
            while True:
                batch = _next_batch(pieces, size)
                encoding = pool.submit(self._encoder.encode_pieces, [piece.text for piece in batch])
                for piece, encoded in ready:
                    begin = self._encoder.begin if piece.is_first else []
                    yield piece, np.array(begin + encoded.ids, self._dtype)
                if not batch:
                    return
                ready = zip(batch, encoding.result(), strict=True)
                current_attempt().progress(self._shard.tokens + self._buffered, note="tokens")

    def _add(self, ids: np.ndarray, correction: float, *, ends_document: bool) -> int:
        """Buffer the `ids`, each of which stands for `correction` more bytes than usual. Return the tokens added."""
        start = self._buffered
        self._buffer += ids.data
        if ends_document:
            self._buffer += np.array([self._separator], self._dtype).data
            self._shard.documents += 1
        if correction and self._buffered > start:
            # A piece that the tokenizer drops whole leaves only its separator to stand for its bytes.
            tokens = max(len(ids), 1)
            self._corrections.append((start, start + tokens, correction * tokens))
        return self._buffered - start

    def _save(self) -> None:
        shard, folder = self._shard, self._task.folder
        if self._buffer:
            name = f"{shard.name}-{len(shard.parts):04d}"
            shard.parts.append(part := write_part(folder, name, bytes(self._buffer), self._buffered))
            if self._corrections:
                store_for(folder).write(
                    f"{folder}/{part.file}{CORRECTIONS}", data := pack_corrections(self._corrections)
                )
                part.corrections = checksum(data)
            self._buffer.clear()
            self._corrections.clear()
        note = json.dumps({"format": FORMAT, **asdict(shard)})
        store_for(folder).write(f"{folder}/progress/{shard.name}.json", note.encode())


def write_part(folder: str, name: str, data: bytes, tokens: int) -> Stretch:
    """Name the part by its content: a redo then gives the same files, and two attempts never clash over one."""
    file = f"{name}-{checksum(data)}.bin"
    write_blocks(f"{folder}/{file}", data)
    return Stretch(file, tokens, block_bytes=BLOCK_BYTES)


def write_blocks(url: str, data: bytes) -> None:
    store_for(url).write(url, data)
    store_for(url).write(f"{url}{CHECKSUMS}", block_checksums(data, BLOCK_BYTES))


def has_all_parts(
    folder: str, dtype: str, saved: dict[str, Any], sizes: dict[str, int], *, has_values: bool = False
) -> bool:
    """Whether each part that a shard has saved is in the folder, whole and with the files that go with it."""
    for part in (Stretch(**each) for each in saved["parts"]):
        widths = {f"{part.file}": np.dtype(dtype).itemsize}
        if has_values:
            widths[f"{part.file}{VALUES}"] = 4 * len(SAMPLE_VALUES)
        for name, width in widths.items():
            if sizes.get(name) != (size := part.tokens * width):
                return False
            if part.block_bytes and sizes.get(f"{name}{CHECKSUMS}") != 4 * -(-size // part.block_bytes):
                return False
        for ending, expected in ((CORRECTIONS, part.corrections), (MARKS, part.marks)):
            if expected and checksum(store_for(folder).read(f"{folder}/{part.file}{ending}") or b"") != expected:
                return False
    return True


def _next_batch(pieces: Iterator[Piece], characters: int) -> list[Piece]:
    batch: list[Piece] = []
    while characters > 0 and len(batch) < 8192 and (piece := next(pieces, None)):
        batch.append(piece)
        characters -= len(piece.text)
    return batch
