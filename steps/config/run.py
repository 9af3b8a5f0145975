"""Everything that describes a training run."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from infra import IdentityConfig, InputError, ResourceConfig, added_field, recorded_field, runtime_field
from infra.errors import require_choice, require_int, require_number, require_type
from infra.fields import ADDED
from steps.config.batch_ramp import BatchRamp, sequences_by
from steps.config.branch import Branch
from steps.config.mesh import MeshConfig
from steps.config.mixture import Mixture
from steps.config.model.settings import ModelConfig
from steps.config.optimizer import AdamConfig, OptimizerConfig
from steps.config.precision import Precision
from steps.config.tracker_protocol import Tracker


@dataclass(frozen=True, kw_only=True)
class CheckpointConfig:
    """When a run saves checkpoints, and which of them it keeps.

    A run always saves its last step, a step at which it is asked to stop, and the step where the learning rate's decay
    begins. The checkpoint where the decay begins is never pruned.
    """

    every_seconds: float | None = 600
    every_steps: int | None = None
    keep_last: int = 2
    keep_every: int | None = None  # Also save each step that is a multiple of this, and never prune it.

    def check_config(self) -> None:
        require_int("keep_last", self.keep_last)
        require_number("every_seconds", self.every_seconds or 0)
        _require_optional_ints(self, "every_steps", "keep_every")


@dataclass(frozen=True, kw_only=True)
class TrainerConfig(IdentityConfig):
    """The settings of the training loop, and of its layout on the devices."""

    z_loss_weight: float = 0.0
    ema_beta: float | None = None
    loss_scale: float | str | None = None  # For float16: a number, or "dynamic".

    # The fields below do not change the mathematics of training.
    log_every: int = runtime_field(default=1)
    checkpoints: CheckpointConfig = runtime_field(default=CheckpointConfig())
    mesh: MeshConfig = runtime_field(default=MeshConfig())
    # The number of sequences on a device at once. With None, the planner picks a size that fits.
    micro_batch_size: int | None = runtime_field(default=None)
    # Whether to recompute each layer in the backward pass, or with "selective" all but its matrix products. With None,
    # the planner decides.
    remat: bool | str | None = runtime_field(default=None)
    # The number of steps in one call to the devices. Raise it if steps are so short that devices wait for the host.
    steps_per_dispatch: int = runtime_field(default=1)
    # The first and the last step to trace. The trace is written to profile/.
    profile_steps: tuple[int, int] | None = runtime_field(default=None)
    compile_cache: Any = runtime_field(default=None)  # The folder or URL of JAX's compilation cache.

    def check_config(self) -> None:
        require_number("z_loss_weight", self.z_loss_weight)
        require_number("ema_beta", self.ema_beta or 0, 0, 0.999999)
        if self.loss_scale not in (None, "dynamic"):
            require_number('loss_scale, unless it is "dynamic",', self.loss_scale, low=1e-6)
        require_int("log_every", self.log_every)
        require_int("steps_per_dispatch", self.steps_per_dispatch)
        _require_optional_ints(self, "micro_batch_size")
        if (span := self.profile_steps) is not None and not (
            isinstance(span, tuple | list) and len(span) == 2 and 0 < span[0] <= span[1]
        ):
            raise InputError(f"profile_steps must be a first and a last step, such as (10, 12), not {span!r}")
        if isinstance(self.remat, str):
            require_choice("remat", self.remat, ["none", "selective", "full"])
        else:
            require_type("remat", self.remat or False, bool)
        require_type("mesh", self.mesh, MeshConfig)
        require_type("checkpoints", self.checkpoints, CheckpointConfig)
        self.checkpoints.check_config()


@dataclass(frozen=True, kw_only=True)
class EvalConfig:
    """How often a run is scored on its held-out sets, and on how much of them."""

    eval_batch_size: int | None = None  # Defaults to the training batch size.
    steps_per_eval: int = 1000
    max_eval_batches: int | None = 8  # The limit for each held-out set; None scores the whole set.
    eval_current: bool = True
    eval_ema: bool = True  # Evaluate the moving average of the weights, if the run keeps one.
    # `train_step` sets this if only the rule for conversations, and not the model, keeps the held-out ones apart.
    conversations_apart: bool = added_field(False)

    def check_config(self) -> None:
        require_int("steps_per_eval", self.steps_per_eval)
        _require_optional_ints(self, "eval_batch_size", "max_eval_batches")


@dataclass(frozen=True, kw_only=True)
class TrainConfig(IdentityConfig):
    """A training run of `steps` steps, each on `batch_size` sequences. `mp` gives its precision."""

    model: ModelConfig
    data: Mixture
    steps: int
    batch_size: int
    batch_ramp: BatchRamp | None = added_field(None)
    seed: int = 0
    # How many tokens at the start of a sequence repeat the end of the previous one, as context that is not scored.
    overlap: int = 0
    mp: str = "float32"
    optimizer: OptimizerConfig = field(default_factory=AdamConfig)
    trainer: TrainerConfig = field(default_factory=TrainerConfig)
    initial_weights: Any = None  # A step, or a path, with a Hugging Face model.
    branch: Branch | None = None  # `branch_step` fills this in.
    eval: EvalConfig = recorded_field(default=EvalConfig())
    output_path: Any = runtime_field(default=None)
    resources: ResourceConfig = runtime_field(default=ResourceConfig())
    run_id: str | None = runtime_field(default=None)
    tracker: Tracker | Sequence[Tracker] | None = runtime_field(default=None)
    # The caches of conversations of which any share may be cut. `train_step` adds those whose `Chat` states `too_long`.
    may_cut: Sequence[Any] = runtime_field(default=(), metadata={ADDED: ()})

    if TYPE_CHECKING:  # `steps.compatibility` attaches these.

        @property
        def job(self) -> Any: ...
        def layout_on(self, hardware: Any, devices: int) -> Any: ...
        def describe_work(self) -> dict[str, Any]: ...
        def starts_from(self) -> dict[str, int]: ...
        def advise(self, changed: Collection[str], earlier: str) -> list[str] | None: ...
        def check_inputs(self) -> None: ...

    @property
    def batch_tokens(self) -> int:
        return self.batch_size * self.model.max_seq_len

    @property
    def inherited_steps(self) -> int:
        return self.branch.step if self.branch and not self.branch.weights_only else 0

    @property
    def trackers(self) -> list[Tracker]:
        given: Any = self.tracker
        return [*given] if isinstance(given, list | tuple) else [given] if given else []

    @property
    def eval_sequences(self) -> int | None:
        """The most sequences that are evaluated from each held-out set, or None for no limit."""
        return self.eval.max_eval_batches and self.eval.max_eval_batches * (
            self.eval.eval_batch_size or self.batch_size
        )

    @property
    def figures(self) -> dict[str, int]:
        tokens, flops = self.spent_by(self.steps)
        sizes = {"parameters": self.model.parameters, "tokens": tokens, "steps": self.steps, "flops": flops}
        return sizes | {"flops_per_token": self.model.flops_per_token}

    def sequences_between(self, after: int, step: int) -> int:
        """Return how many sequences are read after one step, and up to another."""
        return sequences_by(step, self.batch_size, self.batch_ramp) - sequences_by(
            after, self.batch_size, self.batch_ramp
        )

    def spent_by(self, step: int) -> tuple[int, int]:
        """Return the tokens and FLOPs spent up to `step`. Inherited steps count at the parent's batch size."""
        tokens, flops = (self.branch.tokens, self.branch.flops) if self.branch else (0, 0)
        own = self.sequences_between(self.inherited_steps, step) * self.model.max_seq_len
        return tokens + own, flops + 3 * self.model.flops_per_token * own

    def read_by(self, step: int) -> dict[str, int]:
        """Return how many tokens of each component are read up to `step`, by this run and by those it continues."""
        before, inherited = dict(self.branch.read_before if self.branch else ()), self.inherited_steps
        own = self.sequences_between(inherited, step) * (self.model.max_seq_len - self.overlap)
        shares = self.data.shares(step, after=inherited)
        return {name: (before.get(name) or 0) + round(share * own) for name, share in shares.items()}

    def check_config(self) -> None:
        require_int("steps", self.steps)
        require_int("batch_size", self.batch_size)
        require_int("seed", self.seed, minimum=0)
        require_number("seed", self.seed, 0, 2**32 - 1)
        parts = {
            "model": ModelConfig,
            "data": Mixture,
            "optimizer": OptimizerConfig,
            "trainer": TrainerConfig,
            "eval": EvalConfig,
        }
        for name, kind in parts.items():
            require_type(name, part := getattr(self, name), kind)
            part.check_config()
        require_type("resources", self.resources, ResourceConfig)
        require_int("overlap", self.overlap, minimum=0)
        require_number("overlap", self.overlap, 0, self.model.max_seq_len - 1)
        Precision.parse(self.mp)
        if self.batch_ramp is not None:
            require_type("batch_ramp", self.batch_ramp, BatchRamp)
            self.batch_ramp.check_config(self.batch_size)
        if self.optimizer.schedule and self.optimizer.schedule.batch_ramp != self.batch_ramp:
            raise InputError("a MegatronSchedule counts the sequences that are read; give it the run's batch_ramp")
        if self.steps <= self.inherited_steps:
            raise InputError(
                f"steps counts from the parent's start, so it must exceed {self.inherited_steps:,}, not {self.steps:,}"
            )
        for tracker in self.trackers:
            if not hasattr(tracker, "track") or isinstance(tracker, type):
                raise InputError(f"a tracker is a WandbConfig(...), a TensorBoardConfig() or the like, not {tracker!r}")
            getattr(tracker, "check_config", lambda: None)()
        if not (self.eval.eval_current or (self.eval.eval_ema and self.trainer.ema_beta is not None)):
            raise InputError("with eval_current off and no average to evaluate, nothing would be; set ema_beta")
        self.trainer.mesh.check_model(self.model)


def _require_optional_ints(config: object, *names: str) -> None:
    for name in names:
        if getattr(config, name) is not None:
            require_int(name, getattr(config, name))
