"""The order of training data: which source comes n-th, and which of its sequences.

Both are computed in constant time and without state, so a run can begin at any step.
"""

import bisect
import hashlib
import itertools
import operator
from collections.abc import Mapping, Sequence
from fractions import Fraction

_ROUNDS = 6


def shuffled(index: int, size: int, key: bytes) -> int:
    """Map `index` through a keyed permutation of range(size): a Feistel network, repeated until it is in range."""
    half = max(2, -(-(size - 1).bit_length() // 2))
    mask = (1 << half) - 1
    while True:
        left, right = index >> half, index & mask
        for number in range(_ROUNDS):
            noise = hashlib.blake2b(key + bytes([number]) + right.to_bytes(8), digest_size=8).digest()
            left, right = right, left ^ (int.from_bytes(noise) & mask)
        if (index := left << half | right) < size:
            return index


class Interleaving:
    """Assigns positions to sources, so that at any point each source has had its share to within a few draws.

    Each source takes evenly spaced positions among those that the earlier sources left. The arithmetic is exact.
    """

    def __init__(self, weights: Sequence[float]) -> None:
        exact = [Fraction(weight) for weight in weights]
        self._shares = [(weight / sum(exact[source:]) if weight else weight) for source, weight in enumerate(exact)]

    def __getitem__(self, position: int) -> tuple[int, int]:
        """Return the source at `position`, and how many times that source was drawn before."""
        for source, share in enumerate(self._shares):
            before = _positions_taken(share, position)
            if _positions_taken(share, position + 1) > before:
                return source, before
            position -= before
        raise ValueError("no source has a weight")

    def counts(self, positions: int) -> list[int]:
        """Count how many of the first `positions` positions go to each source."""
        counts: list[int] = []
        for share in self._shares:
            counts.append(_positions_taken(share, positions - sum(counts)))
        return counts

    def places(self, start: int, end: int) -> list[list[int]]:
        """List the positions in a range that go to each source, counted from its start."""
        places, left = [], list(range(end - start))
        for share in self._shares:
            first, last = _positions_taken(share, start), _positions_taken(share, start + len(left))
            # This inverts `_positions_taken`: the position at which the count reaches each of its values.
            above, below = share.denominator, 2 * share.numerator
            taken = [-(above * (1 - 2 * count) // below) - 1 - start for count in range(first + 1, last + 1)]
            places.append([left[index] for index in taken])
            for index in reversed(taken):
                del left[index]
            start -= first
        return places


class Stages:
    """Consecutive interleavings, keyed by their first position. Each source's count continues across stages."""

    def __init__(self, weights: Mapping[int, Sequence[float]]) -> None:
        self._starts = sorted(weights)
        self._orders = [Interleaving(weights[start]) for start in self._starts]
        self._before = [[0] * len(weights[0])]
        for order, (start, end) in zip(self._orders, itertools.pairwise(self._starts), strict=False):
            self._before.append([*map(operator.add, self._before[-1], order.counts(end - start))])

    def __getitem__(self, position: int) -> tuple[int, int]:
        stage = bisect.bisect_right(self._starts, position) - 1
        source, drawn = self._orders[stage][position - self._starts[stage]]
        return source, self._before[stage][source] + drawn

    def counts(self, positions: int) -> list[int]:
        stage = bisect.bisect_right(self._starts, positions) - 1
        return [*map(operator.add, self._before[stage], self._orders[stage].counts(positions - self._starts[stage]))]

    def places(self, start: int, end: int) -> list[list[int]]:
        """The range must lie within one stage, as a batch does."""
        stage = bisect.bisect_right(self._starts, start) - 1
        return self._orders[stage].places(start - self._starts[stage], end - self._starts[stage])


def _positions_taken(share: Fraction, positions: int) -> int:
    return (2 * positions * share.numerator + share.denominator) // (2 * share.denominator)
