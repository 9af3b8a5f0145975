"""Settings of an optimizer that hold for only some of the weights, or that change during a run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from fnmatch import fnmatchcase
from typing import Any

from infra import IdentityConfig, InputError
from infra.errors import require_choice, require_int, require_number

ROLES = ("matrix", "router", "output", "embedding", "positions", "filter", "gain", "bias")
OTHERS = "others"  # The label of the weights that are in no group.


@dataclass(frozen=True, kw_only=True)
class WeightGroup(IdentityConfig):
    """The weights that have one of `names`, in which `*` stands for any text, or one of `roles`.

    They are updated by `rule`, or else by the optimizer's own, at `rate_factor` times its learning rate. A weight
    that one group has by name and another by role belongs to the first.
    """

    names: str | Sequence[str] = ()
    roles: str | Sequence[str] = ()
    rule: Any = None  # An `OptimizerConfig`, with no rate or schedule of its own.
    rate_factor: float = 1.0

    @property
    def patterns(self) -> list[str]:
        return _listed(self.names)

    @property
    def role_names(self) -> list[str]:
        return _listed(self.roles)

    def check_config(self) -> None:
        if not (self.patterns or self.role_names):
            raise InputError("a WeightGroup needs names or roles, as in WeightGroup(roles='matrix')")
        for role in self.role_names:
            require_choice("a group's role", role, ROLES)
        require_number("rate_factor", self.rate_factor)


@dataclass(frozen=True, kw_only=True)
class Ramp(IdentityConfig):
    """A setting leaves the value `start` once `after` steps are done, and reaches `end` `over` steps later.

    Each of the two values defaults to the setting's own. For the two lengths, an int is a number of steps and a
    float is a fraction of the run. Without `over`, the ramp lasts to the run's end.
    """

    start: float | None = None
    end: float | None = None
    after: int | float = 0
    over: int | float | None = None
    curve: str = "linear"  # Or "cosine".

    def span(self, total_steps: int) -> tuple[int, int]:
        """Return the last step that has the value `start`, and the first that has the value `end`."""
        first = in_steps(self.after, total_steps) + 1
        return first, max(total_steps if self.over is None else first + in_steps(self.over, total_steps), first + 1)

    def check_config(self) -> None:
        if self.start is None and self.end is None:
            raise InputError("a Ramp needs a start, an end or both, as in Ramp(start=0.85, over=300)")
        require_choice("a ramp's curve", self.curve, ["linear", "cosine"])
        require_length("after", self.after)
        require_length("over", self.over or 0)


def group_of(name: str, role: str, groups: Mapping[str, WeightGroup]) -> str:
    by_name = [label for label, group in groups.items() if any(fnmatchcase(name, each) for each in group.patterns)]
    found = by_name or [label for label, group in groups.items() if role in group.role_names]
    if len(found) > 1:
        raise InputError(f"the weight {name} is in both the groups {found[0]!r} and {found[1]!r}; narrow one of them")
    return found[0] if found and role != "state" else OTHERS


def check_members(groups: Mapping[str, WeightGroup], roles: Mapping[str, str]) -> None:
    """Check that each pattern and each group finds a weight. `roles` has the role of each weight by its name."""
    taken = {group_of(name, role, groups) for name, role in roles.items()}
    for label, group in groups.items():
        for pattern in group.patterns:
            if not any(fnmatchcase(name, pattern) for name in roles):
                nearest = get_close_matches(pattern, roles, n=3, cutoff=0)
                raise InputError(
                    f"no weight has the name {pattern!r} of the group {label!r}; some have {', '.join(nearest)}"
                )
        if label not in taken:
            raise InputError(f"no weight is left for the group {label!r}; drop it, or give it other names or roles")


def require_length(name: str, length: Any) -> None:
    if isinstance(length, float):
        require_number(f"{name}, as a fraction of the run (for steps, write an int),", length, 0, 1)
    else:
        require_int(name, length, minimum=0)


@dataclass(frozen=True, kw_only=True)
class SkipOutliers(IdentityConfig):
    """Leave out the update of a step whose loss or gradient's norm is an outlier, by the rule of OLMo-core.

    An outlier is not finite, or lies more than `sigmas` standard deviations above the mean of the `window` steps
    before it. The latter is tested once half of the window is filled.
    """

    window: int = 128
    sigmas: float = 6.0

    def check_config(self) -> None:
        require_int("the window of skip_outliers", self.window, minimum=8)
        require_number("the window of skip_outliers", self.window, 8, 100_000)
        require_number("the sigmas of skip_outliers", self.sigmas, low=1)


def in_steps(length: int | float, total_steps: int) -> int:
    return int(length * total_steps + 1e-9) if isinstance(length, float) else length


def _listed(given: Any) -> list[str]:
    texts = [given] if isinstance(given, str) else given
    if not isinstance(texts, list | tuple) or not all(isinstance(each, str) for each in texts):
        raise InputError(f"a group's names and roles are a text or a list of texts, not {given!r:.80}")
    return list(texts)
