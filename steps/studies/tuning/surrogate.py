"""A guess at the loss between the trials, with its uncertainty.

It is a Gaussian process: a bowl, plus smooth bumps, plus noise. A loss is a bowl only near its optimum, so the worse a
trial is, the less exactly it is followed. That is also what keeps a run that nearly diverged from bending the guess.
"""

import itertools

import numpy as np

_BUMP_WIDTH = 0.8  # In doublings.
_BUMP_HEIGHT = 0.5  # This and the next three are in units of the rise one doubling away from the optimum.
_SLOPE = 3.0
_CURVATURE = 0.5
_NOISES = (0.1, 0.3, 1.0)
_DOUBT_OF_NOISE = 1.5
_MISFIT = 0.25  # The share of a trial's excess over the best loss by which the guess may miss it.
_LEVEL = 30.0  # It leaves the height of the bowl free.


class Surrogate:
    """`positions` has a row for each trial, relative to the best one. `excess` is each loss less the best."""

    def __init__(self, positions: np.ndarray, excess: np.ndarray) -> None:
        self._positions = positions
        # A far smaller rise would pass all but the best two trials off as misfits.
        rises = (excess / (1 + _bowl(positions)))[excess > 0]
        typical = max(float(np.median(rises)) if len(rises) else 0.0, 1e-12)
        prior, fits = _covariance(positions, positions), []
        for rise, noise in itertools.product(typical * 2.0 ** np.arange(-1.5, 3.5, 0.5), _NOISES):
            covariance = prior + np.diag(noise**2 + (_MISFIT * excess / rise) ** 2)
            residuals = excess / rise - _bowl(positions)
            surprise = residuals @ np.linalg.solve(covariance, residuals) + np.linalg.slogdet(covariance)[1]
            # A few trials cannot tell noise from shape, and taking shape for noise would misplace the optimum.
            fits.append((surprise + 2 * len(excess) * np.log(rise) + _DOUBT_OF_NOISE * np.log(noise), rise, noise))
        _, self._rise, self._noise = min(fits)
        self._inverse = np.linalg.inv(prior + np.diag(self._noise**2 + (_MISFIT * excess / self._rise) ** 2))
        self._weights = self._inverse @ (excess / self._rise - _bowl(positions))

    @property
    def noise(self) -> float:
        """The standard deviation of one trial's loss."""
        return self._rise * self._noise

    def mean(self, points: np.ndarray) -> np.ndarray:
        return self._rise * (_bowl(points) + _covariance(points, self._positions) @ self._weights)

    def covariance(self, points: np.ndarray) -> np.ndarray:
        across = _covariance(points, self._positions)
        return self._rise**2 * (_covariance(points, points) - across @ self._inverse @ across.T)


def _bowl(points: np.ndarray) -> np.ndarray:
    return np.sum(points**2, axis=1)


def _covariance(some: np.ndarray, others: np.ndarray) -> np.ndarray:
    products = some @ others.T
    distances = _bowl(some)[:, None] + _bowl(others)[None, :] - 2 * products
    bumps = _BUMP_HEIGHT**2 * np.exp(-distances / (2 * _BUMP_WIDTH**2))
    return _LEVEL**2 + _SLOPE**2 * products + (_CURVATURE * products) ** 2 + bumps
