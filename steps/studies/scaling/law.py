"""Fit L = E + A/N^α + B/D^β to runs with N parameters and D tokens, as Hoffmann et al. (arXiv 2203.15556) do."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import least_squares, nnls

from infra.table import columns
from infra.units import format_count
from steps.studies.scaling.checks import check_sizes

_HUBER_DELTA = 1e-3
_FIRST_EXPONENTS = (0.05, 0.15, 0.3, 0.5, 0.8, 1.3)
_LARGEST_EXPONENT = 4
_RESAMPLES = 200
_SUSPECT_ERROR = 0.1
_SPARE_RUNS = 3  # How many more distinct runs than unknowns it takes for resampling to show any spread.


class Run(NamedTuple):
    parameters: float
    tokens: float
    loss: float


class Law(NamedTuple):
    E: float
    A: float
    B: float
    alpha: float
    beta: float

    def loss_at(self, parameters: Any, tokens: Any) -> Any:
        return self.E + self.A / parameters**self.alpha + self.B / tokens**self.beta

    def error_on(self, run: Run) -> float:
        return abs(self.loss_at(run.parameters, run.tokens) / run.loss - 1)


class Fit(NamedTuple):
    law: Law
    resampled: list[Law]  # It is empty if there are too few runs.

    def interval(self, quantity: Callable[[Law], float]) -> list[float] | None:
        """The 95% bootstrap interval of any function of the law."""
        return np.percentile(list(map(quantity, self.resampled)), [2.5, 97.5]).tolist() if self.resampled else None


class _Problem:
    """The unknowns are log E, the logs of the other two terms at the middle of the data, and the exponents."""

    def __init__(self, runs: Sequence[Run], same_exponent: bool) -> None:
        logs = np.log(np.array(runs, float))
        self._middle = logs[:, :2].mean(axis=0)
        self._sizes, self._losses = logs[:, :2] - self._middle, logs[:, 2]
        self._exponents = np.ones((2, 1)) if same_exponent else np.eye(2)  # This maps the unknown exponents to α and β.

    def starts(self) -> list[np.ndarray]:
        """Try a grid of exponents. Given those, the three coefficients follow from a linear fit."""
        found = []
        for exponents in itertools.product(_FIRST_EXPONENTS, repeat=self._exponents.shape[1]):
            terms = np.exp(np.c_[np.zeros(len(self._sizes)), -self._sizes * (self._exponents @ exponents)])
            coefficients, _ = nnls(terms / np.exp(self._losses)[:, None], np.ones(len(terms)))
            found.append(np.r_[np.log(np.maximum(coefficients, 0.01 * coefficients.sum())), exponents])
        return found

    def solve(self, start: np.ndarray, rows: np.ndarray) -> Any:
        sizes, losses = self._sizes[rows], self._losses[rows]

        def terms(x: np.ndarray) -> np.ndarray:
            return np.exp(x[:3] + np.c_[np.zeros(len(sizes)), -sizes * (self._exponents @ x[3:])])

        def jacobian(x: np.ndarray) -> np.ndarray:
            shares = terms(x) / terms(x).sum(axis=1, keepdims=True)
            return np.c_[shares, -(shares[:, 1:] * sizes) @ self._exponents]

        def residuals(x: np.ndarray) -> np.ndarray:
            return np.log(terms(x).sum(axis=1)) - losses

        count = len(start) - 3
        bounds = [-30] * 3 + [0] * count, [30] * 3 + [_LARGEST_EXPONENT] * count
        # Beyond its threshold the Huber loss has no curvature to guide a step, so a smooth loss leads the way.
        near = least_squares(residuals, start, jacobian, bounds, loss="soft_l1", f_scale=_HUBER_DELTA, gtol=None)
        return least_squares(residuals, near.x, jacobian, bounds, loss="huber", f_scale=_HUBER_DELTA, gtol=None)

    def law_of(self, x: np.ndarray) -> Law:
        exponents = self._exponents @ x[3:]
        return Law(*np.r_[np.exp(x[0]), np.exp(x[1:3] + exponents * self._middle), exponents].tolist())


def fit_law(runs: Sequence[Run], *, same_exponent: bool = False) -> Fit:
    """Minimise the Huber loss of log L from many starts, and then again on resamples of the runs."""
    runs, unknowns = sorted(runs), 4 if same_exponent else 5
    check_sizes([run[:2] for run in runs], same_exponent)
    search, everything = _Problem(runs, same_exponent), np.arange(len(runs))
    best = min((search.solve(start, everything) for start in search.starts()), key=lambda found: found.cost).x
    random, resampled = np.random.default_rng(0), list[Law]()
    while len({run[:2] for run in runs}) >= unknowns + _SPARE_RUNS and len(resampled) < _RESAMPLES:
        rows = random.choice(everything, len(runs))
        if len({runs[row][:2] for row in rows}) >= unknowns:
            resampled.append(search.law_of(search.solve(best, rows).x))
    return Fit(search.law_of(best), resampled)


def describe_fit(runs: Sequence[Run], fit: Fit, predict: Mapping[str, Sequence[float]]) -> dict[str, Any]:
    """Return the law, its intervals, and its prediction for each pair of parameters and tokens, as JSON."""
    predictions = {
        label: {
            "parameters": parameters,
            "tokens": tokens,
            "loss": fit.law.loss_at(parameters, tokens),
            "interval": fit.interval(partial(Law.loss_at, parameters=parameters, tokens=tokens)),
        }
        for label, (parameters, tokens) in predict.items()
    }
    return fit.law._asdict() | {
        "intervals": {name: fit.interval(attrgetter(name)) for name in Law._fields},
        "runs": len(runs),
        "largest_error": max(map(fit.law.error_on, runs)),
        "predictions": predictions,
        "warnings": list(_warnings(runs, fit)),
    }


def summarise_fit(found: dict[str, Any]) -> list[str]:
    def span(interval: list[float] | None) -> str:
        return f"{interval[0]:.4g} to {interval[1]:.4g}" if interval else ""

    rows = [(name, f"{found[name]:.4g}", span(found["intervals"][name])) for name in Law._fields]
    for label, each in found["predictions"].items():
        size = f"{format_count(each['parameters'])} parameters, {format_count(each['tokens'])} tokens"
        rows.append((f"loss of {label} ({size})", f"{each['loss']:.4f}", span(each["interval"])))
    return [
        f"L = E + A/N^alpha + B/D^beta, fitted to {found['runs']:,} runs, each within {found['largest_error']:.2%}.",
        *columns([("", "estimate", "95% interval"), *rows]),
        *(f"WARNING: {warning}." for warning in found["warnings"]),
    ]


def _warnings(runs: Sequence[Run], fit: Fit) -> Iterator[str]:
    if not fit.resampled:
        yield f"there are too few distinct runs for intervals; those need {_SPARE_RUNS} more than the law has unknowns"
    if fit.law.error_on(worst := max(runs, key=fit.law.error_on)) > _SUSPECT_ERROR:
        yield (
            f"the law misses the run with {format_count(worst.parameters)} parameters, {format_count(worst.tokens)} "
            f"tokens and a loss of {worst.loss:g} by {fit.law.error_on(worst):.0%}; see that it belongs with the others"
        )
    if np.corrcoef(np.log(np.array(runs, float))[:, :2].T)[0, 1] ** 2 > 0.999:
        yield "tokens and parameters vary together in these runs, so the fit cannot tell their terms apart"
    if min(fit.law.alpha, fit.law.beta) < 1e-3 or max(fit.law.alpha, fit.law.beta) > 0.99 * _LARGEST_EXPONENT:
        yield f"an exponent is at the edge of its range, 0 to {_LARGEST_EXPONENT}, so the law does not suit these runs"
