"""Turn the devices' metrics into rows, have the run's health checked, and log them."""

import operator
import time
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import jax
import numpy as np

from steps.core.batches.reading import TrainingData
from steps.core.loop.cadence import is_multiple
from steps.core.loop.health import Health
from steps.core.loop.metrics_log import MetricsLog
from steps.core.update.optimizer_step import StepMetrics
from steps.core.update.trainer import Trainer
from steps.formats.metrics_file import LAYERS, Row


class Diverged(Exception):
    """A loss or a weight is not finite, or too many steps did not train. The row that shows it has been logged."""


class Reading(NamedTuple):
    row: Row
    metrics: StepMetrics | None = None  # None for a step that the run skips.
    is_measured: bool = False


class Monitor:
    """Reads each dispatch's metrics while the next dispatch runs, so that the devices never wait for the host."""

    def __init__(
        self,
        trainer: Trainer,
        data: TrainingData,
        log: MetricsLog,
        log_every: int,
        health: Health,
        progress: Callable[[int, Row], None],
    ) -> None:
        self._rule = trainer.rule
        self._peak_flops_per_second = trainer.peak_flops_per_second
        self._data = data
        self._log = log
        self._log_every = log_every
        self._health = health
        self._progress = progress
        self._unread: tuple[range, StepMetrics, Collection[int]] | None = None
        self.restart_clock()

    def add(self, steps: range, metrics: StepMetrics, measured: Collection[int]) -> None:
        """Take the metrics of the dispatch that has just begun, and record those of the one before."""
        for reading in self._read():
            self.record(reading)
        self._unread = steps, metrics, measured

    def catch_up(self, step: int) -> Reading:
        """Wait for the devices, record the steps before `step`, and return that one for the caller to record."""
        readings = {reading.row["step"]: reading for reading in self._read()}
        last = readings.pop(step, Reading({"step": step}))
        for reading in readings.values():
            self.record(reading)
        return last

    def record(self, reading: Reading, *, always_log: bool = False, weights_after: Any = None) -> None:
        """`weights_after` has the squared norms of the weights that the step has left."""
        row, metrics, is_measured = reading
        figures = self._health.layers.of(metrics, is_measured=is_measured) if metrics else {}
        spike = self._health.add_step(row, metrics, figures) if metrics else None
        divergence = self._health.divergence(row, metrics, figures, weights_after)
        if spike or divergence or is_measured:
            row |= {f"{LAYERS}{layer}/{name}": value for layer, own in figures.items() for name, value in own.items()}
        if always_log or spike or divergence or is_measured or (metrics and is_multiple(row["step"], self._log_every)):
            self._log.add(row)
        if metrics:
            self._progress(row["step"], row)
        if divergence:
            raise Diverged

    def restart_clock(self) -> None:
        """Restart the throughput's clock, so that the time since the last step is not counted."""
        self._read_at = time.monotonic()

    def _read(self) -> list[Reading]:
        if self._unread is None:
            return []
        (steps, metrics, measured), self._unread = self._unread, None
        by_step = _split_by_step(metrics, steps)
        padding = sum(int(each.losses.padding or 0) for each in by_step)
        speed = self._speed(steps, padding, time.monotonic() - self._read_at)
        self.restart_clock()
        readings = []
        for step, each in zip(steps, by_step, strict=True):
            row = _training_row(step, self._rule.learning_rate_at(step), each) | self._by_source(step, each) | speed
            readings.append(Reading(row, each, step in measured))
        return readings

    def _by_source(self, step: int, metrics: StepMetrics) -> Row:
        """A source that has no scored token in this step has no loss."""
        by_row = np.asarray(metrics.losses.by_row)
        sums = {name: by_row[rows].sum(axis=0) for name, rows in self._data.rows_by_source(step).items()}
        return {f"train/{name}/loss": float(nats / tokens) for name, (nats, tokens) in sums.items() if tokens}

    def _speed(self, steps: range, padding: int, seconds: float) -> Row:
        """Padding is no token, but it does take FLOPs."""
        places = self._rule.length.sequences_between(steps[0] - 1, steps[-1]) * self._rule.model.max_seq_len / seconds
        flops = self._rule.length.flops_for(1, self._rule.model) * places
        speed = {"throughput/tokens_per_second": places - padding / seconds, "throughput/flops_per_second": flops}
        if peak := self._peak_flops_per_second:
            speed["throughput/mfu"] = flops / peak
        return speed


def _split_by_step(metrics: StepMetrics, steps: range) -> list[StepMetrics]:
    """Wait for the devices to finish one dispatch, and split its metrics by step."""
    metrics = jax.device_get(metrics)
    if metrics.grad_norm.ndim == 0:
        return [metrics]
    return [jax.tree.map(operator.itemgetter(index), metrics) for index in range(len(steps))]


def _training_row(step: int, learning_rate: float, metrics: StepMetrics) -> Row:
    losses, grad_norm, loss_scale = metrics[:3]
    row = {
        "step": step,
        "train/loss": float(losses.main),
        "optim/learning_rate": learning_rate,
        "grad/norm": float(grad_norm),
    }
    row |= {f"train/{name}": float(value) for name, value in (losses.figures or {}).items()}
    if loss_scale is not None:
        row["optim/loss_scale"] = float(loss_scale)
    if losses.padding is not None:
        row["data/padding"] = int(losses.padding)
    if routing := losses.routing:
        row["moe/balance_loss"] = float(routing.balance_loss.sum())
        row["moe/router_z_loss"] = float(routing.z_loss.sum())
        row["moe/max_load"] = float(routing.load.max())
        row |= {f"moe/load/{expert}": float(share) for expert, share in enumerate(np.mean(routing.load, axis=0))}
    terms = _by_name([report.losses for report in losses.reports])
    row |= {f"block/loss/{name}": float(by_layer.sum()) for name, by_layer in terms.items()}
    logged = _by_name([report.metrics for report in losses.reports])
    return row | {f"block/{name}": float(by_layer.mean()) for name, by_layer in logged.items()}


def _by_name(groups: list[dict[str, Any]]) -> dict[str, np.ndarray]:
    """Join the values of all layers that report a name."""
    names = sorted({name for group in groups for name in group})
    return {name: np.concatenate([group[name] for group in groups if name in group]) for name in names}
