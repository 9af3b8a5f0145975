"""Megatron's arguments that Stepstone follows or refuses. Those that have no effect are in `idle_keys`.

Names and defaults are from NVIDIA/Megatron-LM at 8479eb35 and d98e8a64, and from FlagOpen/FlagScale at da4935ec.
"""

from typing import Any

# The arguments that Stepstone follows, each with its type and its default.
HONOURED: dict[str, tuple[type, Any]] = {
    # Shape.
    "num_layers": (int, None),
    "hidden_size": (int, None),
    "ffn_hidden_size": (int, None),
    "multiple_of": (int, None),
    "hidden_dim_multiplier": (float, None),
    "num_attention_heads": (int, None),
    "group_query_attention": (bool, False),
    "num_query_groups": (int, 1),
    "kv_channels": (int, None),
    "seq_length": (int, None),
    "max_position_embeddings": (int, None),
    "swiglu": (bool, False),
    "normalization": (str, "LayerNorm"),
    "norm_epsilon": (float, 1e-5),
    "disable_bias_linear": (bool, False),
    "add_qkv_bias": (bool, False),
    "qk_layernorm": (bool, False),
    "untie_embeddings_and_output_weights": (bool, False),
    "position_embedding_type": (str, "learned_absolute"),
    "use_rotary_position_embeddings": (bool, False),
    "no_position_embedding": (bool, False),
    "rotary_base": (float, 10000.0),
    "use_rope_scaling": (bool, False),
    "rope_scaling_factor": (float, 8.0),
    "init_method_std": (float, 0.02),
    "attention_dropout": (float, 0.1),
    "hidden_dropout": (float, 0.1),
    "rotary_percent": (float, 1.0),
    "squared_relu": (bool, False),
    "no_bias_gelu_fusion": (bool, False),
    "apply_layernorm_1p": (bool, False),
    # Latent attention.
    "multi_latent_attention": (bool, False),
    "q_lora_rank": (int, None),
    "kv_lora_rank": (int, 32),
    "qk_head_dim": (int, 128),
    "qk_pos_emb_head_dim": (int, 64),
    "v_head_dim": (int, 128),
    "rope_type": (str, None),
    "rotary_scaling_factor": (float, 1.0),
    "mscale": (float, 1.0),
    "mscale_all_dim": (float, 0.0),
    # Experts.
    "moe_layer_freq": (list, ["1"]),
    "moe_router_score_function": (str, "softmax"),
    "moe_router_pre_softmax": (bool, False),
    "moe_router_topk_scaling_factor": (float, None),
    "moe_router_enable_expert_bias": (bool, False),
    "moe_router_bias_update_rate": (float, 1e-3),
    "moe_router_num_groups": (int, None),
    "moe_router_group_topk": (int, None),
    "num_experts": (int, None),
    "moe_router_topk": (int, 2),
    "moe_ffn_hidden_size": (int, None),
    "moe_shared_expert_intermediate_size": (int, None),
    "moe_router_load_balancing_type": (str, "aux_loss"),
    "moe_aux_loss_coeff": (float, 0.0),
    "moe_z_loss_coeff": (float, 0.0),
    # Multi-token prediction, and FlagScale's LoRA.
    "mtp_num_layers": (int, None),
    "mtp_loss_scaling_factor": (float, 0.1),
    "peft_type": (str, None),
    "lora_target_modules": (list, ["linear_qkv", "linear_proj", "linear_fc1", "linear_fc2"]),
    "lora_dim": (int, 8),
    "lora_alpha": (int, 16),
    "lora_dropout": (float, 0.0),
    "lora_dropout_position": (str, "pre"),
    "lora_in_init_method": (str, "xavier"),
    "lora_out_init_method": (str, "zero"),
    # Length and optimizer.
    "seed": (int, 1234),
    "micro_batch_size": (int, None),
    "global_batch_size": (int, None),
    "rampup_batch_size": (list, None),
    "train_iters": (int, None),
    "train_samples": (int, None),
    "lr": (float, None),
    "min_lr": (float, 0.0),
    "lr_warmup_init": (float, 0.0),
    "lr_decay_style": (str, "linear"),
    "lr_decay_iters": (int, None),
    "lr_decay_samples": (int, None),
    "lr_warmup_fraction": (float, None),
    "lr_warmup_iters": (int, 0),
    "lr_warmup_samples": (int, 0),
    "lr_wsd_decay_style": (str, "exponential"),
    "lr_wsd_decay_iters": (int, None),
    "lr_wsd_decay_samples": (int, None),
    "weight_decay": (float, 0.01),
    "weight_decay_incr_style": (str, "constant"),
    "start_weight_decay": (float, None),
    "end_weight_decay": (float, None),
    "clip_grad": (float, 1.0),
    "adam_beta1": (float, 0.9),
    "adam_beta2": (float, 0.999),
    "adam_eps": (float, 1e-8),
    "bf16": (bool, False),
    "fp16": (bool, False),
    "loss_scale": (float, None),
    # Layout, checkpoints, logging and evaluation.
    "tensor_model_parallel_size": (int, 1),
    "expert_model_parallel_size": (int, 1),
    "make_vocab_size_divisible_by": (int, 128),
    "recompute_granularity": (str, None),
    "save_interval": (int, None),
    "save_retain_interval": (int, None),
    "log_interval": (int, 100),
    "eval_interval": (int, 1000),
    "eval_iters": (int, 100),
    "load": (str, None),
    "pretrained_checkpoint": (str, None),
    # Data.
    "data_path": (list, None),
    "train_data_path": (list, None),
    "valid_data_path": (list, None),
    "test_data_path": (list, None),
    "data_revision": (str, None),  # Stepstone's own key: the revision label of data under gs://.
    "drops_begin_token": (bool, False),  # Stepstone's own key too, as in `Mixture`.
    "split": (list, ["969", "30", "1"]),
    "reset_attention_mask": (bool, False),
    "reset_position_ids": (bool, False),
    "tokenizer_type": (str, None),
    "tokenizer_path": (str, None),
    "tokenizer_model": (str, None),
    "vocab_size": (int, None),
    "null_tokenizer_eod_id": (int, None),
}
# These are followed where they have a value. Unlike the others, they may be left as placeholders.
OPTIONAL: dict[str, tuple[type, Any]] = {
    "wandb_project": (str, None),
    "wandb_exp_name": (str, None),
    "wandb_entity": (str, None),
    "wandb_save_dir": (str, None),
    "wandb_mode": (str, "offline"),
    "tensorboard_dir": (str, None),
    "tensorboard_log_interval": (int, 1),
    "vocab_file": (str, None),
    "merge_file": (str, None),
    "special_tokens_file": (str, None),
}
HONOURED |= OPTIONAL


def _off(names: str) -> dict[str, Any]:
    return dict.fromkeys(names.split())


# The arguments below would change the model or the result. Each is refused unless it is off or has the value given.
# If one of these is refused, the parameters cannot be counted either.
SHAPING: dict[str, Any] = {
    **dict.fromkeys(["num_mtp_predictor", "vocab_extra_ids"], 0),
    **dict.fromkeys(["hybrid_attention_ratio", "hybrid_mlp_ratio"], 0),
    "softmax_type": "vanilla",
    **_off("""
        moe_shared_expert_gate use_shared_expert_gate attention_output_gate hybrid_override_pattern hybrid_layer_pattern
        is_hybrid_model spec quick_geglu qk_layernorm_hidden_dim encoder_num_layers decoder_num_layers yaml_cfg
        retro_add_retriever retro_project_dir heterogeneous_layers_config_path heterogeneous_layers_config_encoded_json
        vision_pretraining experimental_attention_variant linear_attention_freq enable_mhc_connections
        moe_latent_size padded_vocab_size mtp_use_repeated_layer mtp_hybrid_override_pattern
    """),
}
UNSUPPORTED: dict[str, Any] = {
    "optimizer": "adam",
    "moe_token_drop_policy": "probs",
    **dict.fromkeys(["main_grads_dtype", "main_params_dtype", "exp_avg_dtype", "exp_avg_sq_dtype"], "fp32"),
    **dict.fromkeys(["glu_linear_offset", "error_injection_rate"], 0),
    **SHAPING,
    **_off("""
        openai_gelu apply_residual_connection_post_layernorm window_size qk_l2_norm qk_clip use_mup no_rope_freq
        rotary_seq_len_interpolation_factor mrope_section init_method_xavier_uniform embedding_init_method_std
        no_initialization activation_func_clamp_value moe_expert_capacity_factor moe_expert_rank_capacity_factor
        moe_pad_expert_input_to_capacity moe_input_jitter_eps moe_use_upcycling moe_router_force_load_balancing
        moe_router_force_biased moe_apply_probs_on_input decoupled_lr decoupled_min_lr exit_interval fp8_format
        fp4_format fp16_lm_cross_entropy fp32_residual_connection use_precision_aware_optimizer eod_mask_loss mock_data
        skip_train sft data_args_path per_split_data_args_path data_parallel_random_init use_checkpoint_args ckpt_step
        override_ckpt_iteration perform_rl_step iterations_to_skip result_rejected_tracker_filename skip_samples_range
        skip_iters_range auto_skip_spiky_loss finetune_dataset_type apply_sft_dataset_separated_loss_mask_if_existed
        apply_wd_to_qk_layernorm no_weight_decay_cond_type freeze_all_layers phase_transition_iterations fim_data
        dataloader_inter_document_masking logits_load_dir logits_save_dir encoder_seq_length decoder_seq_length
        batch_size warmup model_parallel_size checkpoint_activations step_batch_size_schedule
    """),
}
