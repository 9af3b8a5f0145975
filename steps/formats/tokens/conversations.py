"""Where the conversations in a token cache end, which of their tokens are scored, and how they are packed.

Beside each `.bin` file lies `*.bin.marks`, with numbers as uint32: how many conversations the file has, the end of
each, and then the start and the end of each scored range. All count tokens from the start of the file.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from steps.formats.tokens.packing import fit_pair, pack_rows

_NUMBER = np.dtype("<u4")


def pack_marks(ends: Sequence[int], is_scored: np.ndarray) -> bytes:
    edges = np.flatnonzero(np.diff(is_scored, prepend=False, append=False))
    return np.concatenate([[len(ends)], ends, edges]).astype(_NUMBER).tobytes()


@dataclass(frozen=True)
class Conversations:
    """The conversations of a whole cache, by the positions of their tokens."""

    bounds: np.ndarray  # The start of each conversation, and then the end of the last.
    edges: np.ndarray  # The start and the end of each scored range, in turn.

    @classmethod
    def from_marks(cls, files: Sequence[bytes]) -> "Conversations":
        bounds, edges = [np.zeros(1, np.int64)], []
        for data in files:
            numbers, start = np.frombuffer(data, _NUMBER).astype(np.int64), bounds[-1][-1]
            bounds.append(start + numbers[1 : 1 + numbers[0]])
            edges.append(start + numbers[1 + numbers[0] :])
        return cls(np.concatenate(bounds), np.concatenate(edges))

    def round_up(self, position: int, together: int = 1) -> int:
        """Return the first position, from this one on, that is not inside a run of `together` conversations."""
        return int(self.bounds[::together][np.searchsorted(self.bounds[::together], position)])

    def between(self, first: int, end: int) -> "Conversations":
        """Return the conversations between two bounds, with positions that count from the first."""
        bounds, ranges = self.bounds[(self.bounds >= first) & (self.bounds <= end)], self.edges.reshape(-1, 2)
        return Conversations(bounds - first, ranges[(ranges[:, 0] >= first) & (ranges[:, 0] < end)].ravel() - first)

    def is_scored(self, start: int, end: int) -> np.ndarray:
        return np.searchsorted(self.edges, np.arange(start, end), "right") % 2 == 1


class Fitted(NamedTuple):
    """The conversations that are used in sequences of some length."""

    starts: np.ndarray
    lengths: np.ndarray


def fit(conversations: Conversations, most_tokens: int, too_long: str) -> Fitted:
    """Cut or drop each conversation that is too long. One that a cut would leave with no reply is dropped anyway."""
    starts, lengths = conversations.bounds[:-1], np.diff(conversations.bounds)
    first_scored = conversations.edges[np.searchsorted(conversations.edges, starts, "right")]
    is_kept = first_scored - starts < most_tokens if too_long == "cut" else lengths <= most_tokens
    return Fitted(starts[is_kept], np.minimum(lengths, most_tokens)[is_kept])


def pack(fitted: Fitted, most_tokens: int) -> list[list[tuple[int, int]]]:
    """Return rows of conversations, as ranges of tokens."""
    starts, lengths = fitted.starts.tolist(), fitted.lengths.tolist()
    return [
        [(starts[index], starts[index] + lengths[index]) for index in row] for row in pack_rows(lengths, most_tokens)
    ]


def pack_pairs(conversations: Conversations, most_tokens: int, too_long: str) -> list[list[tuple[int, int]]]:
    """Return rows in which each chosen conversation is followed by its rejected one, so that no split parts them."""
    starts, lengths = conversations.bounds[:-1], np.diff(conversations.bounds)
    prompts = conversations.edges[np.searchsorted(conversations.edges, starts, "right")] - starts
    pairs = []
    for pair_starts, *sizes in zip(*(each.reshape(-1, 2).tolist() for each in (starts, lengths, prompts)), strict=True):
        if kept := fit_pair(sizes[0], sizes[1], most_tokens, too_long):
            pairs.append([(start, start + length) for start, length in zip(pair_starts, kept, strict=True)])
    rows = pack_rows([sum(end - start for start, end in pair) for pair in pairs], most_tokens)
    return [[side for index in row for side in pairs[index]] for row in rows]
