"""One record for each family of Hugging Face models. Import, export and the planner all read these.

The keys, their defaults and the names of tensors are those of the transformers library.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from infra import InputError
from steps.config.model.architecture import Latent, is_routed
from steps.config.model.settings import ModelConfig

Keys = dict[str, Any]

_LLAMA_KEYS = {
    "vocab_size": "vocab_size",
    "hidden_size": "hidden_dim",
    "intermediate_size": "intermediate_dim",
    "num_hidden_layers": "num_layers",
    "num_attention_heads": "num_heads",
    "num_key_value_heads": "num_kv_heads",
    "head_dim": "head_dim",
    "max_position_embeddings": "max_seq_len",
    "rms_norm_eps": "norm_eps",
    "tie_word_embeddings": "tie_embeddings",
}
_LLAMA_DEFAULTS = {
    "num_key_value_heads": None,
    "head_dim": None,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
    "rope_theta": 1e4,
    "hidden_act": "silu",
}
_GATED = {
    "silu": "swiglu",
    "swish": "swiglu",
    "gelu_pytorch_tanh": "geglu_tanh",
    "gelu_new": "geglu_tanh",
    "gelu": "geglu",
}
_UNGATED = {
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu": "gelu",
    "relu": "relu",
    "relu2": "squared_relu",
}

# The names of tensors, by our names. Several of ours with one name are joined along their outputs, in this order.
_LAYER = "model.layers.{layer}."
_PARTS = ("gate", "up", "down")


def _in_layer(names: Mapping[str, str], prefix: str = _LAYER) -> dict[str, str]:
    return {f"blocks.{ours}": prefix + theirs for ours, theirs in names.items()}


_LLAMA_TENSORS = {
    "embedding": "model.embed_tokens.weight",
    "final_norm.gain": "model.norm.weight",
    "output": "lm_head.weight",
} | _in_layer(
    {
        "attention_norm.gain": "input_layernorm.weight",
        "feed_forward_norm.gain": "post_attention_layernorm.weight",
        **{f"attention.{ours}": f"self_attn.{ours[0]}_proj.weight" for ours in ("query", "key", "value", "out")},
        **{f"attention.{ours}_bias": f"self_attn.{ours[0]}_proj.bias" for ours in ("query", "key", "value")},
        **{f"attention.{ours}_gain": f"self_attn.{ours[0]}_norm.weight" for ours in ("query", "key")},
        **{f"feed_forward.{part}": f"mlp.{part}_proj.weight" for part in _PARTS},
        "feed_forward.router": "mlp.gate.weight",
        **{f"feed_forward.experts.{part}": f"mlp.experts.{{expert}}.{part}_proj.weight" for part in _PARTS},
    }
)


@dataclass(frozen=True, kw_only=True)
class Family:
    class_name: str | None  # None if only the planner knows the family.
    keys: Mapping[str, str] = field(default_factory=lambda: _LLAMA_KEYS)  # Their keys that are our fields.
    defaults: Keys = field(default_factory=lambda: _LLAMA_DEFAULTS)  # What transformers takes for a missing key.
    fixed: Keys = field(default_factory=dict)  # Our fields that have one value in all models of the family.
    only: Keys = field(default_factory=dict)  # Their keys of which our model can follow only one value.
    further_keys: tuple[str, ...] = ()  # The keys that `read` uses, and that have no default.
    # The keys that matter only in training, with what transformers takes for a missing one.
    training_defaults: Keys = field(default_factory=lambda: {"attention_dropout": 0.0})
    activation_key: str = "hidden_act"
    activations: Mapping[str, str] = field(default_factory=lambda: _GATED)
    read: Callable[[Keys], Keys] = lambda given: {}  # Our fields that follow from their keys in other ways.
    write: Callable[[ModelConfig], Keys] = lambda config: {}  # And the reverse.
    lacks: Callable[[ModelConfig], list[str]] = lambda config: []  # What the keys can say and transformers cannot run.
    tensors: Mapping[str, str] = field(default_factory=lambda: _LLAMA_TENSORS)
    transposes: bool = True  # Whether the matrices of a layer are stored as (out, in).


def _windows(given: Keys, is_local: Callable[[int], bool]) -> Keys:
    layers = range(given["num_hidden_layers"])
    kinds = given.get("layer_types") or ["sliding_attention" if is_local(n) else "full_attention" for n in layers]
    if unknown := set(kinds) - {"sliding_attention", "full_attention"}:
        raise InputError(f"Stepstone's model cannot represent layers of type {min(unknown)!r} (layer_types)")
    pattern = "".join("L" if kind == "sliding_attention" else "G" for kind in kinds)
    if not given["sliding_window"] or "L" not in pattern:
        return {}
    shortest = next(pattern[:n] for n in range(1, len(pattern) + 1) if (pattern[:n] * len(pattern)).startswith(pattern))
    return {"sliding_window": given["sliding_window"], "window_pattern": shortest}


def _write_windows(config: ModelConfig) -> Keys:
    windows = [config.at_layer(layer).sliding_window for layer in range(config.num_layers)]
    kinds = ["sliding_attention" if window else "full_attention" for window in windows]
    return {"sliding_window": config.sliding_window, "layer_types": kinds}


def _read_mistral(given: Keys) -> Keys:
    """With `layer_types`, transformers loads a Mistral as a Ministral, whose layers differ."""
    return {"sliding_window": None} | _windows(given, lambda layer: True)


def _uneven_heads(config: ModelConfig) -> list[str]:
    return ["a hidden_dim that does not divide over the heads"] if config.hidden_dim % config.num_heads else []


def _no_experts(config: ModelConfig) -> list[str]:
    return [] if config.num_experts else ["a model without experts"]


def _read_qwen(given: Keys) -> Keys:
    return _windows(given, lambda layer: layer >= given["max_window_layers"]) if given.get("use_sliding_window") else {}


def _write_qwen(config: ModelConfig) -> Keys:
    return {"use_sliding_window": True, **_write_windows(config)} if config.sliding_window else {}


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


def _write_experts(config: ModelConfig) -> Keys:
    return {
        "num_experts_per_tok": config.num_experts_per_token,
        "moe_intermediate_size": config.expert_size,
        "norm_topk_prob": config.renormalize_routing,
    }


def _read_qwen_moe(given: Keys) -> Keys:
    every, dense = given["decoder_sparse_step"], set(given.get("mlp_only_layers") or [])
    candidates = [layer for layer in range(given["num_hidden_layers"]) if is_routed(layer, 0, every)]
    leading = max((layer + 1 for layer in candidates if layer in dense), default=0)
    if any(layer < leading and layer not in dense for layer in candidates):
        raise InputError(f"dense layers must come first or at even steps, not at {sorted(dense)} (mlp_only_layers)")
    window = given["sliding_window"] if given.get("use_sliding_window") else None
    count = given.get("num_local_experts") or given["num_experts"]
    return _experts(given, count, leading, every) | {"sliding_window": window}


def _write_qwen_moe(config: ModelConfig) -> Keys:
    return _write_experts(config) | {
        "num_experts": config.num_experts,
        "decoder_sparse_step": config.experts_every,
        "mlp_only_layers": list(range(config.num_dense_layers)),
        "use_sliding_window": bool(config.sliding_window),
        "sliding_window": config.sliding_window,
    }


def _read_gemma(given: Keys) -> Keys:
    windows = _windows(given, lambda layer: (layer + 1) % given["sliding_window_pattern"] > 0)
    local = (given.get("rope_parameters") or {}).get("sliding_attention") or {}
    if local.get("rope_type", "default") != "default":
        raise InputError("Stepstone's model cannot represent RoPE scaling in sliding layers (rope_parameters)")
    if windows:
        windows["local_rope_theta"] = float(local.get("rope_theta") or given["rope_local_base_freq"])
    scales = {"attention_scale": given["query_pre_attn_scalar"] ** -0.5, "embedding_scale": given["hidden_size"] ** 0.5}
    return windows | scales


def _write_gemma(config: ModelConfig) -> Keys:
    score_divisor = max(round(config.attention_scale**-2), 1) if config.attention_scale else config.head_size
    return _write_windows(config) | {
        "sliding_window": config.sliding_window or config.max_seq_len,
        "rope_local_base_freq": float(config.local_rope_theta or config.rope_theta),
        "query_pre_attn_scalar": score_divisor,
    }


def _read_deepseek_v2(given: Keys) -> Keys:
    if given.get("moe_layer_freq", 1) != 1:
        raise InputError(f"moe_layer_freq must be 1, as transformers assumes, not {given['moe_layer_freq']!r}")
    latent = Latent(
        query_rank=given["q_lora_rank"] or 0,
        key_value_rank=given["kv_lora_rank"],
        rope_size=given["qk_rope_head_dim"],
        value_size=given["v_head_dim"],
        interleaved=bool(given.get("rope_interleave", True)),
    )
    if experts := _experts(given, given["n_routed_experts"], given["first_k_dense_replace"], 1):
        experts["shared_expert_intermediate_dim"] = (given["n_shared_experts"] or 0) * given["moe_intermediate_size"]
    head = given["qk_nope_head_dim"] + given["qk_rope_head_dim"]
    return experts | {"latent_attention": latent, "head_dim": head, "num_kv_heads": None}


def _read_deepseek_v3(given: Keys) -> Keys:
    if "num_experts" not in (values := _read_deepseek_v2(given)):
        return values
    return values | {
        "router_scores": "sigmoid",
        "routed_scale": float(given["routed_scaling_factor"]),
        "num_expert_groups": given["n_group"] or 1,
        "num_groups_per_token": given["topk_group"] or 1,
        "balance_bias_rate": 0.001,  # The rate of the DeepSeek-V3 report. Configs do not state one.
    }


def _write_deepseek(config: ModelConfig) -> Keys:
    latent = config.latent_attention or Latent(query_rank=0, key_value_rank=1, rope_size=2, value_size=1)
    return _write_experts(config) | {
        "head_dim": latent.rope_size,
        "q_lora_rank": latent.query_rank or None,
        "kv_lora_rank": latent.key_value_rank,
        "qk_rope_head_dim": latent.rope_size,
        "qk_nope_head_dim": config.head_size - latent.rope_size,
        "v_head_dim": latent.value_size,
        "rope_interleave": latent.interleaved,
        "n_routed_experts": config.num_experts or 2,
        "first_k_dense_replace": config.num_dense_layers if config.num_experts else config.num_layers,
        "n_shared_experts": max(config.shared_expert_intermediate_dim // config.expert_size, 1),
        "routed_scaling_factor": float(config.routed_scale),
        "n_group": config.num_expert_groups,
        "topk_group": config.num_groups_per_token,
        "num_nextn_predict_layers": 0,
    }


_QWEN_DEFAULTS = _LLAMA_DEFAULTS | {
    "max_position_embeddings": 32768,
    "num_key_value_heads": 32,
    "sliding_window": 4096,
    "max_window_layers": 28,
}
_QWEN_MOE_DEFAULTS = _QWEN_DEFAULTS | {"decoder_sparse_step": 1, "norm_topk_prob": False}
_MISTRAL_DEFAULTS = _LLAMA_DEFAULTS | {
    "max_position_embeddings": 131072,
    "num_key_value_heads": 8,
    "sliding_window": 4096,
}
_MIXTURE_KEYS = _LLAMA_KEYS | {"num_local_experts": "num_experts", "num_experts_per_tok": "num_experts_per_token"}
_MIXTURE_DEFAULTS = {"num_local_experts": 8, "num_experts_per_tok": 2}
_LATENT_DEFAULTS = _LLAMA_DEFAULTS | {
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
}
_NO_BIAS = {"attention_bias": False}
_LAYER_TYPES = ("layer_types",)
_QWEN_KEYS = (*_LAYER_TYPES, "use_sliding_window")
_QWEN_MOE_KEYS = (*_QWEN_KEYS, "mlp_only_layers", "num_local_experts", "moe_intermediate_size")
_DEEPSEEK_KEYS = ("moe_layer_freq", "rope_interleave")
_ROUTER_TRAINING = {"attention_dropout": 0.0, "router_aux_loss_coef": 0.001}
# The last two keys are from DeepSeek's own code. With them a config asks for a balance loss, per sequence or not.
_DEEPSEEK_TRAINING = {"attention_dropout": 0.0, "aux_loss_alpha": 0.0, "seq_aux": True}

# A model is exported as the first of these that can represent it.
FAMILIES = {
    "llama": Family(class_name="LlamaForCausalLM", only=_NO_BIAS | {"mlp_bias": False}, lacks=_uneven_heads),
    "qwen2": Family(
        class_name="Qwen2ForCausalLM",
        defaults=_QWEN_DEFAULTS,
        fixed={"qkv_bias": True},
        further_keys=_QWEN_KEYS,
        read=_read_qwen,
        write=_write_qwen,
    ),
    "mistral": Family(
        class_name="MistralForCausalLM",
        keys=_LLAMA_KEYS | {"sliding_window": "sliding_window"},
        defaults=_MISTRAL_DEFAULTS,
        further_keys=_LAYER_TYPES,
        read=_read_mistral,
    ),
    "ministral": Family(
        class_name="MinistralForCausalLM",
        defaults=_MISTRAL_DEFAULTS,
        further_keys=_LAYER_TYPES,
        read=_read_mistral,
        write=_write_windows,
    ),
    "qwen3": Family(
        class_name="Qwen3ForCausalLM",
        defaults=_QWEN_DEFAULTS | {"head_dim": 128},
        fixed={"qk_norm": True},
        only=_NO_BIAS,
        further_keys=_QWEN_KEYS,
        read=_read_qwen,
        write=_write_qwen,
    ),
    "mixtral": Family(
        class_name="MixtralForCausalLM",
        keys=_MIXTURE_KEYS | {"sliding_window": "sliding_window"},
        defaults=_MISTRAL_DEFAULTS
        | _MIXTURE_DEFAULTS
        | {"rms_norm_eps": 1e-5, "rope_theta": 1e6, "sliding_window": None},
        training_defaults=_ROUTER_TRAINING | {"router_jitter_noise": 0.0},
        write=lambda config: {"intermediate_size": config.expert_size},
        lacks=_no_experts,
        tensors=_LLAMA_TENSORS
        | _in_layer(
            {
                "feed_forward.router": "block_sparse_moe.gate.weight",
                "feed_forward.experts.gate": "block_sparse_moe.experts.{expert}.w1.weight",
                "feed_forward.experts.up": "block_sparse_moe.experts.{expert}.w3.weight",
                "feed_forward.experts.down": "block_sparse_moe.experts.{expert}.w2.weight",
            }
        ),
    ),
    "qwen3_moe": Family(
        class_name="Qwen3MoeForCausalLM",
        defaults=_QWEN_MOE_DEFAULTS
        | {"num_key_value_heads": 4, "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
        fixed={"qk_norm": True},
        only=_NO_BIAS,
        further_keys=_QWEN_MOE_KEYS,
        training_defaults=_ROUTER_TRAINING,
        read=_read_qwen_moe,
        write=_write_qwen_moe,
    ),
    "granitemoeshared": Family(
        class_name="GraniteMoeSharedForCausalLM",
        keys=_MIXTURE_KEYS
        | {
            "shared_intermediate_size": "shared_expert_intermediate_dim",
            "embedding_multiplier": "embedding_scale",
            "attention_multiplier": "attention_scale",
        },
        defaults=_LLAMA_DEFAULTS
        | _MIXTURE_DEFAULTS
        | {"shared_intermediate_size": 0, "embedding_multiplier": 1.0, "attention_multiplier": 1.0},
        only=_NO_BIAS | {"residual_multiplier": 1.0, "logits_scaling": 1.0, "position_embedding_type": "rope"},
        training_defaults=_ROUTER_TRAINING,
        write=lambda config: {
            "intermediate_size": config.expert_size,
            "attention_multiplier": config.attention_scale or config.head_size**-0.5,
        },
        lacks=_no_experts,
        tensors=_LLAMA_TENSORS
        | _in_layer(
            {
                "feed_forward.router": "block_sparse_moe.router.layer.weight",
                **{
                    f"feed_forward.{ours}.{part}": f"{theirs}.{'output' if part == 'down' else 'input'}_linear.weight"
                    for ours, theirs in (("experts", "block_sparse_moe"), ("shared", "shared_mlp"))
                    for part in _PARTS
                },
            }
        ),
    ),
    "olmo2": Family(
        class_name="Olmo2ForCausalLM",
        defaults=_LLAMA_DEFAULTS | {"rms_norm_eps": 1e-5},
        fixed={"norm_placement": "branch", "qk_norm": True, "qk_norm_across_heads": True},
        only=_NO_BIAS,
        tensors=_LLAMA_TENSORS
        | _in_layer(
            {
                "attention_norm.gain": "post_attention_layernorm.weight",
                "feed_forward_norm.gain": "post_feedforward_layernorm.weight",
            }
        ),
    ),
    "gemma3_text": Family(
        class_name="Gemma3ForCausalLM",
        defaults=_LLAMA_DEFAULTS
        | {
            "vocab_size": 262208,
            "num_attention_heads": 8,
            "num_key_value_heads": 4,
            "head_dim": 256,
            "max_position_embeddings": 131072,
            "tie_word_embeddings": True,
            "hidden_activation": "gelu_pytorch_tanh",
            "rope_theta": 1e6,
            "rope_local_base_freq": 1e4,
            "query_pre_attn_scalar": 256,
            "sliding_window": 4096,
            "sliding_window_pattern": 6,
        },
        fixed={"norm_placement": "sandwich", "qk_norm": True, "zero_centered_gains": True},
        only=_NO_BIAS
        | {"final_logit_softcapping": None, "attn_logit_softcapping": None, "use_bidirectional_attention": False},
        further_keys=_LAYER_TYPES,
        activation_key="hidden_activation",
        read=_read_gemma,
        write=_write_gemma,
        lacks=_uneven_heads,
        tensors=_LLAMA_TENSORS
        | _in_layer(
            {
                "attention_out_norm.gain": "post_attention_layernorm.weight",
                "feed_forward_norm.gain": "pre_feedforward_layernorm.weight",
                "feed_forward_out_norm.gain": "post_feedforward_layernorm.weight",
            }
        ),
    ),
    "deepseek_v3": Family(
        class_name="DeepseekV3ForCausalLM",
        defaults=_LATENT_DEFAULTS
        | {
            "max_position_embeddings": 4096,
            "n_routed_experts": 256,
            "n_shared_experts": 1,
            "num_experts_per_tok": 8,
            "moe_intermediate_size": 2048,
            "first_k_dense_replace": 3,
            "norm_topk_prob": True,
            "routed_scaling_factor": 2.5,
            "n_group": 8,
            "topk_group": 4,
        },
        only=_NO_BIAS | {"scoring_func": "sigmoid", "topk_method": "noaux_tc"},
        further_keys=_DEEPSEEK_KEYS,
        training_defaults=_DEEPSEEK_TRAINING,
        read=_read_deepseek_v3,
        write=_write_deepseek,
        lacks=lambda config: ["groups of one expert"] * (config.num_experts == config.num_expert_groups),
        tensors=_LLAMA_TENSORS
        | _in_layer(
            {
                "attention.query_down": "self_attn.q_a_proj.weight",
                "attention.query_gain": "self_attn.q_a_layernorm.weight",
                "attention.query_up": "self_attn.q_b_proj.weight",
                "attention.key_value_down": "self_attn.kv_a_proj_with_mqa.weight",
                "attention.key_value_gain": "self_attn.kv_a_layernorm.weight",
                "attention.key_value_up": "self_attn.kv_b_proj.weight",
                "feed_forward.balance_bias": "mlp.gate.e_score_correction_bias",
                **{f"feed_forward.shared.{part}": f"mlp.shared_experts.{part}_proj.weight" for part in _PARTS},
            }
        ),
    ),
    "gpt2": Family(
        class_name="GPT2LMHeadModel",
        keys={
            "vocab_size": "vocab_size",
            "n_embd": "hidden_dim",
            "n_inner": "intermediate_dim",
            "n_layer": "num_layers",
            "n_head": "num_heads",
            "n_positions": "max_seq_len",
            "layer_norm_epsilon": "norm_eps",
            "tie_word_embeddings": "tie_embeddings",
            "resid_pdrop": "dropout",
        },
        defaults={
            "n_inner": None,
            "n_positions": 1024,
            "layer_norm_epsilon": 1e-5,
            "tie_word_embeddings": True,
            "activation_function": "gelu_new",
            "resid_pdrop": 0.1,
        },
        fixed={"norm": "layer", "bias": True, "qkv_bias": True, "output_bias": False},
        only={"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False, "add_cross_attention": False},
        training_defaults={"attn_pdrop": 0.1, "embd_pdrop": 0.1},
        activation_key="activation_function",
        activations=_UNGATED,
        read=lambda given: {
            "intermediate_dim": given["n_inner"] or 4 * given["n_embd"],
            "learned_positions": given["n_positions"],
        },
        write=lambda config: {
            "n_positions": config.learned_positions or config.max_seq_len,
            "embd_pdrop": float(config.dropout),
            "attn_pdrop": float(config.attention_dropout),
        },
        tensors={
            "embedding": "transformer.wte.weight",
            "positions": "transformer.wpe.weight",
            "final_norm.gain": "transformer.ln_f.weight",
            "final_norm.bias": "transformer.ln_f.bias",
            "output": "lm_head.weight",
        }
        | _in_layer(
            {
                "attention_norm.gain": "ln_1.weight",
                "attention_norm.bias": "ln_1.bias",
                "feed_forward_norm.gain": "ln_2.weight",
                "feed_forward_norm.bias": "ln_2.bias",
                **{f"attention.{ours}": "attn.c_attn.weight" for ours in ("query", "key", "value")},
                **{f"attention.{ours}_bias": "attn.c_attn.bias" for ours in ("query", "key", "value")},
                "attention.out": "attn.c_proj.weight",
                "attention.out_bias": "attn.c_proj.bias",
                "feed_forward.up": "mlp.c_fc.weight",
                "feed_forward.up_bias": "mlp.c_fc.bias",
                "feed_forward.down": "mlp.c_proj.weight",
                "feed_forward.down_bias": "mlp.c_proj.bias",
            },
            prefix="transformer.h.{layer}.",
        ),
        transposes=False,
    ),
    "deepseek_v2": Family(
        class_name=None,
        defaults=_LATENT_DEFAULTS
        | {"n_routed_experts": 64, "n_shared_experts": 2, "first_k_dense_replace": 0, "norm_topk_prob": False},
        further_keys=(
            *_DEEPSEEK_KEYS,
            *("moe_intermediate_size", "num_experts_per_tok", "n_group", "topk_group", "topk_method"),
            *("routed_scaling_factor", "scoring_func"),
        ),
        training_defaults=_DEEPSEEK_TRAINING,
        read=_read_deepseek_v2,
    ),
    "qwen2_moe": Family(  # Its shared expert also has a gate of one output, which is not counted.
        class_name=None,
        keys=_LLAMA_KEYS | {"shared_expert_intermediate_size": "shared_expert_intermediate_dim"},
        defaults=_QWEN_MOE_DEFAULTS | {"num_key_value_heads": 16, "num_experts": 60, "num_experts_per_tok": 4},
        fixed={"qkv_bias": True},
        further_keys=(*_QWEN_MOE_KEYS, "qkv_bias"),
        training_defaults=_ROUTER_TRAINING,
        read=_read_qwen_moe,
    ),
}
