"""Find settings with which a run would go through, and not do what they are for."""

from collections.abc import Iterator
from difflib import get_close_matches

from steps.config.branch import Branch
from steps.config.model.settings import ModelConfig, own_measures, why_flops_are_unknown
from steps.config.optimizer import rules_of
from steps.config.resolved_run import UpdateRule

_LARGEST_INITIAL_SHARE = 0.1


def why_router_is_untrained(model: ModelConfig) -> str | None:
    if model.num_experts > 1 and model.num_experts_per_token == 1 and model.renormalize_routing:
        return (
            "with num_experts_per_token=1 the chosen expert's weight is always 1, so the loss cannot train the router; "
            "set renormalize_routing=False, or choose more experts"
        )
    return None


def useless_settings(rule: UpdateRule, branch: Branch | None = None) -> Iterator[str]:
    if problem := why_router_is_untrained(rule.model):
        yield problem
    if problem := why_flops_are_unknown(rule.model):
        yield f"its FLOPs are a guess: {problem}"
    yield from _idle_options(rule.model)
    if rule.adapter and rule.adapter.dropout and rule.objective and not rule.objective.has_dropout:
        yield f"its adapter's dropout does nothing, since {type(rule.objective).__name__} turns dropout off"
    if type(warmup := rule.optimizer.warmup) is int and warmup >= rule.length.steps and not rule.optimizer.schedule:
        yield f"its warm-up of {warmup:,} steps does not end within the run"
    for name, ramp in (item for each in rules_of(rule.optimizer) for item in each.ramps.items()):
        if ramp.span(rule.length.steps)[0] >= rule.length.steps:
            yield f"the ramp of {name} does not begin within the run"
    if beta := rule.ema_beta:
        inherits = branch and "average" in branch.parts
        steps = rule.length.steps if inherits else rule.length.own_steps
        if (share := beta**steps) > _LARGEST_INITIAL_SHARE:
            yield (
                f"after {steps:,} steps its moving average is still {share:.0%} the weights that it started from; "
                f"lower ema_beta to {max(1 - 5 / steps, 0):.6g} or less"
            )


def _idle_options(model: ModelConfig) -> Iterator[str]:
    """Warn of options that have no effect. Published models use them, so they are not errors."""
    if unused := own_measures(model).unused:
        yield f"its block never uses {', '.join(unused)}, which count as parameters all the same"
    hooks = [name for name in vars(ModelConfig) if name.startswith("declare_")]
    for name in dir(type(model)):
        if name.startswith("declare_") and name not in hooks and (meant := get_close_matches(name, hooks, 1, 0.9)):
            yield f"Stepstone never calls its {name}; did you mean {meant[0]}?"
    if (model.sliding_window or 0) >= model.max_seq_len:
        yield f"its sliding_window of {model.sliding_window:,} hides nothing in sequences of {model.max_seq_len:,}"
    if model.local_rope_theta and "G" not in model.window_pattern[: model.num_layers]:
        yield "every layer uses local_rope_theta, so rope_theta and rope_scaling do nothing; set window_pattern"
    if model.delta_net and "A" not in model.delta_pattern[: model.num_layers]:
        attention_only = (
            "sliding_window",
            "attention_cap",
            "attention_gate",
            "qk_norm",
            "latent_attention",
            "qkv_bias",
        )
        if idle := [name for name in attention_only if getattr(model, name)]:
            yield f"no layer has attention, so {' and '.join(idle)} would do nothing; set delta_pattern"
    if model.rope_fraction and not model.rope_size and not model.learned_positions:
        yield f"a rope_fraction of {model.rope_fraction} rotates no part of a head"
    if model.num_groups_per_token == model.num_expert_groups > 1:
        yield "a token may use every group of experts, so the groups do nothing; lower num_groups_per_token"
