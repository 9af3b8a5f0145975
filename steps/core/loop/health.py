"""Judge each step of a run: count it, note a spike, and say when the run has diverged, and where."""

import math
from typing import Any

import jax
import numpy as np

from steps.config.objectives import kind_read_by
from steps.config.resolved_run import ResolvedRun
from steps.core.loop.layer_figures import Culprit, Figures, LayerFigures, spike_at
from steps.core.loop.spike_watch import SpikeWatch
from steps.core.loop.tallies import Tallies
from steps.core.mesh.devices import name_of_hardware
from steps.core.model.sharded import ShardedModel
from steps.core.update.optimizer_step import StepMetrics
from steps.formats.metrics_file import Row
from steps.formats.skipped_steps import SKIPPED
from steps.formats.spikes_file import Spike, write_spikes


class Health:
    """Every host comes to the same judgements, and the first one prints and stores them."""

    def __init__(self, run: ResolvedRun, model: ShardedModel, tallies: Tallies, watch: SpikeWatch) -> None:
        self.tallies = tallies
        self.watch = watch
        self.layers = LayerFigures(model.transformer)
        self._run = run
        self._rule = run.update
        self._hardware = name_of_hardware(list(model.mesh.devices.flat))
        self._trained: list[int] = []  # The last two steps of this attempt. A checkpoint's weights are finite.
        self._store()  # An earlier attempt may have noted spikes after its last checkpoint.

    @property
    def steps_to_go_back_to(self) -> list[int]:
        """The first and the latest spike. The checkpoint before each is kept."""
        steps = [each.step for each in self.watch.spikes if each.is_avoidable]
        return steps[:1] + steps[-1:]

    def add_step(self, row: Row, metrics: StepMetrics, figures: Figures) -> Spike | None:
        """Count a step, and return the spike that begins in it. The row gets the count of skipped steps."""
        step, loss, norm, is_skipped = row["step"], row["train/loss"], row["grad/norm"], bool(metrics.is_skipped)
        learns_from_samples = kind_read_by(self._rule.objective) == "samples"
        self.tallies.add_step(
            norm, self._hardware, is_skipped=is_skipped, has_signal=not learns_from_samples or loss != 0
        )
        self.tallies.padding += row.get("data/padding", 0)
        if metrics.is_skipped is not None:
            row[SKIPPED] = self.tallies.skipped
        if any(max(self._trained, default=step - 1) < change <= step for change in self._run.data.mixture.changes):
            self.watch.forget()
        self._trained = [*self._trained[-1:], step]

        if not (math.isfinite(loss) and math.isfinite(norm)):
            is_overflow = self._rule.loss_scale and math.isfinite(loss)  # That is how a loss scale is found.
            if is_overflow or not self._rule.optimizer.skip_outliers:
                return None
            return self._note(self._not_finite(row, metrics, figures, is_skipped=True))
        # The loss of samples follows their rewards, and says nothing of the run's health.
        watched, tokens = 0 if learns_from_samples else loss, float(np.asarray(metrics.losses.by_row)[:, 1].sum())
        if not norm or not self.watch.add_step(step, watched, norm, figures, tokens=tokens, is_skipped=is_skipped):
            return None
        begun = latest if (latest := self.watch.spikes[-1]).step == step else None
        self._store(begun)
        return begun

    def divergence(self, row: Row, metrics: StepMetrics | None, figures: Figures, weights_after: Any) -> Spike | None:
        """Return why the run cannot go on after the step that was added last, if it cannot."""
        found = self._step_fault(row, metrics, figures) if metrics else None
        if not found and weights_after is not None and (weight := self.layers.broken_weight(weights_after)):
            found = _broken_by_update(self._trained[-1], weight) if self._trained else None
        scores = [value for name, value in row.items() if name.startswith("eval") and name.endswith("/loss")]
        problem = None if all(map(math.isfinite, scores)) else "a held-out loss was not finite"
        if not found and (problem := problem or self.tallies.why_untrained(self._rule)):
            found = Spike(row["step"], "untrained", problem)
        return self._note(found) if found else None

    def _step_fault(self, row: Row, metrics: StepMetrics, figures: Figures) -> Spike | None:
        if metrics.squares and (weight := self.layers.broken_weight(metrics.squares.weights)):
            if len(self._trained) > 1:
                return _broken_by_update(self._trained[0], weight)
            return spike_at(row["step"], "untrained", "it began with weights that were not finite", weight)
        is_sound = math.isfinite(row["train/loss"]) and (math.isfinite(row["grad/norm"]) or self._rule.loss_scale)
        return None if is_sound or self._rule.optimizer.skip_outliers else self._not_finite(row, metrics, figures)

    def _not_finite(self, row: Row, metrics: StepMetrics, figures: Figures, *, is_skipped: bool = False) -> Spike:
        what = f"the {'gradient' if math.isfinite(row['train/loss']) else 'loss'} was not finite"
        culprit = self.layers.broken_value(metrics, figures)
        return spike_at(row["step"], "non-finite", what, culprit, is_skipped=is_skipped)

    def _note(self, spike: Spike) -> Spike:
        self.watch.note(spike)
        self._store(spike)
        return spike

    def _store(self, news: Spike | None = None) -> None:
        if jax.process_index() == 0:
            write_spikes(self._run.folder, self.watch.spikes)
            if news and not self._run.timetable.is_replay:
                print(news)


def _broken_by_update(step: int, weight: Culprit) -> Spike:
    return spike_at(step, "non-finite", "its update left weights that were not finite", weight)
