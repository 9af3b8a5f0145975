"""How much a run reads, and what that costs."""

from dataclasses import dataclass
from typing import NamedTuple

from steps.config.batch_ramp import BatchRamp, sequences_by
from steps.config.mixture import Mixture
from steps.config.model.settings import ModelConfig, training_flops


class Windowing(NamedTuple):
    """How a token stream is cut into sequences.

    The first `overlap` tokens of a sequence repeat the end of the previous sequence, and are not scored.
    """

    seq_len: int
    overlap: int = 0

    @property
    def stride(self) -> int:
        return self.seq_len - self.overlap


class Inherited(NamedTuple):
    """What a branch's ancestors have done in the steps that it takes over."""

    steps: int = 0
    tokens: int = 0
    flops: int = 0
    read: tuple[tuple[str, int | None], ...] = ()  # See `Branch.read_before`.


@dataclass(frozen=True)
class TrainingSize:
    parameters: int
    tokens: int
    steps: int
    flops: int
    flops_per_token: int


@dataclass(frozen=True)
class RunLength:
    """The steps of a run, and the sequences in each."""

    steps: int
    batch_size: int
    batch_ramp: BatchRamp | None
    windowing: Windowing
    inherited: Inherited
    frozen_flops: int = 0  # What the frozen model of an objective adds for each token.
    skip: tuple[int, ...] = ()  # The steps whose batches are passed over.

    @property
    def own_steps(self) -> int:
        return self.steps - self.inherited.steps - len(self.skip)

    @property
    def batch_tokens(self) -> int:
        return self.batch_size * self.windowing.seq_len

    def sequences_by(self, step: int) -> int:
        return sequences_by(step, self.batch_size, self.batch_ramp)

    def sequences_between(self, after: int, step: int) -> int:
        return self.sequences_by(step) - self.sequences_by(after)

    def spent_by(self, step: int, model: ModelConfig) -> tuple[int, int]:
        """Return the tokens and FLOPs spent up to `step`. Inherited steps count at the parent's batch size."""
        skipped = sum(self.sequences_between(each - 1, each) for each in self.skip if each <= step)
        own = (self.sequences_between(self.inherited.steps, step) - skipped) * self.windowing.seq_len
        return self.inherited.tokens + own, self.inherited.flops + self.flops_for(own, model)

    def flops_for(self, tokens: int, model: ModelConfig) -> int:
        return training_flops(model, tokens) + self.frozen_flops * tokens

    def read_by(self, step: int, mixture: Mixture) -> dict[str, int]:
        """Return how many tokens of each component are read up to `step`, by this run and by those it continues."""
        before = dict(self.inherited.read)
        own = self.sequences_between(self.inherited.steps, step) * self.windowing.stride
        shares = mixture.shares(step, after=self.inherited.steps, read_by=self.sequences_by if self.batch_ramp else int)
        return {name: (before.get(name) or 0) + round(share * own) for name, share in shares.items()}

    def size_with(self, model: ModelConfig) -> TrainingSize:
        tokens, flops = self.spent_by(self.steps, model)
        return TrainingSize(model.parameters, tokens, self.steps, flops, model.flops_per_token)
