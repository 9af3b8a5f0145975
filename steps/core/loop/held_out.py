"""Loss and bits per byte on held-out sets."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import partial
from typing import NamedTuple

from infra import InputError
from steps.config.mixture import Portion, Tokens
from steps.config.objectives import kind_read_by
from steps.config.run_length import Windowing
from steps.core.batches.inputs import Batch
from steps.core.batches.reading import held_out_windows, prefetched, read_batch, scored_tokens
from steps.core.model.sharded import ShardedModel
from steps.core.update.trainer import Trainer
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

    def evaluate_objective(self, trainer: Trainer, model: ShardedModel, prefix: str) -> dict[str, float]:
        """Return the objective's figures on the sets of the kind that it reads. Its loss is named "objective"."""
        kind, totals = kind_read_by(trainer.rule.objective), dict[str, tuple[Counter[str], float]]()
        for name in (name for name, cache in self.caches.items() if (cache.holds or "text") == kind):
            for sums, count in map(partial(trainer.objective_sums, model), self._batches(model, name, kind)):
                for scope in (prefix, f"{prefix}/{name}"):
                    summed, counted = totals.get(scope, (Counter(), 0.0))
                    summed.update({key: float(value) for key, value in sums.items()})
                    totals[scope] = summed, counted + float(count)
        return {
            f"{scope}/{'objective' if key == 'loss' else key}": value / count
            for scope, (sums, count) in totals.items()
            for key, value in sums.items()
        }

    def _batches(self, model: ShardedModel, name: str, kind: str = "text") -> Iterator[Batch]:
        windows, size = self._windows[name], model.sequences_at_once
        rows = model.local_rows(size)

        def batch_from(start: int) -> Batch:
            own = [windows[start + row] if start + row < len(windows) else None for row in rows]
            return model.place(read_batch(own, self._windowing, kind), size)

        return prefetched(batch_from, range(0, len(windows), size))

    def _score(self, model: ShardedModel, name: str) -> Score:
        nats = math.fsum(map(model.nats, self._batches(model, name)))
        if name not in self.sizes:
            self.sizes[name] = self._count_tokens_and_bytes(name)
        return Score(nats, *self.sizes[name])

    def _count_tokens_and_bytes(self, name: str) -> tuple[int, float]:
        sizes = [(len(ids), size) for ids, size in scored_tokens(self._windows[name], self._windowing)]
        return sum(tokens for tokens, _ in sizes), math.fsum(size for _, size in sizes)
