"""Models with blocks of their own, written as a user would, with public names only."""

from dataclasses import dataclass, replace

import equinox as eqx
import jax
import jax.numpy as jnp

from steps import ModelConfig
from steps.core.layers import Block, linear, param
from tests.support.training import DENSE


class HookedBlock(Block):
    """It uses every hook: a gate on each head, a loss term, a metric, dropout, a window, and a running mean."""

    gate: jax.Array
    mean: jax.Array
    window: int | None = eqx.field(static=True)

    def __call__(self, x, context):
        context.observe("input", x.mean(axis=1))
        normed = self.attention_norm(x - self.mean[None, None], context.config)
        gate = jax.nn.sigmoid(linear(normed, self.gate))
        context.add_loss("gate", 0.5 * gate**2)
        context.log("gate", gate)
        context.log("layer", context.layer)
        mixed = self.attention.mix(normed, context.with_window(self.window))
        x += context.dropout(self.attention.project(gate * context.dropout(mixed, "heads", sharded=True)), "gated")
        y, routing = self.feed_forward(self.feed_forward_norm(x, context.config), context)
        return x + y, routing

    def next_state(self, observed, config):
        return replace(self, mean=0.9 * self.mean + 0.1 * observed["input"])


@dataclass(frozen=True, kw_only=True)
class HookedModel(ModelConfig):
    """The second layer is a stock one, and only the first has a window."""

    def declare_layer(self, layer):
        if layer == 1:
            return None
        gate = param(embed=self.hidden_dim, heads=self.num_heads * self.head_size)
        mean = param("state", embed=self.hidden_dim)
        return HookedBlock.declare(self, gate=gate, mean=mean, window=None if layer else 4)


HOOKED = HookedModel(**vars(replace(DENSE, num_layers=3)))


class LoopingBlock(Block):
    def __call__(self, x, context):
        out = self.attention.out
        settled = jax.lax.while_loop(lambda a: jnp.abs(a).max() > 1, lambda a: a @ out / 9, jax.lax.stop_gradient(x))
        return super().__call__(x + settled, context)


@dataclass(frozen=True, kw_only=True)
class LoopingModel(ModelConfig):
    def declare_block(self):
        return LoopingBlock.declare(self)


class FaultyBlock(Block):
    def __call__(self, x, context):
        y, routing = super().__call__(x, context)
        config, fixed = context.config, jax.lax.stop_gradient(y)

        def at(step, value, otherwise):
            return jnp.where((context.layer == config.layer) & (context.step == step), value, otherwise)

        y = fixed + (y - fixed) * at(config.steep_at, 300, at(config.nan_gradient_at, 1e30, 1))
        return y + at(config.loud_at, 50 * jnp.roll(fixed, 1, axis=-1), at(config.nan_at, jnp.nan, 0)), routing


@dataclass(frozen=True, kw_only=True)
class FaultyModel(ModelConfig):
    """In one layer, each of four steps has a fault: two in the forward pass, and two in the backward pass alone."""

    layer: int
    loud_at: int
    nan_at: int
    steep_at: int
    nan_gradient_at: int

    def declare_block(self):
        return FaultyBlock.declare(self)
