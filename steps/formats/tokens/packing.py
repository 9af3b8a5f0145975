"""Pack texts of unequal length into rows of one length."""

import bisect
import operator
from collections import defaultdict
from collections.abc import Sequence


def pack_rows(lengths: Sequence[int], row_length: int) -> list[list[int]]:
    """Return the indices of the texts in each row. The longest text goes first, into the fullest row with room.

    The batches of a run on conversations follow from this order, so it must not change.
    """
    rows: list[list[int]] = []
    rows_with: dict[int, list[list[int]]] = defaultdict(list)  # The rows that have each amount of room.
    rooms: list[int] = []  # The amounts of room that some row has, in order.
    for index in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
        length = lengths[index]
        if (place := bisect.bisect_left(rooms, length)) == len(rooms):
            room = row_length
            rows.append(row := [])
        else:
            room = rooms[place]
            row = rows_with[room].pop()
            if not rows_with[room]:
                del rooms[place]
        row.append(index)
        if not rows_with[room - length]:
            bisect.insort(rooms, room - length)
        rows_with[room - length].append(row)
    return rows


def fit_pair(lengths: Sequence[int], prompts: Sequence[int], most_tokens: int, too_long: str) -> Sequence[int] | None:
    """Return the lengths with which the two sides of a pair share one row, or None if the pair is dropped.

    A cut takes from the longer side first. A pair is dropped if a cut would leave a side with only its prompt.
    """
    if sum(lengths) <= most_tokens:
        return lengths
    most = max(most_tokens - min(lengths), most_tokens // 2)
    kept = [min(length, most) for length in lengths]
    return kept if too_long == "cut" and all(map(operator.lt, prompts, kept)) else None
