"""Find the same passages of text in token caches that different tokenizers made from one source."""

import bisect
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from infra import InputError
from steps.config.mixture import Portion
from steps.formats.tokens.token_reader import TokenCache

_MOST_PASSAGES = 64
_SEQUENCES_IN_PASSAGE = 32  # A passage begins with no context, so it must be much longer than a sequence.
_BLOCK_TOKENS = 2**12
_TOKENS_AT_ONCE = 2**22


def common_passages(own: Portion, peers: Sequence[Portion], most_tokens: int | None, seq_len: int) -> list[Portion]:
    """Return the passages of `own` that hold the text which all `peers` hold. `own` is one of the peers.

    Each peer gets the same text, to within a token at each end of a passage. If that text has more than `most_tokens`,
    the passages are spread evenly over it.
    """
    cache = TokenCache(own)
    if cache.conversations:
        return [own]
    if len(peers) == 1:
        spans = _spread(own.start, own.end, len(cache), most_tokens, seq_len)
        return [Portion(own.tokens, start, end) for start, end in spans]
    from_end = min(peer.start for peer in peers) > 1 - max(peer.end for peer in peers)
    rulers = [_Ruler(peer, from_end) for peer in peers]
    first, last = max(ruler.first for ruler in rulers), min(ruler.last for ruler in rulers)
    if first >= last:
        raise InputError(f"the runs' portions of {cache.path} share no text; give them the same held-out Portion")
    fewest = min(ruler.token_at(last) - ruler.token_at(first) for ruler in rulers)
    ruler = rulers[peers.index(own)]
    return [ruler.portion(start, end) for start, end in _spread(first, last, fewest, most_tokens, seq_len)]


def bytes_at_ends(passages: Sequence[Portion]) -> float:
    """Return the most by which the scored bytes of `passages` can miss the common text, since tokens are not cut."""
    whole = TokenCache(Portion(passages[0].tokens))
    if whole.conversations:
        return 0
    ends = [round(share * len(whole)) for each in passages for share in (each.start, each.end)]
    starts = [max(end - 1, 0) for end in ends]
    return sum(whole.text_bytes(start, whole.read(start, start + 2)) for start in starts)


def _spread(start: float, end: float, tokens: int, most_tokens: int | None, seq_len: int) -> list[tuple[float, float]]:
    if most_tokens is None or tokens <= most_tokens:
        return [(start, end)]
    count = min(max(most_tokens // (_SEQUENCES_IN_PASSAGE * seq_len), 1), _MOST_PASSAGES)
    gap = (end - start) / count
    return [(start + number * gap, start + (number + most_tokens / tokens) * gap) for number in range(count)]


class _Ruler:
    """Converts between the tokens of a cache and the bytes of its text.

    Bytes are counted from the cache's start, or backwards from its end as negative numbers. So only the tokens between
    the portion and that end are read.
    """

    def __init__(self, portion: Portion, from_end: bool) -> None:
        self._whole = Portion(portion.tokens)
        self._cache = cache = TokenCache(self._whole)
        start, end = round(portion.start * len(cache)), round(portion.end * len(cache))
        low, high = (start, len(cache)) if from_end else (0, end)
        self._edges, sizes = [low], [0.0]
        for first in range(low, high, _TOKENS_AT_ONCE):
            ids = cache.read(first, min(first + _TOKENS_AT_ONCE, high))
            for offset in range(0, len(ids), _BLOCK_TOKENS):
                block = ids[offset : offset + _BLOCK_TOKENS]
                sizes.append(cache.text_bytes(first + offset, block))
                self._edges.append(first + offset + len(block))
        self._bytes = np.cumsum(sizes) - (sum(sizes) if from_end else 0)
        self._start, self._end = start, end
        self.first, self.last = self._byte_at(start), self._byte_at(end)

    def portion(self, first_byte: float, last_byte: float) -> Portion:
        size = len(self._cache)
        return replace(self._whole, start=self.token_at(first_byte) / size, end=self.token_at(last_byte) / size)

    def token_at(self, byte: float) -> int:
        """Return the first token of the portion that begins at `byte` or later."""
        if byte >= self.last:
            return self._end
        block = int(np.searchsorted(self._bytes, byte))
        low, high = max(self._edges[max(block - 1, 0)], self._start), min(self._edges[block], self._end)
        return bisect.bisect_left(range(high), byte, lo=min(low, high), key=self._byte_at) if low < high else low

    def _byte_at(self, token: int) -> float:
        block = bisect.bisect_right(self._edges, token) - 1
        edge = self._edges[block]
        return float(self._bytes[block] + self._cache.text_bytes(edge, self._cache.read(edge, token)))
