"""Find the best model size at each compute budget, and how it grows with the budget.

Each curve is interpolated in logs with Akima's spline, as Porian et al. (arXiv 2406.19146) do. A parabola through all
points would be pulled aside by those far from the minimum.
"""

import itertools
import statistics
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.interpolate import Akima1DInterpolator
from scipy.stats import linregress

from infra.table import columns
from infra.units import format_count, format_flops
from steps.analysis.intervals import Variance, margin_of

_SAME_BUDGET = 1.05  # Runs whose FLOPs are within this factor belong to one budget.
_SAME_SIZE = 1 + 1e-6  # Sizes within this factor differ only in how they were rounded.
_SEED_NOISE = 1.05  # Losses that differ by a larger factor hardly come from one experiment.


class Point(NamedTuple):
    flops: float
    parameters: float
    loss: float


def describe_optima(points: Sequence[Point]) -> dict[str, Any]:
    """Return, as JSON, each budget's optimum and the exponent a in N ∝ C^a through those inside their range."""
    budgets = [_optimum(group) for group in _by_budget(points)]
    inside = [each for each in budgets if not each["at_edge"]]
    found: dict[str, Any] = {"budgets": budgets, "exponent": None, "coefficient": None, "interval": None}
    warnings = [
        f"at {format_flops(each['flops'])} FLOPs the best size is the {each['at_edge']} tried, so the exponent leaves "
        "that budget out"
        for each in budgets
        if each["at_edge"]
    ]
    warnings += itertools.islice(_disagreeing_repeats(points), 1)
    if len(inside) >= 2:
        line = linregress(*(np.log([each[name] for each in inside]) for name in ("flops", "parameters")))
        found |= {"exponent": float(line.slope), "coefficient": float(np.exp(line.intercept))}
    if len(inside) >= 3:
        margin = margin_of(Variance(float(np.nan_to_num(line.stderr)) ** 2, len(inside) - 2))
        found["interval"] = [found["exponent"] - margin, found["exponent"] + margin]
    else:
        warnings.append("the exponent needs two budgets with an optimum inside their sizes, and its interval three")
    return found | {"warnings": warnings}


def summarise_optima(found: dict[str, Any]) -> list[str]:
    rows = [
        (format_flops(each["flops"]), str(len(each["sizes"])), format_count(each["parameters"]), f"{each['loss']:.4f}")
        for each in found["budgets"]
    ]
    lines = columns([("FLOPs", "sizes", "best parameters", "loss"), *rows])
    if found["exponent"] is not None:
        span = " (95% interval {:.3f} to {:.3f})".format(*found["interval"]) if found["interval"] else ""
        lines.append(f"The best size grows as compute to the power {found['exponent']:.3f}{span}.")
    return [*lines, *(f"WARNING: {warning}." for warning in found["warnings"])]


def interpolate(sizes: Sequence[Sequence[float]], count: int) -> tuple[list[float], list[float]]:
    """Return `count` sizes and losses on the curve through these pairs of size and loss."""
    log_sizes, log_losses = np.log(sizes).T
    dense = np.linspace(log_sizes[0], log_sizes[-1], count)
    curve = (
        Akima1DInterpolator(log_sizes, log_losses)(dense) if len(sizes) > 2 else np.interp(dense, log_sizes, log_losses)
    )
    return np.exp(dense).tolist(), np.exp(curve).tolist()


def _by_budget(points: Sequence[Point]) -> list[list[Point]]:
    groups: list[list[Point]] = []
    for point in sorted(points):
        if not groups or point.flops > groups[-1][0].flops * _SAME_BUDGET:
            groups.append([])
        groups[-1].append(point)
    return groups


def _losses_by_size(points: list[Point]) -> dict[float, list[float]]:
    losses: dict[float, list[float]] = {}
    size = 0.0
    for point in sorted(points, key=lambda point: point.parameters):
        if point.parameters > size * _SAME_SIZE:
            size = point.parameters
        losses.setdefault(size, []).append(point.loss)
    return losses


def _disagreeing_repeats(points: Sequence[Point]) -> Iterator[str]:
    for group in _by_budget(points):
        for parameters, losses in _losses_by_size(group).items():
            if max(losses) > min(losses) * _SEED_NOISE:
                yield (
                    f"runs of one size are averaged, but those of {format_count(parameters)} parameters at "
                    f"{format_flops(group[0].flops)} FLOPs have losses from {min(losses):.4g} to {max(losses):.4g}; "
                    "if the table holds several experiments, choose one with --where"
                )


def _optimum(points: list[Point]) -> dict[str, Any]:
    sizes = [[parameters, statistics.fmean(each)] for parameters, each in _losses_by_size(points).items()]
    best = min(sizes, key=lambda size: size[1])
    edge = (
        "only one" if len(sizes) == 1 else "smallest" if best is sizes[0] else "largest" if best is sizes[-1] else None
    )
    if not edge:
        best = list(min(zip(*interpolate(sizes, 4096), strict=True), key=lambda size: size[1]))
    flops = statistics.median(point.flops for point in points)
    return {"flops": flops, "parameters": best[0], "loss": best[1], "at_edge": edge, "sizes": sizes}
