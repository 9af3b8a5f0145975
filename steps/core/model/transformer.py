"""The model: from tokens to the hidden states that the output layer reads. All of it runs under `shard_map`."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, PyTree

from steps.config.model.settings import ModelConfig
from steps.config.precision import Precision
from steps.core.axes import by_name, gather, param, sum_over
from steps.core.batches.inputs import FIRST_CONVERSATION
from steps.core.blocks import unit_scaling
from steps.core.blocks.context import Context, Report, dropout, key_for, unwatched
from steps.core.blocks.positions import Rotation, positions_in, rotation_at
from steps.core.blocks.primitives import Hidden, Norm
from steps.core.blocks.token_weights import TokenWeights
from steps.core.kernels.attention import attention
from steps.core.kernels.dropout_attention import dropout_attention
from steps.core.kernels.kernel_set import KernelSet
from steps.core.kernels.saving import policy_for
from steps.core.model.block_trace import trace_block
from steps.core.model.stacks import Layer, Stacks

_MOST_LAYERS_UNROLLED = 4


class Weights(eqx.Module):
    embedding: Array
    embedding_norm: Norm | None
    blocks: Any  # A block whose weights have a first axis of layers, or a tuple of such blocks. See `stacks`.
    final_norm: Norm | None
    output: Array | None
    output_bias: Array | None
    positions: Array | None = None


@dataclass(frozen=True)
class Transformer:
    config: ModelConfig
    precision: Precision
    kernels: KernelSet
    recompute: str = "none"  # See `steps.core.kernels.saving`.
    batch_tokens: int = 1  # The number of tokens in a global batch. Unit scaling scales gradients by it.
    watch: Callable[..., Array] = unwatched
    has_conversations: bool = False  # Whether some rows may hold conversations, which never see each other.

    @property
    def platform(self) -> str:
        return self.kernels.platform

    @cached_property
    def stacks(self) -> Stacks:
        return Stacks(self.config)

    @cached_property
    def params(self) -> Weights:
        config = self.config
        positions = param("embedding", positions=config.learned_positions or 0, embed=config.hidden_dim)
        table = partial(param, vocab=config.vocab_size, embed=config.hidden_dim)
        return Weights(
            embedding=table("embedding"),
            embedding_norm=Norm.declare(config) if config.embedding_norm else None,
            blocks=self.stacks.params,
            final_norm=Norm.declare(config) if config.norm_placement != "post" else None,
            output=None if config.tie_embeddings else table("output"),
            output_bias=param("bias", vocab=config.vocab_size) if config.bias and config.output_bias else None,
            positions=positions if config.learned_positions else None,
        )

    def named_weights(self, weights: Weights) -> Iterator[tuple[str, list[int], Any]]:
        """Yield each weight with its name, less the number of its stack, and the layers along its first axis."""
        for name, weight in by_name(weights).items():
            stack = re.match(r"blocks\.(?:(\d+)\.)?", name)
            layers = self.stacks.numbers_in(int(stack[1] or 0)) if stack else []
            yield f"blocks.{name[stack.end() :]}" if stack else name, layers, weight

    def hidden(
        self,
        weights: Weights,
        tokens: Int[Array, "batch seq"],
        segments: Int[Array, "batch seq"],
        random_keys: Array | None = None,
        token_weights: TokenWeights | None = None,
    ) -> tuple[Hidden, list[Report]]:
        """Return the final hidden states, and for each group of layers what they reported, stacked by layer.

        `segments` numbers the documents in each sequence. Dropout needs `random_keys`, one for each sequence.
        """
        masked = self.config.mask_documents or self.has_conversations
        if masked and not self.config.mask_documents:
            segments = jnp.where(segments >= FIRST_CONVERSATION, segments, 0)
        attend_in = partial(self._attention, segments if masked else None, random_keys)
        positions = positions_in(segments if masked else jnp.zeros_like(segments))
        rotations = self.rotations(positions)
        # On a CPU, copying activations in and out of a loop's stack costs more than compiling a few layers.
        unroll = self.platform == "cpu" and self.config.num_layers <= _MOST_LAYERS_UNROLLED and self.recompute == "none"

        def visit(x: Hidden, block: Any, layer: Layer, number: Any, _: None) -> tuple[Hidden, Report]:
            def call(x: Hidden, block: Any, number: Any) -> tuple[Hidden, Report]:
                config, report = layer.config, Report(None, {}, {}, {})
                in_window = partial(attend_in(number), window=config.sliding_window)
                context = Context(
                    config,
                    self.platform,
                    rotations(config),
                    in_window,
                    number,
                    self.watch,
                    report,
                    random_keys,
                    self.kernels,
                    token_weights,
                )
                x, routing = self.gather_block(block, layer)(x, context)
                return x, report._replace(routing=routing)

            if unroll or self._must_run_once(layer):
                return call(x, block, number)
            # Unless a layer has a loop to itself, XLA would move its recomputation earlier, and keep the results.
            numbers = next(group.numbers for group in self.stacks.groups if group.first is layer)
            needs_barrier = len(numbers) == 1 or numbers.step > 1
            return jax.checkpoint(call, prevent_cse=needs_barrier, policy=policy_for(self.recompute))(x, block, number)

        x = dropout(self.embed(weights, tokens, positions), random_keys, self.config.dropout, "embedding")
        x, reports = self.stacks.run(visit, x, weights.blocks, unroll=unroll)
        return self.finish(weights, x), reports

    def _attention(self, segments: Array | None, random_keys: Array | None, layer: Any) -> Callable[..., Array]:
        if random_keys is None or not (rate := self.config.attention_dropout):
            return partial(attention, segments=segments, kernels=self.kernels)
        own_keys = jax.vmap(lambda key: key_for(key, layer, "attention weights"))(random_keys)
        return partial(dropout_attention, segments=segments, random_keys=own_keys, rate=rate)

    def rotations(self, positions: Int[Array, "batch seq"]) -> Callable[[ModelConfig], Rotation]:
        """Compute each of the layers' rotations once. Return a function that finds a layer's by its settings."""
        configs = {(each.config.rope_theta, each.config.rope_scaling): each.config for each in self.stacks.layers}
        computed = {key: rotation_at(positions, config) for key, config in configs.items()}
        return lambda config: computed[config.rope_theta, config.rope_scaling]

    def embed(self, weights: Weights, tokens: Int[Array, "batch seq"], positions: Int[Array, "batch seq"]) -> Hidden:
        # The table is gathered in float32, since a row's gradient is a sum over many tokens.
        table = self._gather(weights.embedding, self.params.embedding)
        rows = tokens - lax.axis_index("tensor") * len(table)
        found = table.at[rows].get(mode="fill", fill_value=0, wrap_negative_indices=False)
        x = sum_over("tensor", (found * self.config.embedding_scale).astype(self.precision.compute))
        if weights.positions is not None:
            x += self._gather(weights.positions, self.params.positions)[positions].astype(x.dtype)
        if weights.embedding_norm:
            x = self._gather(weights.embedding_norm, self.params.embedding_norm)(x, self.config)
        return self.watch(x, "embedding")

    def gather_block(self, block: Any, layer: Layer) -> Any:
        return self._gather(block, layer.params, self.precision.compute)

    def finish(self, weights: Weights, x: Hidden) -> Hidden:
        """Return the output layer's input. If that layer has a bias, a column of ones is appended to multiply it."""
        if weights.final_norm:
            x = self._gather(weights.final_norm, self.params.final_norm)(x, self.config)
        x = self.watch(x, "final").astype(self.precision.output)
        x = unit_scaling.before_output(x, self.config) if self.config.unit_scale else x
        return x if weights.output_bias is None else jnp.concatenate([x, jnp.ones_like(x[..., :1])], axis=-1)

    def output_table(self, weights: Weights) -> Float[Array, "vocab embed"]:
        table = weights.embedding if weights.output is None else weights.output
        table = self._gather(table, self.params.output or self.params.embedding, self.precision.output)
        if weights.output_bias is None:
            return table
        bias = self._gather(weights.output_bias, self.params.output_bias)
        return jnp.concatenate([table, bias[:, None].astype(table.dtype)], axis=1)

    def _must_run_once(self, layer: Layer) -> bool:
        """A layer that reports to the host is not recomputed, not even in part, unless the run asks for that."""
        if self.recompute != "none":
            return False
        is_watched = self.watch is not unwatched
        return is_watched or (self.config.has_own_block and trace_block(layer.params, layer.config).calls_the_host)

    def _gather(self, weights: PyTree, params: PyTree, dtype: str = "float32") -> PyTree:
        # With unit scaling, weights stay in float32 until their matmul, so that a gradient is divided by the batch
        # before it is rounded.
        weights = gather(weights, params, "float32" if self.config.unit_scale else dtype)
        if self.config.zero_centered_gains:
            weights = jax.tree.map(lambda weight, each: 1 + weight if each.role == "gain" else weight, weights, params)
        return unit_scaling.scale_weights(weights, params, self.batch_tokens) if self.config.unit_scale else weights
