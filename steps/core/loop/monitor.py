"""Turn the devices' metrics into rows, log them, and notice when a run spikes or diverges."""

import math
import operator
import time
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import jax
import numpy as np

from steps.config.objectives import kind_read_by
from steps.config.resolved_run import ResolvedRun
from steps.core.batches.reading import TrainingData
from steps.core.loop.cadence import is_multiple
from steps.core.loop.layer_figures import Culprit, Figures, LayerFigures, spike_at
from steps.core.loop.metrics_log import MetricsLog
from steps.core.loop.spike_watch import SpikeWatch
from steps.core.loop.tallies import Tallies
from steps.core.mesh.devices import name_of_hardware
from steps.core.update.optimizer_step import StepMetrics
from steps.core.update.trainer import Trainer
from steps.formats.metrics_file import LAYERS, Row
from steps.formats.skipped_steps import SKIPPED
from steps.formats.spikes_file import Spike, write_spikes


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
        run: ResolvedRun,
        trainer: Trainer,
        data: TrainingData,
        log: MetricsLog,
        tallies: Tallies,
        watch: SpikeWatch,
        progress: Callable[[int, Row], None],
    ) -> None:
        self._run = run
        self._rule = trainer.rule
        self._peak_flops_per_second = trainer.peak_flops_per_second
        self._hardware = name_of_hardware(list(trainer.model.mesh.devices.flat))
        self._layers = LayerFigures(trainer.model.transformer)
        self._data = data
        self._log = log
        self._progress = progress
        self._unread: tuple[range, StepMetrics, Collection[int]] | None = None
        self._last_trained: int | None = None  # In this attempt. A checkpoint's weights are known to be finite.
        self.tallies = tallies
        self.watch = watch
        self._store_spikes()  # An earlier attempt may have noted some after its last checkpoint.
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
        row, metrics = reading.row, reading.metrics
        figures = self._layers.of(metrics, is_measured=reading.is_measured) if metrics else {}
        has_news = self._judge_step(row, metrics, figures) if metrics else False
        if divergence := self._divergence(row, metrics, figures, weights_after):
            self.watch.note(divergence)
        is_spike = bool(divergence) or (has_news and self.watch.spikes[-1].step == row["step"])
        if is_spike or reading.is_measured:
            row |= {f"{LAYERS}{layer}/{name}": value for layer, own in figures.items() for name, value in own.items()}
        is_due = metrics and (reading.is_measured or is_multiple(row["step"], self._run.timetable.log_every))
        if always_log or is_spike or is_due:
            self._log.add(row)
        if has_news or divergence:
            self._store_spikes()
        if is_spike and jax.process_index() == 0:
            print(self.watch.spikes[-1])
        if metrics:
            self._last_trained = row["step"]
            self._progress(row["step"], row)
        if divergence:
            raise Diverged

    def restart_clock(self) -> None:
        """Restart the throughput's clock, so that the time since the last step is not counted."""
        self._read_at = time.monotonic()

    def _judge_step(self, row: Row, metrics: StepMetrics, figures: Figures) -> bool:
        """Count a step, and look for a spike in it. Return whether the list of spikes has changed."""
        step, loss, norm, is_skipped = row["step"], row["train/loss"], row["grad/norm"], bool(metrics.is_skipped)
        learns_from_samples = kind_read_by(self._rule.objective) == "samples"
        has_signal = not learns_from_samples or loss != 0
        self.tallies.add_step(norm, self._hardware, is_skipped=is_skipped, has_signal=has_signal)
        self.tallies.padding += row.get("data/padding", 0)
        if metrics.is_skipped is not None:
            row[SKIPPED] = self.tallies.skipped
        if any((self._last_trained or step - 1) < change <= step for change in self._run.data.mixture.changes):
            self.watch.forget()
        if math.isfinite(loss) and math.isfinite(norm):
            # The loss of samples follows their rewards, and says nothing of the run's health.
            watched, tokens = 0 if learns_from_samples else loss, float(np.asarray(metrics.losses.by_row)[:, 1].sum())
            return norm > 0 and self.watch.add_step(step, watched, norm, figures, tokens=tokens, is_skipped=is_skipped)
        is_overflow = self._rule.loss_scale and math.isfinite(loss)  # That is how a loss scale is found.
        if is_overflow or not self._rule.optimizer.skip_outliers:
            return False
        self.watch.note(_not_finite(row, self._layers.broken_value(metrics, figures), is_skipped=True))
        return True

    def _divergence(self, row: Row, metrics: StepMetrics | None, figures: Figures, weights_after: Any) -> Spike | None:
        step, skips_outliers = row["step"], self._rule.optimizer.skip_outliers
        if metrics and metrics.squares and (weight := self._layers.broken_weight(metrics.squares.weights)):
            if self._last_trained is None:
                return spike_at(step, "untrained", "it began with weights that were not finite", weight)
            return _broken_by_update(self._last_trained, weight)
        if metrics and not skips_outliers:
            is_gradient_sound = math.isfinite(row["grad/norm"]) or self._rule.loss_scale
            if not (is_gradient_sound and math.isfinite(row["train/loss"])):
                return _not_finite(row, self._layers.broken_value(metrics, figures))
        if weights_after is not None and (weight := self._layers.broken_weight(weights_after)):
            return _broken_by_update(step, weight)
        scores = [value for name, value in row.items() if name.startswith("eval") and name.endswith("/loss")]
        if not all(map(math.isfinite, scores)):
            return Spike(step, "untrained", "a held-out loss was not finite")
        return Spike(step, "untrained", problem) if (problem := self.tallies.why_untrained(self._rule)) else None

    def _store_spikes(self) -> None:
        if jax.process_index() == 0:
            write_spikes(self._run.folder, self.watch.spikes)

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


def _not_finite(row: Row, culprit: Culprit | None, *, is_skipped: bool = False) -> Spike:
    what = f"the {'gradient' if math.isfinite(row['train/loss']) else 'loss'} was not finite"
    return spike_at(row["step"], "non-finite", what, culprit, is_skipped=is_skipped)


def _broken_by_update(step: int, weight: Culprit) -> Spike:
    return spike_at(step, "non-finite", "its update left weights that were not finite", weight)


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
