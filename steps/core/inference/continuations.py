"""Score a text, or many continuations of many contexts in batches of a few fixed shapes.

Texts are packed into rows as separate documents, and the output layer runs only where a continuation is predicted.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import PartitionSpec
from jaxtyping import Array

from infra import InputError
from steps.core.batches.inputs import to_batch
from steps.core.model import loss
from steps.core.model.sharded import ShardedModel
from steps.formats.tokens.packing import pack_rows

_SHORTEST_PACKED_ROW, _SHORTEST_ROW = 512, 64
_MOST_TOKENS_ON_CPU = 2048  # A larger batch is no faster there.

Request = tuple[Sequence[int], Sequence[int]]  # The ids of a context, and of its continuation.


class Likelihood(NamedTuple):
    log_probability: float
    is_greedy: bool  # Whether each token of the continuation is the model's first choice.


class _Pick(NamedTuple):
    """One token of a continuation, and the position in the input that predicts it."""

    position: int
    target: int
    request: int


class _Text(NamedTuple):
    """An input, and all that is read from it. Continuations that differ only in their last token share one."""

    ids: tuple[int, ...]
    picks: list[_Pick]


@dataclass
class _Row:
    tokens: list[int] = field(default_factory=list)
    segments: list[int] = field(default_factory=list)
    picks: list[_Pick] = field(default_factory=list)

    def add(self, text: _Text) -> None:
        start = len(self.tokens)
        self.picks += [pick._replace(position=start + pick.position) for pick in text.picks]
        self.segments += [self.segments[-1] + 1 if start else 0] * len(text.ids)
        self.tokens += text.ids


def nats_of_text(model: ShardedModel, ids: Sequence[int]) -> float:
    """Return the summed cross-entropy of every token but the first, in consecutive windows of the context's length."""
    model.check_ids(ids)
    seq_len = model.padded_length(len(ids) - 1, _SHORTEST_ROW)
    windows = (np.array(ids[start : start + seq_len + 1]) for start in range(0, len(ids) - 1, seq_len))
    return math.fsum(model.nats(to_batch([window], seq_len, [-1])) for window in windows)


class ContinuationScorer:
    """Each call compiles at most once for each power of two up to the context's length. All hosts call it together."""

    def __init__(self, model: ShardedModel) -> None:
        # A user's own block may mix tokens outside attention, and so across the texts of a row.
        self._model, self._packs = model, not model.config.has_own_block
        transformer, by_row = model.transformer, model.batch_sharding.spec
        if self._packs and not model.config.mask_documents:
            transformer = replace(transformer, config=replace(model.config, mask_documents=True))
        local = model.on_devices(
            partial(loss.picked_log_probabilities, transformer), [PartitionSpec(), *[by_row] * 4], by_row
        )
        self._compiled = model.jit(local, out_shardings=model.replicated)

    def score(
        self, requests: Sequence[Request], progress: Callable[[int, int], None] = lambda done, total: None
    ) -> list[Likelihood]:
        """A context that does not fit loses its beginning. `progress` is given the scored and the total tokens."""
        sums, is_greedy = np.zeros(len(requests)), np.ones(len(requests), bool)
        done, total = 0, sum(len(continuation) for _, continuation in requests)
        for length, texts in sorted(self._texts_by_row_length(requests).items()):
            for picks, log_probabilities, first_choices in self._run(texts, length):
                owners = np.array([pick.request for pick in picks])
                np.add.at(sums, owners, log_probabilities[: len(picks)])
                np.logical_and.at(is_greedy, owners, first_choices[: len(picks)])
                progress(done := done + len(picks), total)
        return [Likelihood(*pair) for pair in zip(sums.tolist(), is_greedy.tolist(), strict=True)]

    def _texts_by_row_length(self, requests: Sequence[Request]) -> dict[int, list[_Text]]:
        longest, picks = self._model.config.max_seq_len, defaultdict[tuple[int, ...], list[_Pick]](list)
        for number, (context, continuation) in enumerate(requests):
            if len(continuation) > longest:
                raise InputError(
                    f"a continuation has {len(continuation):,} tokens, and the model's context {longest:,}; "
                    "use a task with shorter answers"
                )
            self._model.check_ids([*context, *continuation])
            ids = (*context, *continuation[:-1])[-longest:]
            first = len(ids) - len(continuation)
            picks[ids] += [_Pick(position, target, number) for position, target in enumerate(continuation, first)]
        shortest, found = _SHORTEST_PACKED_ROW if self._packs else _SHORTEST_ROW, defaultdict(list)
        for ids, each in picks.items():
            found[self._model.padded_length(len(ids), shortest)].append(_Text(ids, each))
        return found

    def _run(self, texts: list[_Text], length: int) -> Iterator[tuple[list[_Pick], np.ndarray, np.ndarray]]:
        """Yield each row's picks with their log-probabilities, and whether they were the model's first choices."""
        rows = _pack(texts, length, share_rows=self._packs)
        width, size = -(-max(len(row.picks) for row in rows) // 32) * 32, self._batch_size(len(rows), length)
        for start in range(0, len(rows), size):
            batch = rows[start : start + size]
            inputs = (
                self._place([row.tokens for row in batch], size, length),
                self._place([row.segments for row in batch], size, length, padding=length),
                self._place([[pick.position for pick in row.picks] for row in batch], size, width),
                self._place([[pick.target for pick in row.picks] for row in batch], size, width),
            )
            outputs = jax.device_get(self._compiled(self._model.weights, self._model.step, *inputs))
            yield from zip((row.picks for row in batch), *outputs, strict=False)

    def _batch_size(self, rows: int, length: int) -> int:
        """Divide the rows evenly among the fewest batches that fit."""
        model, shards = self._model, self._model.shape.batch_shards
        tokens = model.micro_batch_size * model.config.max_seq_len
        tokens = _MOST_TOKENS_ON_CPU if model.transformer.platform == "cpu" else tokens
        batches = math.ceil(rows / (max(tokens // length, 1) * shards))
        return math.ceil(rows / (batches * shards)) * shards

    def _place(self, rows: list[list[int]], size: int, length: int, padding: int = 0) -> Array:
        whole = np.full((size, length), padding, np.int32)
        for number, row in enumerate(rows):
            whole[number, : len(row)] = row
        return jax.make_array_from_callback(whole.shape, self._model.batch_sharding, whole.__getitem__)


def _pack(texts: list[_Text], length: int, *, share_rows: bool) -> list[_Row]:
    # A text that is counted as a whole row gets one to itself.
    packed = pack_rows([len(text.ids) if share_rows else length for text in texts], length)
    rows = [_Row() for _ in packed]
    for row, indices in zip(rows, packed, strict=True):
        for index in indices:
            row.add(texts[index])
    return rows
