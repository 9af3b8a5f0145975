"""Read and write those keys of each family's config.json that are not simply fields of `ModelConfig`."""

from collections.abc import Callable, Iterable

from infra import InputError
from steps.config.model.architecture import Latent, is_routed
from steps.config.model.delta_net import DeltaNet
from steps.config.model.settings import ModelConfig
from steps.formats.huggingface.family import Keys

OLMO3_THETA = 5e5
_DELTA_KEYS = {
    "linear_num_key_heads": "key_heads",
    "linear_num_value_heads": "value_heads",
    "linear_key_head_dim": "key_size",
    "linear_value_head_dim": "value_size",
    "linear_conv_kernel_dim": "conv_size",
}


def _windows(given: Keys, is_local: Callable[[int], bool]) -> Keys:
    layers = range(given["num_hidden_layers"])
    kinds = given.get("layer_types") or ["sliding_attention" if is_local(n) else "full_attention" for n in layers]
    pattern = _pattern_of(kinds, {"sliding_attention": "L", "full_attention": "G"})
    if not given["sliding_window"] or "L" not in pattern:
        return {}
    return {"sliding_window": given["sliding_window"], "window_pattern": pattern}


def _pattern_of(layer_types: list[str], letters: dict[str, str]) -> str:
    if unknown := set(layer_types) - letters.keys():
        raise InputError(f"Stepstone's model cannot represent layers of type {min(unknown)!r} (layer_types)")
    return _shortest(letters[kind] for kind in layer_types)


def _shortest(letters: Iterable[str]) -> str:
    """Return the shortest pattern that gives these letters when it repeats."""
    whole = "".join(letters)
    return next(whole[:n] for n in range(1, len(whole) + 1) if (whole[:n] * len(whole)).startswith(whole))


def write_windows(config: ModelConfig) -> Keys:
    windows = [config.at_layer(layer).sliding_window for layer in range(config.num_layers)]
    kinds = ["sliding_attention" if window else "full_attention" for window in windows]
    return {"sliding_window": config.sliding_window, "layer_types": kinds}


def read_mistral(given: Keys) -> Keys:
    """With `layer_types`, transformers loads a Mistral as a Ministral, whose layers differ."""
    return {"sliding_window": None} | _windows(given, lambda layer: True)


def uneven_heads(config: ModelConfig) -> list[str]:
    return ["a hidden_dim that does not divide over the heads"] if config.hidden_dim % config.num_heads else []


def groups_of_one(config: ModelConfig) -> list[str]:
    return ["groups of one expert"] if config.num_experts == config.num_expert_groups else []


def own_head_size(config: ModelConfig) -> list[str]:
    return [f"head_dim={config.head_size}"] if config.head_size * config.num_heads != config.hidden_dim else []


def no_experts(config: ModelConfig) -> list[str]:
    return [] if config.num_experts else ["a model without experts"]


def read_qwen(given: Keys) -> Keys:
    return _windows(given, lambda layer: layer >= given["max_window_layers"]) if given.get("use_sliding_window") else {}


def write_qwen(config: ModelConfig) -> Keys:
    return {"use_sliding_window": True, **write_windows(config)} if config.sliding_window else {}


def _experts(given: Keys, count: int, dense_layers: int, every: int) -> Keys:
    """Return the fields for `count` experts, or none if no layer has any."""
    if not count or not any(is_routed(n, dense_layers, every) for n in range(given["num_hidden_layers"])):
        return {}
    return {
        "num_experts": count,
        "num_experts_per_token": given["num_experts_per_tok"],
        "expert_intermediate_dim": given["moe_intermediate_size"],
        "renormalize_routing": bool(given["norm_topk_prob"]),
        "num_dense_layers": dense_layers,
        "experts_every": every,
    }


def write_experts(config: ModelConfig) -> Keys:
    return {
        "num_experts_per_tok": config.num_experts_per_token,
        "moe_intermediate_size": config.expert_size,
        "norm_topk_prob": config.renormalize_routing,
    }


def read_qwen_moe(given: Keys) -> Keys:
    every, dense = given["decoder_sparse_step"], set(given.get("mlp_only_layers") or [])
    candidates = [layer for layer in range(given["num_hidden_layers"]) if is_routed(layer, 0, every)]
    leading = max((layer + 1 for layer in candidates if layer in dense), default=0)
    if any(layer < leading and layer not in dense for layer in candidates):
        raise InputError(f"dense layers must come first or at even steps, not at {sorted(dense)} (mlp_only_layers)")
    window = given["sliding_window"] if given.get("use_sliding_window") else None
    count = given.get("num_local_experts") or given["num_experts"]
    return _experts(given, count, leading, every) | {"sliding_window": window}


def write_qwen_moe(config: ModelConfig) -> Keys:
    return write_experts(config) | {
        "num_experts": config.num_experts,
        "decoder_sparse_step": config.experts_every,
        "mlp_only_layers": list(range(config.num_dense_layers)),
        "use_sliding_window": bool(config.sliding_window),
        "sliding_window": config.sliding_window,
    }


def read_gemma(given: Keys) -> Keys:
    windows = _windows(given, lambda layer: (layer + 1) % given["sliding_window_pattern"] > 0)
    theta = _local_theta(given, given["rope_local_base_freq"])
    return (windows and windows | {"local_rope_theta": theta}) | _gemma_scales(given)


def _local_theta(given: Keys, default: float) -> float:
    local = (given.get("rope_parameters") or {}).get("sliding_attention") or {}
    if local.get("rope_type", "default") != "default":
        raise InputError("Stepstone's model cannot represent RoPE scaling in sliding layers (rope_parameters)")
    return float(local.get("rope_theta") or default)


def _gemma_scales(given: Keys) -> Keys:
    return {"attention_scale": given["query_pre_attn_scalar"] ** -0.5, "embedding_scale": given["hidden_size"] ** 0.5}


def write_gemma(config: ModelConfig) -> Keys:
    score_divisor = max(round(config.attention_scale**-2), 1) if config.attention_scale else config.head_size
    return write_windows(config) | {
        "sliding_window": config.sliding_window or config.max_seq_len,
        "rope_local_base_freq": float(config.local_rope_theta or config.rope_theta),
        "query_pre_attn_scalar": score_divisor,
    }


def read_deepseek_v2(given: Keys) -> Keys:
    if given.get("moe_layer_freq", 1) != 1:
        raise InputError(f"moe_layer_freq must be 1, as transformers assumes, not {given['moe_layer_freq']!r}")
    latent = Latent(
        query_rank=given["q_lora_rank"] or 0,
        key_value_rank=given["kv_lora_rank"],
        rope_size=given["qk_rope_head_dim"],
        value_size=given["v_head_dim"],
        interleaved=bool(given.get("rope_interleave", True)),
    )
    head = given["qk_nope_head_dim"] + given["qk_rope_head_dim"]
    return _experts_with_shared(given) | {"latent_attention": latent, "head_dim": head, "num_kv_heads": None}


def _experts_with_shared(given: Keys) -> Keys:
    count = given.get("num_local_experts") or given["n_routed_experts"]
    if experts := _experts(given, count, given["first_k_dense_replace"], 1):
        experts["shared_expert_intermediate_dim"] = (given["n_shared_experts"] or 0) * given["moe_intermediate_size"]
    return experts


def read_deepseek_v3(given: Keys) -> Keys:
    return _with_sigmoid_router(given, read_deepseek_v2(given))


def _with_sigmoid_router(given: Keys, values: Keys) -> Keys:
    if "num_experts" not in values:
        return values
    return values | {
        "router_scores": "sigmoid",
        "routed_scale": float(given["routed_scaling_factor"]),
        "num_expert_groups": given["n_group"] or 1,
        "num_groups_per_token": given["topk_group"] or 1,
        "balance_bias_rate": 0.001,  # The rate of the DeepSeek-V3 report. Configs do not state one.
    }


def write_deepseek(config: ModelConfig) -> Keys:
    latent = config.latent_attention or Latent(query_rank=0, key_value_rank=1, rope_size=2, value_size=1)
    return write_sigmoid_router(config) | {
        "head_dim": latent.rope_size,
        "q_lora_rank": latent.query_rank or None,
        "kv_lora_rank": latent.key_value_rank,
        "qk_rope_head_dim": latent.rope_size,
        "qk_nope_head_dim": config.head_size - latent.rope_size,
        "v_head_dim": latent.value_size,
        "rope_interleave": latent.interleaved,
    }


def write_sigmoid_router(config: ModelConfig) -> Keys:
    return write_experts(config) | {
        "n_routed_experts": config.num_experts or 2,
        "first_k_dense_replace": config.num_dense_layers if config.num_experts else config.num_layers,
        "n_shared_experts": max(config.shared_expert_intermediate_dim // config.expert_size, 1),
        "routed_scaling_factor": float(config.routed_scale),
        "n_group": config.num_expert_groups,
        "topk_group": config.num_groups_per_token,
        "num_nextn_predict_layers": 0,
    }


def read_olmo3(given: Keys) -> Keys:
    """As in transformers, `rope_theta` and `rope_scaling` are for the global layers alone."""
    stated = given.get("rope_parameters") or {}
    if stated.get("rope_type", "default") != "default" or stated.get("rope_theta", OLMO3_THETA) != OLMO3_THETA:
        raise InputError("in this family, rope_parameters has a full_attention and a sliding_attention; add those")
    windows = _windows(given, lambda layer: (layer + 1) % 4 > 0)
    return windows and windows | {"local_rope_theta": _local_theta(given, OLMO3_THETA)}


def write_olmo3(config: ModelConfig) -> Keys:
    written, theta = write_windows(config), float(config.local_rope_theta or config.rope_theta)
    local = {"sliding_attention": {"rope_type": "default", "rope_theta": theta}}
    by_type = {"rope_parameters": local | {"full_attention": {"rope_type": "default"}}}
    return (
        written
        | {"sliding_window": config.sliding_window or config.max_seq_len}
        | ({} if theta == OLMO3_THETA else by_type)
    )


def read_olmoe(given: Keys) -> Keys:
    count = given.get("num_local_experts") or given["num_experts"]
    return {"num_experts": count, "renormalize_routing": bool(given["norm_topk_prob"])}


def write_olmoe(config: ModelConfig) -> Keys:
    sizes = {"num_experts": config.num_experts, "intermediate_size": config.expert_size}
    return sizes | {"norm_topk_prob": config.renormalize_routing}


def read_smollm3(given: Keys) -> Keys:
    """Despite its name, `no_rope_layers` has a 1 for each layer that has RoPE."""
    layers = range(given["num_hidden_layers"])
    has_rope = given.get("no_rope_layers") or [(layer + 1) % given["no_rope_layer_interval"] for layer in layers]
    if len(has_rope) < len(layers):
        raise InputError(f"no_rope_layers has {len(has_rope)} entries for {len(layers)} layers; add the others")
    pattern = _shortest("R" if has_rope[layer] else "N" for layer in layers)
    positions = {"rope_pattern": pattern} if "R" in pattern else {"rope_fraction": 0.0}
    return positions | _windows(given, lambda layer: given["use_sliding_window"] and not has_rope[layer])


def write_smollm3(config: ModelConfig) -> Keys:
    has_rope = [int(config.at_layer(layer).rope_size > 0) for layer in range(config.num_layers)]
    return write_windows(config) | {"use_sliding_window": bool(config.sliding_window), "no_rope_layers": has_rope}


def read_gemma2(given: Keys) -> Keys:
    return _windows(given, lambda layer: layer % 2 == 0) | _gemma_scales(given)


def write_gemma2(config: ModelConfig) -> Keys:
    return {key: value for key, value in write_gemma(config).items() if key != "rope_local_base_freq"}


def read_neox(given: Keys) -> Keys:
    stated: Keys = given.get("rope_scaling") or given.get("rope_parameters") or {}
    return {
        "rope_theta": float(stated.get("rope_theta") or given["rotary_emb_base"]),
        "rope_fraction": float(({"partial_rotary_factor": given["rotary_pct"]} | stated)["partial_rotary_factor"]),
    }


def write_neox(config: ModelConfig) -> Keys:
    return {"rotary_emb_base": float(config.rope_theta), "rotary_pct": float(config.rope_fraction)}


def read_glm(given: Keys) -> Keys:
    return _with_sigmoid_router(given, _experts_with_shared(given))


def read_qwen_next(given: Keys) -> Keys:
    values = {name: value for name, value in read_qwen_moe(given).items() if name != "sliding_window"}
    if values:
        values |= {
            "shared_expert_intermediate_dim": given["shared_expert_intermediate_size"],
            "shared_expert_gate": True,
        }
    layers, every = range(given["num_hidden_layers"]), given["full_attention_interval"]
    kinds = given.get("layer_types") or ["linear_attention" if (n + 1) % every else "full_attention" for n in layers]
    if "D" not in (pattern := _pattern_of(kinds, {"linear_attention": "D", "full_attention": "A"})):
        return values
    sizes = DeltaNet(**{ours: given[theirs] for theirs, ours in _DELTA_KEYS.items()})
    return values | {"delta_net": sizes, "delta_pattern": pattern}


def write_qwen_next(config: ModelConfig) -> Keys:
    layers = [config.at_layer(layer).delta_net for layer in range(config.num_layers)]
    written = {key: value for key, value in write_qwen_moe(config).items() if "sliding_window" not in key}
    written["shared_expert_intermediate_size"] = config.shared_expert_intermediate_dim or config.expert_size
    written["layer_types"] = ["linear_attention" if each else "full_attention" for each in layers]
    return written | {
        theirs: getattr(config.delta_net, ours) for theirs, ours in _DELTA_KEYS.items() if config.delta_net
    }
