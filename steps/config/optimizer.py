"""Optimizers and their learning-rate schedule."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING, Any

from infra import IdentityConfig, InputError, added_field
from infra.errors import require_choice, require_int, require_number, require_type
from steps.config.megatron_schedule import CURVES, MegatronSchedule
from steps.config.optimizer_settings import OTHERS, Ramp, SkipOutliers, WeightGroup, in_steps, require_length

if TYPE_CHECKING:
    import optax

_DECAYS = {"constant": lambda _: 1.0, **CURVES}
_OF_THE_WHOLE_RUN = (
    "learning_rate lr_schedule warmup decay min_lr_ratio schedule halve_every max_grad_norm groups skip_outliers"
)


@dataclass(frozen=True, kw_only=True)
class WeightDecayRamp(IdentityConfig):
    """The weight decay goes from `start` to the optimizer's `weight_decay` over the run, by the sequences read."""

    start: float
    curve: str = "linear"  # Or "cosine".


@dataclass(frozen=True, kw_only=True)
class OptimizerConfig(IdentityConfig):
    """The schedule is a linear warm-up, a flat stretch, and a decay to `min_lr_ratio` of the peak.

    For `warmup` and `decay`, an int is a number of steps and a float is a fraction of the run.
    Without `decay`, the decay starts right after the warm-up.
    For an optimizer of your own, subclass this and write `build`.
    """

    learning_rate: float = 6e-4
    weight_decay: float = 0.1
    lr_schedule: str = "cosine"
    warmup: int | float = 0.01
    decay: int | float | None = None
    min_lr_ratio: float = 0.1
    schedule: MegatronSchedule | None = None  # If set, this replaces the four fields above.
    halve_every: int | None = None  # Multiply the rate of either schedule by 2^(-step / halve_every).
    max_grad_norm: float | None = 1.0
    weight_decay_ramp: WeightDecayRamp | None = added_field(None)
    groups: Mapping[str, WeightGroup] = added_field({})  # By a label of your choice. Other weights follow this config.
    ramps: Mapping[str, Ramp] = added_field({})  # By the name of a setting, such as "momentum" or "weight_decay".
    skip_outliers: SkipOutliers | None = added_field(None)

    def build(self, learning_rate: Any, params: Any) -> "optax.GradientTransformation":
        """Return the optax transformation for one step at `learning_rate`.

        `params` has a `Param` for each weight. The transformation receives gradients that are already clipped, and
        each layer's weights apart from the other layers'.
        """
        raise NotImplementedError

    def mup_exponent(self, param: Any) -> float:
        """Under μP, a matrix's update is divided by the ratio of widths to this power. Override it to allow μP.

        It is 1 for a rule whose update has entries of a fixed size that line up with the gradient, as Adam's do.
        """
        raise NotImplementedError

    def learning_rate_at(self, step: int, total_steps: int) -> float:
        """Return the learning rate at `step`, which counts from 1."""
        rate = self.schedule.rate_at(step, self.learning_rate) if self.schedule else self._rate_at(step, total_steps)
        return rate * 2 ** (-step / self.halve_every) if self.halve_every else rate

    def decay_start(self, total_steps: int) -> int:
        """Return the last step before the rate starts its final decay, or the run's last step if there is none."""
        if self.schedule:
            return min(self.schedule.decay_start or total_steps, total_steps)
        decay = total_steps if self.decay is None else in_steps(self.decay, total_steps)
        start = max(in_steps(self.warmup, total_steps), total_steps - decay)
        return total_steps if self.lr_schedule == "constant" else min(start, total_steps)

    def _rate_at(self, step: int, total_steps: int) -> float:
        warmup, start = in_steps(self.warmup, total_steps), self.decay_start(total_steps)
        if step <= warmup:
            return self.learning_rate * step / max(warmup, 1)
        if step <= start:
            return self.learning_rate
        remaining = _DECAYS[self.lr_schedule](min(1, (step - start) / max(total_steps - start, 1)))
        return self.learning_rate * (self.min_lr_ratio + (1 - self.min_lr_ratio) * remaining)

    def check_config(self) -> None:
        if type(self).build is OptimizerConfig.build:
            raise InputError(f"{type(self).__name__} has no build(); use AdamConfig, or write one")
        require_number("learning_rate", self.learning_rate)
        require_number("weight_decay", self.weight_decay)
        require_number("min_lr_ratio", self.min_lr_ratio, 0, 1)
        require_choice("lr_schedule", self.lr_schedule, _DECAYS)
        if self.schedule:
            self.schedule.check_config()
        if self.decay is not None and (self.schedule or self.lr_schedule == "constant"):
            raise InputError(
                f"decay={self.decay} would do nothing with a constant or Megatron schedule; "
                'drop it, or set lr_schedule="linear" and schedule=None'
            )
        if (ramp := self.weight_decay_ramp) is not None:
            require_type("weight_decay_ramp", ramp, WeightDecayRamp)
            require_number("the start of weight_decay_ramp", ramp.start)
            require_choice("the curve of weight_decay_ramp", ramp.curve, ["linear", "cosine"])
        if self.halve_every is not None:
            require_int("halve_every", self.halve_every)
        if self.max_grad_norm is not None:
            require_number("max_grad_norm (None for no clipping)", self.max_grad_norm, low=1e-12)
        if self.skip_outliers is not None:
            require_type("skip_outliers", self.skip_outliers, SkipOutliers)
            self.skip_outliers.check_config()
        require_length("warmup", self.warmup)
        require_length("decay", self.decay or 0)
        _check_ramps(self)
        _check_groups(self)


def _check_ramps(optimizer: OptimizerConfig) -> None:
    require_type("ramps", optimizer.ramps, Mapping)
    floats = [each.name for each in fields(optimizer) if each.type in (float, "float")]
    for name, ramp in optimizer.ramps.items():
        require_choice(
            "the setting of a ramp", name, [each for each in floats if each not in _OF_THE_WHOLE_RUN.split()]
        )
        require_type(f"the ramp of {name}", ramp, Ramp)
        ramp.check_config()
        if name == "weight_decay" and optimizer.weight_decay_ramp:
            raise InputError("weight_decay has both a ramp and a weight_decay_ramp; drop one of them")
        for value in (ramp.start, ramp.end):
            if value is not None:
                changes: dict[str, Any] = {name: value, "ramps": {}}
                replace(optimizer, **changes).check_config()


def _check_groups(optimizer: OptimizerConfig) -> None:
    require_type("groups", optimizer.groups, Mapping)
    for label, group in optimizer.groups.items():
        if not isinstance(label, str) or not label.isidentifier() or label == OTHERS:
            raise InputError(f"a group's label is one word, other than {OTHERS!r}, and not {label!r}")
        require_type(f"the group {label!r}", group, WeightGroup)
        group.check_config()
        if (rule := group.rule) is None:
            continue
        require_type(f"the rule of the group {label!r}", rule, OptimizerConfig)
        for field in fields(rule):
            value = getattr(rule, field.name)
            if field.name in _OF_THE_WHOLE_RUN.split() and value not in (field.default, {}):
                remedy = "give the group a rate_factor" if field.name == "learning_rate" else "set it on the optimizer"
                raise InputError(
                    f"{field.name} is for the whole run, and the rule of {label!r} has {value!r:.60}; {remedy}"
                )
        rule.check_config()


def rules_of(optimizer: OptimizerConfig) -> list[OptimizerConfig]:
    return [optimizer, *(group.rule for group in optimizer.groups.values() if group.rule)]


def require_mup_exponents(optimizer: OptimizerConfig) -> None:
    for rule in rules_of(optimizer):
        # An exponent that is inherited from above the class that wrote `build` is that of another rule.
        owner = next(cls for cls in type(rule).__mro__ if vars(cls).keys() & {"build", "mup_exponent"})
        if "mup_exponent" not in vars(owner):
            raise InputError(
                f"μP must know how an update grows with the width, and {type(rule).__name__} does not say; "
                "give it a method mup_exponent(self, param), which returns 1 for a rule like Adam's"
            )


def is_stock(rule: OptimizerConfig) -> bool:
    return type(rule).build in (AdamConfig.build, MuonConfig.build)


@dataclass(frozen=True, kw_only=True)
class AdamConfig(OptimizerConfig):
    """AdamW, with no weight decay on norms or biases."""

    beta1: float = 0.9
    beta2: float = 0.95
    epsilon: float = 1e-8
    decay_embeddings: bool = False

    def build(self, learning_rate: Any, params: Any) -> "optax.GradientTransformation":
        import jax
        import optax

        decayed = jax.tree.map(
            lambda param: param.decays or (self.decay_embeddings and param.role == "embedding"), params
        )
        return optax.adamw(
            learning_rate, self.beta1, self.beta2, self.epsilon, weight_decay=self.weight_decay, mask=decayed
        )

    def mup_exponent(self, param: Any) -> float:
        return 1

    def check_config(self) -> None:
        super().check_config()
        require_number("beta1", self.beta1, 0, 0.999999)
        require_number("beta2", self.beta2, 0, 0.999999)
        require_number("epsilon", self.epsilon, low=1e-30)


@dataclass(frozen=True, kw_only=True)
class MuonConfig(OptimizerConfig):
    """Muon (Jordan et al., 2024) for the matrices of the blocks, and Adam with no weight decay for all other weights.

    Each matrix's update is scaled to the root mean square `update_rms` (Liu et al., arXiv 2502.16982). The default is
    about that of Adam's updates, so that one learning rate serves both.
    """

    momentum: float = 0.95
    update_rms: float = 0.2
    newton_schulz_steps: int = 5
    beta1: float = 0.9  # `beta1` and `beta2` apply to the weights that Adam updates.
    beta2: float = 0.95

    def build(self, learning_rate: Any, params: Any) -> "optax.GradientTransformation":
        import jax
        import optax.contrib

        matrix = optax.contrib.MuonDimensionNumbers(-2, -1)  # Layers and experts may be stacked before these two axes.
        return optax.contrib.muon(
            learning_rate,
            ns_steps=self.newton_schulz_steps,
            beta=self.momentum,
            weight_decay=self.weight_decay,
            adam_b1=self.beta1,
            adam_b2=self.beta2,
            muon_weight_dimension_numbers=jax.tree.map(lambda param: matrix if param.is_matrix else None, params),
            consistent_rms=self.update_rms,
        )

    def mup_exponent(self, param: Any) -> float:
        """An orthogonal update with entries of a fixed size has a norm that grows with the root of the width."""
        return 0.5 if param.is_matrix else 1

    def check_config(self) -> None:
        super().check_config()
        for name in ("momentum", "beta1", "beta2"):
            require_number(name, getattr(self, name), 0, 0.999999)
        require_number("update_rms", self.update_rms, low=1e-9)
        require_int("newton_schulz_steps", self.newton_schulz_steps)
