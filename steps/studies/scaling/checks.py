"""Checks of a study's design, which need no NumPy and so can be made before anything is trained."""

import itertools
import numbers
from collections.abc import Iterable, Sequence
from typing import Any

from infra import InputError
from infra.errors import require_number

_LEAST_GAP = 1.1  # Nearer budgets may buy the very same runs.


def check_sizes(sizes: Sequence[Sequence[float]], same_exponent: bool) -> None:
    """Check that runs of these parameters and tokens can determine a law."""
    sizes = [[float(f"{value:.9g}") for value in size] for size in sizes]  # Rounding errors make no new size.
    unknowns, fewest_values = (4, 2) if same_exponent else (5, 3)
    remedy = "add runs" if same_exponent else "add runs, or fit one exponent for both terms"
    if (count := len(set(map(tuple, sizes)))) < unknowns:
        raise InputError(f"the law has {unknowns} unknowns, and the runs have only {count} distinct sizes; {remedy}")
    for name, values in zip(("parameters", "tokens"), zip(*sizes, strict=True), strict=True):
        if (count := len(set(values))) < fewest_values:
            raise InputError(
                f"a fit needs {fewest_values} or more values of {name}, and the runs have {count}; {remedy}"
            )


def sorted_budgets(budgets: Any, fewest: int) -> list[float]:
    if isinstance(budgets, str) or not isinstance(budgets, Iterable):
        raise InputError(f"budgets are a list of FLOPs, such as [1e17, 1e18, 1e19], not {budgets!r:.80}")
    budgets = [float(each) if isinstance(each, numbers.Real) else each for each in budgets]
    for budget in budgets:
        require_number("a budget, in FLOPs,", budget, low=1)
    budgets.sort()
    if len(budgets) < fewest or any(larger < smaller * _LEAST_GAP for smaller, larger in itertools.pairwise(budgets)):
        given = ", ".join(map(budget_label, budgets))
        raise InputError(f"this needs {fewest} or more budgets, at least {_LEAST_GAP - 1:.0%} apart, not [{given}]")
    return budgets


def budget_label(budget: float) -> str:
    """Spell a budget for a step's name, as in 2.5e17."""
    return f"{budget:.4g}".replace("e+", "e")
