"""Intervals for a sum of independent estimates."""

import math
from collections.abc import Iterable
from typing import NamedTuple


class Variance(NamedTuple):
    """The estimated variance of one term."""

    value: float
    degrees_of_freedom: float


def total_variance(terms: Iterable[Variance]) -> Variance:
    """Add variances, with the degrees of freedom of Welch and Satterthwaite."""
    terms = list(terms)
    if not (total := sum(term.value for term in terms)):
        return Variance(0.0, sum(term.degrees_of_freedom for term in terms))
    return Variance(total, 1 / sum((term.value / total) ** 2 / term.degrees_of_freedom for term in terms))


def margin_of(variance: Variance, arms: int = 2) -> float:
    """Return half the width of Student's interval for a difference between two of the `arms`.

    Any pair could have come out ahead, so all pairs share the 5% risk.
    """
    from scipy.special import stdtrit

    return float(stdtrit(variance.degrees_of_freedom, 1 - 0.025 / math.comb(arms, 2))) * math.sqrt(variance.value)
