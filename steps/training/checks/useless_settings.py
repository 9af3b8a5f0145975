"""Find settings with which a run would go through, and not do what they are for."""

from collections.abc import Iterator

from steps.config.model.settings import ModelConfig, OwnBlocks, shadowed_options, why_flops_are_unknown
from steps.config.run import TrainConfig

_LARGEST_INITIAL_SHARE = 0.1


def why_router_is_untrained(model: ModelConfig) -> str | None:
    if model.num_experts > 1 and model.num_experts_per_token == 1 and model.stock.renormalize_routing:
        return (
            "with num_experts_per_token=1 the chosen expert's weight is always 1, so the loss cannot train the router; "
            "set renormalize_routing=False, or choose more experts"
        )
    return None


def useless_settings(config: TrainConfig) -> Iterator[str]:
    if problem := why_router_is_untrained(config.model):
        yield problem
    if problem := why_flops_are_unknown(config.model):
        yield f"its FLOPs are a guess: {problem}"
    yield from _idle_options(config.model)
    if type(warmup := config.optimizer.warmup) is int and warmup >= config.steps and not config.optimizer.schedule:
        yield f"its warm-up of {warmup:,} steps does not end within the run"
    if beta := config.trainer.ema_beta:
        inherits = config.branch and "average" in config.branch.parts
        steps = config.steps if inherits else config.steps - config.inherited_steps
        if (share := beta**steps) > _LARGEST_INITIAL_SHARE:
            yield (
                f"after {steps:,} steps its moving average is still {share:.0%} the weights that it started from; "
                f"lower ema_beta to {max(1 - 5 / steps, 0):.6g} or less"
            )


def _idle_options(model: ModelConfig) -> Iterator[str]:
    """These are no errors, since a published model may have them."""
    for name in shadowed_options(model):
        yield f"{type(model).__name__} has a field {name} of its own, which does not set the option of that name"
    if model.has_own_block and (unused := OwnBlocks.measure(model).unused):
        yield f"its block never uses {', '.join(unused)}, which count as parameters all the same"
    model = model.stock
    if (model.sliding_window or 0) >= model.max_seq_len:
        yield f"its sliding_window of {model.sliding_window:,} hides nothing in sequences of {model.max_seq_len:,}"
    if model.local_rope_theta and "G" not in model.window_pattern[: model.num_layers]:
        yield "every layer uses local_rope_theta, so rope_theta and rope_scaling do nothing; set window_pattern"
    if model.rope_fraction and not model.rope_size and not model.learned_positions:
        yield f"a rope_fraction of {model.rope_fraction} rotates no part of a head"
    if model.num_groups_per_token == model.num_expert_groups > 1:
        yield "a token may use every group of experts, so the groups do nothing; lower num_groups_per_token"
