"""The data on which a run is trained and validated."""

import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from infra import IdentityConfig, InputError, recorded_field, runtime_field
from infra.errors import require_choice, require_int, require_number, require_type
from infra.fields import ADDED


@dataclass(frozen=True)
class MegatronPair(IdentityConfig):
    checked: Any  # The step that checked the pair. Its output is a token cache whose ids stay in `bin`.
    bin: Any
    idx: Any


@dataclass(frozen=True)
class Portion(IdentityConfig):
    """The part of `tokens` between two fractions of their length. A Megatron pair is split by documents."""

    tokens: Any
    start: float = 0.0
    end: float = 1.0


Tokens = Portion | MegatronPair | str  # In an experiment, the step that makes a cache stands for its path.


@dataclass(frozen=True, kw_only=True)
class Component(IdentityConfig):
    """One source of a `Mixture`. `tokens` is a `tokenize_step`, a `megatron_tokens` or a `Portion` of either."""

    tokens: Any
    weight: float = 1.0
    cap: int | None = runtime_field(default=None)  # The `max_tokens` of `tokens`; `train_step` sets it for the plan.


@dataclass(frozen=True, kw_only=True)
class Mixture(IdentityConfig):
    """Each training sequence comes from one component, in proportion to its weight.

    `changes={1000: {"code": 2.0}}` gives that component a new weight from step 1000 on. `drops_begin_token=True` lets
    a run train on text without the begin token that its starting weights expect. A run is refused if it would read a
    component more often than `max_epochs` says for that name.
    """

    components: Mapping[str, Component]
    changes: Mapping[int, Mapping[str, float]] = field(default_factory=dict)
    validation: Mapping[str, Any] = recorded_field(default_factory=dict)
    drops_begin_token: bool = runtime_field(default=False, metadata={ADDED: False})
    max_epochs: Mapping[str, float] = runtime_field(default_factory=dict, metadata={ADDED: {}})

    def stages(self) -> dict[int, dict[str, float]]:
        """Return the weights of all components, keyed by the step from which they apply."""
        stages = {1: (weights := {name: part.weight for name, part in sorted(self.components.items())})}
        for step, changed in sorted(self.changes.items()):
            stages[step] = weights = {**weights, **changed}
        return stages

    def shares(self, steps: int, *, after: int = 0, read_by: Callable[[int], int] = int) -> dict[str, float]:
        """Return each component's share of the sequences in a run of `steps` steps, leaving out the first `after`.

        If the steps differ in size, `read_by` says how much has been read by each.
        """
        stages, shares = self.stages(), dict.fromkeys(sorted(self.components), 0.0)
        for start, end in itertools.pairwise([*(step for step in stages if step <= steps), steps + 1]):
            if (counted := read_by(end - 1) - read_by(max(start - 1, after))) > 0:
                for name, weight in stages[start].items():
                    shares[name] += weight / sum(stages[start].values()) * counted / (read_by(steps) - read_by(after))
        return shares

    def check_config(self) -> None:
        self.check_weights()
        for name, component in self.components.items():
            check_tokens(name, component.tokens)
        for name, tokens in self.validation.items():
            check_tokens(name, tokens)

    def check_weights(self) -> None:
        """Check all but the tokens, which are steps until an experiment is planned."""
        for name, part in vars(self).items():
            require_type(name, part, bool if name == "drops_begin_token" else Mapping)
        for name, component in self.components.items():
            if not isinstance(component, Component):
                raise InputError(f"components[{name!r}] must be a Component(tokens=..., weight=...), not {component!r}")
        for name, epochs in self.max_epochs.items():
            require_choice("a component in max_epochs", name, self.components)
            require_number(f"max_epochs of {name}", epochs)
        for step, changed in self.changes.items():
            require_int("the step of a change of weights", step)
            require_type(f"the change at step {step}", changed, Mapping)
            for name in changed:
                require_choice(f"a component in the change at step {step}", name, self.components)
        for step, weights in self.stages().items():
            for name, weight in weights.items():
                require_number(f"the weight of {name}", weight)
            if not any(weights.values()):
                raise InputError(f"a mixture needs a component with a weight above 0, and from step {step} it has none")


def check_tokens(name: str, tokens: Any) -> None:
    if isinstance(tokens, Portion):
        require_number(f"the start of {name}", tokens.start, 0, 1)
        require_number(f"the end of {name}", tokens.end, tokens.start, 1)
        tokens = tokens.tokens
    if not isinstance(tokens, MegatronPair | str):
        raise InputError(f"the tokens of {name} must be a step, a Megatron pair or a Portion of one, not {tokens!r}")


def folder_of(tokens: Tokens) -> str:
    if isinstance(tokens, Portion):
        return folder_of(tokens.tokens)
    return tokens.checked if isinstance(tokens, MegatronPair) else tokens


def label_of(tokens: Tokens) -> str:
    """Return a label that identifies the tokens and does not depend on the prefix."""
    span = f"[{tokens.start}:{tokens.end}]" if isinstance(tokens, Portion) else ""
    return folder_of(tokens).rpartition("/")[2] + span
