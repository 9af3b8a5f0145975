"""Give the logits after each of several growing texts. Each text has a slot in the batch."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
from jaxtyping import Array, Float

from steps.core.blocks.channels.memory import ATTENTION
from steps.core.inference.passes import Passes

Ids = Sequence[int]

# A prompt passes through the model in pieces of these sizes, so that few are compiled.
_PIECES_ON_CPU, _PIECES = (16, 4, 1), (128, 16, 1)
_PROMPTS_AT_ONCE = 16  # On each device.


class Decoder(Protocol):
    slots: int
    prompts_at_once: int

    def admit(self, prompts: dict[int, Ids]) -> None:
        """Begin a text in each of these slots. At most `prompts_at_once` of the prompts differ."""

    def next_logits(self, texts: Sequence[Ids]) -> Float[Array, "slots vocab"]:
        """Each text is its slot's prompt, or has one token more than at the call before. An idle slot has none."""


class RememberingDecoder:
    """Keeps keys, values and whatever else the parts remember, so that each token passes through the model once."""

    def __init__(self, passes: Passes, slots: int, length: int) -> None:
        model = passes.model
        self.slots, self.prompts_at_once = slots, min(slots, _PROMPTS_AT_ONCE * model.shape.batch_shards)
        self._passes, self._length = passes, length
        # Neither is ever cleared: a text begins at position 0, which hides all that its row held before.
        self._stored, self._of_prompts = passes.zeros(slots, length), passes.zeros(self.prompts_at_once, length)
        pieces = _PIECES_ON_CPU if model.transformer.platform == "cpu" else _PIECES
        # Later tokens replace the keys and values of padding before any query sees them. Other states would keep it.
        self._may_pad = all(name == ATTENTION for kept in self._stored for name, _ in kept)
        self._pieces = (min(pieces[0], length),) if self._may_pad else pieces

    def admit(self, prompts: dict[int, Ids]) -> None:
        distinct = list(dict.fromkeys(map(tuple, prompts.values())))
        rows, passes = self.prompts_at_once, self._passes
        # A prompt's last token waits for `next_logits`.
        tokens = _padded([prompt[:-1] for prompt in distinct], rows, self._length + self._pieces[0])
        ends = np.array([len(prompt) - 1 for prompt in distinct] + [0] * (rows - len(distinct)), np.int32)
        stored, seen = self._of_prompts, np.zeros(rows, np.int32)
        for size in self._pieces:
            while (counts := np.minimum(ends - seen, size) * (self._may_pad | (ends - seen >= size))).any():
                piece = np.take_along_axis(tokens, seen[:, None] + np.arange(size), axis=1)
                stored = passes.extend(stored, piece, seen, counts, with_logits=False)[1]
                seen = seen + counts
        moves = [(slot, distinct.index(tuple(prompt))) for slot, prompt in prompts.items()]
        for start in range(0, len(moves), rows):
            slots, sources = np.resize(np.array(moves[start : start + rows], np.int32), (rows, 2)).T
            self._stored = passes.move(self._stored, stored, slots, sources)
        self._of_prompts = stored

    def next_logits(self, texts: Sequence[Ids]) -> Array:
        lengths = np.array([len(text) for text in texts], np.int32)
        rows = _padded([text[-1:] for text in texts], self.slots, 1), np.maximum(lengths - 1, 0), np.sign(lengths)
        logits, self._stored = self._passes.extend(self._stored, *rows)
        return logits


class RereadingDecoder:
    """Passes the whole text through the model for each token, with one text on each device."""

    def __init__(self, passes: Passes, length: int) -> None:
        self.slots = self.prompts_at_once = passes.model.shape.batch_shards
        self._passes, self._length = passes, length

    def admit(self, prompts: dict[int, Ids]) -> None:
        """Nothing is kept."""

    def next_logits(self, texts: Sequence[Ids]) -> Array:
        rows = _padded(texts, self.slots, self._length), np.array([max(len(text) - 1, 0) for text in texts], np.int32)
        return self._passes.reread(*rows)


def _padded(texts: Sequence[Ids], rows: int, length: int) -> np.ndarray:
    tokens = np.zeros((rows, length), np.int32)
    for row, text in enumerate(texts):
        tokens[row, : len(text)] = text
    return tokens
