"""The model that a recipe describes."""

import math
from dataclasses import replace
from typing import Any

from infra import InputError
from infra.errors import require_choice, require_number
from steps.config.model.architecture import Latent
from steps.config.model.multi_token import MultiToken
from steps.config.model.positions import Llama3Scaling, YarnScaling
from steps.config.model.settings import ModelConfig
from steps.planner import Shape
from steps.recipes.expert_keys import experts_of
from steps.recipes.known_keys import SHAPING
from steps.recipes.settings import Settings

_LATENT_KEYS = "q_lora_rank", "kv_lora_rank", "qk_head_dim", "qk_pos_emb_head_dim", "v_head_dim"
_YARN_KEYS = "rotary_scaling_factor", "mscale", "mscale_all_dim"
_YARN_CONTEXT = 4096  # Megatron has no argument for the original context of latent attention.
_UNCOUNTED = (*SHAPING, "entrypoint", "moe_layer_freq", "multi_latent_attention")

Fields = dict[str, Any]  # Of a `ModelConfig`.


def model_of(settings: Settings, vocab_size: int | None) -> ModelConfig | None:
    """Return the Stepstone model nearest to the recipe's, and mark the keys that it cannot follow as refused."""
    if not settings.need("num_layers", "hidden_size", "num_attention_heads", "seq_length"):
        return None
    if settings["seq_length"] > (settings["max_position_embeddings"] or math.inf):
        settings.errors.append(
            f"seq_length {settings['seq_length']} is more than max_position_embeddings "
            f"{settings['max_position_embeddings']}; raise that"
        )
    require_choice("normalization", settings["normalization"], ["LayerNorm", "RMSNorm"])
    width, has_bias = _feed_forward_width(settings), _has_bias(settings)
    attention = _latent_attention(settings) if settings["multi_latent_attention"] else _attention(settings)
    model = ModelConfig(
        vocab_size=vocab_size or 1,
        hidden_dim=settings["hidden_size"],
        num_layers=settings["num_layers"],
        num_heads=settings["num_attention_heads"],
        max_seq_len=settings["seq_length"],
        tie_embeddings=not settings["untie_embeddings_and_output_weights"],
        mask_documents=_masks_documents(settings),
        norm="layer" if settings["normalization"] == "LayerNorm" else "rms",
        norm_eps=settings["norm_epsilon"],
        zero_centered_gains=settings["apply_layernorm_1p"],
        activation=_activation(settings),
        bias=has_bias,
        output_bias=not has_bias,  # Megatron's output layer never has one.
        dropout=settings["hidden_dropout"],
        attention_dropout=settings["attention_dropout"],
        initializer_std=settings["init_method_std"],
        initializer="megatron",
        multi_token=_multi_token(settings),
        **attention | experts_of(settings, width),
    )
    model.check_config()
    return model if vocab_size else None


def shape_of(settings: Settings, model: ModelConfig) -> Shape:
    """Return the recipe's own shape, which may have biases where `model` cannot."""
    return replace(Shape.of(model), bias=not settings["disable_bias_linear"])


def sizes_of(settings: Settings, model: ModelConfig | None) -> tuple[int | None, int | None]:
    """Return the parameters and the forward FLOPs per token, even for some models that Stepstone cannot train."""
    if model is None or any(key.status == "refused" and key.name in _UNCOUNTED for key in settings.keys):
        return None, None
    shape = shape_of(settings, model)
    # In Megatron the norms of queries and keys are of the model's kind, so they may have biases too.
    qk_biases = (shape.layers + shape.predictors) * 2 * shape.head_size if shape.layer_norm and shape.qk_norm else 0
    return shape.parameters + qk_biases, shape.flops_per_token(model.max_seq_len)


def _multi_token(settings: Settings) -> MultiToken | None:
    if not settings["mtp_num_layers"]:
        settings.ignore("it matters only with mtp_num_layers", "mtp_loss_scaling_factor")
        return None
    return MultiToken(depth=settings["mtp_num_layers"], loss_weight=settings["mtp_loss_scaling_factor"])


def _feed_forward_width(settings: Settings) -> int:
    hidden, multiple = settings["hidden_size"], settings["multiple_of"]
    if settings["ffn_hidden_size"] or not (settings["swiglu"] and multiple):
        settings.ignore("it needs swiglu, multiple_of and no ffn_hidden_size", "multiple_of", "hidden_dim_multiplier")
        width = settings["ffn_hidden_size"] or (8 * hidden // 3 // 64 * 64 if settings["swiglu"] else 4 * hidden)
        if not width:
            raise InputError(f"hidden_size {hidden} is too small to derive a feed-forward width; set ffn_hidden_size")
        return width
    return math.ceil(int(8 * hidden // 3 * (settings["hidden_dim_multiplier"] or 1)) / multiple) * multiple


def _kv_heads(settings: Settings) -> int | None:
    if settings["group_query_attention"]:
        return settings["num_query_groups"]
    if "num_query_groups" in settings:
        settings.ignore("group_query_attention is off", "num_query_groups")
        settings.warnings.append(
            f"num_query_groups is {settings['num_query_groups']}, but Megatron ignores it without "
            "group_query_attention; if you meant it, pass group_query_attention=true"
        )
    return None


def _has_bias(settings: Settings) -> bool:
    if settings["disable_bias_linear"]:
        return False
    if settings["num_experts"] or settings["multi_latent_attention"]:
        settings.refuse("disable_bias_linear", "experts and latent attention have no biases; pass true")
        return False
    return True


def _activation(settings: Settings) -> str:
    if settings["swiglu"] and settings["squared_relu"]:
        settings.errors.append("swiglu and squared_relu are both on; turn one off")
    if settings["swiglu"] or settings["squared_relu"] or settings["disable_bias_linear"]:
        settings.ignore("there is no GELU with a bias to fuse", "no_bias_gelu_fusion")
        return "swiglu" if settings["swiglu"] else "squared_relu" if settings["squared_relu"] else "gelu"
    return "gelu" if settings["no_bias_gelu_fusion"] else "gelu_tanh"  # Megatron's fused kernel approximates.


def _attention(settings: Settings) -> Fields:
    settings.ignore("multi_latent_attention is off", *_LATENT_KEYS, *_YARN_KEYS)
    if settings["rope_type"] not in (None, "rope"):
        settings.refuse("rope_type", "only latent attention takes another type than rope")
    if settings["qk_layernorm"] and settings["normalization"] == "LayerNorm":
        settings.refuse("qk_layernorm", "the norms of queries and keys are RMSNorms; pass normalization=RMSNorm")
    fields = {
        "num_kv_heads": _kv_heads(settings),
        "head_dim": settings["kv_channels"],
        "qkv_bias": settings["add_qkv_bias"] or not settings["disable_bias_linear"],
        "qk_norm": settings["qk_layernorm"],
    }
    if _positions(settings) == "learned_absolute":
        settings.ignore("there is no RoPE", "rotary_base", "rotary_percent", "use_rope_scaling", "rope_scaling_factor")
        return fields | {"learned_positions": settings["max_position_embeddings"] or settings["seq_length"]}
    if not settings["use_rope_scaling"]:
        settings.ignore("use_rope_scaling is off", "rope_scaling_factor")
    scaling = Llama3Scaling(factor=settings["rope_scaling_factor"]) if settings["use_rope_scaling"] else None
    rope = {"rope_theta": settings["rotary_base"], "rope_scaling": scaling, "rope_fraction": settings["rotary_percent"]}
    return fields | rope


def _latent_attention(settings: Settings) -> Fields:
    unused = "num_query_groups", "group_query_attention", "kv_channels", "add_qkv_bias", "use_rope_scaling"
    settings.ignore("latent attention does not read it", *unused, "rope_scaling_factor")
    needed = {"qk_layernorm": True, "normalization": "RMSNorm", "rotary_percent": 1}
    lacking = [f"{name}={value}" for name, value in needed.items() if settings[name] != value]
    if lacking := lacking + ([] if _positions(settings) == "rope" else ["position_embedding_type=rope"]):
        settings.refuse("multi_latent_attention", f"it is built only as DeepSeek has it; pass {' '.join(lacking)}")
    latent = Latent(
        query_rank=settings["q_lora_rank"] or 0,
        key_value_rank=settings["kv_lora_rank"],
        rope_size=settings["qk_pos_emb_head_dim"],
        value_size=settings["v_head_dim"],
    )
    rope = {"rope_theta": settings["rotary_base"], "rope_scaling": _yarn(settings)}
    return {"latent_attention": latent, "head_dim": settings["qk_head_dim"] + latent.rope_size} | rope


def _masks_documents(settings: Settings) -> bool:
    if settings["multi_latent_attention"] or _positions(settings) != "learned_absolute":
        settings.ignore("RoPE sees only distances between positions", "reset_position_ids")
    elif settings["reset_position_ids"] != settings["reset_attention_mask"]:
        settings.refuse(
            "reset_position_ids",
            "learned positions restart where attention does; give it the value of reset_attention_mask",
        )
    return settings["reset_attention_mask"]


def _yarn(settings: Settings) -> YarnScaling | None:
    require_choice("rope_type", settings["rope_type"] or "yarn", ["rope", "yarn"])
    factor, mscale, all_dim = (settings[name] for name in _YARN_KEYS)
    require_number("rotary_scaling_factor", factor, low=1)
    if factor == 1:
        settings.ignore("rotary_scaling_factor is 1", "mscale", "mscale_all_dim")
        return None
    if settings["rope_type"] == "rope":
        settings.refuse("rotary_scaling_factor", "it goes with rope_type=yarn")
    amplitude = (
        None if mscale and all_dim else (1 + 0.1 * mscale * math.log(factor)) / (1 + 0.1 * all_dim * math.log(factor))
    )
    return YarnScaling(
        factor=factor,
        original_max_seq_len=_YARN_CONTEXT,
        attention_factor=amplitude,
        mscale=mscale,
        mscale_all_dim=all_dim,
    )


def _positions(settings: Settings) -> str:
    kind = settings["position_embedding_type"]
    if settings["use_rotary_position_embeddings"]:
        if "position_embedding_type" in settings and kind != "rope":
            settings.ignore("use_rotary_position_embeddings overrules it", "position_embedding_type")
            settings.warnings.append(
                "use_rotary_position_embeddings is on, so position_embedding_type is taken as rope"
            )
        return "rope"
    if kind not in ("rope", "learned_absolute"):
        settings.refuse("position_embedding_type", f"{kind} is neither rope nor learned_absolute")
    if settings["no_position_embedding"] and kind != "rope":
        settings.errors.append("no_position_embedding goes only with RoPE; pass position_embedding_type=rope")
    return kind
