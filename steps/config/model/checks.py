"""The rules that the fields of a `ModelConfig` must follow."""

from typing import Any

from infra import InputError
from infra.errors import require_choice, require_int, require_number, require_type
from steps.config.model.architecture import Latent, is_routed
from steps.config.model.delta_net import DeltaNet
from steps.config.model.multi_token import MultiToken
from steps.config.model.mup import check_mup
from steps.config.model.positions import RelativePositions, check_scaling

GATED_ACTIVATIONS = ("swiglu", "geglu", "geglu_tanh")
_ACTIVATIONS = (*GATED_ACTIVATIONS, "gelu", "gelu_tanh", "relu", "squared_relu")

_SIZES = "vocab_size hidden_dim intermediate_dim num_layers num_heads max_seq_len experts_every num_expert_groups"
_OPTIONAL_SIZES = "num_kv_heads head_dim sliding_window learned_positions expert_intermediate_dim"
_SWITCHES = """qkv_bias qk_norm tie_embeddings mask_documents embedding_norm bias unit_scale output_bias
    zero_centered_gains qk_norm_across_heads renormalize_routing parallel_residual attention_gate shared_expert_gate"""
# Each of these fields does something only if the field before it is set.
_DEPENDENT = {
    "num_experts": """expert_intermediate_dim num_dense_layers experts_every router_scores routed_scale
        balance_bias_rate num_expert_groups num_groups_per_token renormalize_routing""",
    "bias": "output_bias",
    "sliding_window": "window_pattern local_rope_theta",
    "qk_norm": "qk_norm_across_heads",
    "shared_expert_intermediate_dim": "shared_expert_gate",
    "delta_net": "delta_pattern",
}
# None of these fields does anything if the field before it is set.
_EXCLUDED = {
    "learned_positions": """relative_positions latent_attention rope_theta rope_scaling local_rope_theta rope_fraction
        rope_pattern""",
    "relative_positions": "latent_attention local_rope_theta rope_fraction rope_pattern",
    "latent_attention": "qk_norm qkv_bias bias rope_fraction rope_pattern attention_gate",
    "parallel_residual": "residual_alpha",
    "unit_scale": "delta_net mup multi_token",
}
# For each pattern: its two letters, an example, and the option that the first letter gives a layer.
_PATTERNS = {
    "window_pattern": ("LG", "LLLG", "the window; drop it and sliding_window"),
    "rope_pattern": ("RN", "RRRN", "RoPE; drop it, and set rope_fraction=0"),
    "delta_pattern": ("DA", "DDDA", "DeltaNet; drop it and delta_net"),
}


def check_model(model: Any, defaults: dict[str, Any]) -> None:
    _check_values(model)
    for needed, names in _DEPENDENT.items():
        for name in names.split():
            if not getattr(model, needed) and getattr(model, name) != defaults[name]:
                raise InputError(f"{name}={getattr(model, name)!r} would do nothing; set {needed}, or drop it")
    for other, names in _EXCLUDED.items():
        for name in names.split():
            if getattr(model, other) and getattr(model, name) != defaults[name]:
                raise InputError(f"{name} does not go with {other}; drop one of them")
    _check_attention(model)
    _check_patterns(model)
    _check_experts(model)
    _check_unit_scale(model)


def _check_values(model: Any) -> None:
    for name in _SIZES.split():
        require_int(name, getattr(model, name))
    for name in _OPTIONAL_SIZES.split():
        if getattr(model, name) is not None:
            require_int(name, getattr(model, name))
    for name in ("num_experts", "shared_expert_intermediate_dim", "num_dense_layers"):
        require_int(name, getattr(model, name), minimum=0)
    for name in _SWITCHES.split():
        require_type(name, getattr(model, name), bool)
    for name in ("norm_eps", "initializer_std", "balance_loss_weight", "router_z_loss_weight"):
        require_number(name, getattr(model, name))
    for name in ("embedding_scale", "routed_scale"):
        require_number(name, getattr(model, name), low=1e-9)
    lowest = {"local_rope_theta": 1, "balance_bias_rate": 0}
    for name, low in (dict.fromkeys(["attention_scale", "attention_cap", "logit_cap"], 1e-9) | lowest).items():
        if getattr(model, name) is not None:
            require_number(name, getattr(model, name), low=low)
    require_number("rope_theta", model.rope_theta, low=1)
    require_number("rope_fraction", model.rope_fraction, 0, 1)
    require_number("dropout", model.dropout, 0, 0.99)
    require_number("attention_dropout", model.attention_dropout, 0, 0.99)
    require_choice("initializer", model.initializer, ["truncated", "megatron"])
    require_choice("norm", model.norm, ["rms", "layer"])
    require_choice("norm_placement", model.norm_placement, ["pre", "post", "branch", "sandwich"])
    require_choice("activation", model.activation, _ACTIVATIONS)
    require_choice("router_scores", model.router_scores, ["softmax", "sigmoid"])
    if model.residual_alpha not in (None, "mean"):
        require_number('residual_alpha, unless it is "mean",', model.residual_alpha, 1e-9, 1)
    if model.rope_scaling is not None:
        check_scaling(model.rope_scaling)
    if model.relative_positions is not None:
        require_type("relative_positions", model.relative_positions, RelativePositions)
        model.relative_positions.check_config()
    if model.delta_net is not None:
        require_type("delta_net", model.delta_net, DeltaNet)
        model.delta_net.check_config()
    if model.multi_token is not None:
        require_type("multi_token", model.multi_token, MultiToken)
        model.multi_token.check_config()
        if model.multi_token.depth + 2 > model.max_seq_len:
            raise InputError(
                f"a multi_token.depth of {model.multi_token.depth:,} has no target in a sequence; lower it"
            )
    if model.mup is not None:
        check_mup(model)
    if model.parallel_residual and model.norm_placement == "post":
        raise InputError('parallel_residual has one residual sum, and "post" norms two; choose another norm_placement')


def _check_attention(model: Any) -> None:
    if model.head_dim is None and model.hidden_dim % model.num_heads:
        raise InputError(f"hidden_dim {model.hidden_dim} does not divide over {model.num_heads} heads; set head_dim")
    if model.num_heads % model.kv_heads:
        raise InputError(f"num_heads {model.num_heads} must be a multiple of num_kv_heads {model.kv_heads}")
    if (latent := model.latent_attention) is not None:
        require_type("latent_attention", latent, Latent)
        require_int("query_rank", latent.query_rank, minimum=0)
        for name in ("key_value_rank", "rope_size", "value_size"):
            require_int(name, getattr(latent, name))
        require_number("rope_size, which is a part of head_dim,", latent.rope_size, 1, model.head_size)
        if model.kv_heads != model.num_heads:
            raise InputError("latent attention has a key for each head; drop num_kv_heads")
    if model.rope_size % 2 and not model.relative_positions:
        remedy = "rope_size" if latent else "head_dim" if model.rope_fraction == 1 else "rope_fraction"
        raise InputError(f"RoPE needs an even head size, not {model.rope_size}; set {remedy}")
    if model.learned_positions and model.learned_positions < model.max_seq_len:
        raise InputError(
            f"{model.learned_positions:,} learned_positions are too few for a max_seq_len of {model.max_seq_len:,}; "
            "lower that"
        )


def _check_patterns(model: Any) -> None:
    for name, (letters, example, option) in _PATTERNS.items():
        if not isinstance(pattern := getattr(model, name), str) or not pattern or set(pattern) - set(letters):
            raise InputError(f'{name} has {" or ".join(letters)} for each layer, as in "{example}", not {pattern!r}')
        if letters[0] not in pattern[: model.num_layers]:
            raise InputError(f"{name}={pattern!r} gives no layer {option}")


def _check_experts(model: Any) -> None:
    if not model.num_experts:
        if model.shared_expert_intermediate_dim:
            raise InputError("a shared expert goes beside routed ones; set num_experts, or widen intermediate_dim")
        return
    if model.bias:
        raise InputError("experts have no biases; drop num_experts or bias")
    if not any(is_routed(layer, model.num_dense_layers, model.experts_every) for layer in range(model.num_layers)):
        raise InputError("no layer is left for experts; lower num_dense_layers or experts_every, or drop num_experts")
    groups = model.num_expert_groups
    if model.num_experts % groups:
        raise InputError(f"num_experts {model.num_experts} must be a multiple of num_expert_groups {groups}")
    require_int("num_experts_per_token", model.num_experts_per_token)
    require_int("num_groups_per_token", model.num_groups_per_token)
    require_number("num_groups_per_token", model.num_groups_per_token, 1, groups)
    in_reach = model.num_experts // groups * model.num_groups_per_token
    require_number("num_experts_per_token", model.num_experts_per_token, 1, in_reach)


def _check_unit_scale(model: Any) -> None:
    if model.unit_scale and (model.num_experts or model.tie_embeddings):
        raise InputError(
            "unit_scale would add gradients of different scales in a router or a tied embedding; "
            "drop num_experts and tie_embeddings"
        )
    if model.unit_scale and model.residual_alpha is None:
        raise InputError('a plain residual sum does not keep unit scale; set residual_alpha to "mean" or a number')
