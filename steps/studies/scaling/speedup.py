"""Estimate how much more compute a baseline needs to reach a variant's loss.

The baseline's losses are fitted with L = E + A·C^-α, which turns the variant's gain at each budget into a factor of
compute. The speed-up is the geometric mean of those factors. Its interval comes from simulating what the true mean
losses and the true law could be, given the spread over seeds, what tuning may have missed, and how well each exponent
fits.
"""

import math
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
from scipy.special import ndtri, stdtrit

LARGEST_SPEEDUP = 1000.0  # It stands for any gain that the baseline's law never reaches.
_DRAWS = 10_000
_EXPONENTS = np.geomspace(0.02, 1.5, 200)  # Each counts as equally likely before the losses are seen.
_MOST_SEEDS_ADVISED = 1000
_POWER = 0.8
_LEAST_REGRET = 0.45  # For each setting, as a share of one run's noise. It was set by simulating flat optima.


@dataclass(frozen=True)
class Ladder:
    """The losses and `rate_ratios` have a row for each budget and a column for each seed. Both arms use each seed."""

    baseline: np.ndarray
    variant: np.ndarray
    baseline_flops: np.ndarray
    variant_flops: np.ndarray
    rate_ratios: np.ndarray  # The variant's measured FLOPs a second, over the baseline's.
    # For the baseline and the variant, at each budget, the loss that better tuning is expected to have saved.
    regrets: np.ndarray | None = None
    tuned_settings: int = 1


class Estimate(NamedTuple):
    """The log of a factor, and draws of what it could truly be. With one seed there are no draws."""

    value: float
    draws: np.ndarray

    @property
    def factor(self) -> float:
        return math.exp(self.value)

    def interval(self, risk: float = 0.05) -> list[float] | None:
        return np.exp(np.quantile(self.draws, [risk / 2, 1 - risk / 2])).tolist() if len(self.draws) else None

    def sign(self, risk: float = 0.05) -> Literal[-1, 0, 1]:
        """Whether the whole interval lies above 1 or below it."""
        low, high = self.interval(risk) or (1, 1)
        return 1 if low > 1 + 1e-9 else -1 if high < 1 - 1e-9 else 0


class PowerLaw(NamedTuple):
    E: float
    A: float
    alpha: float


class Speedups(NamedTuple):
    in_flops: Estimate
    in_time: Estimate
    by_budget: list[Estimate]
    trend: Estimate  # The factor by which the speed-up changes with ten times the compute.
    baseline_falls: bool  # Whether the baseline's loss is sure to fall with compute.


def log_speedup(reducible_loss: Any, gain: Any, exponent: Any) -> Any:
    """How far along log compute a law must go to lose `gain`, from where it is `reducible_loss` above its floor."""
    with np.errstate(divide="ignore", invalid="ignore"):
        left = np.where(gain == 0, 1, np.maximum(1 - gain / np.maximum(reducible_loss, 0), 0))
        return np.clip(-np.log(left) / exponent, -math.log(LARGEST_SPEEDUP), math.log(LARGEST_SPEEDUP))


def estimate_speedups(ladder: Ladder) -> Speedups:
    """In the arrays below, the first row holds what was measured, and each further row one draw."""
    random, curves = np.random.default_rng(0), _Curves(ladder.baseline_flops, ladder.baseline)
    budgets, seeds = ladder.baseline.shape
    draws = _DRAWS if seeds > 1 else 0
    noise = random.standard_normal((1 + draws, budgets, seeds))
    noise[0] = 0
    if draws:
        freedom = _degrees_of_freedom(ladder, curves)
        noise *= np.sqrt(freedom / random.chisquare(freedom, (1 + draws, 1, 1)) / (seeds * (seeds - 1)))

    def possible_means(values: np.ndarray) -> np.ndarray:
        means = values.mean(axis=1)
        return means[None] + np.einsum("dbs,bs->db", noise, values - means[:, None])

    # Where no law fits the baseline as well as its seeds agree, the law is less certain by that much.
    misfit = random.standard_normal((1 + draws, budgets)) * math.sqrt(curves.misfit_variance)
    misfit[0] = 0
    chosen = np.r_[curves.likeliest, random.choice(len(_EXPONENTS), draws, p=curves.weights)]
    reducible = curves.reducible_losses(possible_means(ladder.baseline) + misfit, chosen)
    gains = possible_means(ladder.baseline - ladder.variant)
    if ladder.regrets is not None and draws:  # A setting misses by a normal error, whose cost grows with its square.
        missed = _regrets(ladder)[:, None, :] * random.standard_normal((2, draws, budgets)) ** 2
        gains[1:] += missed[1] - missed[0]
    logs = log_speedup(reducible, gains, _EXPONENTS[chosen, None])
    logs += np.log(ladder.baseline_flops / ladder.variant_flops)[None]
    timed = logs + possible_means(np.log(ladder.rate_ratios))
    decades = curves.log_flops / math.log(10)

    def estimate(values: np.ndarray) -> Estimate:
        return Estimate(float(values[0]), values[1:])

    return Speedups(
        in_flops=estimate(logs.mean(axis=1)),
        in_time=estimate(timed.mean(axis=1)),
        by_budget=[estimate(column) for column in logs.T],
        trend=estimate(logs @ decades / (decades @ decades)),
        baseline_falls=bool(np.mean(reducible[:, 0] > 0) > 0.975),
    )


def fit_power_law(flops: np.ndarray, losses: np.ndarray) -> PowerLaw:
    """Fit L = E + A·C^-α, with E ≥ 0, to losses with a row for each budget and a column for each seed."""
    curves = _Curves(flops, losses)
    alpha, reducible = _EXPONENTS[curves.likeliest], curves.likeliest_reducible_losses
    return PowerLaw(float(np.mean(losses) - reducible.mean()), float(reducible[0] * flops[0] ** alpha), float(alpha))


def seeds_to_decide(ladder: Ladder, risk: float = 0.05) -> int | None:
    """How many more seeds would probably decide, if the true gain is the measured one. None means too many."""
    (budgets, seeds), curves = ladder.baseline.shape, _Curves(ladder.baseline_flops, ladder.baseline)
    if seeds == 1:
        return 1
    gains = _relative_gains(ladder, curves)
    spread = math.sqrt(gains.var(axis=1, ddof=1).sum()) / budgets
    gap = abs(gains.mean())
    if ladder.regrets is not None:  # No number of seeds shrinks this part of the interval.
        gap -= 2 * np.mean(_regrets(ladder)[int(gains.mean() < 0)] / curves.shapes[curves.likeliest])
    for total in range(seeds + 1, _MOST_SEEDS_ADVISED):
        if gap * math.sqrt(total) > (stdtrit(budgets * (total - 1), 1 - risk / 2) + ndtri(_POWER)) * spread:
            return total - seeds
    return None


def _regrets(ladder: Ladder) -> np.ndarray:
    """A tuning's few trials can look smooth by chance. The seeds show the noise that really misled it."""
    assert ladder.regrets is not None
    noise = math.sqrt((ladder.baseline - ladder.variant).var(axis=1, ddof=1).mean() / 2)
    return np.maximum(ladder.regrets, _LEAST_REGRET * ladder.tuned_settings * noise)


def _relative_gains(ladder: Ladder, curves: "_Curves") -> np.ndarray:
    """Scale each seed's gain as it counts in the speed-up: more where the baseline's curve is flatter."""
    return (ladder.baseline - ladder.variant) / curves.shapes[curves.likeliest, :, None]


def _degrees_of_freedom(ladder: Ladder, curves: "_Curves") -> float:
    """This is Welch's formula of 1947. With so few seeds, Satterthwaite's would make the interval too wide."""
    variances, seeds = _relative_gains(ladder, curves).var(axis=1, ddof=1), ladder.baseline.shape[1]
    evenness = variances.sum() ** 2 / np.sum(variances**2) if variances.any() else len(variances)
    return float(min(evenness * (seeds + 1) - 2, len(variances) * (seeds - 1)))


class _Curves:
    """The best law for each of the exponents, and how likely each is. Given an exponent, the fit is linear."""

    def __init__(self, flops: np.ndarray, losses: np.ndarray) -> None:
        (budgets, seeds), means = losses.shape, losses.mean(axis=1)
        self.log_flops = np.log(flops) - np.log(flops).mean()
        self.shapes = np.exp(-np.outer(_EXPONENTS, self.log_flops))
        centred = self.shapes - self.shapes.mean(axis=1, keepdims=True)
        self._projections = centred / np.sum(centred**2, axis=1, keepdims=True)

        heights = self._projections @ means
        floors = means.mean() - heights * self.shapes.mean(axis=1)
        squares = np.sum((floors[:, None] + heights[:, None] * self.shapes - means[None]) ** 2, axis=1)
        squares[floors < min(floors.max(), 0)] = np.inf  # A loss cannot fall below zero.

        seed_variance = losses.var(axis=1, ddof=1).mean() / seeds if seeds > 1 else 0.0
        self.misfit_variance = max(squares.min() / max(budgets - 3, 1) - seed_variance, 0.0)
        variance, freedom = seed_variance + self.misfit_variance + 1e-18, max(budgets * (seeds - 1), 1)
        likelihoods = (1 + (squares - squares.min()) / (freedom * variance)) ** (-(freedom + 1) / 2)
        self.weights = likelihoods / likelihoods.sum()
        self.likeliest = int(np.searchsorted(np.cumsum(self.weights), 0.5))
        self.likeliest_reducible_losses = heights[self.likeliest] * self.shapes[self.likeliest]

    def reducible_losses(self, means: np.ndarray, exponents: np.ndarray) -> np.ndarray:
        """Fit each row of `means` with its exponent, given by index, and return A·C^-α at each budget."""
        return np.sum(self._projections[exponents] * means, axis=1, keepdims=True) * self.shapes[exponents]
