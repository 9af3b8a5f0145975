"""Collect what one part of the model reports in training: losses, metrics, observations and routing."""

from collections import defaultdict
from collections.abc import Collection
from typing import Any, NamedTuple

import jax
from jaxtyping import Array, Float

from steps.core.axes import by_name
from steps.core.blocks.channels.measures import Meter
from steps.core.blocks.channels.nesting import Level, why_not_inside
from steps.core.blocks.place import Measuring

LOSSES = ("balance_loss", "z_loss")
PassedOn = tuple[int, str]  # The number of a call of stock experts, and one of `LOSSES`.


class Routing(NamedTuple):
    """The router's losses and load. Each is computed per sequence, and then summed over the sequences."""

    balance_loss: Float[Array, ""]
    z_loss: Float[Array, ""]
    load: Float[Array, " experts"]  # Each expert's share of the assignments.


class Report(NamedTuple):
    """What one layer has reported. All but the last are sums over sequences, so micro-batches and devices add up."""

    routings: list[Routing]
    losses: dict[str, Array]
    metrics: dict[str, Array]
    observed: dict[tuple[str, str], Array]  # By the dotted name of the part that observed it, if any, and its name.
    squares: dict[str, Array]  # The mean square of each activation that was measured.
    largest_score: Array | None


class Reporter:
    """A misuse is noted in `problems` and not raised, since a stored run with that misuse must still be traced."""

    def __init__(self, block: Any, measuring: Measuring | None = None) -> None:
        self.meter = Meter(measuring)
        self.problems: list[str] = []
        self.routings: list[Routing] = []  # Those of the stock experts.
        self.observed: dict[tuple[str, str], list[Array]] = defaultdict(list)
        self.losses: dict[str, Array] = {}
        self._metrics: dict[str, Array] = {}
        self._level = Level()
        self._names = {id(weight): name for name, weight in by_name(block).items()}
        self._has_unreachable_routing = False

    def add_loss(self, name: str, value: Array) -> None:
        if self._reaches("add_loss"):
            self.losses[name] = self.losses.get(name, 0) + value

    def log(self, name: str, value: Array) -> None:
        if name in self._metrics:
            self.problems.append(f"a layer logs {name!r} twice; give each value its own name")
        elif self._reaches("log"):
            self._metrics[name] = value

    def observe(self, name: str, value: Array, part: Any) -> None:
        if not self._reaches("observe"):
            return
        if part is None and ("", name) in self.observed:
            self.problems.append(f"a layer observes {name!r} twice; let each part pass part=self, or use two names")
        self.observed[self._name_of(part), name].append(value)

    def add_routing(self, routing: Routing) -> None:
        if self._level.is_left:
            self._has_unreachable_routing = True
        else:
            self.routings.append(routing)

    def finish(self, returned: Routing | None, passed_on: Collection[PassedOn] = ()) -> Report:
        """`passed_on` has those losses of the stock experts that the block has itself made a part of the loss."""
        if self.loses_routing(returned):
            self.problems.append(
                "experts that run inside lax.scan, jax.checkpoint or the like would lose their balance loss; "
                "use a Python loop, or return their Routing from the block"
            )
        routings = []
        for number, routing in enumerate(self.routings):
            counted = {name: 0 * getattr(routing, name) for name in LOSSES if (number, name) in passed_on}
            if routing is not returned and not (returned and len(counted) == len(LOSSES)):
                routings.append(routing._replace(**counted))
        observed = {key: sum(values[1:], values[0]) / len(values) for key, values in self.observed.items()}
        routings = [returned, *routings] if returned else routings
        return Report(routings, self.losses, self._metrics, observed, self.meter.squares, self.meter.largest_score)

    def loses_routing(self, returned: Routing | None) -> bool:
        """Whether experts ran inside a transformation, and what the block returns cannot have come from them."""
        return self._has_unreachable_routing and any(returned is each for each in (None, *self.routings))

    def _reaches(self, hook: str) -> bool:
        if self._level.is_left:
            self.problems.append(why_not_inside(hook))
        return not self._level.is_left

    def _name_of(self, part: Any) -> str:
        """A part is found by any of its weights, since a block may have made a changed copy of it."""
        if part is None:
            return ""
        for path, weight in jax.tree.leaves_with_path(part):
            if name := self._names.get(id(weight)):
                return ".".join(name.split(".")[: -len(path)])
        self.problems.append(f"the {type(part).__name__} that observes a value is no part of its block")
        return ""
