"""Scale a training config to another width or compute budget."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from executor import InputError
from infra.errors import require_int, require_number, require_type
from infra.units import format_flops
from steps.config.mixture import Mixture
from steps.config.model.settings import ModelConfig
from steps.config.optimizer import rules_of
from steps.training.config import TrainConfig, length_of
from steps.training.frozen_model import with_frozen_model
from steps.training.given_runs import plain_config

_FEWEST_STEPS = 10
_LONGEST_WARMUP = 0.2  # As a share of the run.


@dataclass(frozen=True, kw_only=True)
class ScalingRules:
    """How a config changes with its width and its budget. To replace a rule, subclass this and override its method.

    Each exponent applies to the ratio of the new width to the config's own.
    """

    tokens_per_parameter: float = 20.0
    depth_exponent: float = 1.0
    learning_rate_exponent: float = -0.5
    batch_exponent: float = 0.0

    def widths(self, model: ModelConfig) -> Iterator[int]:
        """Yield the widths that a study may try, without end: those of 1, 2, 3, 4, 5, 6, 8, 10, 12, 16, … heads."""
        counts = itertools.chain((1, 2, 3), (count * 2**power for power in itertools.count() for count in (4, 5, 6)))
        return (count * _width_of_head(model) for count in counts)

    def width_for(self, config: TrainConfig, flops: float) -> int:
        """Choose the width at which the budget comes nearest to `tokens_per_parameter`.

        Half the forward FLOPs of a token stand for the parameters, so that only the experts in use count.
        """
        wanted, distances = 2 * math.sqrt(flops / 6 / self.tokens_per_parameter), {}
        for width in self.widths(config.model):
            cost = self.model_at(config.model, width).flops_per_token
            distances[width] = abs(math.log(cost / wanted))
            if cost >= wanted:
                break
        return min(distances, key=distances.__getitem__)

    def model_at(self, model: ModelConfig, width: int) -> ModelConfig:
        """Heads keep their size, so there are more of them. Feed-forward layers keep their ratio to the width."""
        if width % (unit := _width_of_head(model)):
            below = width // unit * unit
            raise InputError(
                f"heads keep their size, so a width is a multiple of {unit}; use {below or unit}, not {width}"
            )
        if width == model.hidden_dim:
            return model
        ratio, heads = width / model.hidden_dim, width // unit
        divisors = [count for count in range(1, heads + 1) if heads % count == 0]
        kv_heads = min(divisors, key=lambda count: abs(math.log(count / (model.kv_heads * ratio))))
        patterns = model.window_pattern, model.rope_pattern, model.delta_pattern
        fewest_layers = max(model.num_dense_layers + model.experts_every, *map(len, patterns))
        wide: dict[str, Any] = {
            name: max(round(size * ratio / 8), 1) * 8
            for name in ("intermediate_dim", "shared_expert_intermediate_dim", "expert_intermediate_dim")
            if (size := getattr(model, name))
        }
        if delta := model.delta_net:
            key_heads = max(round(delta.key_heads * ratio), 1)
            value_heads = key_heads * delta.value_heads // delta.key_heads
            wide["delta_net"] = replace(delta, key_heads=key_heads, value_heads=value_heads)
        layers = max(round(model.num_layers * ratio**self.depth_exponent), fewest_layers)
        return replace(model, hidden_dim=width, num_heads=heads, num_kv_heads=kv_heads, num_layers=layers, **wide)

    def at_width(self, config: TrainConfig, width: int) -> TrainConfig:
        """Scale the model, the learning rate, and the batch by a power of two. The held-out text stays the same.

        Under μP the learning rate stays too.
        """
        ratio = width / config.model.hidden_dim
        rate = float(f"{config.optimizer.learning_rate * ratio**self.learning_rate_exponent:.3g}")
        batch_size = max(round(config.batch_size * 2 ** round(self.batch_exponent * math.log2(ratio))), 1)
        return replace(
            config,
            model=self.model_at(config.model, width),
            optimizer=config.optimizer
            if ratio == 1 or config.model.mup
            else replace(config.optimizer, learning_rate=rate),
            batch_size=batch_size,
            eval=replace(config.eval, eval_batch_size=config.eval.eval_batch_size or config.batch_size),
        )

    def at_budget(self, config: TrainConfig, flops: float) -> TrainConfig:
        """Set the steps that the budget buys. A warm-up that is given in steps takes at most a fifth of them."""
        optimizer, steps = config.optimizer, config.model.steps_for(flops, config.batch_size)
        if config.objective:  # A teacher's FLOPs come out of the budget.
            length = length_of(with_frozen_model(config))
            steps = round(flops / length.flops_for(length.batch_tokens, config.model))
        changes = isinstance(config.data, Mixture) and config.data.changes  # A mixture that is searched for has none.
        if optimizer.schedule or optimizer.halve_every or isinstance(optimizer.decay, int) or changes:
            raise InputError(
                "a schedule, halve_every, a decay in steps or a mixture's changes would not scale with the run; "
                "give decay as a fraction and drop the others, or override ScalingRules.at_budget"
            )
        for name, ramp in (item for rule in rules_of(optimizer) for item in rule.ramps.items()):
            if any(isinstance(length, int) and length for length in (ramp.after, ramp.over)):
                raise InputError(f"the ramp of {name} is in steps, and would not scale with the run; give it fractions")
        if steps < _FEWEST_STEPS:
            raise InputError(
                f"{format_flops(flops)} FLOPs buy only {steps} steps at width {config.model.hidden_dim}; "
                "raise the budget, or lower batch_size"
            )
        if isinstance(optimizer.warmup, int):
            optimizer = replace(optimizer, warmup=min(optimizer.warmup, int(steps * _LONGEST_WARMUP)))
        return replace(config, steps=steps, optimizer=optimizer)


def scale_config(
    config: TrainConfig, *, width: int | None = None, flops: float | None = None, rules: ScalingRules | None = None
) -> TrainConfig:
    """Return `config` at another `width`, for a budget of `flops`, or both. A budget alone chooses the width too."""
    config, rules = scalable(config), checked_rules(rules)
    if flops is not None:
        require_number("flops", flops, low=1)
        width = rules.width_for(config, flops) if width is None else width
    require_int("width, unless flops is given,", width)
    assert width
    scaled = rules.at_width(config, width)
    return scaled if flops is None else rules.at_budget(scaled, flops)


def scalable(config: TrainConfig) -> TrainConfig:
    config = plain_config(config, "a scaled run")
    require_type("model", config.model, ModelConfig)
    config.model.check_config()
    if config.branch or config.initial_weights:
        raise InputError("a run that starts from given weights has their size, so it cannot be scaled; drop those")
    return config


def checked_rules(rules: ScalingRules | None) -> ScalingRules:
    require_type("rules", rules := rules or ScalingRules(), ScalingRules)
    require_number("tokens_per_parameter", rules.tokens_per_parameter, low=1e-3)
    for name in ("depth_exponent", "learning_rate_exponent", "batch_exponent"):
        require_number(name, getattr(rules, name), -4, 4)
    return rules


def _width_of_head(model: ModelConfig) -> int:
    if model.hidden_dim % model.num_heads:
        raise InputError(f"{model.num_heads} heads do not divide the width {model.hidden_dim}; override ScalingRules")
    return model.hidden_dim // model.num_heads
