"""One record for each family of Hugging Face models. Import, export and the planner all read these.

The keys, their defaults and the names of tensors are those of the transformers library.
"""

from steps.formats.huggingface import family_keys
from steps.formats.huggingface.family import LLAMA_DEFAULTS, LLAMA_KEYS, LLAMA_TENSORS, PARTS, UNGATED, Family, in_layer

_QWEN_DEFAULTS = LLAMA_DEFAULTS | {
    "max_position_embeddings": 32768,
    "num_key_value_heads": 32,
    "sliding_window": 4096,
    "max_window_layers": 28,
}
_QWEN_MOE_DEFAULTS = _QWEN_DEFAULTS | {"decoder_sparse_step": 1, "norm_topk_prob": False}
_MISTRAL_DEFAULTS = LLAMA_DEFAULTS | {
    "max_position_embeddings": 131072,
    "num_key_value_heads": 8,
    "sliding_window": 4096,
}
_MIXTURE_KEYS = LLAMA_KEYS | {"num_local_experts": "num_experts", "num_experts_per_tok": "num_experts_per_token"}
_MIXTURE_DEFAULTS = {"num_local_experts": 8, "num_experts_per_tok": 2}
_LATENT_DEFAULTS = LLAMA_DEFAULTS | {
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
_OLMO_TENSORS = LLAMA_TENSORS | in_layer(
    {
        "attention_norm.gain": "post_attention_layernorm.weight",
        "feed_forward_norm.gain": "post_feedforward_layernorm.weight",
    }
)
_GEMMA_TENSORS = LLAMA_TENSORS | in_layer(
    {
        "attention_out_norm.gain": "post_attention_layernorm.weight",
        "feed_forward_norm.gain": "pre_feedforward_layernorm.weight",
        "feed_forward_out_norm.gain": "post_feedforward_layernorm.weight",
    }
)
_SIGMOID_ROUTER_TENSORS = {
    "feed_forward.balance_bias": "mlp.gate.e_score_correction_bias",
    **{f"feed_forward.shared.{part}": f"mlp.shared_experts.{part}_proj.weight" for part in PARTS},
}
_PREDICTOR_TENSORS = {
    f"predictors.{ours}": f"model.layers.{{layer}}.{theirs}.weight"
    for ours, theirs in {
        "embedding_norm.gain": "enorm",
        "hidden_norm.gain": "hnorm",
        "join": "eh_proj",
        "final_norm.gain": "shared_head.norm",
    }.items()
}
_OLMO_NORMS = {"qk_norm": True, "qk_norm_across_heads": True}

# A model is exported as the first of these that can represent it.
FAMILIES = {
    "llama": Family(class_name="LlamaForCausalLM", only=_NO_BIAS | {"mlp_bias": False}, lacks=family_keys.uneven_heads),
    "qwen2": Family(
        class_name="Qwen2ForCausalLM",
        defaults=_QWEN_DEFAULTS,
        fixed={"qkv_bias": True},
        further_keys=_QWEN_KEYS,
        read=family_keys.read_qwen,
        write=family_keys.write_qwen,
    ),
    "mistral": Family(
        class_name="MistralForCausalLM",
        keys=LLAMA_KEYS | {"sliding_window": "sliding_window"},
        defaults=_MISTRAL_DEFAULTS,
        further_keys=_LAYER_TYPES,
        read=family_keys.read_mistral,
    ),
    "ministral": Family(
        class_name="MinistralForCausalLM",
        defaults=_MISTRAL_DEFAULTS,
        further_keys=_LAYER_TYPES,
        read=family_keys.read_mistral,
        write=family_keys.write_windows,
    ),
    "qwen3": Family(
        class_name="Qwen3ForCausalLM",
        defaults=_QWEN_DEFAULTS | {"head_dim": 128},
        fixed={"qk_norm": True},
        only=_NO_BIAS,
        further_keys=_QWEN_KEYS,
        read=family_keys.read_qwen,
        write=family_keys.write_qwen,
    ),
    "mixtral": Family(
        class_name="MixtralForCausalLM",
        keys=_MIXTURE_KEYS | {"sliding_window": "sliding_window"},
        defaults=_MISTRAL_DEFAULTS
        | _MIXTURE_DEFAULTS
        | {"rms_norm_eps": 1e-5, "rope_theta": 1e6, "sliding_window": None},
        training_defaults=_ROUTER_TRAINING | {"router_jitter_noise": 0.0},
        write=lambda config: {"intermediate_size": config.expert_size},
        lacks=family_keys.no_experts,
        tensors=LLAMA_TENSORS
        | in_layer(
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
        read=family_keys.read_qwen_moe,
        write=family_keys.write_qwen_moe,
    ),
    "granitemoeshared": Family(
        class_name="GraniteMoeSharedForCausalLM",
        keys=_MIXTURE_KEYS
        | {
            "shared_intermediate_size": "shared_expert_intermediate_dim",
            "embedding_multiplier": "embedding_scale",
            "attention_multiplier": "attention_scale",
        },
        defaults=LLAMA_DEFAULTS
        | _MIXTURE_DEFAULTS
        | {"shared_intermediate_size": 0, "embedding_multiplier": 1.0, "attention_multiplier": 1.0},
        only=_NO_BIAS | {"residual_multiplier": 1.0, "logits_scaling": 1.0, "position_embedding_type": "rope"},
        training_defaults=_ROUTER_TRAINING,
        write=lambda config: {
            "intermediate_size": config.expert_size,
            "attention_multiplier": config.attention_scale or config.head_size**-0.5,
        },
        lacks=family_keys.no_experts,
        tensors=LLAMA_TENSORS
        | in_layer(
            {
                "feed_forward.router": "block_sparse_moe.router.layer.weight",
                **{
                    f"feed_forward.{ours}.{part}": f"{theirs}.{'output' if part == 'down' else 'input'}_linear.weight"
                    for ours, theirs in (("experts", "block_sparse_moe"), ("shared", "shared_mlp"))
                    for part in PARTS
                },
            }
        ),
    ),
    "olmo2": Family(
        class_name="Olmo2ForCausalLM",
        defaults=LLAMA_DEFAULTS | {"rms_norm_eps": 1e-5},
        fixed=_OLMO_NORMS | {"norm_placement": "branch"},
        only=_NO_BIAS,
        tensors=_OLMO_TENSORS,
    ),
    "gemma3_text": Family(
        class_name="Gemma3ForCausalLM",
        defaults=LLAMA_DEFAULTS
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
        read=family_keys.read_gemma,
        write=family_keys.write_gemma,
        lacks=family_keys.uneven_heads,
        tensors=_GEMMA_TENSORS,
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
        read=family_keys.read_deepseek_v3,
        write=family_keys.write_deepseek,
        lacks=family_keys.groups_of_one,
        tensors=LLAMA_TENSORS
        | _PREDICTOR_TENSORS
        | in_layer(
            {
                "attention.query_down": "self_attn.q_a_proj.weight",
                "attention.query_gain": "self_attn.q_a_layernorm.weight",
                "attention.query_up": "self_attn.q_b_proj.weight",
                "attention.key_value_down": "self_attn.kv_a_proj_with_mqa.weight",
                "attention.key_value_gain": "self_attn.kv_a_layernorm.weight",
                "attention.key_value_up": "self_attn.kv_b_proj.weight",
                **_SIGMOID_ROUTER_TENSORS,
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
        activations=UNGATED,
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
        | in_layer(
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
    "olmo3": Family(
        class_name="Olmo3ForCausalLM",
        defaults=LLAMA_DEFAULTS | {"rms_norm_eps": 1e-5, "rope_theta": family_keys.OLMO3_THETA, "sliding_window": 4096},
        fixed=_OLMO_NORMS | {"norm_placement": "branch"},
        only=_NO_BIAS,
        further_keys=_LAYER_TYPES,
        read=family_keys.read_olmo3,
        write=family_keys.write_olmo3,
        tensors=_OLMO_TENSORS,
    ),
    "olmoe": Family(
        class_name="OlmoeForCausalLM",
        keys=LLAMA_KEYS | {"num_experts_per_tok": "num_experts_per_token"},
        defaults=LLAMA_DEFAULTS
        | {"max_position_embeddings": 4096, "rms_norm_eps": 1e-5}
        | {"num_experts": 64, "num_experts_per_tok": 8, "norm_topk_prob": False},
        fixed=_OLMO_NORMS,
        only=_NO_BIAS | {"clip_qkv": None},
        further_keys=("num_local_experts",),
        training_defaults=_ROUTER_TRAINING | {"router_aux_loss_coef": 0.01},
        read=family_keys.read_olmoe,
        write=family_keys.write_olmoe,
        lacks=lambda config: family_keys.no_experts(config) + family_keys.own_head_size(config),
    ),
    "smollm3": Family(
        class_name="SmolLM3ForCausalLM",
        defaults=LLAMA_DEFAULTS
        | {"num_key_value_heads": 4, "max_position_embeddings": 32768, "tie_word_embeddings": True, "rope_theta": 2e6}
        | {"use_sliding_window": False, "sliding_window": None, "no_rope_layer_interval": 4},
        only=_NO_BIAS | {"mlp_bias": False},
        further_keys=(
            *_LAYER_TYPES,
            "no_rope_layers",
            "max_window_layers",
        ),  # transformers takes no notice of the last.
        read=family_keys.read_smollm3,
        write=family_keys.write_smollm3,
    ),
    "gemma2": Family(
        class_name="Gemma2ForCausalLM",
        keys=LLAMA_KEYS | {"final_logit_softcapping": "logit_cap", "attn_logit_softcapping": "attention_cap"},
        defaults=LLAMA_DEFAULTS
        | {
            "num_key_value_heads": 4,
            "head_dim": 256,
            "max_position_embeddings": 8192,
            "tie_word_embeddings": True,
            "hidden_activation": "gelu_pytorch_tanh",
            "query_pre_attn_scalar": 256,
            "sliding_window": 4096,
            "final_logit_softcapping": 30.0,
            "attn_logit_softcapping": 50.0,
        },
        fixed={"norm_placement": "sandwich", "zero_centered_gains": True},
        only=_NO_BIAS | {"use_bidirectional_attention": False},
        further_keys=(*_LAYER_TYPES, "sliding_window_size"),  # The last repeats sliding_window.
        activation_key="hidden_activation",
        read=family_keys.read_gemma2,
        write=family_keys.write_gemma2,
        lacks=family_keys.uneven_heads,
        tensors=_GEMMA_TENSORS,
    ),
    "gpt_neox": Family(
        class_name="GPTNeoXForCausalLM",
        keys={
            **{
                theirs: ours
                for theirs, ours in LLAMA_KEYS.items()
                if ours not in ("num_kv_heads", "head_dim", "norm_eps")
            },
            "layer_norm_eps": "norm_eps",
            "use_parallel_residual": "parallel_residual",
            "hidden_dropout": "dropout",
        },
        defaults={
            "max_position_embeddings": 2048,
            "layer_norm_eps": 1e-5,
            "tie_word_embeddings": False,
            "use_parallel_residual": True,
            "hidden_dropout": 0.0,
            "hidden_act": "gelu",
            "rope_theta": 1e4,
            "rotary_emb_base": 1e4,
            "partial_rotary_factor": 0.25,
            "rotary_pct": 0.25,
        },
        fixed={"norm": "layer", "bias": True, "qkv_bias": True, "output_bias": False},
        only={"attention_bias": True},
        activations=UNGATED,
        read=family_keys.read_neox,
        write=family_keys.write_neox,
        lacks=family_keys.uneven_heads,
        tensors={
            "embedding": "gpt_neox.embed_in.weight",
            "final_norm.gain": "gpt_neox.final_layer_norm.weight",
            "final_norm.bias": "gpt_neox.final_layer_norm.bias",
            "output": "embed_out.weight",
        }
        | in_layer(
            {
                "attention_norm.gain": "input_layernorm.weight",
                "attention_norm.bias": "input_layernorm.bias",
                "feed_forward_norm.gain": "post_attention_layernorm.weight",
                "feed_forward_norm.bias": "post_attention_layernorm.bias",
                **{f"attention.{ours}": "attention.query_key_value.weight" for ours in ("query", "key", "value")},
                **{f"attention.{ours}_bias": "attention.query_key_value.bias" for ours in ("query", "key", "value")},
                "attention.out": "attention.dense.weight",
                "attention.out_bias": "attention.dense.bias",
                "feed_forward.up": "mlp.dense_h_to_4h.weight",
                "feed_forward.up_bias": "mlp.dense_h_to_4h.bias",
                "feed_forward.down": "mlp.dense_4h_to_h.weight",
                "feed_forward.down_bias": "mlp.dense_4h_to_h.bias",
            },
            prefix="gpt_neox.layers.{layer}.",
        ),
        interleaved={"query_key_value": lambda config: config.num_heads},
    ),
    "glm4_moe": Family(
        class_name="Glm4MoeForCausalLM",
        keys=LLAMA_KEYS | {"attention_bias": "qkv_bias", "use_qk_norm": "qk_norm"},
        defaults=LLAMA_DEFAULTS
        | {
            "num_key_value_heads": 8,
            "max_position_embeddings": 131072,
            "rms_norm_eps": 1e-5,
            "partial_rotary_factor": 0.5,
            "attention_bias": False,
            "use_qk_norm": False,
            "n_routed_experts": 128,
            "n_shared_experts": 1,
            "num_experts_per_tok": 8,
            "moe_intermediate_size": 1408,
            "first_k_dense_replace": 1,
            "norm_topk_prob": True,
            "routed_scaling_factor": 1.0,
            "n_group": 1,
            "topk_group": 1,
        },
        only={"scoring_func": "sigmoid", "topk_method": "noaux_tc"},
        further_keys=("num_local_experts",),
        read=family_keys.read_glm,
        write=family_keys.write_sigmoid_router,
        lacks=family_keys.groups_of_one,
        tensors=LLAMA_TENSORS | _PREDICTOR_TENSORS | in_layer(_SIGMOID_ROUTER_TENSORS),
    ),
    "qwen3_next": Family(
        class_name="Qwen3NextForCausalLM",
        defaults=LLAMA_DEFAULTS
        | {
            "num_key_value_heads": 2,
            "head_dim": 256,
            "max_position_embeddings": 32768,
            "partial_rotary_factor": 0.25,
            "full_attention_interval": 4,
            "linear_num_key_heads": 16,
            "linear_num_value_heads": 32,
            "linear_key_head_dim": 128,
            "linear_value_head_dim": 128,
            "linear_conv_kernel_dim": 4,
            "num_experts": 512,
            "num_experts_per_tok": 10,
            "moe_intermediate_size": 512,
            "shared_expert_intermediate_size": 512,
            "decoder_sparse_step": 1,
            "norm_topk_prob": True,
        },
        fixed={"qk_norm": True, "zero_centered_gains": True, "attention_gate": True},
        only=_NO_BIAS,
        further_keys=(*_LAYER_TYPES, "mlp_only_layers", "num_local_experts"),
        training_defaults=_ROUTER_TRAINING,
        activations={"silu": "swiglu", "swish": "swiglu"},  # Its convolutions use the same, and ours have only this.
        read=family_keys.read_qwen_next,
        write=family_keys.write_qwen_next,
        tensors=LLAMA_TENSORS
        | in_layer(
            {
                "attention.output_gate": "self_attn.q_proj.weight",
                "feed_forward.shared_gate": "mlp.shared_expert_gate.weight",
                **{f"feed_forward.shared.{part}": f"mlp.shared_expert.{part}_proj.weight" for part in PARTS},
            }
        ),
        delta_tensors=in_layer(
            {
                **{
                    f"attention.{ours}": "linear_attn.in_proj_qkvz.weight" for ours in ("query", "key", "value", "gate")
                },
                **{f"attention.{ours}": "linear_attn.in_proj_ba.weight" for ours in ("strength", "decay")},
                **{f"attention.{ours}_conv": "linear_attn.conv1d.weight" for ours in ("query", "key", "value")},
                "attention.decay_bias": "linear_attn.dt_bias",
                "attention.log_rate": "linear_attn.A_log",
                "attention.gain": "linear_attn.norm.weight",
                "attention.out": "linear_attn.out_proj.weight",
            }
        ),
        interleaved={
            "q_proj": lambda config: config.num_heads,
            "in_proj": lambda config: config.delta_net.key_heads if config.delta_net else 1,
        },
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
        read=family_keys.read_deepseek_v2,
    ),
    "qwen2_moe": Family(  # Its shared expert also has a gate of one output, which is not counted.
        class_name=None,
        keys=LLAMA_KEYS | {"shared_expert_intermediate_size": "shared_expert_intermediate_dim"},
        defaults=_QWEN_MOE_DEFAULTS | {"num_key_value_heads": 16, "num_experts": 60, "num_experts_per_tok": 4},
        fixed={"qkv_bias": True},
        further_keys=(*_QWEN_MOE_KEYS, "qkv_bias"),
        training_defaults=_ROUTER_TRAINING,
        read=family_keys.read_qwen_moe,
    ),
}
