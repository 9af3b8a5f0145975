"""The point at which a run branches from its parent run."""

from dataclasses import dataclass
from typing import Any

from infra import IdentityConfig, added_field, runtime_field
from infra.fields import ADDED


@dataclass(frozen=True)
class Origin:
    """The weights with which a run began. A branch that takes over its parent's whole state has its parent's."""

    weights: Any = None  # A run or a Hugging Face model. With None, they were drawn from `seed`.
    step: int | None = None  # The run's checkpoint.
    seed: int = 0


@dataclass(frozen=True, kw_only=True)
class Branch(IdentityConfig):
    run: Any  # A step, or `step.nonblocking()`.
    step: int
    weights_only: bool
    skip: tuple[int, ...] = added_field(())  # Later steps on which nothing is trained, in order.

    # `train_step` derives these fields from the parent's config and the branch's.
    parts: tuple[str, ...] = runtime_field(default=())  # The inherited parts of the state, besides the weights.
    tokens: int = runtime_field(default=0)  # The tokens that were trained on in the inherited steps.
    flops: int = runtime_field(default=0)
    warnings: tuple[str, ...] = runtime_field(default=())
    # For each component that the run's ancestors read: how many of its tokens, or None if its name stood for others.
    read_before: tuple[tuple[str, int | None], ...] = runtime_field(default=())
    # The parent's origin, if the branch has an adapter or an objective that needs it.
    origin: Origin | None = runtime_field(default=None, metadata={ADDED: None})
    # Whether it goes on with batches and a loss like its parent's, so that a jump where it starts is a spike.
    has_same_data: bool = runtime_field(default=False, metadata={ADDED: False})
    waits: bool = runtime_field(default=True, metadata={ADDED: True})  # Whether its parent must finish first.
    # The parent's config, if it may have kept no checkpoint at `step`. None of its inputs is run or waited for.
    parent: Any = runtime_field(default=None, metadata={ADDED: None})

    def still_read(self, drawn: dict[str, int]) -> dict[str, int]:
        """Take the parent's position in each component, and leave out the names that now stand for other tokens."""
        new_data = [name for name, tokens in self.read_before if tokens is None]
        return {name: count for name, count in drawn.items() if name not in new_data}

    @property
    def parent_step(self) -> Any:
        """The step that `run` stands for, in a config whose markers are not yet resolved."""
        return getattr(self.run, "step", self.run)
