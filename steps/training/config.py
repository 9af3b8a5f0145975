"""A training run as a user declares it, and the `ResolvedRun` that is derived from it."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from infra import IdentityConfig, InputError, ResourceConfig, added_field, recorded_field, runtime_field
from infra.errors import require_int, require_number, require_type
from infra.fields import ADDED
from steps.config.adapter import Lora
from steps.config.batch_ramp import BatchRamp
from steps.config.branch import Branch, Origin
from steps.config.loop_settings import EvalConfig, TrainerConfig
from steps.config.mixture import Mixture
from steps.config.model.settings import ModelConfig
from steps.config.objectives import Objective, kind_read_by
from steps.config.optimizer import AdamConfig, OptimizerConfig, require_mup_exponents
from steps.config.precision import Precision
from steps.config.resolved_run import (
    FrozenModel,
    HeldOutScoring,
    LayoutRequest,
    Recompute,
    ResolvedRun,
    RunData,
    Start,
    Timetable,
    Tracking,
    UpdateRule,
)
from steps.config.run_length import Inherited, RunLength, Windowing
from steps.config.tracker_protocol import Tracker
from steps.planner.run_layout import hardware_for, training_layout
from steps.training.own_code.trained_model import RunModel

_RECOMPUTE: dict[object, Recompute] = {False: "none", "selective": "selective", True: "full"}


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
    objective: Objective | None = added_field(None)  # By default, the cross-entropy of the next token.
    adapter: Lora | None = added_field(None)  # If set, only this is trained.
    branch: Branch | None = None  # `branch_step` fills this in.
    eval: EvalConfig = recorded_field(default=EvalConfig())
    output_path: Any = runtime_field(default=None)
    resources: ResourceConfig = runtime_field(default=ResourceConfig())
    run_id: str | None = runtime_field(default=None)  # The run's name in trackers. It defaults to the step's name.
    tracker: Tracker | Sequence[Tracker] | None = runtime_field(default=None)
    # The caches of conversations of which any share may be cut. `train_step` adds those whose `Chat` states `too_long`.
    may_cut: Sequence[Any] = runtime_field(default=(), metadata={ADDED: ()})
    # `train_step` finds out which model the objective's teacher or reference is.
    frozen_model: RunModel | None = runtime_field(default=None, metadata={ADDED: None})

    @property
    def inherited_steps(self) -> int:
        return self.branch.step if self.branch and not self.branch.weights_only else 0

    @property
    def skip(self) -> tuple[int, ...]:
        return self.branch.skip if self.branch else ()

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

    def spent_by(self, step: int) -> tuple[int, int]:
        """Return the tokens and FLOPs spent up to `step`. Inherited steps count at the parent's batch size."""
        return length_of(self).spent_by(step, self.model)

    def read_by(self, step: int) -> dict[str, int]:
        """Return how many tokens of each component are read up to `step`, by this run and by those it continues."""
        return length_of(self).read_by(step, self.data)

    def starts_from(self) -> dict[str, int]:
        """Ask the parent to keep the checkpoint that a branch needs. The executor calls this for any kind of step."""
        return {self.branch.run: self.branch.step} if self.branch else {}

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
        if self.skip and self.skip[-1] > self.steps:
            raise InputError(f"the run ends at step {self.steps:,}, so it cannot skip {self.skip[-1]:,}; take that out")
        for tracker in self.trackers:
            if not hasattr(tracker, "track") or isinstance(tracker, type):
                raise InputError(f"a tracker is a WandbConfig(...), a TensorBoardConfig() or the like, not {tracker!r}")
            getattr(tracker, "check_config", lambda: None)()
        if not (self.eval.eval_current or (self.eval.eval_ema and self.trainer.ema_beta is not None)):
            raise InputError("with eval_current off and no average to evaluate, nothing would be; set ema_beta")
        if self.model.mup:
            require_mup_exponents(self.optimizer)
        self._check_objective_and_adapter()
        self.trainer.mesh.check_model(self.model)
        if self.resources.chips:  # Only a worker knows how many CPU devices there are.
            training_layout(update_rule_of(self), hardware_for(self.resources), self.resources.chips)

    def _check_objective_and_adapter(self) -> None:
        if (objective := self.objective) is not None:
            require_type("objective", objective, Objective)
            objective.check_config()
            if self.trainer.z_loss_weight:
                raise InputError("z_loss_weight is a part of next-token prediction; with an objective, set it to 0")
            if self.model.multi_token and objective.reads != "text":
                raise InputError(f"multi_token would learn {objective.reads} as text to imitate; set it to None")
        if (adapter := self.adapter) is not None:
            require_type("adapter", adapter, Lora)
            adapter.check_config()
            adapter.check_targets(self.model)
            if Precision.parse(self.mp).matmul == "float8":
                raise InputError("FP8 would round an adapter's small change to a matrix away; take matmul out of mp")
            if origin_of(self).weights is None:
                raise InputError(
                    "an adapter changes trained weights, and this run has none; "
                    "set initial_weights, or use branch_step(weights_only=True)"
                )


def origin_of(config: TrainConfig) -> Origin:
    if branch := config.branch:
        return branch.origin or Origin(branch.run, branch.step, config.seed)
    return Origin(config.initial_weights, None, config.seed)


def frozen_of(config: TrainConfig) -> FrozenModel | None:
    """Return the objective's frozen model as it runs: on the run's sequences, and with no multi-token prediction."""
    if not isinstance(config.objective, Objective) or config.objective.frozen is None:
        return None
    if config.objective.frozen is Objective.INITIAL_WEIGHTS:
        return FrozenModel(config.model, is_initial=True)
    if not (known := config.frozen_model) or not (model := known.stock or (known.declared and known.declared.load())):
        raise InputError("only train_step can run an objective with a teacher or a reference; drop the objective")
    sequences = {name: getattr(config.model, name) for name in ("max_seq_len", "mask_documents")}
    return FrozenModel(replace(model, multi_token=None, **sequences), is_initial=False)


def length_of(config: TrainConfig) -> RunLength:
    branch, windowing = config.branch, Windowing(config.model.max_seq_len, config.overlap)
    inherited = (
        Inherited(config.inherited_steps, branch.tokens, branch.flops, branch.read_before) if branch else Inherited()
    )
    frozen = frozen_of(config)
    frozen_flops = replace(frozen.model, multi_token=None).flops_per_token if frozen else 0
    return RunLength(
        config.steps, config.batch_size, config.batch_ramp, windowing, inherited, frozen_flops, config.skip
    )


def update_rule_of(config: TrainConfig) -> UpdateRule:
    """This slice names no file, so it can be taken before the config's inputs have paths."""
    trainer, frozen = config.trainer, frozen_of(config)
    is_stock = not (config.model.has_own_block or (frozen and frozen.model.has_own_block))
    return UpdateRule(
        model=config.model,
        precision=Precision.parse(config.mp),
        optimizer=config.optimizer,
        length=length_of(config),
        seed=config.seed,
        z_loss_weight=trainer.z_loss_weight,
        ema_beta=trainer.ema_beta,
        loss_scale=trainer.loss_scale,
        steps_per_dispatch=trainer.steps_per_dispatch,
        layout=LayoutRequest(trainer.mesh, trainer.micro_batch_size, _RECOMPUTE.get(trainer.remat), is_stock),
        objective=config.objective,
        frozen=frozen,
        adapter=config.adapter,
        measures_layers=bool(trainer.layer_statistics),
    )


def resolve(config: TrainConfig) -> ResolvedRun:
    """Take a config as the executor hands it to a hook or a worker, with paths in place of its steps."""
    update, trainer, evaluation = update_rule_of(config), config.trainer, config.eval
    given = config.objective.frozen if config.objective and update.frozen and not update.frozen.is_initial else None
    return ResolvedRun(
        folder=config.output_path,
        update=update,
        data=RunData(config.data, update.length, config.seed, kind_read_by(config.objective)),
        scoring=HeldOutScoring(
            sets=config.data.validation,
            windowing=update.length.windowing,
            most_sequences=config.eval_sequences,
            of_weights=evaluation.eval_current,
            of_average=evaluation.eval_ema and trainer.ema_beta is not None,
        ),
        start=Start(config.branch, config.initial_weights, config.data.drops_begin_token, origin_of(config), given),
        timetable=Timetable(
            steps=config.steps,
            last_step=config.steps,
            skip=frozenset(config.skip),
            steps_per_dispatch=trainer.steps_per_dispatch,
            steps_per_eval=evaluation.steps_per_eval,
            steps_per_measurement=trainer.steps_per_measurement(config.steps),
            log_every=trainer.log_every,
            decay_start=config.optimizer.decay_start(config.steps),
            checkpoints=trainer.checkpoints,
            profile_steps=trainer.profile_steps,
        ),
        tracking=Tracking(tuple(config.trackers), config.run_id or "", config),
        may_cut=tuple(config.may_cut),
        resources=config.resources,
        compile_cache=trainer.compile_cache,
        parent=resolve(branch.parent) if (branch := config.branch) and branch.parent else None,
    )
