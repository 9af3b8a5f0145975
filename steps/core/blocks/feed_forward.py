"""The feed-forward layer of a block: a dense MLP, or routed experts."""

from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from infra import InputError
from steps.config.model.checks import GATED_ACTIVATIONS
from steps.config.model.settings import ModelConfig
from steps.core.axes import param, sum_over
from steps.core.blocks.channels.reports import Routing
from steps.core.blocks.context import Context
from steps.core.blocks.primitives import Hidden, add_bias, as_rows, linear
from steps.core.blocks.routing import choose_experts, routing_losses, weigh_experts, weighted_routing_losses
from steps.core.kernels.activations import ACTIVATIONS
from steps.core.kernels.experts.exchange import exchange_with_experts
from steps.core.kernels.saving import as_operand

_SHORTFALL = "shortfall of expert assignments"


class Mlp(eqx.Module):
    """A dense feed-forward layer. It has a gate if its activation is a gated one."""

    gate: Array | None
    up: Array
    down: Array
    gate_bias: Array | None = None
    up_bias: Array | None = None
    down_bias: Array | None = None
    activation: str | None = eqx.field(default=None, static=True, kw_only=True)  # None is SwiGLU or ReLU.

    @classmethod
    def declare(cls, config: ModelConfig, mlp: int, **stack: Any) -> Self:
        """Declare a layer of the width `mlp`, with the model's activation."""
        embed, gated = config.hidden_dim, config.activation in GATED_ACTIVATIONS
        wide, bias = param(**stack, embed=embed, mlp=mlp), param("bias", mlp=mlp)
        biases = (bias if gated else None, bias, param("bias", width=embed)) if config.bias else ()
        down = param(residual=True, **stack, mlp=mlp, embed=embed)
        return cls(wide if gated else None, wide, down, *biases, activation=config.activation)

    @property
    def activation_name(self) -> str:
        return self.activation or ("relu" if self.gate is None else "swiglu")

    def partial(self, x: Hidden) -> Hidden:
        """Return this device's partial output, which the caller must sum over the tensor axis."""
        up = linear(x, self.up, self.up_bias)
        wide = [up] if self.gate is None else [linear(x, self.gate, self.gate_bias), up]
        return linear(as_operand(ACTIVATIONS[self.activation_name](*wide)), self.down)

    def __call__(self, x: Hidden, context: Context) -> tuple[Hidden, None]:
        """Return the output, and None in place of a `Routing`."""
        return add_bias(sum_over("tensor", self.partial(x)), self.down_bias), None


class Moe(eqx.Module):
    """A mixture of experts with top-k routing. No token is ever dropped."""

    router: Array
    experts: Mlp
    shared: Mlp | None
    balance_bias: Array | None = eqx.field(default=None, kw_only=True)
    shared_gate: Array | None = eqx.field(default=None, kw_only=True)

    @classmethod
    def declare(cls, config: ModelConfig) -> Self:
        """Declare the router, the routed experts and any shared expert."""
        router, shared = param("router", embed=config.hidden_dim, choices=config.num_experts), None
        if config.shared_expert_intermediate_dim:
            shared = Mlp.declare(config, config.shared_expert_intermediate_dim)
        bias = None if config.balance_bias_rate is None else param("state", choices=config.num_experts)
        gate = param("router", embed=config.hidden_dim, choices=1) if config.shared_expert_gate else None
        experts = Mlp.declare(config, config.expert_size, experts=config.num_experts)
        return cls(router, experts, shared, balance_bias=bias, shared_gate=gate)

    def __call__(self, x: Hidden, context: Context) -> tuple[Hidden, Routing]:
        """Return the output and the `Routing`. The router's losses count whether or not the block returns that too."""
        config, logits = context.config, jnp.matmul(x.astype(jnp.float32), self.router, precision="highest")
        chosen = choose_experts(logits, self.balance_bias, config)
        weights = weigh_experts(logits, chosen, config)
        if (counted := context.token_weights) and counted.shares.shape != x.shape[:2]:
            raise InputError(
                f"to leave out the padding of conversations, the experts need the batch and the sequence, "
                f"{counted.shares.shape}, as their input's first axes, not {x.shape[:2]}; reshape it"
            )
        if self.balance_bias is not None:
            self._observe_load(chosen, context)
        # Padding would all go to the same experts, and overfill their buffers.
        sent = jnp.where(counted.shares[..., None] > 0, chosen, -1) if counted else chosen
        y = self._routed(as_rows(x), as_rows(sent), as_rows(weights), context).reshape(x.shape)
        if self.shared:
            shared = self.shared.partial(x)
            y += self._gated(shared, x) if config.shared_expert_gate else shared
        y = sum_over("tensor", y)
        if counted:
            routing = weighted_routing_losses(logits, chosen, counted, config)
        else:
            routing = routing_losses(logits, chosen, config)
        if context.report:
            context.report.add_routing(routing)
        return y, routing

    def next_state(self, observed: dict[str, Array], config: ModelConfig) -> Self:
        """Raise the bias of each expert with less than an even load, and lower the others (arXiv 2408.15664)."""
        if self.balance_bias is None or not config.balance_bias_rate or _SHORTFALL not in observed:
            return self
        bias = self.balance_bias + config.balance_bias_rate * jnp.sign(observed[_SHORTFALL])
        return eqx.tree_at(lambda moe: moe.balance_bias, self, bias)

    def _observe_load(self, chosen: Array, context: Context) -> None:
        """Whole numbers add up alike in any order, so the sign in `next_state` is the same on any mesh."""
        experts = self.router.shape[-1]
        assigned = jax.nn.one_hot(chosen, experts)
        if context.token_weights:
            assigned *= (context.token_weights.shares > 0)[..., None, None]
        counts = sum_over("context", jnp.sum(assigned, axis=(1, 2)))
        context.observe(_SHORTFALL, jnp.sum(counts, axis=1, keepdims=True) - experts * counts, part=self)

    def _gated(self, shared: Hidden, x: Hidden) -> Hidden:
        assert self.shared_gate is not None
        gate = jax.nn.sigmoid(jnp.matmul(x.astype(jnp.float32), self.shared_gate, precision="highest"))
        return shared * gate.astype(shared.dtype)

    def _routed(self, x: Array, chosen: Array, weights: Array, context: Context) -> Array:
        mlp = self.experts
        experts = tuple(matrix for matrix in (mlp.gate, mlp.up, mlp.down) if matrix is not None)
        return exchange_with_experts(x, chosen, weights, experts, context.kernels, mlp.activation_name)
