"""When a ladder that adds seeds looks at its results, and how sure it must be at each look.

Each look is another chance to be misled by noise, so all looks together share the 5% risk of a false verdict.
"""

from typing import NamedTuple

_RISK = 0.05
_RISK_OF_STOPPING_EARLY = 0.015


class Look(NamedTuple):
    seeds: int
    risk_to_decide: float  # It decides if the interval at this risk excludes 1.
    risk_left: float  # What the earlier looks have not used. The interval that it states has this risk.

    def shared_by(self, variants: int) -> "Look":
        """Each variant is another chance of a false verdict, so each gets an equal part of the risk."""
        return Look(self.seeds, self.risk_to_decide / variants, self.risk_left / variants)


def looks_between(first: int, most: int) -> list[Look]:
    """The number of seeds doubles from one look to the next."""
    counts = [first]
    while counts[-1] < most:
        counts.append(min(2 * counts[-1], most))
    each = _RISK_OF_STOPPING_EARLY / max(len(counts) - 1, 1)
    left = [_RISK - number * each for number in range(len(counts))]
    return [Look(seeds, risk if seeds == counts[-1] else each, risk) for seeds, risk in zip(counts, left, strict=True)]
