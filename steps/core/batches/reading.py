"""Read batches. A training batch depends only on the seed, the data and the step, whichever hosts read its rows."""

import contextlib
import json
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

import numpy as np

from infra import InputError
from infra.storage.schemes import is_remote
from steps.config.resolved_run import RunData
from steps.config.run_length import Windowing
from steps.core.batches.inputs import FIRST_CONVERSATION, PADDING, REJECTED, Batch, to_batch
from steps.core.batches.sequence_order import Stages, shuffled
from steps.formats.tokens.cache_description import SAMPLE_VALUES
from steps.formats.tokens.conversations import Conversations
from steps.formats.tokens.token_reader import TokenCache

T = TypeVar("T")
Window = tuple[TokenCache, int] | None  # A cache and the number of a sequence in it; None for a row of padding.

EXTRAS = {"text": (), "pairs": (REJECTED,), "samples": SAMPLE_VALUES}  # By what an objective reads.

_PARALLEL_READS = 64
_PREFETCHED = 2
_ROWS_AT_ONCE = 256


class SequenceRead(NamedTuple):
    component: str
    cache: TokenCache
    ranges: list[tuple[int, int]]  # Of the cache's tokens: one stretch of a stream, or several conversations.


class TrainingData:
    def __init__(self, data: RunData) -> None:
        mixture, windowing = data.mixture, data.length.windowing
        self._read_by = data.length.sequences_by
        stages = mixture.stages()
        self._names = [name for name in stages[1] if any(weights[name] for weights in stages.values())]
        self.caches = {name: TokenCache(mixture.components[name].tokens) for name in self._names}
        self._order = Stages(
            {self._read_by(step - 1): [weights[name] for name in self._names] for step, weights in stages.items()}
        )
        self._windowing = windowing
        self._seed, self._kind = data.seed, data.kind
        # For each source, the sequences that were drawn beyond what this mixture alone would have drawn.
        self._ahead = dict.fromkeys(self._names, 0)
        for name, cache in self.caches.items():
            if cache.conversations and not cache.packed(windowing.seq_len):
                raise InputError(f"no conversation of {name} fits into {windowing.seq_len:,} tokens; raise max_seq_len")
            if not cache.conversations and len(cache) <= windowing.seq_len:
                raise InputError(
                    f"{name} has {len(cache):,} tokens, too few for a sequence of {windowing.seq_len:,}; add text"
                )

    @property
    def has_conversations(self) -> bool:
        return any(cache.conversations for cache in self.caches.values())

    def batch(self, steps: Iterable[int], rows: Sequence[int]) -> Batch:
        """Read the given `rows` of each step's batch, concatenated in the order of `steps`.

        While the batch is still growing, its further rows repeat the first ones, and are not scored. So one compiled
        step serves all sizes, and routers see the same text as the loss.
        """
        spans = [range(self._read_by(step - 1), self._read_by(step)) for step in steps]
        windows = [self._window(span[row % len(span)]) for span in spans for row in rows]
        batch = read_batch(windows, self._windowing, self._kind)
        is_unused = [row >= len(span) for span in spans for row in rows]
        batch.scored[is_unused] = 0
        if self._kind == "pairs":
            batch.extras[REJECTED][is_unused] = 0
        return batch

    def whole_batch(self, step: int, *, has_objective: bool) -> tuple[list[SequenceRead], Batch]:
        """Return where each sequence of a step comes from, and the batch. An objective scores both sides of a pair."""
        positions = range(self._read_by(step - 1), self._read_by(step))
        windows = [self._window(position) for position in positions]
        sequences = [
            SequenceRead(self._names[self._order[position][0]], cache, _ranges(cache, number, self._windowing))
            for position, (cache, number) in zip(positions, windows, strict=True)
        ]
        batch = read_batch(windows, self._windowing, "pairs")
        return sequences, batch._replace(scored=batch.scored + has_objective * batch.extras[REJECTED], extras=None)

    def rows_by_source(self, step: int) -> dict[str, list[int]]:
        """Return the rows of a step's batch that each source fills, or nothing if the run has only one source."""
        if len(self._names) == 1:
            return {}
        return dict(zip(self._names, self._order.places(self._read_by(step - 1), self._read_by(step)), strict=True))

    def drawn(self, step: int) -> dict[str, int]:
        """Return the position in the data after `step`: how many sequences were drawn from each source."""
        counts = self._counts(step)
        return {name: ahead + counts.get(name, 0) for name, ahead in self._ahead.items()}

    def carry_on(self, step: int, drawn: dict[str, int]) -> None:
        """Resume from the position `drawn`, so that no sequence is repeated or skipped.

        That position may have been reached with another mixture or batch size.
        """
        self._ahead = drawn | {name: drawn.get(name, 0) - count for name, count in self._counts(step).items()}

    def _counts(self, step: int) -> dict[str, int]:
        return dict(zip(self._names, self._order.counts(self._read_by(step)), strict=True))

    def _window(self, position: int) -> tuple[TokenCache, int]:
        source, drawn = self._order[position]
        name = self._names[source]
        cache, windowing = self.caches[name], self._windowing
        size = (
            len(cache.packed(windowing.seq_len))
            if cache.conversations
            else (len(cache) - 1 - windowing.overlap) // windowing.stride
        )
        epoch, index = divmod(drawn + self._ahead[name], size)
        return cache, shuffled(index, size, json.dumps([self._seed, name, epoch]).encode())


def held_out_windows(cache: TokenCache, windowing: Windowing, most: int | None) -> list[Window]:
    """Choose up to `most` sequences, spread over the whole held-out set. Every run gets the same ones."""
    size = max(-(-(len(cache) - 1 - windowing.overlap) // windowing.stride), int(len(cache) > 1))
    if cache.conversations:
        size = len(cache.packed(windowing.seq_len))
    return [(cache, shuffled(index, size, b"held out")) for index in range(min(size, most or size))]


def read_batch(windows: Sequence[Window], windowing: Windowing, kind: str = "text") -> Batch:
    """The batch gets the extras of `kind`. Of a pair, `scored` always marks only the chosen reply."""

    def read(window: Window) -> np.ndarray:
        if not window:
            return np.zeros(0, np.int32)
        return np.concatenate([window[0].read(start, end) for start, end in _ranges(*window, windowing)])

    if any(window and is_remote(window[0].urls[0]) for window in windows):
        with ThreadPoolExecutor(_PARALLEL_READS) as pool:
            rows = list(pool.map(read, windows))
    else:
        rows = [read(window) for window in windows]
    batch = to_batch(rows, windowing.seq_len, [window[0].vocabulary.separator if window else -1 for window in windows])
    # A cache's first sequence has no overlap, so all of it is scored.
    batch.scored[[bool(window and window[1]) for window in windows], : windowing.overlap] = 0
    extras = {name: np.zeros_like(batch.scored) for name in EXTRAS[kind]}
    for row, window in enumerate(windows):
        if window and (cache := window[0]).conversations:
            _mark_conversations(batch, row, cache.conversations, ranges := _ranges(*window, windowing))
            if cache.holds == "pairs":
                rejected = batch.scored[row] * (batch.segments[row] % 2)
                batch.scored[row] -= rejected
                if kind == "pairs":
                    extras[REJECTED][row] = rejected
            if kind == "samples":
                of_targets = np.concatenate([cache.read_values(start, end) for start, end in ranges])[1:]
                for name, values in zip(SAMPLE_VALUES, of_targets.T, strict=True):
                    extras[name][row, : len(values)] = values
    return batch._replace(extras=extras or None)


def _ranges(cache: TokenCache, number: int, windowing: Windowing) -> list[tuple[int, int]]:
    """Return the ranges of tokens in a sequence: one stretch of a stream, or several whole conversations."""
    if cache.conversations:
        return cache.packed(windowing.seq_len)[number]
    return [(number * windowing.stride, number * windowing.stride + windowing.seq_len + 1)]


def _mark_conversations(batch: Batch, row: int, conversations: Conversations, ranges: list[tuple[int, int]]) -> None:
    """Number the conversations, mark the padding after them, and score only their replies."""
    is_scored = np.concatenate([conversations.is_scored(start, end) for start, end in ranges])
    ends = np.cumsum([end - start for start, end in ranges])
    batch.segments[row] = FIRST_CONVERSATION + np.searchsorted(ends, np.arange(batch.segments.shape[1]), "right")
    batch.segments[row, ends[-1] :] = PADDING
    batch.scored[row] = 0
    batch.scored[row, : len(is_scored) - 1] = is_scored[1:]


def scored_tokens(windows: Sequence[Window], windowing: Windowing) -> Iterator[tuple[np.ndarray, float]]:
    """Yield the ids that are scored in each sequence, and the bytes of text that lie behind them."""
    in_order = sorted(filter(None, windows), key=lambda window: window[1])  # Each file is then visited once.
    for first in range(0, len(in_order), _ROWS_AT_ONCE):
        chunk = in_order[first : first + _ROWS_AT_ONCE]
        batch = read_batch(chunk, windowing)
        for (cache, number), targets, scored in zip(chunk, batch.targets, batch.scored > 0, strict=True):
            start = number * windowing.stride + 1 + int(np.argmax(scored))
            yield targets[scored], cache.text_bytes(start, targets[scored])


def prefetched(
    make: Callable[[Any], T],
    keys: Iterable[Any],
    while_late: Callable[[], contextlib.AbstractContextManager] = contextlib.nullcontext,
) -> Iterator[T]:
    """Yield `make(key)` for each key, and compute the next few in the background. Any wait is inside `while_late`."""

    def result_of(future: Future[T]) -> T:
        with contextlib.nullcontext() if future.done() else while_late():
            return future.result()

    with ThreadPoolExecutor(1) as pool:
        ahead: deque = deque()
        for key in keys:
            ahead.append(pool.submit(make, key))
            if len(ahead) > _PREFETCHED:
                yield result_of(ahead.popleft())
        yield from map(result_of, ahead)
