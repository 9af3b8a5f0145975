"""The attention layer of a block."""

from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from steps.config.model.settings import ModelConfig
from steps.core.axes import param, sum_over
from steps.core.blocks.context import Context
from steps.core.blocks.positions import rope, with_relative_positions
from steps.core.blocks.primitives import Hidden, add_bias, linear, rms_norm

Heads = Float[Array, "batch seq heads"]


class Attention(eqx.Module):
    """Causal self-attention. Call it as `attention(x, context)`."""

    query: Array
    key: Array
    value: Array
    out: Array
    query_bias: Array | None = None
    key_bias: Array | None = None
    value_bias: Array | None = None
    out_bias: Array | None = None
    query_gain: Array | None = None
    key_gain: Array | None = None
    positions: Array | None = None
    output_gate: Array | None = eqx.field(default=None, kw_only=True)

    @classmethod
    def declare(cls, config: ModelConfig) -> Self:
        """Declare the weights that the model's options call for."""
        d, dim = config.hidden_dim, config.head_size
        widths = {"query": config.num_heads * dim, "key": config.kv_heads * dim, "value": config.kv_heads * dim}
        weights = {name: param(embed=d, heads=width, fused_out=sum(widths.values())) for name, width in widths.items()}
        if config.qkv_bias:
            weights |= {f"{name}_bias": param("bias", heads=width) for name, width in widths.items()}
        if config.bias:
            weights |= {"query_bias": param("bias", heads=widths["query"]), "out_bias": param("bias", width=d)}
        if config.qk_norm_across_heads:
            weights |= {f"{name}_gain": param("gain", heads=widths[name]) for name in ("query", "key")}
        elif config.qk_norm:
            weights |= {f"{name}_gain": param("gain", dim=dim) for name in ("query", "key")}
        if relative := config.relative_positions:
            weights["positions"] = param("positions", frequencies=relative.frequencies, heads=widths["query"])
        if config.attention_gate:
            weights["output_gate"] = param(embed=d, heads=widths["query"])
        return cls(**weights, out=param(residual=True, heads=widths["query"], embed=d))

    def __call__(self, x: Hidden, context: Context) -> Hidden:
        """Apply `mix` and then `project`."""
        return self.project(self.mix(x, context))

    def mix(self, x: Hidden, context: Context) -> Heads:
        """Attend, and return the heads' results side by side."""
        heads = context.attend(*self.query_key_value(x, context)).reshape(*x.shape[:2], -1)
        if not context.config.attention_gate or self.output_gate is None:  # A subclass may use that name otherwise.
            return heads
        return heads * jax.nn.sigmoid(linear(x, self.output_gate))

    def query_key_value(self, x: Hidden, context: Context) -> tuple[Array, Array, Array]:
        """Return the inputs of `context.attend`, normed and rotated, with the axes batch, sequence, head and size."""
        config = context.config

        def to_heads(weight: Array, bias: Array | None, gain: Array | None = None) -> Array:
            heads = linear(x, weight, bias).reshape(*x.shape[:2], -1, config.head_size)
            if gain is None:
                return heads
            return (_norm_across_heads if config.qk_norm_across_heads else rms_norm)(heads, gain, config.norm_eps)

        query = with_score_scale(to_heads(self.query, self.query_bias, self.query_gain), config)
        key = to_heads(self.key, self.key_bias, self.key_gain)
        if self.positions is None:
            query, key = rope(query, context.rotation), rope(key, context.rotation)
        else:
            query, key = with_relative_positions(query, key, self.positions, context.rotation)
        return query, key, to_heads(self.value, self.value_bias)

    def project(self, heads: Heads) -> Hidden:
        """Multiply the result of `mix` by the output matrix, and sum it over the devices that share the heads."""
        return add_bias(sum_over("tensor", linear(heads, self.out)), self.out_bias)


def with_score_scale(query: Array, config: ModelConfig) -> Array:
    """The kernels divide scores by the square root of the head size, so any other scale goes on the queries."""
    return query if config.attention_scale is None else query * (config.attention_scale * config.head_size**0.5)


def _norm_across_heads(heads: Array, gain: Array, eps: float) -> Array:
    """Apply one RMSNorm to all heads, which may be spread along the tensor axis."""
    wide = heads.astype(jnp.float32)
    square = sum_over("tensor", jnp.mean(wide * wide, axis=(2, 3), keepdims=True)) / lax.axis_size("tensor")
    return (wide * lax.rsqrt(square + eps) * gain.reshape(1, 1, *heads.shape[2:])).astype(heads.dtype)
