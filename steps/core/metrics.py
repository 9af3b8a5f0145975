"""`metrics.jsonl`, and the rows that go in it."""

import json
import math
import operator
import time
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from infra.storage import is_remote, store_for
from steps.core.config import TrainConfig
from steps.core.tracking import close_feeds, open_feeds
from steps.core.trainer import StepMetrics

Row = dict[str, Any]


def each_step(metrics: StepMetrics, steps: range) -> list[StepMetrics]:
    """Waits for the device work of one dispatch."""
    metrics = jax.device_get(metrics)
    if metrics.grad_norm.ndim == 0:
        return [metrics]
    return [jax.tree.map(operator.itemgetter(index), metrics) for index in range(len(steps))]


def training_row(step: int, learning_rate: float, metrics: StepMetrics) -> Row:
    (cross_entropy, routing), grad_norm, loss_scale = metrics
    row = {
        "step": step,
        "train/loss": float(cross_entropy),
        "optim/learning_rate": learning_rate,
        "grad/norm": float(grad_norm),
    }
    if loss_scale is not None:
        row["optim/loss_scale"] = float(loss_scale)
    if routing:
        row["moe/balance_loss"], row["moe/router_z_loss"] = (
            float(routing.balance_loss.sum()),
            float(routing.z_loss.sum()),
        )
        row["moe/max_load"] = float(routing.load.max())
        row |= {f"moe/load/{expert}": float(share) for expert, share in enumerate(np.mean(routing.load, axis=0))}
    return row


def to_json(row: Row) -> Row:
    """JSON has no NaN or infinity; they become null."""
    return {
        name: None if isinstance(value, float) and not math.isfinite(value) else value for name, value in row.items()
    }


class MetricsLog:
    """The file is replaced whole, in the background, so a reader never sees half a row and a bucket needs no append."""

    def __init__(self, config: TrainConfig, earlier: bytes, *, writes: bool) -> None:
        self._url, self._text, self._writes = f"{config.output_path}/metrics.jsonl", bytearray(earlier), writes
        self._pool = ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None
        self._due = 0.0
        self._feeds = open_feeds(config.trackers if writes else [], config, earlier)

    @property
    def text(self) -> bytes:
        return bytes(self._text)

    @property
    def last(self) -> Row:
        return json.loads(self._text.rstrip().rpartition(b"\n")[2] or b"{}")

    def add(self, row: Row) -> None:
        self._text += (line := json.dumps(to_json(row)).encode() + b"\n")
        for feed in self._feeds:
            feed.put(line)
        if self._writes and time.monotonic() > self._due and (self._writing is None or self._writing.done()):
            self._due = time.monotonic() + (20 if is_remote(self._url) else 1) + len(self._text) / 1e6
            self._writing = self._pool.submit(store_for(self._url).write, self._url, self.text)

    def close(self) -> None:
        self._pool.shutdown()
        if self._writes:
            store_for(self._url).write(self._url, self.text)
        close_feeds(self._feeds)
