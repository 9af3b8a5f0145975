"""Train several widths at each budget, and add a width wherever the best one lies at an edge."""

import itertools
import math
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from types import MappingProxyType
from typing import Any, NamedTuple

from executor import ExecutorStep, Finished, InputError
from steps.analysis.fairness import measure_of
from steps.analysis.like_results import await_like_results
from steps.studies.scaling.checks import budget_label
from steps.studies.scaling.rules import ScalingRules, scale_config
from steps.studies.tuning.space import Space
from steps.training.config import TrainConfig
from steps.training.train_step import train_step

MOST_ADDED_SIZES = 3  # For each budget.


@dataclass(frozen=True)
class Family:
    """The runs that one config scales to."""

    folder: str
    config: TrainConfig
    rules: ScalingRules
    options: Mapping[str, Any]
    _spaces: dict[Any, Space] = field(default_factory=dict, compare=False)

    def scaled(self, budget: float, width: int) -> TrainConfig:
        return replace(scale_config(self.config, width=width, flops=budget, rules=self.rules), run_id=None)

    def space_at(self, budget: float, width: int, names: Sequence[str]) -> Space:
        """Finding the limits of the settings takes a while, and every run of a tuned ladder needs them."""
        if (budget, width) not in self._spaces:  # A family is tuned in one set of settings.
            self._spaces[budget, width] = Space.of(self.scaled(budget, width), names, self.options)
        return self._spaces[budget, width]

    def name_at(self, budget: float, width: int) -> str:
        return f"{self.folder}/{budget_label(budget)}-width{width}"

    def widths_around(self, width: float, count: int) -> list[int]:
        """Return `count` neighbouring widths, as nearly centred on `width` as the narrowest allows."""
        series = self.rules.widths(self.config.model)
        known = [next(series)]
        while known[-1] < width and (wider := next(series, None)):
            known.append(wider)
        middle = min(range(len(known)), key=lambda index: abs(math.log(known[index] / width)))
        known += itertools.islice(series, count)
        return known[max(middle - count // 2, 0) :][:count]

    def beyond(self, widths: list[int], edge: int) -> int | None:
        """Return the next width past `edge` that is not among `widths`, if there is one."""
        around = self.widths_around(edge, 3)
        at = around.index(edge)
        return next((width for width in around[max(at - 1, 0) : at + 2] if width not in widths), None)


class Curve(NamedTuple):
    """One family at one budget."""

    family: Family
    budget: float
    first_widths: list[int]
    # How far each tuned setting lies from the value that the rules give it, in doublings.
    shifts: Mapping[str, float] = MappingProxyType({})

    @property
    def middle_width(self) -> int:
        return self.first_widths[len(self.first_widths) // 2]

    def run(self, width: int, *, seed: int | None = None, suffix: str = "") -> ExecutorStep:
        if self.shifts:
            space = self.family.space_at(self.budget, width, list(self.shifts))
            config = space.config_at(space.shifted(self.shifts))
        else:
            config = self.family.scaled(self.budget, width)
        config = replace(config, seed=config.seed if seed is None else seed)
        return train_step(self.family.name_at(self.budget, width) + suffix, config, **self.family.options)


class Trial(NamedTuple):
    step: ExecutorStep
    loss: float  # It is infinite if the run diverged.


def search_sizes(curves: list[Curve], most_added: int) -> Generator[Any, Any, list[dict[int, Trial]]]:
    """Return the trials of each curve by width. This is a part of a search's function, for `yield from`."""
    trials: list[dict[int, Trial]] = [{} for _ in curves]
    runs: list[dict[int, Finished]] = [{} for _ in curves]
    wanted = [curve.first_widths for curve in curves]
    for _ in range(1 + most_added):
        if not any(wanted):
            break
        finished = yield [
            {width: curve.run(width) for width in widths} for curve, widths in zip(curves, wanted, strict=True)
        ]
        for number, new in enumerate(finished):
            runs[number] |= new
            trials[number] = (yield from _trials_of(runs[number])) if new else trials[number]
        wanted = [_further_widths(curve, known) for curve, known in zip(curves, trials, strict=True)]
    return [dict(sorted(known.items())) for known in trials]


def best_width(trials: dict[int, Trial]) -> int:
    return min(trials, key=lambda width: (trials[width].loss, width))


def _further_widths(curve: Curve, trials: dict[int, Trial]) -> list[int]:
    best = best_width(trials)
    if trials[best].loss == math.inf or not (width := curve.family.beyond(list(trials), best)):
        return []
    try:
        curve.run(width)
    except InputError:  # The rules refuse that width, for example since the budget buys too few steps of it.
        return []
    return [width]


def _trials_of(runs: dict[int, Finished]) -> Generator[Any, Any, dict[int, Trial]]:
    results = yield from await_like_results(list(runs.values()))
    measure = measure_of([result for result in results.values() if result.outcome == "success"])
    losses = {step: result.held_out_score(measure) for step, result in results.items()}
    return {
        width: Trial(run.step, math.inf if (loss := losses[run.step]) is None else loss) for width, run in runs.items()
    }
