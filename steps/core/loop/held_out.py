"""Loss and bits per byte on held-out sets."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from infra import InputError
from steps.config.mixture import Portion, Tokens
from steps.config.run_length import Windowing
from steps.core.batches.inputs import Batch
from steps.core.batches.reading import held_out_windows, prefetched, read_batch, scored_tokens
from steps.core.model.sharded import ShardedModel
from steps.formats.run_result import means_over_sets
from steps.formats.tokens.token_reader import TokenCache


class Score(NamedTuple):
    nats: float
    tokens: float
    bytes: float

    def metrics(self, prefix: str) -> dict[str, float]:
        bits = {f"{prefix}/bpb": self.nats / math.log(2) / self.bytes} if self.bytes else {}
        return {f"{prefix}/loss": self.nats / self.tokens, **bits}


class HeldOutSets:
    """The sequences on which a model is evaluated: up to `most_sequences` of each set, and always the same ones.

    A set may be a list of passages from one cache, each of which is cut into sequences by itself.
    """

    def __init__(
        self, sets: Mapping[str, Tokens | list[Portion]], windowing: Windowing, most_sequences: int | None
    ) -> None:
        self._windowing = windowing
        passages = {
            name: [TokenCache(each) for each in (tokens if isinstance(tokens, list) else [tokens])]
            for name, tokens in sorted(sets.items())
        }
        self.caches = {name: caches[0] for name, caches in passages.items()}
        self._windows = {
            name: [window for cache in caches for window in held_out_windows(cache, windowing, most_sequences)]
            for name, caches in passages.items()
        }
        if empty := [name for name, windows in self._windows.items() if not windows]:
            raise InputError(f"the held-out set {empty[0]} has nothing to score; give it more text, or drop it")
        self.sizes: dict[str, tuple[int, float]] = {}  # The tokens and bytes of each set that has been scored.

    def evaluate(self, model: ShardedModel, prefix: str) -> dict[str, float]:
        """Return the metrics of all sets together and of each set, with names that begin with `prefix`."""
        if not (scores := {name: self._score(model, name) for name in self.caches}):
            return {}
        metrics = Score(*map(sum, zip(*scores.values(), strict=True))).metrics(prefix)
        for name, score in scores.items():
            metrics |= score.metrics(f"{prefix}/{name}")
        return metrics | (means_over_sets(metrics, prefix) if len(scores) > 1 else {})

    def _score(self, model: ShardedModel, name: str) -> Score:
        windows, size = self._windows[name], model.sequences_at_once
        rows = model.local_rows(size)

        def batch_from(start: int) -> Batch:
            own = [windows[start + row] if start + row < len(windows) else None for row in rows]
            return model.place(read_batch(own, self._windowing), size)

        nats = math.fsum(map(model.nats, prefetched(batch_from, range(0, len(windows), size))))
        if name not in self.sizes:
            self.sizes[name] = self._count_tokens_and_bytes(name)
        return Score(nats, *self.sizes[name])

    def _count_tokens_and_bytes(self, name: str) -> tuple[int, float]:
        sizes = [(len(ids), size) for ids, size in scored_tokens(self._windows[name], self._windowing)]
        return sum(tokens for tokens, _ in sizes), math.fsum(size for _, size in sizes)
