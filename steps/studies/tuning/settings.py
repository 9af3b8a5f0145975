"""The settings that are tuned, and the scale on which each is searched. This needs no NumPy."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from infra import IdentityConfig

Values = tuple[float, ...]  # One for each setting, in their order.

_BELOW_ONE = re.compile(r"beta|momentum|dropout|smoothing|(?<![a-z])(b[12]|ema)(?![a-z])", re.IGNORECASE)
_MOST_DOUBLINGS = 1000  # Floats end at 2^1024.


class Trial(NamedTuple):
    values: Values
    loss: float | None  # None if the run diverged.


@dataclass(frozen=True)
class Setting(IdentityConfig):
    """One unit of a setting's position is a doubling of its value, or of its odds, or a `step` on a linear scale."""

    name: str
    scale: Literal["log", "odds", "linear"] = "log"
    step: float = 1.0
    low: float | None = None
    high: float | None = None
    is_whole: bool = False
    choices: tuple[int, ...] = ()  # If there are any, no other value is taken.

    def position_of(self, value: float) -> float:
        if self.scale == "linear":
            return value / self.step
        return math.log2(value / (1 - value) if self.scale == "odds" else value)

    def value_at(self, position: float) -> float:
        """Return the nearest value that is allowed and short to write."""
        if self.choices:
            return min(self.choices, key=lambda choice: abs(self.position_of(choice) - position))
        power = 2 ** max(min(position, _MOST_DOUBLINGS), -_MOST_DOUBLINGS)
        if self.scale == "odds":
            value = round(1 - rounded(1 / (1 + power)), 12) if power > 1 else rounded(power / (1 + power))
        else:
            value = position * self.step if self.scale == "linear" else power
        if self.is_whole:
            value = round_whole(value)
        elif self.scale != "odds":
            value = rounded(value) if self.scale == "log" else round(value, 2 - math.floor(math.log10(self.step)))
        value = value if self.low is None else max(value, self.low)
        value = value if self.high is None else min(value, self.high)
        return round(value) if self.is_whole else value

    def limit_at(self, value: float) -> Literal["lowest", "highest"] | None:
        if self.low is not None and value <= self.low:
            return "lowest"
        return "highest" if self.high is not None and value >= self.high else None


def moved(settings: Sequence[Setting], values: Values, strides: Mapping[int, float]) -> Values:
    """Move some of the values, given by their number, by so many units."""
    return tuple(
        setting.value_at(setting.position_of(value) + strides[axis]) if strides.get(axis) else value
        for axis, (setting, value) in enumerate(zip(settings, values, strict=True))
    )


def scale_for(name: str, values: list[float]) -> Literal["log", "odds"]:
    """A momentum or a probability stays below 1, and what matters of a high one is its distance from 1."""
    return "odds" if _BELOW_ONE.search(name.rpartition(".")[2]) and max(values) < 1 else "log"


def rounded(value: float) -> float:
    return float(f"{value:.3g}")


def round_whole(value: float) -> int:
    """Keep three binary digits, as in 64, 80, 96, 112 and 128, since such numbers divide well over devices."""
    unit = 2 ** max(math.floor(math.log2(max(abs(value), 1))) - 2, 0)
    return round(value / unit) * unit
