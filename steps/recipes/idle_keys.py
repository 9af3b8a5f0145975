"""Megatron's arguments that have no effect on the result, by reason. A `*` stands for a whole family of them."""

from collections import Counter
from difflib import get_close_matches
from fnmatch import fnmatchcase

from steps.recipes.known_keys import HONOURED, UNSUPPORTED

_BY_REASON = {
    "pipeline stages become FSDP": """
        pipeline_model_parallel_size num_layers_per_virtual_pipeline_stage num_virtual_stages_per_pipeline_rank
        decoder_first_pipeline_num_layers decoder_last_pipeline_num_layers pipeline_model_parallel_layout
        standalone_embedding_stage account_for_embedding_in_pipeline_split account_for_loss_in_pipeline_split
        no_overlap_p2p_communication overlap_p2p_comm no_scatter_gather_tensors_in_pipeline
        defer_embedding_wgrad_compute use_dualpipev microbatch_group_size_per_virtual_pipeline_stage
        overlap_p2p_communication_warmup_flush wgrad_deferral_limit use_ring_exchange_p2p
        pipeline_model_parallel_comm_backend no_clone_scatter_output_in_embedding mtp_standalone
    """,
    "it sets how work is laid over devices": """
        distributed_backend distributed_timeout_minutes use_distributed_optimizer sequence_parallel
        context_parallel_size cp_comm_type expert_tensor_parallel_size overlap_grad_reduce overlap_param_gather
        tp_comm_overlap ddp_bucket_size overlap_param_gather_with_optimizer_step
        no_async_tensor_model_parallel_allreduce use_torch_fsdp2 use_custom_fsdp use_megatron_fsdp
        data_parallel_sharding_strategy use_tp_pp_dp_mapping ddp_average_in_collective no_shared_fs enable_hetero
        hetero_use_cpu_communication hetero_pipeline_layer_split hetero_process_meshes hetero_device_types
        hetero_current_device_type use_partial_reduce_for_shared_embedding moe_token_dispatcher_type moe_enable_deepep
        moe_shared_expert_overlap optimizer_cpu_offload recompute_method recompute_num_layers recompute_activations
        recompute_modules moe_layer_recompute distribute_saved_activations recompute_*_per_stage_micro_batch
        expert_tensor_parallel_size_per_process_mesh moe_fb_overlap auto_tune tp_comm_* disable_tp_comm_* ddp_* *fsdp*
        nccl_* gtp_* cpu_offloading* *offload* no_pin_cpu_* overlap_cpu_optimizer_d2h_h2d
        overlap_moe_expert_parallel_comm overlap_dispatch_backward_with_experts_wgrad
        ep_overlap_early_attn_memory_release delay_wgrad_compute no_align_grad_reduce no_align_param_gather local_rank
        lazy_mpu_init use_nccl_ub disable_symmetric_registration use_sharp sharp_enabled_group
        init_model_with_meta_device no_gradient_reduce_div_fusion suggested_communication_unit_size
        enable_full_sharding_in_hsdp num_distributed_optimizer_instances hierarchical_context_parallel_sizes
        disable_gloo_process_groups high_priority_* train_sync_interval moe_extended_tp moe_deepep_num_sms
        moe_hybridep_* moe_flex_dispatcher_* moe_paged_stash* moe_ncclep_zero_copy create_all_gather_group
        outer_dp_sharding_strategy fake_process_group no_use_layer_wise_param_layout
        distributed_timeout_seconds_after_init decrease_batch_size_if_needed symmetric_ar_type max_seqlen_per_dp_cp_rank
    """,
    "it picks an implementation of the same mathematics": """
        transformer_impl use_mcore_models use_legacy_models use_flash_attn attention_backend no_masked_softmax_fusion
        no_bias_swiglu_fusion no_bias_dropout_fusion no_rope_fusion no_gradient_accumulation_fusion
        no_persist_layer_norm cross_entropy_loss_fusion cross_entropy_fusion_impl moe_grouped_gemm moe_permute_fusion
        moe_router_fusion rotary_interleaved use_cpu_initialization manual_gc manual_gc_interval deterministic_mode
        empty_unused_memory_level calculate_per_token_loss apply_query_key_layer_scaling enable_cuda_graph
        no_check_for_nan_in_loss_and_grad no_create_attention_mask_in_dataloader *cuda_graph* te_rng_tracker
        use_te_activation_func use_fused_weighted_squared_relu no_manual_gc_eval moe_use_legacy_grouped_gemm
        disable_bf16_reduced_precision_matmul onnx_safe enable_experimental mla_down_proj_fusion flash_attention_version
        fused_residual_rmsnorm use_transformer_engine_op_fuser use_grouped_gemm_* moe_use_grouped_tensor
        moe_permute_fusion_into_hybridep disable_jit_fuser batch_invariant_* mlp_chunks_for_* output_logit_dtype
    """,
    "softmax, routers and sums of gradients are always float32": """
        attention_softmax_in_fp32 accumulate_allreduce_grads_in_fp32 grad_reduce_in_bf16 moe_router_dtype
    """,
    "it only decides which overflowing float16 steps are skipped": """
        initial_loss_scale min_loss_scale loss_scale_window hysteresis
    """,
    "metrics go to metrics.jsonl": """
        tensorboard_queue_size log_throughput log_params_norm log_progress log_num_zeros_in_grad
        log_timers_to_tensorboard log_validation_ppl_to_tensorboard log_memory_to_tensorboard
        log_world_size_to_tensorboard log_batch_size_to_tensorboard timing_log_level logging_level moe_per_layer_logging
        wandb_log_model wandb_log_model_interval profile profile_step_start profile_step_end profile_ranks
        use_pytorch_profiler log_* no_log_* timing_log_option no_barrier_with_level_1_timing *one_logger* app_tag_run_*
        config_logger_dir *straggler* run_workload_inspector_server record_memory_history memory_snapshot_path
        pytorch_profiler_* use_nsys_profiler record_shapes nvtx_ranges flight_recorder_* moe_routing_trace_*
        dump_param_to_param_group_map check_for_spiky_loss check_for_large_grads
        check_weight_hash_across_dp_replicas_interval test_mode gpu_sniff_test_interval
    """,
    "checkpoints go to the step's folder, and a run resumes from there": """
        save ckpt_format auto_detect_ckpt_format use_dist_ckpt async_save ckpt_fully_parallel_load no_save_optim
        no_save_rng no_load_optim no_load_rng finetune override_opt_param_scheduler use_checkpoint_opt_param_scheduler
        dist_ckpt_strictness exit_signal_handler exit_duration_in_mins rampup_save_interval persistent_save_interval
        non_persistent_* load_main_params_from_ckpt use_mp_args_from_checkpoint_args
        no_use_tokenizer_model_from_checkpoint_args exit_on_missing_checkpoint use_persistent_ckpt_worker dist_ckpt_*
        async_ckpt_* ckpt_convert_* *ckpt_fully_parallel_* ckpt_assume_constant_structure
        ckpt_drop_redundant_extra_state distrib_optim_fully_reshardable_mem_efficient load_model_opt_format replication
        replication_jump replication_factor save_when_num_microbatches_change exit_signal* inprocess_* enable_ft_package
        calc_ft_timeouts ft_num_warmup_iters adlr_autoresume* rerun_mode verify_integrity
    """,
    "tokens are read by range, with no index to build": """
        num_workers no_mmap_bin_files data_cache_path dataloader_type num_dataset_builder_threads legacy_tokenizer
        trust_remote_code object_storage_cache_path mid_level_dataset_surplus disable_msc enable_msc
        per_dataset_sequences_path dataloader_fast_cache_load dataloader_defer_npy_index_mmap no_data_sharding
    """,
    "the data is already tokenized": """
        tiktoken_* tokenizer_metadata tokenizer_hf_* tokenizer_sentencepiece_* null_tokenizer_pad_id
        allow_ambiguous_pad_tokens chat_template
    """,
    "validation takes eval_iters batches from each pair of the data": """
        full_validation multiple_validation_sets validation_set_names extra_eval_interval extra_valid_data_path
        start_eval_at_iter
    """,
    "set WANDB_API_KEY instead, which keeps it out of files": "wandb_api_key",
    "FlagScale's training code does not read it": "norm_init_weight",
    "it is for inference": """
        inference_* max_tokens_to_oom flash_decode initialize_socket_comms cache_mla_latents use_legacy_static_engine
        enable_chunked_prefill num_speculative_tokens use_same_sampling_seed_across_dp_ranks
    """,
    "it is for BERT, T5, Retro, retrievers, Mamba or vision models": """
        bert_* output_bert_embeddings retro_* retriever_* ict_* biencoder_* indexer_* dino_* vision_* mamba_*
        disable_mamba_mem_eff_path relative_attention_* sample_rate mask_prob short_seq_prob titles_data_path
        query_in_block_prob use_one_sent_docs evidence_data_path block_data_path embedding_path num_classes img_h img_w
        num_channels patch_dim classes_fraction data_per_class_fraction head_lr_mult swin_backbone_type mask_type
        mask_factor iter_per_epoch
    """,
}
# Each of these does something only with a setting that Stepstone refuses.
_BY_SWITCH = {
    "fp8_format or fp4_format": """
        fp8_* fp4_* no_fp8_wgrad first_last_layers_bf16 num_layers_at_*_in_bf16 reuse_grad_buf_for_mxfp8_param_ag
        keep_fp8_transpose_cache moe_router_padding_for_* te_precision_config_file
    """,
    "another optimizer than adam": "sgd_momentum muon_* lion_*",
    "perform_rl_step": "rl_* grpo_* langrl_* refit_method",
    "fim_data": "fim_*",
    "use_mup": "mup_*",
    "sft": "sft_tokenizer_prompt_format",
    "window_size": "window_attn_skip_freq",
    "moe_use_upcycling": "moe_upcycling_granularity",
    "auto_skip_spiky_loss": "spiky_loss_threshold",
    "error_injection_rate": "error_injection_type",
    "logits_save_dir or logits_load_dir": "logits_*",
    "experimental_attention_variant": "dsa_* linear_* gdp_*",
    "enable_mhc_connections": "mhc_*",
    "position_embedding_type yarn": "yarn_* no_yarn_*",
    "a StableLM 2 lr_decay_style": "lr_decay_stablelm2_*",
}
_REASONS = {name: reason for reason, names in _BY_REASON.items() for name in names.split()}
_REASONS |= {name: f"it matters only with {switch}" for switch, names in _BY_SWITCH.items() for name in names.split()}
IDLE_NAMES = [name for name in _REASONS if "*" not in name]


def why_idle(name: str) -> str | None:
    if name in HONOURED or name in UNSUPPORTED:
        return None
    if name in _REASONS:
        return _REASONS[name]
    if _is_misspelt(name):  # A `*` must not hide a typo.
        return None
    return next((why for pattern, why in _REASONS.items() if fnmatchcase(name, pattern)), None)


def _is_misspelt(name: str) -> bool:
    """Tell whether a name is about one slip from a key that matters: a letter is wrong, or two have changed places."""
    letters = Counter(name)
    return bool(get_close_matches(name, [*HONOURED, *UNSUPPORTED], cutoff=0.94)) or any(
        max((letters - Counter(key)).total(), (Counter(key) - letters).total()) <= 1
        for key in get_close_matches(name, [*HONOURED, *UNSUPPORTED], cutoff=0.85)
    )
