"""Notice when the loss, the gradient's norm or a layer's output jumps, and find the layer in which that began."""

import itertools
import math
from dataclasses import dataclass, field, fields
from statistics import fmean, median
from typing import Any, Self

from steps.core.loop.layer_figures import ACTIVATIONS, Culprit, Figures, spike_at
from steps.formats.spikes_file import Spike, name_of_layer

_WINDOW = 64  # How many ordinary steps are remembered. After as many steps of one spike, its level is the new normal.
_FEWEST_STEPS = 16
_LATEST = 7  # The median of so many steps is the present level.
_MOST_SPIKES = 1000

# A jump is larger than all of these.
_DEVIATIONS = 8
_TIMES_LARGEST_RISE = 1.5
_LEAST_LOSS_RISE = 0.1  # In nats.
_LEAST_LOSS_SHARE = 0.05
_LEAST_NORM_FACTOR = 4
# One odd sequence moves a small batch much, so the rise and the factor are also at least these over √tokens.
_LOSS_RISE_OF_ONE_TOKEN = 6
_NORM_FACTOR_OF_ONE_TOKEN = 500
_LEAST_OUTPUT_FACTOR = 5  # The norms after a layer can hide such a jump of its output from the loss.

# A layer's figure stands out if it has changed by its factor, and by so many times its usual change in a step.
_ACTIVATION_FACTOR = 1.25
_GRADIENT_FACTOR = 2
_USUAL_CHANGES = 8


@dataclass
class SpikeWatch:
    """All that it knows is saved in each checkpoint, so a resumed run finds the spikes of an uninterrupted one."""

    spikes: list[Spike] = field(default_factory=list)
    # These three are of ordinary steps only, so that one spike does not hide the next.
    losses: list[float] = field(default_factory=list)
    log_norms: list[float] = field(default_factory=list)
    layers: list[Figures] = field(default_factory=list)
    high_steps: int = 0  # How long the present spike has lasted.
    highest_loss: float = 0  # In the present spike.

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        known = {each.name: stored[each.name] for each in fields(cls) if each.name in stored}
        return cls([*map(Spike.from_json, known.pop("spikes", ()))], **known)

    def for_branch(self, *, has_same_data: bool) -> "SpikeWatch":
        """A branch reports only its own spikes."""
        if has_same_data and not self.high_steps:
            return SpikeWatch([], self.losses, self.log_norms, self.layers)
        return SpikeWatch()

    def forget(self) -> None:
        """Start to learn anew what is ordinary, as when the data changes."""
        self.losses, self.log_norms, self.layers, self.high_steps = [], [], [], 0

    def add_step(
        self, step: int, loss: float, norm: float, figures: Figures, *, tokens: float, is_skipped: bool
    ) -> bool:
        """Take a step whose figures are finite. Return whether `spikes` has changed."""
        if not (jumps := self._jumps(loss, norm, figures, tokens)):
            has_ended, self.high_steps = self.high_steps > 0, 0
            self.losses = [*self.losses, loss][-_WINDOW:]
            self.log_norms = [*self.log_norms, math.log(norm)][-_WINDOW:]
            self.layers = [*self.layers, figures][-_FEWEST_STEPS:]
            if has_ended:
                self.spikes[-1].until = step - 1
            return has_ended
        # A step that was skipped has changed nothing, so whatever follows it is a spike of its own.
        is_new = not self.high_steps or self.spikes[-1].is_skipped
        if is_new:
            self.note(spike_at(step, "jump", " and ".join(jumps), self._culprit(figures), is_skipped=is_skipped))
        is_peak = not is_new and loss > self.highest_loss and _is_loss_jump(loss, self.losses, tokens)
        if is_peak:
            self.spikes[-1].peak_step, self.spikes[-1].peak_loss = step, loss
        self.highest_loss = loss if is_new or is_peak else self.highest_loss
        self.high_steps += 1
        if self.high_steps == _WINDOW:
            self.forget()
        return is_new or is_peak

    def note(self, spike: Spike) -> None:
        self.spikes[_MOST_SPIKES - 1 :] = []
        self.spikes.append(spike)

    def _jumps(self, loss: float, norm: float, figures: Figures, tokens: float) -> list[str]:
        if len(self.losses) < _FEWEST_STEPS:
            return []
        jumps = []
        if _is_loss_jump(loss, self.losses, tokens):
            jumps.append(f"the loss jumped from {median(self.losses[-_LATEST:]):.3g} to {loss:.3g}")
        least_factor = max(_LEAST_NORM_FACTOR, _NORM_FACTOR_OF_ONE_TOKEN / math.sqrt(max(tokens, 1)))
        if _is_jump(math.log(norm), self.log_norms, math.log(least_factor)):
            usual = math.exp(median(self.log_norms[-_LATEST:]))
            jumps.append(f"the gradient's norm jumped from {usual:.3g} to {norm:.3g}")
        if not jumps and any(self._has_output_jumped(figures, layer) for layer in figures):
            jumps.append("the activations jumped")
        return jumps

    def _has_output_jumped(self, figures: Figures, layer: str) -> bool:
        now, before = (each.get(layer, {}).get("output_rms") for each in (figures, self.layers[-1]))
        if now is None or not before or _is_within(now / before, _LEAST_OUTPUT_FACTOR):
            return False  # This spares most steps the rest.
        return not _is_within(self._unusual_factor(figures, layer, "output_rms"), _LEAST_OUTPUT_FACTOR)

    def _culprit(self, figures: Figures) -> Culprit | None:
        """A fault spreads forward through the activations, and from there back through the gradients."""
        for layer, (name, words) in itertools.product(figures, ACTIVATIONS.items()):
            factor = self._unusual_factor(figures, layer, f"{name}_rms")
            if not _is_within(factor, _ACTIVATION_FACTOR):
                return _changed_by(factor, words, layer, f"{name}_rms")
        factors = {layer: self._unusual_factor(figures, layer, "grad_norm") for layer in reversed(figures)}
        # Any rise of the loss raises the head's gradient a little, so a factor must also be near the largest.
        least = max(_GRADIENT_FACTOR, max(factors.values(), default=1) ** (2 / 3))
        found = (
            _changed_by(factor, "gradient", layer, "grad_norm") for layer, factor in factors.items() if factor > least
        )
        return next(found, None)

    def _unusual_factor(self, figures: Figures, layer: str, name: str) -> float:
        """Return a figure's ratio to its present level, or 1 if it often changes by that much."""
        logs = [math.log(value) for each in self.layers if (value := each.get(layer, {}).get(name))]
        if name not in figures[layer] or len(logs) < _LATEST:
            return 1
        factor = figures[layer][name] / math.exp(median(logs[-_LATEST:]))
        usual_change = median(abs(after - before) for before, after in itertools.pairwise(logs))
        return factor if not factor or abs(math.log(factor)) > _USUAL_CHANGES * usual_change else 1


def _is_within(ratio: float, factor: float) -> bool:
    return 1 / factor < ratio < factor


def _changed_by(factor: float, words: str, layer: str, figure: str) -> Culprit:
    return Culprit(f"the {words} of {name_of_layer(layer)} ({factor:.3g} times its usual size)", layer, figure)


def _is_loss_jump(loss: float, earlier: list[float], tokens: float) -> bool:
    share = _LEAST_LOSS_SHARE * abs(median(earlier[-_LATEST:]))
    return _is_jump(loss, earlier, max(_LEAST_LOSS_RISE, share, _LOSS_RISE_OF_ONE_TOKEN / math.sqrt(max(tokens, 1))))


def _is_jump(value: float, earlier: list[float], least: float) -> bool:
    """The noise is each step's distance from the mean of its neighbours, so that a falling curve is not noisy.

    For normal noise, the mean of that distance is within 3% of the standard deviation.
    """
    if (rise := value - median(earlier[-_LATEST:])) <= least:
        return False
    deviation = fmean(abs(earlier[at] - (earlier[at - 1] + earlier[at + 1]) / 2) for at in range(1, len(earlier) - 1))
    largest_rise = max(earlier[at] - median(earlier[at - _LATEST : at]) for at in range(_LATEST, len(earlier)))
    return rise > max(_DEVIATIONS * deviation, _TIMES_LARGEST_RISE * largest_rise)
