"""Predict a run's loss from the weights of its mixture.

The law is a sum of a term in each weight and one in its logarithm, since the first percent of a source teaches the
most, plus a smooth term for how sources interact. It is fitted as a Gaussian process, whose evidence decides how much
each part may count. So a few runs give a plain law, and many a detailed one.
"""

import itertools
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.spatial.distance import cdist

from infra import InputError

_MOST_RUNS = 5000
_MOST_RUNS_TO_CHOOSE_FORM = 600
_FLOORS = (0.003, 0.01, 0.03, 0.1)  # Added to a weight before its logarithm is taken.
_LINEAR_PARTS = (0.03, 0.3, 3.0)
_INTERACTIONS = (0.0, 1.0, 10.0)
_NOISES = 10.0 ** np.arange(-3, 3.1, 0.5)
_STARTS = 4
_ROWS_AT_ONCE = 1000


class _Form(NamedTuple):
    floor: float
    linear_part: float
    interaction: float

    def covariance(self, some: np.ndarray, runs: np.ndarray) -> np.ndarray:
        logs, plain = _standardised(np.log(some + self.floor), np.log(runs + self.floor)), _standardised(some, runs)
        nearness = np.exp(-cdist(*logs, "sqeuclidean") / (4 * runs.shape[1]))
        return 10 + logs[0] @ logs[1].T + self.linear_part * plain[0] @ plain[1].T + self.interaction * nearness


class MixtureLaw:
    """`weights` has a row for each run. Rows need not add up to 1, here or in a prediction.

    Attributes:
        left_out: For each run, the prediction of the law that is fitted to all the others.
    """

    def __init__(self, weights: np.ndarray, losses: np.ndarray) -> None:
        self._runs, self._losses, self._mean = shares_of(weights), losses, losses.mean()
        _check_size(self._runs)
        some = np.random.default_rng(0).permutation(len(losses))[:_MOST_RUNS_TO_CHOOSE_FORM]
        self._form, noise = _likeliest_form(self._runs[some], losses[some] - self._mean)
        inverse = np.linalg.inv(self._form.covariance(self._runs, self._runs) + noise * np.eye(len(losses)))
        self._factors = inverse @ (losses - self._mean)
        self.left_out = losses - self._factors / np.diag(inverse)

    def predict(self, weights: np.ndarray) -> np.ndarray:
        parts = np.array_split(shares_of(weights), 1 + len(weights) // _ROWS_AT_ONCE)
        return self._mean + np.concatenate([self._form.covariance(each, self._runs) @ self._factors for each in parts])

    def best(self, most: np.ndarray) -> np.ndarray:
        """Return the best shares that are no more than `most`, and if possible no more than some run has had."""
        tried = np.minimum(most, self._runs.max(axis=0))
        most = tried if tried.sum() >= 1 else most
        scale = self._losses.std() or 1.0
        starts = [_within(each, most) for each in (most, *self._runs[np.argsort(self.left_out)[:_STARTS]])]
        ends = [
            minimize(
                lambda shares: (self.predict(shares[None] + 1e-12)[0] - self._mean) / scale,
                start,
                method="SLSQP",
                bounds=[(0, each) for each in most],
                constraints={"type": "eq", "fun": lambda shares: shares.sum() - 1},
                options={"ftol": 1e-9, "maxiter": 200},
            ).x
            for start in starts
        ]
        found = np.array([*starts, *(_within(each, most) for each in ends)])
        return found[np.argmin(self.predict(found))]

    def quality(self) -> dict[str, Any]:
        """Describe how well each run is predicted from the others."""
        from scipy.stats import spearmanr

        varies = np.ptp(self._losses) > 0 and np.ptp(self.left_out) > 0
        return {
            "runs": len(self._losses),
            "rank_correlation": float(spearmanr(self.left_out, self._losses).statistic) if varies else 0.0,
            "error": float(np.sqrt(np.mean((self.left_out - self._losses) ** 2))),
        }


def shares_of(weights: np.ndarray) -> np.ndarray:
    return weights / weights.sum(axis=1, keepdims=True)


def _check_size(runs: np.ndarray) -> None:
    count, sources = runs.shape
    if count > _MOST_RUNS:
        raise InputError(f"a mixture's law is fitted to at most {_MOST_RUNS:,} runs, not {count:,}; take a sample")
    if (different := len(np.unique(runs.round(9), axis=0))) < sources + 3:
        raise InputError(
            f"a law for {sources} sources needs {sources + 3} different mixtures, not {different}; add runs"
        )


def _standardised(some: np.ndarray, runs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    centre, spread = runs.mean(axis=0), runs.std(axis=0).mean()
    return (some - centre) / spread, (runs - centre) / spread


def _likeliest_form(runs: np.ndarray, losses: np.ndarray) -> tuple[_Form, float]:
    fits = []
    for form in itertools.starmap(_Form, itertools.product(_FLOORS, _LINEAR_PARTS, _INTERACTIONS)):
        variances, directions = np.linalg.eigh(form.covariance(runs, runs))
        squares = (directions.T @ losses) ** 2
        for noise in _NOISES:
            totals = np.maximum(variances, 0) + noise
            fits.append((len(losses) * np.log(np.sum(squares / totals) + 1e-300) + np.log(totals).sum(), form, noise))
    return min(fits)[1:]


def _within(shares: np.ndarray, most: np.ndarray) -> np.ndarray:
    """Return nearby shares that add up to 1 and keep to their limits, which must add up to 1 or more."""
    shares = np.clip(shares, 0, most)
    if (total := shares.sum()) >= 1:
        return shares / total
    return shares + (most - shares) * (1 - total) / (most - shares).sum()
