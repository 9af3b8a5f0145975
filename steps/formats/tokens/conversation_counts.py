"""Count what becomes of a cache's conversations in sequences of some length. A plan does this, so it uses no NumPy."""

import bisect
import itertools
import operator
import struct
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from steps.config.mixture import Portion, Tokens, folder_of
from steps.formats.tokens.cache_description import CacheDescription, read_marks
from steps.formats.tokens.packing import fit_pair

MOST_SHORTENED_SHARE = 0.01  # A run cuts or drops no larger share of a cache's conversations, unless it is told to.


class ConversationCounts(NamedTuple):
    conversations: int
    cut: int
    dropped: int
    sequences: int  # How many sequences one pass over the conversations fills.
    tokens: int  # How many places of those sequences are not padding.
    are_pairs: bool = False  # If so, the first three count pairs.

    def describe_shortened(self, name: str, seq_len: int) -> str | None:
        if not self.cut + self.dropped:
            return None
        kind, reason = ("pairs", "their two sides together") if self.are_pairs else ("conversations", "they")
        return (
            f"of the {self.conversations:,} {kind} in {name}, {self.cut:,} are cut and {self.dropped:,} "
            f"dropped, since {reason} are too long for a max_seq_len of {seq_len:,}"
        )


def count_conversations(tokens: Tokens, description: CacheDescription, seq_len: int) -> ConversationCounts:
    """Count the outcome of `fit` and `pack` in `conversations`, without making the rows."""
    portion = tokens if isinstance(tokens, Portion) else Portion(tokens)
    first, end = (round(share * description.tokens) for share in (portion.start, portion.end))
    most_tokens = seq_len + 1  # The last token of a sequence is only a target.
    together = 2 if description.holds == "pairs" else 1
    lengths, kept, cut, dropped = Counter[int](), Counter[int](), 0, 0
    for bounds, edges in _marks_between(read_marks(folder_of(tokens), description), first, end, together):
        sizes = list(map(operator.sub, bounds[together::together], bounds[::together]))
        lengths.update(sizes)
        for at in itertools.compress(itertools.count(0, together), map(most_tokens.__lt__, sizes)):
            if length := _length_after_cut(bounds[at : at + together + 1], edges, most_tokens, description.too_long):
                kept[length] += 1
                cut += 1
            else:
                dropped += 1
    kept.update({length: count for length, count in lengths.items() if length <= most_tokens})
    rooms = _rooms_after_packing(kept, most_tokens)
    filled = sum(rows * min(most_tokens - room, seq_len) for room, rows in rooms.items())
    return ConversationCounts(lengths.total(), cut, dropped, rooms.total(), filled, together == 2)


def _length_after_cut(bounds: list[int], edges: Sequence[int], most_tokens: int, too_long: str | None) -> int:
    """Take the bounds of a conversation or a pair that is too long. Return 0 if it is dropped."""
    prompts = [edges[bisect.bisect_right(edges, start)] - start for start in bounds[:-1]]
    if len(prompts) == 1:
        return most_tokens if too_long == "cut" and prompts[0] < most_tokens else 0
    return sum(fit_pair(list(map(operator.sub, bounds[1:], bounds)), prompts, most_tokens, str(too_long)) or ())


def _marks_between(
    files: Sequence[bytes], first: int, end: int, together: int
) -> Iterator[tuple[list[int], Sequence[int]]]:
    """For each file, yield the bounds of the conversations that start in a range of the cache, and the scored edges."""
    offset = 0
    for data in files:
        numbers = struct.unpack(f"<{len(data) // 4}I", data)
        bounds = [0, *numbers[1 : 1 + numbers[0]]]
        low, high = (together * bisect.bisect_left(bounds[::together], position - offset) for position in (first, end))
        yield bounds[low : high + 1], numbers[1 + numbers[0] :]
        offset += bounds[-1]


def _rooms_after_packing(lengths: Counter[int], most_tokens: int) -> Counter[int]:
    """Return how many rows are left with each amount of room. Rows with the same room are filled together."""
    rows_with, rooms = Counter[int](), list[int]()  # `rooms` has the keys that have rows, in order.
    for length, left in sorted(lengths.items(), reverse=True):
        while left:
            is_new = (place := bisect.bisect_left(rooms, length)) == len(rooms)
            room = most_tokens if is_new else rooms[place]
            each = min(room // length, left)
            rows = left // each if is_new else min(left // each, rows_with[room])
            if not is_new:
                rows_with[room] -= rows
                if not rows_with[room]:
                    del rooms[place]
            if not rows_with[room - each * length]:
                bisect.insort(rooms, room - each * length)
            rows_with[room - each * length] += rows
            left -= rows * each
    return rows_with
