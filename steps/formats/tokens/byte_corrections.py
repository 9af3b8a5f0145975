"""Count the real bytes of text behind a range of tokens.

Adding up the usual size of each id is wrong for a tokenizer that normalises text, drops or adds spaces, or has an
unknown token. So each piece of text for which that sum is wrong gets a record: where its tokens start, where they
end, and how many bytes to add. A range that covers part of a piece gets that part of its correction.
"""

import numpy as np

_RECORD = np.dtype([("start", "<u4"), ("end", "<u4"), ("bytes", "<f4")])


def pack_corrections(records: list[tuple[int, int, float]]) -> bytes:
    return np.array(records, _RECORD).tobytes()


def correction_between(packed: bytes, start: int, end: int) -> float:
    records = np.frombuffer(packed, _RECORD)
    records = records[np.searchsorted(records["end"], start, "right") : np.searchsorted(records["start"], end)]
    covered = np.minimum(records["end"], end) - np.maximum(records["start"], start)
    return float(np.sum(covered / (records["end"] - records["start"]) * records["bytes"]))
