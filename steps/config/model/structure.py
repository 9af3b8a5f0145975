"""Tell whether two model configs compute the same function of the same weights."""

from dataclasses import fields
from typing import Any

from steps.config.model.mup import attention_scale_of
from steps.config.model.settings import ModelConfig

_TRAINING_ONLY = (
    "max_seq_len",
    "mask_documents",
    "initializer",
    "initializer_std",
    "mup",
    "multi_token",
    "balance_loss_weight",
    "router_z_loss_weight",
    "dropout",
    "attention_dropout",
)
_LAYER_PATTERNS = {
    "window_pattern": "sliding_window",
    "num_dense_layers": "num_experts",
    "experts_every": "num_experts",
    "rope_pattern": "rope_fraction",
    "delta_pattern": "delta_net",
}
_SHOWN_AS_GIVEN = (*_LAYER_PATTERNS, "balance_bias_rate", "attention_scale", "embedding_scale")


def differences_in_structure(wanted: ModelConfig, stored: ModelConfig, *ignored: str) -> list[str]:
    """List the `name=value` settings that `wanted` needs in order to use the weights of `stored`.

    The `ignored` fields, and those that only affect training, may differ.
    """
    ours, theirs = _structure(wanted), _structure(stored)
    differing = [name for name in ours if name not in ignored and ours[name] != theirs[name]]
    # Where a pattern differs only because its subject does, naming the subject is enough.
    named = [
        name for name in differing if name not in _LAYER_PATTERNS or getattr(wanted, name) != getattr(stored, name)
    ]
    return [f"{name}={(getattr(stored, name) if name in _SHOWN_AS_GIVEN else theirs[name])!r}" for name in named]


def _structure(config: ModelConfig) -> dict[str, Any]:
    """Return the fields that bear on the function, with one spelling for each meaning."""
    values = {each.name: getattr(config, each.name) for each in fields(ModelConfig) if each.name not in _TRAINING_ONLY}
    layers = [config.at_layer(layer) for layer in range(config.num_layers)]
    scale = attention_scale_of(config)
    routes = config.num_experts and config.num_experts_per_token
    values |= {name: [bool(getattr(each, subject)) for each in layers] for name, subject in _LAYER_PATTERNS.items()}
    if config.num_experts and all(each.num_experts for each in layers):
        values |= {"intermediate_dim": config.expert_size, "expert_intermediate_dim": None}
    elif config.num_experts:
        values["expert_intermediate_dim"] = config.expert_size
    if config.num_groups_per_token == config.num_expert_groups:
        values |= {"num_expert_groups": 1, "num_groups_per_token": 1}
    if config.local_rope_theta == config.rope_theta and not config.rope_scaling:
        values["local_rope_theta"] = None
    return values | {
        "num_kv_heads": config.kv_heads,
        "head_dim": config.head_size,
        "num_experts_per_token": routes,
        "renormalize_routing": config.renormalize_routing or not routes,
        "balance_bias_rate": config.balance_bias_rate is not None,
        "output_bias": config.output_bias or not config.bias,
        "attention_scale": scale and _unless_one(scale * config.head_size**0.5),
        "embedding_scale": round(config.embedding_scale, 9),
    }


def changeable_fields(config: ModelConfig) -> list[str]:
    """List the fields that a run may set otherwise than the weights that it starts from had them."""
    # With one expert for each token, the router can be trained only without renormalising.
    return ["renormalize_routing"] if config.num_experts_per_token == 1 else []


def _unless_one(factor: float) -> float | None:
    return None if round(factor, 9) == 1 else round(factor, 9)
