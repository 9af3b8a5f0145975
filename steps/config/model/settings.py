"""The settings of a model."""

import functools
import inspect
from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar, Self

from infra import IdentityConfig, InputError, added_field
from infra.fields import ADDED
from steps.config.model.architecture import Architecture, Latent, is_local, is_routed, letter_of
from steps.config.model.checks import GATED_ACTIVATIONS, check_model
from steps.config.model.delta_net import DeltaNet
from steps.config.model.measures import Measures
from steps.config.model.multi_token import MultiToken, depth_of
from steps.config.model.mup import Mup, attention_scale_of
from steps.config.model.positions import LinearScaling, Llama3Scaling, RelativePositions, RopeScaling, YarnScaling


@dataclass(frozen=True, kw_only=True)
class ModelConfig(IdentityConfig):
    """A decoder, by default pre-norm with RMSNorm, RoPE and SwiGLU. With `num_experts` its FFNs are routed."""

    vocab_size: int
    hidden_dim: int
    intermediate_dim: int
    num_layers: int
    num_heads: int
    max_seq_len: int
    num_kv_heads: int | None = None  # Defaults to num_heads.
    head_dim: int | None = None  # Defaults to hidden_dim / num_heads.
    qkv_bias: bool = False
    qk_norm: bool = False
    tie_embeddings: bool = False
    mask_documents: bool = True  # Attention stays within a document, and positions restart with each document.
    rope_theta: float = 10000.0
    rope_scaling: RopeScaling | None = None
    norm_eps: float = 1e-5
    initializer_std: float = 0.02
    # "truncated" draws from a normal that is cut at three standard deviations. "megatron" draws from a plain normal,
    # with std/√(2·layers) for the matrices that write to the residual stream.
    initializer: str = "truncated"

    norm: str = "rms"  # Or "layer".
    # "pre": on each residual branch's input. "branch": on its output. "sandwich": on both. These three also have a norm
    # at the end of the model. "post": after each residual sum.
    norm_placement: str = "pre"
    embedding_norm: bool = False
    activation: str = "swiglu"  # Or "geglu", "geglu_tanh", "gelu", "gelu_tanh", "relu" or "squared_relu".
    bias: bool = False  # Add biases to the queries, attention's output, the FFN and the output layer.
    relative_positions: RelativePositions | None = None  # If set, these replace RoPE.
    # If set, a residual sum is √(1-α)·x + √α·f(x). "mean" uses α = 1/(1+n) for the n-th branch, counted from 0.
    residual_alpha: float | str | None = None
    unit_scale: bool = False  # Keep every tensor near unit variance, so that float16 needs no loss scale.
    mup: Mup | None = added_field(None)  # If set, a rate that suits one width suits all.
    output_bias: bool = added_field(True)  # With False, `bias` leaves out the output layer.
    zero_centered_gains: bool = added_field(False)  # Each gain is stored as its difference from 1.
    embedding_scale: float = added_field(1.0)
    dropout: float = added_field(0.0)  # It applies to the embeddings and to the output of each residual branch.
    parallel_residual: bool = added_field(False)  # Attention and the FFN both read the layer's input.
    logit_cap: float | None = added_field(None)  # If set, a logit x becomes cap · tanh(x / cap).
    multi_token: MultiToken | None = added_field(None)  # If set, training also predicts further tokens.

    attention_dropout: float = added_field(0.0)  # On attention's weights. No fused kernel has this, so it is slow.
    sliding_window: int | None = added_field(None)  # How many tokens a query sees, counting its own.
    window_pattern: str = added_field("L")  # It repeats over the layers: "L" has the window, and "G" is global.
    local_rope_theta: float | None = added_field(None)  # If set, layers with the window use this and no scaling.
    rope_fraction: float = added_field(1.0)  # The share of each head, from its start, that RoPE rotates.
    learned_positions: int | None = added_field(None)  # If set, a table of this many positions replaces RoPE.
    latent_attention: Latent | None = added_field(None)
    qk_norm_across_heads: bool = added_field(False)  # `qk_norm` takes all heads together, and not each by itself.
    attention_scale: float | None = added_field(None)  # The factor on attention's scores; 1/√head size by default.
    attention_cap: float | None = added_field(None)  # If set, a score x becomes cap · tanh(x / cap).
    attention_gate: bool = added_field(False)  # A sigmoid of a projection of the input multiplies the heads' results.
    rope_pattern: str = added_field("R")  # It repeats over the layers: "R" has RoPE, and "N" has no positions.
    delta_net: DeltaNet | None = added_field(None)  # If set, this replaces attention.
    delta_pattern: str = added_field("D")  # It repeats over the layers: "D" has `delta_net`, and "A" has attention.

    num_experts: int = 0
    num_experts_per_token: int = 2
    shared_expert_intermediate_dim: int = 0
    balance_loss_weight: float = 0.01
    router_z_loss_weight: float = 0.001
    expert_intermediate_dim: int | None = added_field(None)  # Defaults to intermediate_dim.
    num_dense_layers: int = added_field(0)  # So many layers at the start have no experts.
    experts_every: int = added_field(1)  # Only each n-th layer has experts: with 2, the second, the fourth and so on.
    router_scores: str = added_field("softmax")  # Or "sigmoid".
    renormalize_routing: bool = added_field(True)  # Whether the weights of a token's experts are made to add up to 1.
    routed_scale: float = added_field(1.0)  # The factor on the routed experts' output.
    # If set, experts are chosen by their scores plus a bias, which moves this far towards an even load at each step.
    balance_bias_rate: float | None = added_field(None)
    num_expert_groups: int = added_field(1)
    num_groups_per_token: int = added_field(1)  # A token's experts come from this many of the groups.
    shared_expert_gate: bool = added_field(False)  # A sigmoid of one projection of the input multiplies its output.

    # A subclass sets these if its parts are meant to let a token see what a run would otherwise refuse.
    sees_later_tokens: ClassVar[bool] = False
    sees_other_documents: ClassVar[bool] = False

    @property
    def kv_heads(self) -> int:
        """The number of heads of keys and values: `num_kv_heads`, or its default."""
        return self.num_kv_heads or self.num_heads

    @property
    def head_size(self) -> int:
        """The size of one head: `head_dim`, or its default."""
        return self.head_dim or self.hidden_dim // self.num_heads

    @property
    def expert_size(self) -> int:
        return self.expert_intermediate_dim or self.intermediate_dim

    @property
    def rope_size(self) -> int:
        """How many elements of each head RoPE rotates."""
        if latent := self.latent_attention:
            return latent.rope_size
        return 0 if self.learned_positions else int(self.head_size * self.rope_fraction)

    @property
    def active_intermediate_dim(self) -> int:
        """The feed-forward width that one token passes through, in a layer with experts if there is one."""
        if not self.num_experts:
            return self.intermediate_dim
        return self.num_experts_per_token * self.expert_size + self.shared_expert_intermediate_dim

    @property
    def flops_per_token(self) -> int:
        """The forward FLOPs per token, with attention over the whole sequence or window.

        Training costs three times this. Override this for a block of your own whose FLOPs cannot be counted.
        """
        return architecture_of(self).flops_per_token(self.max_seq_len)

    @property
    def parameters(self) -> int:
        """The number of weights, including those of all experts."""
        return architecture_of(self).parameters

    @property
    def has_own_block(self) -> bool:
        """Whether any part of the model, a block or one of its ends, is a user's own."""
        return declaring_methods(type(self)) != declaring_methods(ModelConfig)

    def steps_for(self, flops: float, batch_size: int) -> int:
        """How many training steps a compute budget buys."""
        self.check_config()
        if problem := why_flops_are_unknown(self):
            raise InputError(problem)
        return round(flops / training_flops(self, 1) / (batch_size * self.max_seq_len))

    def at_layer(self, layer: int) -> Self:
        """Return the settings of one layer, as those of a model whose layers are all like it."""
        changes: dict[str, Any] = {"num_dense_layers": 0, "experts_every": 1, "window_pattern": "L"}
        if not is_routed(layer, self.num_dense_layers, self.experts_every):
            changes |= {"num_experts": 0, "shared_expert_intermediate_dim": 0, "shared_expert_gate": False}
        if letter_of(layer, self.rope_pattern) == "N":
            changes["rope_fraction"] = 0.0
        if letter_of(layer, self.delta_pattern) == "A":
            changes["delta_net"] = None
        if not is_local(layer, self.window_pattern):
            changes["sliding_window"] = None
        elif self.local_rope_theta:
            changes |= {"rope_theta": self.local_rope_theta, "rope_scaling": None}
        changes["attention_scale"] = attention_scale_of(self)
        changes |= {"local_rope_theta": None, "rope_pattern": "R", "delta_pattern": "D"}
        changes = {name: value for name, value in changes.items() if getattr(self, name) != value}
        return replace(self, **changes) if changes else self

    def declare_block(self) -> Any:
        """Override this to return a custom block, written like `steps.core.layers.Block`."""
        return None

    def declare_layer(self, layer: int) -> Any:
        """Override this, and not `declare_block`, if the block depends on the layer. None stands for the stock block.

        Both are called on the result of `at_layer`.
        """
        return self.declare_block()

    def declare_embedding(self) -> Any:
        """Override this to return what turns tokens into the first layer's input, written like `Embedding`."""
        return None

    def declare_head(self) -> Any:
        """Override this to return what turns the last layer's output into logits, written like `Head`."""
        return None

    def check_config(self) -> None:
        cls: type = type(self)
        for name, default in redeclared_options(cls).items():
            if getattr(self, name) != default or self.__dataclass_fields__[name] in fields(ModelConfig):
                raise InputError(
                    f"{name} is an option of every model, and {cls.__name__} declares it again; give a field of "
                    f"your own another name, or set the option where you make the model, as {name}=..."
                )
        check_model(self, _OPTION_DEFAULTS)
        if self.multi_token and declaring_methods(cls)[2:] != declaring_methods(ModelConfig)[2:]:
            raise InputError("multi_token needs the stock embedding and head; in a head of your own, use Logits.loss")


_OPTION_DEFAULTS = {option.name: option.default for option in fields(ModelConfig)}


@functools.cache
def redeclared_options(cls: type) -> dict[str, Any]:
    """Return the default of each added option that a subclass declares again.

    Such a field may be older than the option. Letting it set the option would change a run and not its path.
    """
    own = [each for each in cls.__mro__ if each is not ModelConfig]
    declared = {name for each in own for name in (*vars(each), *inspect.get_annotations(each))}
    return {each.name: each.default for each in fields(ModelConfig) if ADDED in each.metadata and each.name in declared}


def training_flops(model: ModelConfig, tokens: int) -> int:
    """The backward pass costs twice as much as the forward pass."""
    return 3 * model.flops_per_token * tokens


def measures_of(model: ModelConfig) -> Measures:
    """Trace a model, unless that was done before. This is the one import that points upwards."""
    from steps.training.own_code.measuring import measure_once

    return measure_once(model)


def own_measures(model: ModelConfig) -> Measures:
    """Measure a model's own parts. A stock model is not traced."""
    return measures_of(model) if model.has_own_block else Measures()


def declaring_methods(cls: type[ModelConfig]) -> tuple[object, ...]:
    return cls.declare_block, cls.declare_layer, cls.declare_embedding, cls.declare_head


def states_flops(model: ModelConfig) -> bool:
    return type(model).flops_per_token is not ModelConfig.flops_per_token


def why_flops_are_unknown(model: ModelConfig) -> str | None:
    if states_flops(model) or not (reason := own_measures(model).uncounted):
        return None
    name = type(model).__name__
    return f"the FLOPs of {name} cannot be counted, since {reason}; state them in a property flops_per_token"


def architecture_of(model: ModelConfig) -> Architecture:
    own = own_measures(model)
    has_experts = model.num_experts > 0
    return Architecture(
        vocab_size=model.vocab_size,
        hidden=model.hidden_dim,
        layers=model.num_layers,
        heads=model.num_heads,
        kv_heads=model.kv_heads,
        head_size=model.head_size,
        mlp=model.intermediate_dim,
        tied=model.tie_embeddings,
        gated=model.activation in GATED_ACTIVATIONS,
        qkv_bias=model.qkv_bias,
        qk_norm=model.qk_norm,
        latent=model.latent_attention,
        experts=model.num_experts,
        experts_per_token=model.num_experts_per_token if has_experts else 0,
        expert_mlp=model.expert_size if has_experts else 0,
        shared_mlp=model.shared_expert_intermediate_dim,
        dense_layers=model.num_dense_layers,
        experts_every=model.experts_every,
        balance_bias=model.balance_bias_rate is not None,
        window=model.sliding_window or 0,
        window_pattern=model.window_pattern,
        layer_norm=model.norm == "layer",
        norm_placement=model.norm_placement,
        embedding_norm=model.embedding_norm,
        qk_norm_across_heads=model.qk_norm_across_heads,
        bias=model.bias,
        output_bias=model.bias and model.output_bias,
        learned_positions=model.learned_positions or 0,
        relative_frequencies=model.relative_positions.frequencies if model.relative_positions else 0,
        attention_gate=model.attention_gate,
        shared_expert_gate=model.shared_expert_gate,
        rope_pattern=model.rope_pattern,
        delta_net=model.delta_net,
        delta_pattern=model.delta_pattern,
        predictors=depth_of(model.multi_token),
        own_weights=own.further_weights,
        own_flops=own.further_flops,
        own_unsplit=own.unsplit_weights,
        own_saved=(own.saved[0], own.saved[1], own.saved[2]),
        own_working=own.working,
    )


def model_from_json(values: dict[str, Any]) -> ModelConfig:
    keys = values.get("rope_scaling") or {}
    scaling = YarnScaling if "beta_fast" in keys else LinearScaling if list(keys) == ["factor"] else Llama3Scaling
    parts: dict[str, Any] = {
        "rope_scaling": scaling,
        "relative_positions": RelativePositions,
        "latent_attention": Latent,
        "delta_net": DeltaNet,
        "mup": Mup,
        "multi_token": MultiToken,
    }
    return ModelConfig(**values | {name: cls(**values[name]) for name, cls in parts.items() if values.get(name)})
