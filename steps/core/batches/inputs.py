"""A model's input: rows of tokens, with their targets."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

# In `Batch.segments`, a row's conversations are numbered from the first of these, and what follows them has the second.
FIRST_CONVERSATION = 2**29
PADDING = 2**30
# The extra of pairs. It marks the targets of rejected replies, as `scored` marks the chosen ones.
REJECTED = "rejected"


class Batch(NamedTuple):
    """A batch of sequences. Every array has the shape (batch, seq)."""

    tokens: Any
    targets: Any
    segments: Any  # The number of each token's document or conversation within its row.
    scored: Any  # 1.0 where the target counts towards the loss, and otherwise 0.0.
    extras: Any = None  # For pairs and samples, further float32 values by name.


def to_batch(rows: Sequence[np.ndarray], seq_len: int, separators: Sequence[int]) -> Batch:
    """Build a padded batch from rows of up to seq_len + 1 tokens. A separator is the last token of its document."""
    stream, scored = np.zeros((len(rows), seq_len + 1), np.int32), np.zeros((len(rows), seq_len), np.float32)
    for index, row in enumerate(rows):
        stream[index, : len(row)], scored[index, : max(len(row) - 1, 0)] = row, 1
    ends = stream[:, :-1] == np.array(separators)[:, None]
    return Batch(stream[:, :-1], stream[:, 1:], (np.cumsum(ends, axis=1) - ends).astype(np.int32), scored)
