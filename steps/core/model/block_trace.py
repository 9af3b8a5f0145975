"""Trace one block with no device, to see what it does. It works for a user's own block as for the stock one."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import jaxprs_in_params
from jaxtyping import Array, PyTree

from steps.config.model.settings import ModelConfig
from steps.core.axes import MESH_AXES
from steps.core.blocks.context import Context, Report
from steps.core.blocks.feed_forward import Moe
from steps.core.blocks.positions import rotation_at
from steps.core.blocks.token_weights import TokenWeights
from steps.core.kernels.checks import AttentionUse, ExpertUse, Use
from steps.core.kernels.kernel_set import KernelSet
from steps.core.model.stacks import Stacks


class AttentionCall(NamedTuple):
    query: tuple[int, ...]  # These three are shapes.
    key: tuple[int, ...]
    value: tuple[int, ...]
    window: int | None


class BlockTrace(NamedTuple):
    jaxpr: Any  # Its first inputs are the block's weights. It leaves out attention itself.
    attention: list[AttentionCall]
    constants: list[Any]  # The arrays that the block holds besides its weights.

    @property
    def calls_the_host(self) -> bool:
        return not {"io_callback", "debug_callback", "debug_print"}.isdisjoint(_primitives(self.jaxpr))


def trace_block(params: PyTree, config: ModelConfig, *, with_padding: bool = False) -> BlockTrace:
    """`with_padding` traces the block as in training on conversations. The last input is then the tokens' shares."""
    seq, calls = config.max_seq_len, []

    def attend(query: Array, key: Array, value: Array, window: int | None) -> Array:
        calls.append(AttentionCall(query.shape, key.shape, value.shape, window))
        return jnp.zeros((*query.shape[:3], value.shape[3]), query.dtype)

    def call(block: Any, x: Array, positions: Array, *shares: Array) -> Array:
        # With a TPU's portable kernels the experts are one grouped product, and elsewhere they are loops.
        in_window = partial(attend, window=config.sliding_window)
        context = Context(config, "tpu", rotation_at(positions, config), in_window, kernels=KernelSet("tpu"))
        if shares:
            weights = TokenWeights(shares[0], jnp.zeros_like(positions))
            context = context._replace(report=Report(None, {}, {}, {}), token_weights=weights)
        return block(x, context)[0]

    block = jax.tree.map(lambda declared: jax.ShapeDtypeStruct(declared.shape, jnp.float32), params)
    inputs = jax.ShapeDtypeStruct((1, seq, config.hidden_dim), jnp.float32), jax.ShapeDtypeStruct((1, seq), jnp.int32)
    shares = [jax.ShapeDtypeStruct((1, seq), jnp.float32)] if with_padding else []
    traced = jax.make_jaxpr(call, axis_env=[(axis, 1) for axis in MESH_AXES])(block, *inputs, *shares)
    return BlockTrace(traced.jaxpr, calls, traced.consts)


def kernel_uses(config: ModelConfig, tensor: int = 1, *, has_conversations: bool = False) -> Iterator[Use]:
    """Yield what the model asks of the kernels on one device, where `tensor` devices share each layer."""
    is_masked = config.mask_documents or has_conversations
    for layer in (group.first for group in Stacks(config).groups):
        for query, key, value, window in trace_block(layer.params, layer.config).attention:
            window = window if window and window < key[1] else None
            yield AttentionUse(key[1], query[2] // key[2], key[3], value[3], is_masked, window)
        for part in jax.tree.leaves(layer.params, is_leaf=lambda each: isinstance(each, Moe)):
            if isinstance(part, Moe):
                (_, embed, width), experts = part.experts.up.shape, part.experts
                yield ExpertUse(embed, width // tensor, experts.activation_name, experts.gate is not None)


def _primitives(jaxpr: Any) -> Iterator[str]:
    for equation in jaxpr.eqns:
        yield equation.primitive.name
        for inner in jaxprs_in_params(equation.params):
            yield from _primitives(inner)
