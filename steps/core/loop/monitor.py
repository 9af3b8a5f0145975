"""Turn the devices' metrics into rows, log them, and notice when a run diverges."""

import math
import operator
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from steps.config.objectives import kind_read_by
from steps.core.batches.reading import TrainingData
from steps.core.loop.cadence import is_multiple
from steps.core.loop.metrics_log import MetricsLog
from steps.core.loop.tallies import Tallies
from steps.core.mesh.devices import name_of_hardware
from steps.core.update.trainer import StepMetrics, Trainer
from steps.formats.metrics_file import Row
from steps.formats.skipped_steps import SKIPPED


class Diverged(Exception):
    """A loss or a weight is not finite, or too many steps did not train. The row that shows it has been logged."""


class Monitor:
    """Reads each dispatch's metrics while the next dispatch runs, so that the devices never wait for the host."""

    def __init__(
        self,
        trainer: Trainer,
        data: TrainingData,
        log: MetricsLog,
        log_every: int,
        tallies: Tallies,
        progress: Callable[[int, Row], None],
    ) -> None:
        self._rule = trainer.rule
        self._peak_flops_per_second = trainer.peak_flops_per_second
        self._hardware = name_of_hardware(list(trainer.model.mesh.devices.flat))
        self._data = data
        self._log = log
        self._log_every = log_every
        self._progress = progress
        self._unread: tuple[range, StepMetrics] | None = None
        self.tallies = tallies
        self.restart_clock()

    def add(self, steps: range, metrics: StepMetrics) -> None:
        """Take the metrics of the dispatch that has just begun, and record those of the one before."""
        for row in self._read():
            self.record(row)
        self._unread = steps, metrics

    def catch_up(self) -> Row:
        """Wait for the devices, record all steps but the last, and return the last row for the caller to record."""
        *earlier, last = self._read()
        for row in earlier:
            self.record(row)
        return last

    def record(self, row: Row, *, always_log: bool = False, weights_are_finite: bool = True) -> None:
        has_signal = kind_read_by(self._rule.objective) != "samples" or row["train/loss"] != 0
        self.tallies.add_step(row["grad/norm"], self._hardware, has_signal=has_signal)
        self.tallies.padding += row.get("data/padding", 0)
        if skips_overflows := "optim/loss_scale" in row:
            row[SKIPPED] = self.tallies.skipped
        checked = [value for name, value in row.items() if name.endswith("/loss")]
        if not skips_overflows:
            checked.append(row["grad/norm"])
        problem = self.tallies.why_untrained(self._rule)
        if not weights_are_finite or not all(map(math.isfinite, checked)):
            problem = "a loss, a gradient or a weight is not finite"
        if always_log or problem or is_multiple(row["step"], self._log_every):
            self._log.add(row)
        self._progress(row["step"], row)
        if problem:
            raise Diverged(f"the run has diverged at step {row['step']:,}: {problem}")

    def restart_clock(self) -> None:
        """Restart the throughput's clock, so that the time since the last step is not counted."""
        self._read_at = time.monotonic()

    def _read(self) -> list[Row]:
        if self._unread is None:
            return []
        (steps, metrics), self._unread = self._unread, None
        by_step = _split_by_step(metrics, steps)
        padding = sum(int(each.losses.padding or 0) for each in by_step)
        speed = self._speed(steps, padding, time.monotonic() - self._read_at)
        self.restart_clock()
        return [
            _training_row(step, self._rule.learning_rate_at(step), each) | self._by_source(step, each) | speed
            for step, each in zip(steps, by_step, strict=True)
        ]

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
    losses, grad_norm, loss_scale = metrics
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
