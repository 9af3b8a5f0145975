"""Read tokens by range: from a cache, from a Megatron pair, or from a portion of either."""

import bisect
import itertools
from collections.abc import Iterator, Sequence
from functools import cached_property, lru_cache

import numpy as np

from infra import InputError
from infra.checksums import checksum
from infra.storage import store_for
from steps.config.mixture import MegatronPair, Portion, Tokens, folder_of
from steps.formats.tokens.byte_corrections import correction_between
from steps.formats.tokens.cache_description import (
    CHECKSUMS,
    CORRECTIONS,
    SAMPLE_VALUES,
    VALUES,
    block_checksums,
    damaged,
    read_description,
    read_marks,
)
from steps.formats.tokens.conversations import Conversations, Fitted, fit, pack, pack_pairs
from steps.formats.tokens.megatron_index import MegatronIndex
from steps.formats.tokens.text_rules import check_vocabulary

_REMEMBERED_FILES = 1024  # How many files' checksums stay in memory. Those of one file take up to 8 KiB.
_REMEMBERED_CORRECTIONS = 64


class TokenCache:
    def __init__(self, tokens: Tokens) -> None:
        portion = tokens if isinstance(tokens, Portion) else Portion(tokens)
        pair = portion.tokens if isinstance(portion.tokens, MegatronPair) else None
        self.path = folder_of(tokens)
        if (description := read_description(self.path)) is None:
            raise InputError(
                f"{self.path} has no cache.json, so it is no token cache; pass a step made by tokenize_step"
            )
        self.vocabulary, self._stretches = description.vocabulary, description.stretches
        self.urls = [pair.bin] if pair else [f"{self.path}/{stretch.file}" for stretch in self._stretches]
        self._dtype, self._checksums = np.dtype(description.dtype), description.checksums
        self._read_checksums = lru_cache(_REMEMBERED_FILES)(lambda url: store_for(url).read(url + CHECKSUMS) or b"")
        self._corrections = lru_cache(_REMEMBERED_CORRECTIONS)(self._read_corrections)
        self._starts = [0, *itertools.accumulate(stretch.tokens for stretch in self._stretches)]
        # A portion begins at the token `first` of its cache.
        self.first, self._end = (round(share * self._starts[-1]) for share in (portion.start, portion.end))
        if pair:
            self.first, self._end = MegatronIndex(pair.idx).span(portion.start, portion.end)
        self._too_long, self.conversations = description.too_long, None
        self.holds = description.holds
        if description.too_long:
            whole = Conversations.from_marks(read_marks(self.path, description))
            self.first, self._end = (whole.round_up(at, 1 + (self.holds == "pairs")) for at in (self.first, self._end))
            self.conversations = whole.between(self.first, self._end)
        self.packed = lru_cache(None)(self._pack)

    def __len__(self) -> int:
        return self._end - self.first

    @cached_property
    def token_bytes(self) -> np.ndarray:
        """The number of bytes of text that each id usually stands for. All are zero if the cache has no tokenizer."""
        data = store_for(self.path).read(url := f"{self.path}/token_bytes.bin")
        if self._checksums.get("token_bytes.bin") not in (None, checksum(data or b"")):
            raise damaged(url, "does not match its checksum")
        return np.frombuffer(data or bytes(2 * self.vocabulary.size), "<u2")

    def read(self, start: int, end: int) -> np.ndarray:
        width = self._dtype.itemsize
        parts = [self._read_bytes(index, first * width, last * width) for index, first, last in self._spans(start, end)]
        return np.frombuffer(b"".join(parts), self._dtype).astype(np.int32)

    def read_values(self, start: int, end: int) -> np.ndarray:
        """In a cache of samples, return a row of `SAMPLE_VALUES` for each token."""
        width, spans = 4 * len(SAMPLE_VALUES), self._spans(start, end)
        parts = [self._read_bytes(index, first * width, last * width, VALUES) for index, first, last in spans]
        return np.frombuffer(b"".join(parts), "<f4").reshape(-1, len(SAMPLE_VALUES))

    def text_bytes(self, start: int, ids: np.ndarray) -> float:
        """Return how many bytes of the source's text lie behind the `ids` that were read from `start`."""
        return int(np.sum(self.token_bytes[ids], dtype=np.int64)) + sum(
            correction_between(self._corrections(index), first, last)
            for index, first, last in self._spans(start, start + len(ids))
            if self._stretches[index].corrections
        )

    def fitted(self, seq_len: int) -> Fitted:
        """Return the conversations that sequences of this length hold. A sequence has one more token as a target."""
        assert self.conversations and self._too_long
        return fit(self.conversations, seq_len + 1, self._too_long)

    def _pack(self, seq_len: int) -> list[list[tuple[int, int]]]:
        if self.holds == "pairs":
            assert self.conversations and self._too_long
            return pack_pairs(self.conversations, seq_len + 1, self._too_long)
        return pack(self.fitted(seq_len), seq_len + 1)

    def _spans(self, start: int, end: int) -> Iterator[tuple[int, int, int]]:
        """Yield the number of each stretch that a range of tokens touches, and the range within that stretch's file."""
        start, end = self.first + start, min(self.first + end, self._end)
        while start < end:
            index = bisect.bisect_right(self._starts, start) - 1
            offset = self._stretches[index].offset + start - self._starts[index]
            count = min(end, self._starts[index + 1]) - start
            yield index, offset, offset + count
            start += count

    def _read_corrections(self, index: int) -> bytes:
        data = store_for(url := self.urls[index] + CORRECTIONS).read(url) or b""
        if checksum(data) != self._stretches[index].corrections:
            raise damaged(url, "does not match its checksum")
        return data

    def _read_bytes(self, index: int, start: int, end: int, ending: str = "") -> bytes:
        """Read a byte range of a stretch's file. Whole blocks are fetched, so that their checksums can be verified."""
        url, block = self.urls[index] + ending, self._stretches[index].block_bytes or 1
        first, last = start // block, -(-end // block)
        data = store_for(url).read_range(url, first * block, last * block)
        if first * block + len(data) < end:
            raise damaged(url, "is shorter than its cache.json says")
        if block > 1 and block_checksums(data, block) != self._read_checksums(url)[4 * first : 4 * last]:
            raise damaged(url, "does not match its checksums")
        return data[start - first * block : end - first * block]


def check_caches(caches: Sequence[TokenCache], vocab_size: int, tokenizer_digest: str | None) -> None:
    for cache in caches:
        check_vocabulary(cache.path, cache.vocabulary.size, vocab_size)
        if cache.conversations is not None and cache.vocabulary.size > vocab_size:
            _check_ids(cache, vocab_size)
        if cache.vocabulary.tokenizer_digest != tokenizer_digest:
            raise InputError(
                f"{cache.path} was made by another tokenizer than the run's other data or its weights; "
                "use one for all, such as tokenizer=the_earlier_run"
            )


def _check_ids(cache: TokenCache, vocab_size: int) -> None:
    """A conversation can spell any special token, also one for which the model has no row."""
    for start in range(0, len(cache), 2**22):
        if (highest := int(cache.read(start, start + 2**22).max())) >= vocab_size:
            raise InputError(
                f"{cache.path} holds the special token {highest:,}, and the model has {vocab_size:,} ids; "
                "take that token out of the conversations, or raise vocab_size"
            )
