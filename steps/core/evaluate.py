"""Loss and bits per byte on held-out sets."""

import math
from typing import NamedTuple

import numpy as np

from infra import InputError
from steps.core.data import Batch, Cut, Window, held_out_windows, prefetched, read_batch
from steps.core.model import Weights
from steps.core.token_cache import TokenCache
from steps.core.trainer import Trainer, TrainState


class Score(NamedTuple):
    nats: float
    tokens: float
    bytes: float

    def metrics(self, prefix: str) -> dict[str, float]:
        bits = {f"{prefix}/bpb": self.nats / math.log(2) / self.bytes} if self.bytes else {}
        return {f"{prefix}/loss": self.nats / self.tokens, **bits}


class Evaluator:
    def __init__(self, trainer: Trainer) -> None:
        config = trainer.config
        self._trainer, self._cut = trainer, Cut.of(config)
        self.caches = {name: TokenCache(path) for name, path in sorted(config.data.validation.items())}
        self._windows = {
            name: held_out_windows(cache, self._cut, config.eval_sequences) for name, cache in self.caches.items()
        }
        if empty := [name for name, windows in self._windows.items() if not windows]:
            raise InputError(f"the held-out set {empty[0]} has nothing to score; give it more text, or drop it")
        self._sizes: dict[str, tuple[float, float]] = {}

    def __call__(self, state: TrainState) -> dict[str, float]:
        settings, metrics = self._trainer.config.eval, dict[str, float]()
        versions = {"eval": settings.eval_current and state.weights, "eval_ema": settings.eval_ema and state.average}
        for prefix, weights in versions.items():
            if isinstance(weights, Weights) and self.caches:
                scores = {name: self._score(weights, name) for name in self.caches}
                metrics |= Score(*map(sum, zip(*scores.values(), strict=True))).metrics(prefix)
                for name, score in scores.items():
                    metrics |= score.metrics(f"{prefix}/{name}")
        return metrics

    def _score(self, weights: Weights, name: str) -> Score:
        """The sequences go through in micro-batches, which are known to fit and divide over the mesh."""
        trainer, windows = self._trainer, self._windows[name]
        size = trainer.micro_batch_size * trainer.shape.batch_shards
        rows = trainer.local_rows(size)

        def batch(start: int) -> Batch:
            mine: list[Window] = [windows[start + row] if start + row < len(windows) else None for row in rows]
            return trainer.place(read_batch(mine, self._cut), size)

        sums = [
            trainer.summed_loss(weights, each).block_until_ready()
            for each in prefetched(batch, range(0, len(windows), size))
        ]
        if name not in self._sizes:
            self._sizes[name] = self._measure(name)
        return Score(math.fsum(map(float, sums)), *self._sizes[name])

    def _measure(self, name: str) -> tuple[float, float]:
        windows, tokens, size = self._windows[name], 0.0, 0.0
        for start in range(0, len(windows), 256):
            batch = read_batch(windows[start : start + 256], self._cut)
            targets = batch.targets[batch.scored > 0]
            tokens, size = (
                tokens + len(targets),
                size + float(np.sum(self.caches[name].token_bytes[targets], dtype=np.int64)),
            )
        return tokens, size
