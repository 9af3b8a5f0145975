"""A transformer block. The `declare` method of each layer returns that layer with a `Param` for each weight."""

from typing import Any, Self

import equinox as eqx

from steps.config.model.settings import ModelConfig
from steps.core.blocks.channels.reports import Routing
from steps.core.blocks.context import Context
from steps.core.blocks.delta_net import GatedDeltaNet
from steps.core.blocks.feed_forward import Mlp, Moe
from steps.core.blocks.latent_attention import LatentAttention
from steps.core.blocks.primitives import Hidden, Norm
from steps.core.blocks.self_attention import Attention
from steps.core.blocks.unit_scaling import scaled
from steps.core.kernels.saving import as_operand


class Block(eqx.Module):
    """One layer of the model. `block(x, context)` returns the new `x`, and the feed-forward layer's `Routing`."""

    attention_norm: Norm
    attention: Attention | LatentAttention | GatedDeltaNet
    feed_forward_norm: Norm
    feed_forward: Mlp | Moe
    # Only a block with norms on both sides of each branch has these.
    attention_out_norm: Norm | None = eqx.field(default=None, kw_only=True)
    feed_forward_out_norm: Norm | None = eqx.field(default=None, kw_only=True)

    @classmethod
    def declare(cls, config: ModelConfig, **further: Any) -> Self:
        """Declare the stock parts. A subclass passes its own fields, and any parts that it replaces, as `further`."""
        norm = Norm.declare(config)
        attention = LatentAttention if config.latent_attention else Attention
        parts: dict[str, Any] = {
            "attention_norm": norm,
            "attention": (GatedDeltaNet if config.delta_net else attention).declare(config),
            "feed_forward_norm": norm,
            "feed_forward": Moe.declare(config) if config.num_experts else Mlp.declare(config, config.intermediate_dim),
        }
        if config.norm_placement == "sandwich":
            parts |= {"attention_out_norm": norm, "feed_forward_out_norm": norm}
        return cls(**parts | further)

    def __call__(self, x: Hidden, context: Context) -> tuple[Hidden, Routing | None]:
        """Apply attention and then the feed-forward layer, each in a residual connection."""
        first = _Residual("attention", self.attention_norm, self.attention_out_norm, context, 2 * context.layer)
        attended = first.join(x, self.attention(first.split(x), context))
        second = _Residual(
            "feed_forward", self.feed_forward_norm, self.feed_forward_out_norm, context, 2 * context.layer + 1
        )
        y, routing = self.feed_forward(second.split(x if context.config.parallel_residual else attended), context)
        return second.join(attended, y), routing


class _Residual:
    """The residual connection around the model's n-th branch.

    `split` returns the branch's input, and `join` adds its output. Under unit scaling, the backward pass applies the
    branch's factor √α at its input instead of its output, so that the gradients inside the branch are not made small.
    """

    def __init__(self, name: str, norm: Norm, out_norm: Norm | None, context: Context, n: Any) -> None:
        self._name, self._norm, self._context, self._config = name, norm, context, context.config
        self._out_norm = norm if self._config.norm_placement == "branch" else out_norm
        self._alpha: Any = 1 / (1 + n) if self._config.residual_alpha == "mean" else self._config.residual_alpha

    def split(self, x: Hidden) -> Hidden:
        x = scaled(x, 1.0, self._alpha**0.5) if self._config.unit_scale else x
        return as_operand(self._norm(x, self._config)) if self._config.norm_placement in ("pre", "sandwich") else x

    def join(self, x: Hidden, y: Hidden) -> Hidden:
        y = self._context.watch(y, self._name, self._context.layer)
        if report := self._context.report:
            report.meter.add_activation(self._name, y)
        y = self._context.dropout(self._out_norm(y, self._config) if self._out_norm else y, self._name)
        if self._alpha is not None:
            kept, added = (1 - self._alpha) ** 0.5, self._alpha**0.5
            x, y = scaled(x, kept, kept), scaled(y, added, 1.0 if self._config.unit_scale else added)
        return self._norm(x + y, self._config) if self._config.norm_placement == "post" else x + y
