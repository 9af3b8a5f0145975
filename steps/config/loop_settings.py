"""The settings of the training loop: its checkpoints, its layout on the devices, and its evaluations."""

import math
from dataclasses import dataclass
from typing import Any

from infra import IdentityConfig, InputError, added_field, runtime_field
from infra.errors import require_int, require_number, require_type
from infra.fields import ADDED
from steps.config.mesh import MeshConfig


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
    # How many steps lie between two rows with the statistics of each layer. True is 20, or a thousandth of the run if
    # that is more, rounded up to a multiple of `log_every`. With False, the layers are not measured at all.
    layer_statistics: bool | int = runtime_field(default=True, metadata={ADDED: True})
    # The first and the last step to trace. The trace is written to profile/.
    profile_steps: tuple[int, int] | None = runtime_field(default=None)
    compile_cache: Any = runtime_field(default=None)  # The folder or URL of JAX's compilation cache.

    def steps_per_measurement(self, steps: int) -> int | None:
        if self.layer_statistics is True:
            return math.ceil(max(20, steps // 1000) / self.log_every) * self.log_every
        return self.layer_statistics or None

    def check_config(self) -> None:
        require_number("z_loss_weight", self.z_loss_weight)
        require_number("ema_beta", self.ema_beta or 0, 0, 0.999999)
        if self.loss_scale not in (None, "dynamic"):
            require_number('loss_scale, unless it is "dynamic",', self.loss_scale, low=1e-6)
        require_int("log_every", self.log_every)
        require_int("steps_per_dispatch", self.steps_per_dispatch)
        _require_optional_ints(self, "micro_batch_size")
        if not isinstance(self.layer_statistics, bool):
            require_int("layer_statistics, unless it is True or False,", self.layer_statistics)
        if (span := self.profile_steps) is not None and not (
            isinstance(span, tuple | list) and [*map(type, span)] == [int, int] and 0 < span[0] <= span[1]
        ):
            raise InputError(f"profile_steps must be a first and a last step, such as (10, 12), not {span!r}")
        if not (self.remat in (None, "selective") or isinstance(self.remat, bool)):
            raise InputError(f'remat must be True, False, "selective" or None, not {self.remat!r}')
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


def _require_optional_ints(config: object, *names: str) -> None:
    for name in names:
        if getattr(config, name) is not None:
            require_int(name, getattr(config, name))
