"""What Stepstone knows of a family of Hugging Face models. The defaults are those of Llama."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from steps.config.model.settings import ModelConfig

Keys = dict[str, Any]

LLAMA_KEYS = {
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
LLAMA_DEFAULTS = {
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
UNGATED = {
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu": "gelu",
    "relu": "relu",
    "relu2": "squared_relu",
}

# The names of tensors, by our names. Several of ours with one name are joined along their outputs, in this order.
_LAYER = "model.layers.{layer}."
PARTS = ("gate", "up", "down")


def in_layer(names: Mapping[str, str], prefix: str = _LAYER) -> dict[str, str]:
    return {f"blocks.{ours}": prefix + theirs for ours, theirs in names.items()}


LLAMA_TENSORS = {
    "embedding": "model.embed_tokens.weight",
    "final_norm.gain": "model.norm.weight",
    "output": "lm_head.weight",
} | in_layer(
    {
        "attention_norm.gain": "input_layernorm.weight",
        "feed_forward_norm.gain": "post_attention_layernorm.weight",
        **{f"attention.{ours}": f"self_attn.{ours[0]}_proj.weight" for ours in ("query", "key", "value", "out")},
        **{f"attention.{ours}_bias": f"self_attn.{ours[0]}_proj.bias" for ours in ("query", "key", "value")},
        **{f"attention.{ours}_gain": f"self_attn.{ours[0]}_norm.weight" for ours in ("query", "key")},
        **{f"feed_forward.{part}": f"mlp.{part}_proj.weight" for part in PARTS},
        "feed_forward.router": "mlp.gate.weight",
        **{f"feed_forward.experts.{part}": f"mlp.experts.{{expert}}.{part}_proj.weight" for part in PARTS},
    }
)


@dataclass(frozen=True, kw_only=True)
class Family:
    class_name: str | None  # None if only the planner knows the family.
    keys: Mapping[str, str] = field(default_factory=lambda: LLAMA_KEYS)  # Their keys that are our fields.
    defaults: Keys = field(default_factory=lambda: LLAMA_DEFAULTS)  # What transformers takes for a missing key.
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
    tensors: Mapping[str, str] = field(default_factory=lambda: LLAMA_TENSORS)
    transposes: bool = True  # Whether the matrices of a layer are stored as (out, in).
    delta_tensors: Mapping[str, str] = field(default_factory=dict)  # These come first in a layer with DeltaNet.
    # Where a tensor joins several of our weights head by head, the number of heads, by a part of the tensor's name.
    interleaved: Mapping[str, Callable[[ModelConfig], int]] = field(default_factory=dict)
