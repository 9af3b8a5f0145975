"""Tune a ladder's arms at its smaller budgets, carry each optimum upwards, and check it at the largest."""

import math
import statistics
from collections.abc import Generator, Mapping, Sequence
from typing import Any

from steps.studies.scaling.size_search import Curve
from steps.studies.tuning.rounds import Tuning, most_trials_for, tune_side_by_side
from steps.studies.tuning.space import Space

Key = tuple[str, str]  # An arm's label, and a budget's.
Curves = dict[Key, Curve]
Tuned = Generator[Any, Any, tuple[Curves, dict[str, Any]]]

# An optimum is found to about 0.3 doublings, and drifts from the rules by about 0.2 for each doubling of compute. The
# square of that ratio pulls a fitted slope towards none, so that two close budgets do not send it far astray.
_RIDGE = (0.3 / 0.2) ** 2


class ArmTuner:
    """Its methods are parts of a search's function. They return the tuned curves, and the record for the verdict."""

    def __init__(self, curves: Curves, names: Sequence[str], max_trials: int | None) -> None:
        self._curves = curves
        self._names = names
        for key, curve in curves.items():
            self._space(key, curve.middle_width)
        self._most_trials = most_trials_for(len(names), max_trials)

    def tune(self, widths: Mapping[Key, int]) -> Tuned:
        largest = max(curve.budget for curve in self._curves.values())
        small = {key: curve.shifts for key, curve in self._curves.items() if curve.budget < largest}
        curves, records = yield from self._tune_from(small, widths, is_check=False)
        carried = {
            key: _carried([each for (label, _), each in curves.items() if label == key[0]], largest)
            for key in self._curves
            if key not in small
        }
        checked, last = yield from self._tune_from(carried, widths, is_check=True)
        for key, record in last.items():
            record["carried"] = record["start"]
            records[key] = record
        return curves | checked, self._record(records)

    def check_again(self, curves: Curves, record: dict[str, Any], widths: Mapping[Key, int]) -> Tuned:
        """Check all arms once more at each budget where the search for a size has moved one off the tuned width."""
        moved = {key[1] for key, curve in curves.items() if widths[key] != curve.middle_width}
        shifts = {key: curve.shifts for key, curve in curves.items() if key[1] in moved}
        checked, again = yield from self._tune_from(shifts, widths, is_check=True)
        records = {}
        for key, curve in curves.items():
            records[key] = next(each for each in record["arms"][key[0]]["budgets"] if each["flops"] == curve.budget)
            if key in again:
                spent = {name: records[key][name] + again[key][name] for name in ("trial_count", "trial_flops")}
                records[key] = again[key] | spent
        return curves | checked, self._record(records)

    def _tune_from(
        self, shifts: Mapping[Key, Mapping[str, float]], widths: Mapping[Key, int], *, is_check: bool
    ) -> Generator[Any, Any, tuple[Curves, dict[Key, dict[str, Any]]]]:
        tunings, by_budget = {}, dict[str, list[Tuning]]()
        for key in shifts:
            curve, space = self._curves[key], self._space(key, widths[key])
            name = f"{curve.family.name_at(curve.budget, widths[key])}-tuning"
            tunings[key] = Tuning(name, space, space.shifted(shifts[key]), is_check=is_check)
            by_budget.setdefault(key[1], []).append(tunings[key])
        yield from tune_side_by_side(list(by_budget.values()), self._most_trials)
        curves, records = {}, {}
        for key, tuning in tunings.items():
            found, curve = tuning.findings(), self._curves[key]
            found["chosen"] = found.pop("optimum")  # Other seeds will judge it, so it need not be one of the trials.
            curves[key] = curve._replace(shifts=tuning.space.shifts_to(found["chosen"]))
            records[key] = found | {"flops": curve.budget, "width": widths[key]}
        return curves, records

    def _space(self, key: Key, width: int) -> Space:
        return self._curves[key].family.space_at(self._curves[key].budget, width, self._names)

    def _record(self, records: Mapping[Key, dict[str, Any]]) -> dict[str, Any]:
        arms: dict[str, Any] = {}
        for key in self._curves:
            arm = arms.setdefault(key[0], {"trial_count": 0, "flops": 0, "budgets": []})
            arm["trial_count"] += records[key]["trial_count"]
            arm["flops"] += records[key]["trial_flops"]
            arm["budgets"].append(records[key])
        return {"settings": sorted(self._names), "arms": arms}


def _carried(tuned: list[Curve], budget: float) -> dict[str, float]:
    """Fit a power of the budget to the factor by which each optimum differs from what the rules give."""
    logs = [math.log2(curve.budget) for curve in tuned]
    offsets = [each - statistics.fmean(logs) for each in logs]
    carried = {}
    for name in tuned[0].shifts:
        shifts = [curve.shifts[name] for curve in tuned]
        slope = math.fsum(map(float.__mul__, offsets, shifts)) / (math.fsum(each**2 for each in offsets) + _RIDGE)
        carried[name] = statistics.fmean(shifts) + slope * (math.log2(budget) - statistics.fmean(logs))
    return carried
