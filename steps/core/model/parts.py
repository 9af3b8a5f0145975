"""All the parts of a model as they are declared, where their weights are stored, and their traces."""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

import equinox as eqx
import jax
from jaxtyping import Array

from infra import InputError
from steps.config.model.multi_token import depth_of
from steps.config.model.settings import ModelConfig
from steps.core.axes import Param, by_name
from steps.core.blocks.block import Block
from steps.core.blocks.ends import Embedding, Head
from steps.core.blocks.feed_forward import Moe
from steps.core.blocks.predictor import Predictor
from steps.core.blocks.primitives import Norm
from steps.core.kernels.checks import AttentionUse, ExpertUse, Use
from steps.core.model.block_trace import Trace, trace_part
from steps.core.model.stacks import Stacks, check_declarations, declare_layers


class Weights(eqx.Module):
    embedding: Any  # Only an embedding of a user's own can do without this table.
    embedding_norm: Norm | None
    blocks: Any  # A block whose weights have a first axis of layers, or a tuple of such blocks. See `stacks`.
    final_norm: Norm | None
    output: Array | None
    output_bias: Array | None
    positions: Array | None = None
    # What a user's own ends have beyond the stock fields above, which keep their names and so their initial values.
    own_embedding: Embedding | None = None
    own_head: Head | None = None
    predictors: Any = None  # Those of multi-token prediction, as one stack.
    adapter: Any = None  # Only the model of a run with an adapter has this. See `adapter`.


class Parts:
    """The embedding, the layers and the head, with a `Param` for each weight."""

    def __init__(self, config: ModelConfig) -> None:
        self.config = config
        self.stacks = Stacks(declare_layers(config))
        if config.has_own_block and self._needs_plain_numbers():
            self.stacks = Stacks(declare_layers(config), looped=False)
        last, depth = self.stacks.layers[-1].config, depth_of(config.multi_token)
        self.predictors = Stacks([(last, Predictor.declare(last))] * depth, looped=False) if depth else None
        self._own_embedding = _checked(config.declare_embedding(), Embedding)
        self._own_head = _checked(config.declare_head(), Head)
        self.embedding: Any = self._own_embedding or Embedding.declare(config)
        head: Any = self._own_head or Head.declare(config)
        if config.tie_embeddings and (self.embedding.table is None or head.table is not None):
            raise InputError("tie_embeddings gives the head the embedding's table, so only the embedding declares one")
        self.head = replace(head, table=self.embedding.table) if config.tie_embeddings else head
        self.params = Weights(
            embedding=self.embedding.table,
            embedding_norm=self.embedding.norm,
            blocks=self.stacks.params,
            final_norm=head.norm,
            output=head.table,
            output_bias=head.bias,
            positions=self.embedding.positions,
            own_embedding=self._own_embedding and replace(self.embedding, table=None, positions=None, norm=None),
            own_head=self._own_head and replace(head, norm=None, table=None, bias=None),
            predictors=self.predictors and self.predictors.params,
        )

    @property
    def settings_of_ends(self) -> ModelConfig:
        """The ends see the first layer's settings, so that they can use any stock part."""
        return self.stacks.layers[0].config

    def ends_with(self, weights: Weights) -> tuple[Any, Any]:
        """Return the embedding and the head with their weights, as instances of the classes that were declared here."""
        outer: Any = replace(weights, blocks=None, predictors=None, adapter=None)
        outer = jax.tree.unflatten(
            jax.tree.structure(replace(self.params, blocks=None, predictors=None)), jax.tree.leaves(outer)
        )
        table = outer.embedding if self.config.tie_embeddings else outer.output
        embedding, head = outer.own_embedding or self.embedding, outer.own_head or self.head
        return (
            replace(embedding, table=outer.embedding, positions=outer.positions, norm=outer.embedding_norm),
            replace(head, norm=outer.final_norm, table=table, bias=outer.output_bias),
        )

    @cached_property
    def block_traces(self) -> list[Trace]:
        """One for each group of layers."""
        return [
            trace_part(layer.params, layer.config, None if self.stacks.looped else numbers[0])
            for layer, numbers, _ in self.stacks.groups
        ]

    @cached_property
    def end_traces(self) -> list[Trace]:
        return [trace_part(end, self.settings_of_ends, self.config.num_layers) for end in (self.embedding, self.head)]

    @property
    def traces(self) -> list[Trace]:
        """Those of the groups of layers, and then those of the embedding and the head."""
        return self.block_traces + self.end_traces

    def _needs_plain_numbers(self) -> bool:
        """Whether a block uses `context.layer` in Python code, so that it cannot be traced with that unknown."""
        try:
            self.block_traces  # noqa: B018 (this keeps the traces)
        except (TypeError, LookupError):  # If the cause is another, the trace with plain numbers fails too.
            return True
        except Exception:  # This is the user's code. Whoever needs the traces gets the error.
            return False
        return False


def weight_name(stored: str) -> str:
    """Return a weight's dotted name without the number of its stack."""
    return re.sub(r"^blocks\.\d+\.", "blocks.", stored)


def is_adaptable(name: str, declared: Param) -> bool:
    return declared.is_matrix and name.startswith(("blocks.", "predictors."))


def _checked(end: Any, kind: type) -> Any:
    if end is None:
        return None
    name = kind.__name__
    if not isinstance(end, kind):
        raise InputError(
            f"declare_{name.lower()} returns My{name}.declare(self), of a subclass of {name}, not {end!r:.80}"
        )
    if states := [field for field, each in by_name(end).items() if getattr(each, "role", None) == "state"]:
        raise InputError(f"only a block can keep a state, and the {name.lower()} has {states[0]!r}; move it to a block")
    check_declarations(end)
    return end


def kernel_uses(config: ModelConfig, tensor: int = 1, *, has_conversations: bool = False) -> Iterator[Use]:
    """Yield what the model asks of the kernels on one device, where `tensor` devices share each layer."""
    parts, is_masked = Parts(config), config.mask_documents or has_conversations
    traces, last = parts.traces if config.has_own_block else parts.block_traces, parts.stacks.layers[-1].config
    further = [Block.declare(last)] if parts.predictors else []
    for trace in traces + [trace_part(block, last) for block in further]:
        for query, key, value, window, cap in trace.attention:
            window = window if window and window < key[1] else None
            yield AttentionUse(key[1], query[2] // key[2], key[3], value[3], is_masked, window, cap)
    declared = parts.embedding, [group.first.params for group in parts.stacks.groups], parts.head, further
    for part in jax.tree.leaves(declared, is_leaf=lambda each: isinstance(each, Moe)):
        if isinstance(part, Moe):
            (_, embed, width), experts = part.experts.up.shape, part.experts
            yield ExpertUse(embed, width // tensor, experts.activation_name, experts.gate is not None)
