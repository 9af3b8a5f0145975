"""Propose the next trials from those so far, and say where the optimum lies once no more are needed.

The answer depends only on the set of trials, so the tuner needs no memory, and anybody's trials will do.
"""

import itertools
import re
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from scipy.special import ndtr

from steps.studies.tuning.settings import Setting, Trial, Values, moved
from steps.studies.tuning.surrogate import Surrogate

_TOLERANCE = 6e-5  # A trial is worth its cost if it is expected to lower the loss by this share.
_SHARE_OF_NOISE = 0.1  # It must also be expected to gain this share of one trial's noise.
_NEAREST = 0.3  # Trials are at least this many doublings apart.
_BRACKET = 2.05  # The best trial must have a worse one on either side, within this many doublings.
_LONGEST_STRIDE = 4.0
_FLAT_REACH = 7.0  # A setting has no effect if the loss stays flat for so many doublings either way.
_MOST_FITTED = 100
_CANDIDATES = 600
_HUGE = 1e30
_DRAWS = 400
_RATE = re.compile(r"rate|(?<![a-z])(lr|eta)(?![a-z])|step.?size", re.IGNORECASE)


def propose(
    settings: Sequence[Setting], trials: Sequence[Trial], *, only_check: bool = False, at_least: int = 0
) -> list[Values]:
    """Return trials that can run side by side, or none if the tuning is done.

    With `only_check`, it is done as soon as worse trials surround the best one. `at_least` asks for trials even then.
    """
    if not has_optimum(trials):
        return _after_only_divergence(settings, trials)
    state = _Landscape(settings, trials)
    if at_least:
        return state.most_promising(at_least, is_optional=False)
    promising = state.first_neighbours() or ([] if only_check else state.most_promising(max(len(settings), 2)))
    return promising or state.missing_neighbours()


def has_optimum(trials: Sequence[Trial]) -> bool:
    """Whether there are values with which no trial has diverged."""
    return bool({trial.values for trial in trials} - {trial.values for trial in trials if trial.loss is None})


def describe_optimum(settings: Sequence[Setting], trials: Sequence[Trial]) -> dict[str, Any]:
    """Describe the best trial, and what the surrogate makes of all of them. `has_optimum` must hold.

    The regret and the sensitivities are shares of the best loss.
    """
    state = _Landscape(settings, trials)
    names = [setting.name for setting in settings]
    optimum, regret = state.optimum()
    scale = abs(state.least_loss) or 1.0
    limits = {each.name: each.limit_at(value) for each, value in zip(settings, state.best, strict=True)}
    return {
        "best": dict(zip(names, state.best, strict=True)),
        "loss": state.least_loss,
        "optimum": dict(zip(names, optimum, strict=True)),
        "regret": regret / scale,
        "sensitivity": dict(zip(names, (each / scale for each in state.sensitivities(optimum)), strict=True)),
        "at_limit": {name: side for name, side in limits.items() if side},
    }


def _after_only_divergence(settings: Sequence[Setting], trials: Sequence[Trial]) -> list[Values]:
    """Lower the rates. If that has not helped twice, or no setting is called a rate, move each setting both ways."""
    tried = {trial.values for trial in trials}
    rates = [axis for axis, setting in enumerate(settings) if _RATE.search(setting.name)]
    origin = min(tried, key=lambda values: ([values[axis] for axis in rates], values))
    found = [moved(settings, origin, dict.fromkeys(rates, stride)) for stride in (-2, -4)]
    if not rates or len(tried) > 4:
        for axis, setting in enumerate(settings):
            ends = min(tried, key=lambda values: values[axis]), max(tried, key=lambda values: values[axis])
            for end, stride in zip(ends, (-3, 3), strict=True):
                position = setting.position_of(end[axis]) + stride - setting.position_of(origin[axis])
                found += [] if axis in rates else [moved(settings, origin, {axis: position})]
    return [values for values in dict.fromkeys(found) if values not in tried]


class _Landscape:
    """All positions here are relative to the best trial. Trials with the same values count as one, by their mean.

    If one of them has diverged, they count as diverged.
    """

    def __init__(self, settings: Sequence[Setting], trials: Sequence[Trial]) -> None:
        self._settings = settings
        repeats: dict[Values, list[Any]] = defaultdict(list)
        for values, loss in trials:
            repeats[values].append(loss)
        losses = {values: statistics.fmean(each) for values, each in sorted(repeats.items()) if None not in each}
        self.least_loss = min(losses.values())
        tied = [values for values, loss in losses.items() if loss == self.least_loss]
        self.best = tied[len(tied) // 2]
        self._tried_values = set(repeats)
        self._tried = self._positions(sorted(repeats))
        self._has_diverged = np.array([values not in losses for values in sorted(repeats)])
        fitted = sorted(losses, key=losses.__getitem__)[:_MOST_FITTED]
        excess = np.array([min(losses[values] - self.least_loss, _HUGE) for values in fitted])
        self._surrogate = Surrogate(self._positions(fitted), excess)

    def first_neighbours(self) -> list[Values]:
        """Halve and double each setting that has had only one value."""
        unvaried = [axis for axis, column in enumerate(self._tried.T) if not column.any()]
        return self._untried(moved(self._settings, self.best, {axis: side}) for axis in unvaried for side in (-1, 1))

    def missing_neighbours(self) -> list[Values]:
        """Whatever the surrogate says, the best trial is believed only if worse ones surround it."""
        sides = itertools.product(range(len(self._settings)), (-1, 1))
        strides = ((axis, side * self._stride_to_try(axis, side)) for axis, side in sides)
        return self._untried(moved(self._settings, self.best, {axis: stride}) for axis, stride in strides if stride)

    def _stride_to_try(self, axis: int, side: int) -> float:
        """A flat loss may mean that a setting is far off, as a tiny rate is. So flat stretches are crossed."""
        along = side * self._tried[:, axis]
        points = np.zeros((4, len(self._settings)))
        points[1:, axis] = -1, 1, side * along.max()
        level, *others = self._surrogate.mean(points)
        below, above, furthest = (abs(each - level) > _TOLERANCE * abs(self.least_loss) for each in others)
        if below or above:
            is_near = np.abs(self._tried).max(axis=1) <= _BRACKET
            return 0 if np.any(is_near & (along > 0.15)) else 1
        is_explored = furthest or along.max() >= _FLAT_REACH or np.ptp(along) >= 3 * _FLAT_REACH
        return 0 if is_explored or np.any(self._has_diverged & (along > 0.15)) else along.max() + _LONGEST_STRIDE

    def most_promising(self, most: int, *, is_optional: bool = True) -> list[Values]:
        """Choose by expected improvement, as if each choice so far had come out as the surrogate expects."""
        candidates = self._candidates()
        points = self._positions(candidates)
        mean, covariance = self._surrogate.mean(points), self._surrogate.covariance(points)
        to_beat = self._surrogate.mean(self._tried[~self._has_diverged]).min()
        nearest = _NEAREST if is_optional else _NEAREST / 3
        is_open = _distances(points, self._tried).min(axis=1) >= nearest
        worthwhile = max(_TOLERANCE * abs(self.least_loss), _SHARE_OF_NOISE * self._surrogate.noise, 1e-9)
        chosen: list[Values] = []
        while len(chosen) < most and is_open.any():
            gains = _expected_improvement(to_beat - mean, np.diag(covariance))
            pick = int(np.argmax(np.where(is_open, gains, -1)))
            if is_optional and gains[pick] <= worthwhile:
                break
            chosen.append(candidates[pick])
            to_beat, shared = min(to_beat, mean[pick]), covariance[pick]
            covariance = covariance - np.outer(shared, shared) / (shared[pick] + self._surrogate.noise**2)
            is_open &= _distances(points, points[[pick]])[:, 0] >= nearest
        return chosen

    def optimum(self) -> tuple[Values, float]:
        """Return the likeliest optimum near the best trial, and by how much loss it probably misses the true one."""
        candidates = self._candidates()
        chosen = self._likeliest_among(candidates)
        for axis in range(len(self._settings)):  # The candidates are coarse, so look between them too.
            finer = [moved(self._settings, chosen, {axis: stride / 16}) for stride in range(-4, 5)]
            chosen, candidates = self._likeliest_among([chosen, *self._safe(finer)]), candidates + finer
        points = self._positions([chosen, *candidates])
        mean = self._surrogate.mean(points)
        variances, directions = np.linalg.eigh(self._surrogate.covariance(points))
        noise = np.random.default_rng(0).standard_normal((_DRAWS, len(points)))
        draws = mean + (noise * np.sqrt(np.maximum(variances, 0))) @ directions.T
        return chosen, float(np.mean(draws[:, 0] - draws.min(axis=1)))

    def sensitivities(self, optimum: Values) -> list[float]:
        """Return how much the loss rises if one setting is halved or doubled, as the mean of the two."""
        centre, axes = self._positions([optimum]), np.eye(len(self._settings))
        rises = (self._surrogate.mean(centre + axes) + self._surrogate.mean(centre - axes)) / 2
        return np.maximum(rises - self._surrogate.mean(centre), 0).tolist()

    def _likeliest_among(self, candidates: list[Values]) -> Values:
        """Only values between those of finished trials are trusted not to diverge."""
        points, finished = self._positions(candidates), self._tried[~self._has_diverged]
        is_within = np.all((points >= finished.min(axis=0)) & (points <= finished.max(axis=0)), axis=1)
        return candidates[int(np.argmin(np.where(is_within, self._surrogate.mean(points), np.inf)))]

    def _candidates(self) -> list[Values]:
        found = (moved(self._settings, self.best, dict(enumerate(offset))) for offset in self._offsets())
        return self._safe(list(dict.fromkeys([self.best, *found])))

    def _safe(self, candidates: list[Values]) -> list[Values]:
        """Leave out those that lie nearer to a trial that diverged than to one that did not."""
        is_safe = ~self._has_diverged[_distances(self._positions(candidates), self._tried).argmin(axis=1)]
        return list(itertools.compress(candidates, is_safe))

    def _offsets(self) -> Iterator[list[float]]:
        """Yield offsets in quarters of a doubling. They reach further where the best trial lies beyond all others."""
        least, most = self._tried.min(axis=0), self._tried.max(axis=0)
        down = np.where(least > -0.15, np.clip(most, 1.5, _LONGEST_STRIDE), 1.5)
        up = np.where(most < 0.15, np.clip(-least, 1.5, _LONGEST_STRIDE), 1.5)
        lines = [
            (np.arange(-round(4 * low), round(4 * high) + 1) / 4).tolist() for low, high in zip(down, up, strict=True)
        ]
        if np.prod([float(len(line)) for line in lines]) <= _CANDIDATES:
            yield from map(list, itertools.product(*lines))
            return
        # There are too many to list, so walk downhill on the surrogate, and take those that lie around the path.
        centre = np.zeros(len(lines))
        for axis in [*range(len(lines))] * 4:
            line = np.tile(centre, (len(lines[axis]), 1))
            line[:, axis] = lines[axis]
            centre = line[np.argmin(self._surrogate.mean(line))]
            yield centre.tolist()
        random = np.random.default_rng(0)
        scatter = random.standard_normal((_CANDIDATES, len(lines))) * random.uniform(0.1, 0.9, (_CANDIDATES, 1))
        along = random.uniform(0, 1.5, (_CANDIDATES, 1)).clip(max=1) * centre
        yield from (np.round(4 * np.clip(along + scatter, -down, up)) / 4).tolist()

    def _untried(self, candidates: Iterator[Values]) -> list[Values]:
        return [values for values in dict.fromkeys(candidates) if values not in self._tried_values]

    def _positions(self, points: Sequence[Values]) -> np.ndarray:
        rows = [list(map(Setting.position_of, self._settings, values)) for values in (self.best, *points)]
        return np.array(rows[1:]) - np.array(rows[:1])


def _distances(some: np.ndarray, others: np.ndarray) -> np.ndarray:
    return np.stack([np.linalg.norm(some - other[None, :], axis=1) for other in others], axis=1)


def _expected_improvement(gap: np.ndarray, variance: np.ndarray) -> np.ndarray:
    spread = np.sqrt(np.maximum(variance, 1e-300))
    score = np.clip(gap / spread, -30, 30)
    return gap * ndtr(score) + spread * np.exp(-(score**2) / 2) / np.sqrt(2 * np.pi)
