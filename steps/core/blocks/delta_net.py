"""Gated DeltaNet, as Qwen3-Next has it: a short convolution, the gated delta rule, and a gated norm."""

from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from steps.config.model.settings import ModelConfig
from steps.core.axes import param, sum_over
from steps.core.blocks.context import Context
from steps.core.blocks.primitives import Hidden, add_bias, float8_mode, linear, rms_norm
from steps.core.blocks.self_attention import Heads
from steps.core.kernels.delta_rule import delta_rule
from steps.core.mesh.split_rows import by_heads, whole_rows

_LENGTH_EPS = 1e-6


class GatedDeltaNet(eqx.Module):
    """A linear attention whose state is cleared at each document. Call it as `layer(x, context)`."""

    query: Array
    key: Array
    value: Array
    gate: Array
    strength: Array
    decay: Array
    query_conv: Array  # A convolution's last row is for the token itself.
    key_conv: Array
    value_conv: Array
    decay_bias: Array
    log_rate: Array
    gain: Array
    out: Array

    @classmethod
    def declare(cls, config: ModelConfig) -> Self:
        """Declare a layer with the sizes in `config.delta_net`."""
        sizes, d = config.delta_net, config.hidden_dim
        assert sizes is not None
        widths = {"query": sizes.key_width, "key": sizes.key_width, "value": sizes.value_width}
        return cls(
            **{name: param(embed=d, heads=width) for name, width in widths.items()},
            **{f"{name}_conv": param("filter", taps=sizes.conv_size, heads=width) for name, width in widths.items()},
            gate=param(embed=d, heads=sizes.value_width),
            strength=param(embed=d, heads=sizes.value_heads),
            decay=param(embed=d, heads=sizes.value_heads),
            decay_bias=param("bias", heads=sizes.value_heads, initializer=1.0),
            log_rate=param("bias", heads=sizes.value_heads, initializer=_draw_log_rates),
            # With the role "bias" it is stored as it is used, also in a model whose gains are centred on zero.
            gain=param("bias", size=sizes.value_size, initializer=1.0),
            out=param(residual=True, heads=sizes.value_width, embed=d),
        )

    def __call__(self, x: Hidden, context: Context) -> Hidden:
        """Apply `mix` and then `project`."""
        return self.project(self.mix(x, context))

    def mix(self, x: Hidden, context: Context) -> Heads:
        """Run the recurrence, and return the heads' normed and gated results side by side."""
        heads, value_size = len(self.log_rate), len(self.gain)
        assert context.config.delta_net is not None
        key_size = context.config.delta_net.key_size

        def to_heads(weight: Array, conv: Array, size: int) -> Array:
            wide = linear(x, weight)
            mixed = sum(context.shift(wide, by) * conv[-1 - by][None, None] for by in range(len(conv)))
            found = jax.nn.silu(mixed).reshape(*x.shape[:2], -1, size)
            return jnp.repeat(found, heads // found.shape[2], axis=2)

        query = _unit_length(to_heads(self.query, self.query_conv, key_size)) * key_size**-0.5
        key = _unit_length(to_heads(self.key, self.key_conv, key_size))
        value = to_heads(self.value, self.value_conv, value_size)
        with float8_mode(None):  # These two are small, and their errors would add up along the sequence.
            strength = jax.nn.sigmoid(linear(x, self.strength).astype(jnp.float32))
            duration = jax.nn.softplus(add_bias(linear(x, self.decay).astype(jnp.float32), self.decay_bias))
        log_decay = -jnp.exp(self.log_rate)[None, None] * duration

        def recur(query: Array, *others: Array) -> Array:
            state = context.recall("delta rule", jnp.zeros((len(x), query.shape[2], key_size, value_size), jnp.float32))
            mixed, state = delta_rule(query, *others, whole_rows(context.positions) == 0, state)
            context.remember("delta rule", state)
            return mixed

        mixed = by_heads(recur, query, key, value, log_decay, strength)
        normed = rms_norm(mixed, self.gain, context.config.norm_eps).reshape(*x.shape[:2], -1)
        return normed.astype(x.dtype) * jax.nn.silu(linear(x, self.gate))

    def project(self, heads: Heads) -> Hidden:
        """Multiply the result of `mix` by the output matrix, and sum it over the devices that share the heads."""
        return sum_over("tensor", linear(heads, self.out))


def _unit_length(x: Array) -> Array:
    return x * lax.rsqrt(jnp.sum(x * x, axis=-1, keepdims=True) + _LENGTH_EPS)


def _draw_log_rates(key: Array, shape: tuple[int, ...]) -> Array:
    return jnp.log(jax.random.uniform(key, shape, minval=0.01, maxval=16))
