"""Account for every key of a Hugging Face config: it is used, it is known to be harmless, or it is refused."""

import re
from collections.abc import Collection, Iterable, Iterator
from difflib import get_close_matches
from typing import Any

from infra import InputError
from steps.formats.huggingface.family import Family, Keys

_HARMLESS_BY_REASON = {
    "it says where the file came from": """
        model_type architectures transformers_version _name_or_path name_or_path _commit_hash _from_model_config
        auto_map is_llama_config unsloth_fixed unsloth_version transformers.js_config model_name
    """,
    "it picks a kernel, a layout, a stored type or the outputs of a call": """
        dtype torch_dtype use_cache cache_implementation attn_implementation _attn_implementation
        _attn_implementation_autoset _flash_attn_2_enabled pretraining_tp ep_size gradient_checkpointing
        chunk_size_feed_forward reorder_and_upcast_attn return_dict output_attentions output_hidden_states output_past
        output_router_logits output_scores return_dict_in_generate torchscript use_bfloat16 tf_legacy_loss
    """,
    "it is for a head that a language model lacks": """
        id2label label2id num_labels _num_labels problem_type finetuning_task task_specific_params summary_type
        summary_use_proj summary_activation summary_proj_to_labels summary_first_dropout is_decoder
        classifier_dropout
        tie_encoder_decoder cross_attention_hidden_size num_nextn_predict_layers num_mtp_layers predict_special_tokens
    """,
    "it is for the tokenizer or for generating": """
        bos_token_id eos_token_id pad_token_id sep_token_id unk_token_id decoder_start_token_id tokenizer_class prefix
        max_length min_length do_sample early_stopping num_beams num_beam_groups diversity_penalty temperature top_k
        top_p typical_p repetition_penalty length_penalty no_repeat_ngram_size encoder_no_repeat_ngram_size
        bad_words_ids num_return_sequences forced_bos_token_id forced_eos_token_id remove_invalid_values
        exponential_decay_length_penalty suppress_tokens begin_suppress_tokens
    """,
    "it repeats what other keys say": "n_ctx max_sequence_length qk_head_dim _sliding_window_pattern",
    "it is for random weights, which the model's own replace": "initializer_range",
}
_HARMLESS = {key for keys in _HARMLESS_BY_REASON.values() for key in keys.split()}
# Published configs have these keys although their family lacks the feature. They are harmless at these values.
_SWITCHED_OFF: Keys = {
    **dict.fromkeys(["attention_bias", "mlp_bias", "rope_interleaved", "use_mrope", "use_sliding_window"], False),
    **dict.fromkeys(["add_cross_attention", "is_encoder_decoder"], False),
    **dict.fromkeys(["hidden_dropout", "router_jitter_noise", "n_special"], 0),
    **dict.fromkeys(["attention_probs_dropout_prob", "hidden_dropout_prob"], 0),
    "pruned_heads": {},
}
_ROPE_SETTINGS = ("rope_scaling", "rope_parameters")
_ROPE_KEYS = (*_ROPE_SETTINGS, "rope_theta", "partial_rotary_factor", "original_max_position_embeddings")
_INSIDE_ROPE = """
    type rope_type rope_theta factor original_max_position_embeddings partial_rotary_factor low_freq_factor
    high_freq_factor beta_fast beta_slow attention_factor mscale mscale_all_dim truncate finetuned short_factor
    long_factor
"""
_SYNONYMS = {
    "num_local_experts": "num_experts",
    "type": "rope_type",
    "rotary_emb_base": "rope_theta",
    "rotary_pct": "partial_rotary_factor",
    "sliding_window_size": "sliding_window",
    "sliding_attention.rope_theta": "rope_local_base_freq",
}
_ACTIVATIONS = ("hidden_act", "hidden_activation", "activation_function")
_TEXTS = (*_ACTIVATIONS, "type", "rope_type", "scoring_func", "topk_method", "position_embedding_type")
_SWITCHES = """
    tie_word_embeddings use_sliding_window norm_topk_prob rope_interleave truncate use_parallel_residual use_qk_norm
"""


def check_keys(family: Family, given: Keys, ignored: Collection[str] = ()) -> None:
    """Refuse a key that the family does not have, keys that disagree, and a number or a switch in quotes."""
    used = {*family.keys, *family.defaults, *family.only, *family.further_keys, *family.training_defaults}
    used |= {"quantization_config", *(_ROPE_KEYS if "rope_theta" in family.defaults else ())}
    for key, value in given.items():
        if key in used:
            _check_type(key, value)
        elif not (key in _HARMLESS or key in ignored or value in (None, _SWITCHED_OFF.get(key))):
            raise _unknown(key, value, used)
    for name in _ROPE_SETTINGS:
        _check_rope(name, given.get(name), ignored)
    _check_agreement({key: value for key, value in given.items() if key in used})
    if family.class_name and "auto_map" not in ignored:
        _check_class(family.class_name, given.get("auto_map") or {})


def _check_class(usual: str, auto_map: Keys) -> None:
    """A model that was published before transformers had its family names its own copy of the usual class."""
    if (own := auto_map.get("AutoModelForCausalLM") or usual).rpartition(".")[2] != usual:
        raise InputError(
            f"Stepstone runs no code of a model's own, and auto_map names {own} in place of {usual}; if they compute "
            "the same, remove that key from a copy of the file, or give huggingface_config ignore=['auto_map']"
        )


def _check_agreement(given: Keys) -> None:
    """Refuse two keys that give one setting different values, since transformers would drop one of them."""
    stated: dict[str, tuple[str, Any]] = {}
    for path, value in _flattened(given):
        setting = re.sub(r"^rope_(scaling|parameters)\.(full_attention\.)?", "", path)
        first, earlier = stated.setdefault(_SYNONYMS.get(setting, setting), (path, value))
        if earlier != value:
            raise InputError(
                f"{first} is {earlier!r:.40}, but {path} is {value!r:.40}, and they are one setting; "
                "remove one from a copy of the file"
            )
    older, newer = (given.get(name) or {} for name in _ROPE_SETTINGS)
    if older and newer.get("rope_theta") and not (older.get("rope_theta") or given.get("rope_theta")):
        raise InputError(
            f"rope_scaling replaces rope_parameters, whose rope_theta of {newer['rope_theta']} would be lost; "
            "join the two as rope_parameters in a copy of the file"
        )


def _flattened(given: Keys, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in given.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key}.")
        elif value is not None:
            yield prefix + key, value


def _check_rope(name: str, settings: Any, ignored: Collection[str]) -> None:
    if not isinstance(settings, dict | None):
        raise InputError(f"{name} must be an object or null, not {settings!r:.60}")
    for key, value in (settings or {}).items():
        if key in ("full_attention", "sliding_attention"):
            _check_rope(f"{name}.{key}", value, ignored)
        elif key in _INSIDE_ROPE.split():
            _check_type(key, value)
        elif value is not None and f"{name}.{key}" not in ignored:
            raise _unknown(f"{name}.{key}", value, [f"{name}.{each}" for each in _INSIDE_ROPE.split()])
    if settings and settings.get("factor") not in (None, 1) and not (settings.get("rope_type") or settings.get("type")):
        raise InputError(f"{name} has a factor and no rope_type, so it would scale nothing; add the type")


def _check_type(key: str, value: Any) -> None:
    if key in _SWITCHES.split() and value not in (None, True, False):
        raise InputError(f"{key} must be true or false, without quotes, not {value!r:.60}")
    if isinstance(value, str) and key not in _TEXTS:
        raise InputError(f"{key} cannot be text, and it is {value!r:.60}; write it without quotes")


def _unknown(key: str, value: Any, known: Iterable[str]) -> InputError:
    nearest = get_close_matches(key, sorted(known), n=1, cutoff=0.75)
    remedy = f"did you mean {nearest[0]!r}? If" if nearest else "if"
    return InputError(
        f"the key {key} ({value!r:.40}) is unknown in this family, and may change the model; {remedy} it has no "
        f"bearing, remove it from a copy of the file, or give huggingface_config ignore=[{key!r}]"
    )
