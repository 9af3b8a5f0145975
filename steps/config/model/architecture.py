"""A model as the matrices and vectors of each kind of layer. All counts of parameters and FLOPs come from here."""

from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, NamedTuple

from infra import IdentityConfig, InputError, added_field
from infra.errors import require_int
from steps.config.model.delta_net import DeltaNet


class Matrix(NamedTuple):
    inputs: int
    outputs: int
    split: str | None  # The dimension that tensor parallelism divides: "inputs", "outputs" or None.

    def share(self, tp: int) -> "Matrix":
        return self._replace(**{self.split: getattr(self, self.split) // tp}) if self.split else self

    @property
    def size(self) -> int:
        return self.inputs * self.outputs


@dataclass(frozen=True, kw_only=True)
class Latent(IdentityConfig):
    """DeepSeek's latent attention. The last `rope_size` elements of a query's or key's head are rotated."""

    query_rank: int  # The rank is 0 if queries are projected directly.
    key_value_rank: int
    rope_size: int
    value_size: int
    interleaved: bool = added_field(True)  # Whether RoPE pairs neighbouring elements, and not the two halves.


def is_routed(layer: int, dense_layers: int, experts_every: int) -> bool:
    return layer >= dense_layers and (layer + 1) % experts_every == 0


def letter_of(layer: int, pattern: str) -> str:
    return pattern[layer % len(pattern)]


def is_local(layer: int, window_pattern: str) -> bool:
    return letter_of(layer, window_pattern) == "L"


@dataclass(frozen=True, kw_only=True)
class Architecture(IdentityConfig):
    vocab_size: int
    hidden: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    mlp: int
    tied: bool = False
    gated: bool = True
    qkv_bias: bool = False
    qk_norm: bool = False
    latent: Latent | None = None
    experts: int = 0
    experts_per_token: int = 0
    expert_mlp: int = 0
    shared_mlp: int = 0
    dense_layers: int = 0  # The number of dense layers before the first layer with experts.

    # The fields below mean what the similar fields of `ModelConfig` mean.
    experts_every: int = added_field(1)
    balance_bias: bool = added_field(False)
    window: int = added_field(0)
    window_pattern: str = added_field("L")
    layer_norm: bool = added_field(False)
    norm_placement: str = added_field("pre")
    embedding_norm: bool = added_field(False)
    qk_norm_across_heads: bool = added_field(False)
    bias: bool = added_field(False)
    output_bias: bool = added_field(False)
    learned_positions: int = added_field(0)
    relative_frequencies: int = added_field(0)
    attention_gate: bool = added_field(False)
    shared_expert_gate: bool = added_field(False)
    rope_pattern: str = added_field("R")
    delta_net: DeltaNet | None = added_field(None)
    delta_pattern: str = added_field("D")
    predictors: int = added_field(0)  # The depth of multi-token prediction.
    # What a user's own blocks have beyond the stock ones, over all layers. Either may be negative.
    own_weights: int = added_field(0)
    own_flops: int = added_field(0)
    own_unsplit: int = added_field(0)  # Those of `own_weights` that FSDP does not split.
    # How many times as much as the stock blocks they save for the backward pass with no, selective and full
    # recomputation, and how much more that pass works on, in units of what one stock layer saves.
    own_saved: tuple[float, float, float] = added_field((1.0, 1.0, 1.0))
    own_working: float = added_field(0.0)

    @property
    def value_size(self) -> int:
        return self.latent.value_size if self.latent else self.head_size

    @property
    def qkv_width(self) -> int:
        return (self.heads + self.kv_heads) * self.head_size + self.kv_heads * self.value_size

    @property
    def out_width(self) -> int:
        return self.heads * self.value_size

    @cached_property
    def attention(self) -> list[Matrix]:
        out = Matrix(self.out_width, self.hidden, "inputs")
        if not (latent := self.latent):
            inputs = Matrix(self.hidden, self.qkv_width + self.attention_gate * self.out_width, "outputs")
            positions = Matrix(self.relative_frequencies, self.heads * self.head_size, "outputs")
            return [inputs, positions, out] if self.relative_frequencies else [inputs, out]
        query_down = [Matrix(self.hidden, latent.query_rank, None)] if latent.query_rank else []
        return [
            *query_down,
            Matrix(latent.query_rank or self.hidden, self.heads * self.head_size, "outputs"),
            Matrix(self.hidden, latent.key_value_rank + latent.rope_size, None),
            Matrix(
                latent.key_value_rank, self.heads * (self.head_size - latent.rope_size + latent.value_size), "outputs"
            ),
            out,
        ]

    def feed_forward(self, width: int) -> list[Matrix]:
        return (
            [Matrix(self.hidden, (1 + self.gated) * width, "outputs"), Matrix(width, self.hidden, "inputs")]
            if width
            else []
        )

    def matrices(self, routed: bool) -> list[Matrix]:
        """List the matrices of a layer that every token passes through, which excludes the routed experts."""
        router = [Matrix(self.hidden, self.experts + self.shared_expert_gate, None)] if routed else []
        return [*self.attention, *router, *self.feed_forward(self.shared_mlp if routed else self.mlp)]

    def vectors(self, tp: int = 1) -> int:
        """Count the elements of a layer's gains, and of its attention's biases."""
        return (4 if self.norm_placement == "sandwich" else 2) * self._norm_size + self._attention_vectors(tp)

    def _attention_vectors(self, tp: int = 1) -> int:
        count = self.latent.query_rank + self.latent.key_value_rank if self.latent else 0
        if self.qk_norm:
            count += ((self.heads + self.kv_heads) // tp if self.qk_norm_across_heads else 2) * self.head_size
        if self.qkv_bias or self.bias:
            count += (self.qkv_width if self.qkv_bias else self.heads * self.head_size) // tp
        return count + self.bias * self.hidden

    def routed_among(self, first: int, count: int) -> int:
        if not self.experts:
            return 0
        start = max(first, self.dense_layers)
        return max((first + count) // self.experts_every - start // self.experts_every, 0)

    def keys_in_reach(self, seq_len: int) -> list[int]:
        """Return, for each layer, the most keys that one query can see."""
        local = min(self.window or seq_len, seq_len)
        reaches = [local if is_local(layer, self.window_pattern) else seq_len for layer in range(self.layers)]
        return [0 if self._is_delta(layer) else reach for layer, reach in enumerate(reaches)]

    @cached_property
    def delta_layers(self) -> int:
        return sum(map(self._is_delta, range(self.layers)))

    @cached_property
    def further_weights(self) -> int:
        """Count the weights beyond those of a model whose layers are all stock layers with attention."""
        count = self.own_weights
        if delta := self.delta_net:
            count += self.delta_layers * (
                self._further_matrices(delta) + delta.other_weights - self._attention_vectors()
            )
        if self.predictors:
            block = self._like_last_layer.parameters - replace(self._like_last_layer, layers=0).parameters
            count += self.predictors * (block + 2 * self.hidden**2 + 3 * self._norm_size)
        return count

    def further_flops(self, seq_len: int) -> int:
        flops = self.own_flops
        if delta := self.delta_net:
            flops += self.delta_layers * (2 * self._further_matrices(delta) + delta.mixing_flops(seq_len))
        if self.predictors:
            flops += self.predictors * (self._like_last_layer.flops_per_token(seq_len) + 4 * self.hidden**2)
        return flops

    @cached_property
    def _like_last_layer(self) -> "Architecture":
        """A model of one stock layer, with an output layer."""
        last = self.layers - 1
        patterns: dict[str, Any] = {
            name: letter_of(last, getattr(self, name)) for name in ("window_pattern", "delta_pattern")
        }
        dense = 1 - self.routed_among(last, 1)
        changes: dict[str, Any] = {"dense_layers": dense, "experts_every": 1, "own_weights": 0, "own_flops": 0}
        return replace(self, layers=1, predictors=0, **changes, **patterns)

    def weights(self, experts: int) -> int:
        """Count the elements of all layers' matrices, with `experts` experts in each routed layer."""
        routed = self.routed_among(0, self.layers)
        dense, sparse = (sum(matrix.size for matrix in self.matrices(kind)) for kind in (False, True))
        expert = sum(matrix.size for matrix in self.feed_forward(self.expert_mlp))
        return (self.layers - routed) * dense + routed * (sparse + experts * expert)

    @property
    def parameters(self) -> int:
        routed = self.routed_among(0, self.layers)
        sparse = self.experts * (self._biases(self.expert_mlp) + self.balance_bias) + self._biases(self.shared_mlp)
        vectors = self.layers * self.vectors() + routed * sparse + (self.layers - routed) * self._biases(self.mlp)
        tables = ((2 - self.tied) * self.vocab_size + self.learned_positions) * self.hidden
        outer = (self.embedding_norm + (self.norm_placement != "post")) * self._norm_size
        outer += self.output_bias * self.vocab_size
        return self.weights(self.experts) + vectors + tables + outer + self.further_weights

    def flops_per_token(self, seq_len: int) -> int:
        """Return the forward FLOPs per token, with attention over the whole sequence or the whole window."""
        products = self.head_size * (2 if self.relative_frequencies else 1) + self.value_size
        attention = sum(self.keys_in_reach(seq_len)) * self.heads * (2 * products + 3)
        matrices = self.weights(self.experts_per_token) + self.hidden * self.vocab_size
        return 2 * matrices + attention + self.further_flops(seq_len)

    def check_config(self) -> None:
        for field in fields(self):
            if field.type is int and not field.name.startswith("own_"):
                require_int(field.name, getattr(self, field.name), minimum=0 if field.default == 0 else 1)
        if self.heads % self.kv_heads:
            raise InputError(f"heads ({self.heads}) must be a multiple of key-value heads ({self.kv_heads})")
        if self.experts_per_token > self.experts:
            raise InputError(f"a token cannot use {self.experts_per_token} of {self.experts} experts")

    def _is_delta(self, layer: int) -> bool:
        return self.delta_net is not None and letter_of(layer, self.delta_pattern) == "D"

    def _further_matrices(self, delta: DeltaNet) -> int:
        return delta.matrix_weights(self.hidden) - sum(matrix.size for matrix in self.attention)

    @property
    def _norm_size(self) -> int:
        return (2 if self.layer_norm else 1) * self.hidden

    def _biases(self, width: int) -> int:
        return sum(matrix.outputs for matrix in self.feed_forward(width)) if self.bias else 0
