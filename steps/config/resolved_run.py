"""A training run as the plan's hooks and the worker see it: every input is a path, and every default is filled in.

A `TrainConfig` is what a user declares and what is hashed. `resolve` derives a `ResolvedRun` from it, which is never
stored, so its fields may change freely. Each part of the core takes only the slice that it needs.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from infra import ResourceConfig
from steps.config.adapter import Lora
from steps.config.branch import Branch, Origin
from steps.config.loop_settings import CheckpointConfig
from steps.config.mesh import MeshConfig
from steps.config.mixture import Mixture, Tokens
from steps.config.model.settings import ModelConfig
from steps.config.objectives import Objective
from steps.config.optimizer import OptimizerConfig
from steps.config.precision import Precision
from steps.config.run_length import RunLength, TrainingSize, Windowing
from steps.config.tracker_protocol import Tracker

Recompute = Literal["none", "selective", "full"]


@dataclass(frozen=True)
class LayoutRequest:
    """What a run has fixed of its layout on the devices. The planner chooses whatever is left open."""

    mesh: MeshConfig
    micro_batch_size: int | None = None
    recompute: Recompute | None = None
    may_split_rows: bool = False  # Whether the planner may choose a context axis that the mesh does not ask for.


@dataclass(frozen=True)
class FrozenModel:
    """The model that an objective compares with."""

    model: ModelConfig
    is_initial: bool  # Whether it has the weights with which the run began.


@dataclass(frozen=True)
class UpdateRule:
    """All that is compiled into a training step. It names no file, so it is also all that the planner needs."""

    model: ModelConfig
    precision: Precision
    optimizer: OptimizerConfig
    length: RunLength
    seed: int
    z_loss_weight: float
    ema_beta: float | None
    loss_scale: float | str | None
    steps_per_dispatch: int
    layout: LayoutRequest
    objective: Objective | None = None  # Its frozen model may be a step or a path, which nothing here reads.
    frozen: FrozenModel | None = None
    adapter: Lora | None = None
    measures_layers: bool = False

    @property
    def compares_with_base(self) -> bool:
        """Whether the frozen model is the one under the adapter, so that it takes no memory of its own."""
        return bool(self.adapter and self.frozen and self.frozen.is_initial)

    @property
    def size(self) -> TrainingSize:
        return self.length.size_with(self.model)

    def learning_rate_at(self, step: int) -> float:
        return self.optimizer.learning_rate_at(step, self.length.steps)


@dataclass(frozen=True)
class RunData:
    """All that decides which tokens are in the batch of a step."""

    mixture: Mixture
    length: RunLength
    seed: int
    kind: str = "text"  # What the objective reads.


@dataclass(frozen=True)
class HeldOutScoring:
    """The text on which a run is evaluated, and the weights that are evaluated on it."""

    sets: Mapping[str, Tokens]
    windowing: Windowing
    most_sequences: int | None  # The limit is for each set.
    of_weights: bool
    of_average: bool


@dataclass(frozen=True)
class Start:
    """Where the first weights come from. With neither a branch nor a folder, they are random."""

    branch: Branch | None
    initial_weights: str | None  # The folder of a Hugging Face model.
    may_drop_begin_token: bool
    origin: Origin
    frozen: str | None = None  # The folder of the objective's frozen model, unless that is the `origin`.
    checkpoint: str | None = None  # For a replay: a checkpoint of the run that it repeats, which stands for all above.

    @property
    def folder(self) -> str | None:
        return self.branch.run if self.branch else self.initial_weights


@dataclass(frozen=True)
class Timetable:
    """The steps at which the loop does anything besides training."""

    steps: int
    last_step: int  # A replay ends before the run that it repeats.
    skip: frozenset[int]
    steps_per_dispatch: int
    steps_per_eval: int
    steps_per_measurement: int | None  # Of the layers.
    log_every: int
    decay_start: int
    checkpoints: CheckpointConfig
    profile_steps: tuple[int, int] | None
    is_replay: bool = False


@dataclass(frozen=True)
class Tracking:
    trackers: tuple[Tracker, ...]
    name: str
    config: object  # Trackers are shown the user's own config. Nothing else reads it.


@dataclass(frozen=True)
class ResolvedRun:
    folder: str
    update: UpdateRule
    data: RunData
    scoring: HeldOutScoring
    start: Start
    timetable: Timetable
    tracking: Tracking
    may_cut: tuple[str, ...]  # The caches of conversations of which any share may be cut.
    resources: ResourceConfig
    compile_cache: str | None
    parent: "ResolvedRun | None" = None  # For a branch that may have to replay a part of that run.
