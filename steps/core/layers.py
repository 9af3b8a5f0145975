"""The parts of a transformer block. `declare` gives a part with a `Param` for each weight."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from steps.core.axes import param, sum_over
from steps.core.kernels.experts import apply_experts
from steps.core.kernels.matmul import matmul
from steps.core.positions import Rotation, rope, with_relative_positions
from steps.core.unit_scaling import scaled
from steps.model_config import ModelConfig

__all__ = ["Block", "Context", "Norm", "linear"]

Hidden = Float[Array, "batch seq embed"]


def unwatched(x: Array, name: str, layer: Any = None) -> Array:
    return x


class Context(NamedTuple):
    """What a block needs besides its input."""

    config: ModelConfig
    platform: str
    rotation: Rotation
    attend: Callable[[Array, Array, Array], Array]  # Causal attention on (batch, seq, heads or kv, dim).
    layer: Any = 0  # The block's number, which may be traced.
    watch: Callable[..., Array] = unwatched  # Passes an activation through, and may take note of it.


class Routing(NamedTuple):
    """Summed over sequences, each of which counts once."""

    balance_loss: Float[Array, ""]
    z_loss: Float[Array, ""]
    load: Float[Array, " experts"]  # Each expert's share of the assignments.


def rms_norm(x: Array, gain: Array, eps: float) -> Array:
    wide = x.astype(jnp.float32)
    scale = lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + eps)
    return (wide * scale * jnp.broadcast_to(gain, x.shape)).astype(x.dtype)


class Norm(eqx.Module):
    """LayerNorm if it has a bias, and else RMSNorm."""

    gain: Array
    bias: Array | None

    @classmethod
    def declare(cls, config: ModelConfig) -> Self:
        width = config.hidden_dim
        return cls(param("gain", width=width), param("bias", width=width) if config.norm == "layer" else None)

    def __call__(self, x: Hidden, config: ModelConfig) -> Hidden:
        if self.bias is None:
            return rms_norm(x, self.gain, config.norm_eps)
        wide = x.astype(jnp.float32)
        centred = wide - jnp.mean(wide, axis=-1, keepdims=True)
        return _biased(rms_norm(centred, self.gain, config.norm_eps), self.bias).astype(x.dtype)


def _rows(x: Array) -> Array:
    return x.reshape(-1, x.shape[-1])


def _biased(x: Array, bias: Array | None) -> Array:
    return x if bias is None else (x + jnp.broadcast_to(bias, x.shape)).astype(x.dtype)


def linear(x: Array, weight: Array, bias: Array | None = None) -> Array:
    return _biased(matmul(_rows(x), weight).reshape(*x.shape[:-1], -1), bias)


class Attention(eqx.Module):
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

    @classmethod
    def declare(cls, config: ModelConfig) -> Self:
        d, dim = config.hidden_dim, config.head_size
        widths = {"query": config.num_heads * dim, "key": config.kv_heads * dim, "value": config.kv_heads * dim}
        weights = {name: param(embed=d, heads=width, fused_out=sum(widths.values())) for name, width in widths.items()}
        if config.qkv_bias:
            weights |= {f"{name}_bias": param("bias", heads=width) for name, width in widths.items()}
        if config.bias:
            weights |= {"query_bias": param("bias", heads=widths["query"]), "out_bias": param("bias", width=d)}
        if config.qk_norm:
            weights |= {f"{name}_gain": param("gain", dim=dim) for name in ("query", "key")}
        if relative := config.relative_positions:
            weights["positions"] = param("positions", frequencies=relative.frequencies, heads=widths["query"])
        return cls(**weights, out=param(residual=True, heads=widths["query"], embed=d))

    def __call__(self, x: Hidden, context: Context) -> Hidden:
        def project(weight: Array, bias: Array | None, gain: Array | None = None) -> Array:
            heads = linear(x, weight, bias).reshape(*x.shape[:2], -1, context.config.head_size)
            return heads if gain is None else rms_norm(heads, gain, context.config.norm_eps)

        query = project(self.query, self.query_bias, self.query_gain)
        key = project(self.key, self.key_bias, self.key_gain)
        if self.positions is None:
            query, key = rope(query, context.rotation), rope(key, context.rotation)
        else:
            query, key = with_relative_positions(query, key, self.positions, context.rotation)
        mixed = context.attend(query, key, project(self.value, self.value_bias))
        return _biased(sum_over("tensor", linear(mixed.reshape(*x.shape[:2], -1), self.out)), self.out_bias)


class Mlp(eqx.Module):
    """SwiGLU if it has a gate, and else ReLU."""

    gate: Array | None
    up: Array
    down: Array
    gate_bias: Array | None = None
    up_bias: Array | None = None
    down_bias: Array | None = None

    @classmethod
    def declare(cls, config: ModelConfig, mlp: int, **stack: Any) -> Self:
        embed, gated = config.hidden_dim, config.activation == "swiglu"
        wide, bias = param(**stack, embed=embed, mlp=mlp), param("bias", mlp=mlp)
        biases = (bias if gated else None, bias, param("bias", width=embed)) if config.bias else ()
        return cls(wide if gated else None, wide, param(residual=True, **stack, mlp=mlp, embed=embed), *biases)

    def partial(self, x: Hidden) -> Hidden:
        """This device's term of the sum over the tensor axis."""
        up = linear(x, self.up, self.up_bias)
        inner = jax.nn.relu(up) if self.gate is None else jax.nn.silu(linear(x, self.gate, self.gate_bias)) * up
        return linear(inner, self.down)

    def __call__(self, x: Hidden, context: Context) -> tuple[Hidden, None]:
        return _biased(sum_over("tensor", self.partial(x)), self.down_bias), None


class Moe(eqx.Module):
    """No token is ever dropped."""

    router: Array
    experts: Mlp
    shared: Mlp | None

    @classmethod
    def declare(cls, config: ModelConfig) -> Self:
        router, shared = param("router", embed=config.hidden_dim, choices=config.num_experts), None
        if config.shared_expert_intermediate_dim:
            shared = Mlp.declare(config, config.shared_expert_intermediate_dim)
        return cls(router, Mlp.declare(config, config.intermediate_dim, experts=config.num_experts), shared)

    def __call__(self, x: Hidden, context: Context) -> tuple[Hidden, Routing]:
        logits = jnp.matmul(x.astype(jnp.float32), self.router, precision="highest")
        top, chosen = lax.top_k(logits, context.config.num_experts_per_token)
        y = self._routed(_rows(x), _rows(chosen), _rows(jax.nn.softmax(top)), context).reshape(x.shape)
        if self.shared:
            y += self.shared.partial(x)
        return sum_over("tensor", y), routing_losses(logits, chosen)

    def _routed(self, x: Array, chosen: Array, weights: Array, context: Context) -> Array:
        """Along the expert axis each device sees all tokens, and works on those that chose one of its experts."""
        assert self.experts.gate is not None
        experts, shards = (self.experts.gate, self.experts.up, self.experts.down), lax.axis_size("expert")
        if shards == 1:
            return apply_experts(x, chosen, weights, experts, context.platform)
        x, chosen, weights = lax.all_gather((x, chosen, weights), "expert", tiled=True)
        local = chosen - lax.axis_index("expert") * len(self.experts.up)
        return lax.psum_scatter(
            apply_experts(x, local, weights, experts, context.platform, shards), "expert", tiled=True
        )


def routing_losses(logits: Float[Array, "batch seq experts"], chosen: Int[Array, "batch seq k"]) -> Routing:
    """The balance loss is 1 for even routing. It is taken per sequence, so no split of the batch can change it."""
    experts = logits.shape[-1]
    load = jnp.mean(jax.nn.one_hot(chosen, experts), axis=(1, 2))
    probability = jnp.mean(jax.nn.softmax(logits), axis=1)
    z_loss = jnp.mean(jax.nn.logsumexp(logits, axis=-1) ** 2, axis=1)
    return Routing(experts * jnp.sum(load * probability), jnp.sum(z_loss), jnp.sum(load, axis=0))


class Block(eqx.Module):
    attention_norm: Norm
    attention: Attention
    feed_forward_norm: Norm
    feed_forward: Mlp | Moe

    @classmethod
    def declare(cls, config: ModelConfig) -> Self:
        feed_forward = Moe.declare(config) if config.num_experts else Mlp.declare(config, config.intermediate_dim)
        return cls(Norm.declare(config), Attention.declare(config), Norm.declare(config), feed_forward)

    def __call__(self, x: Hidden, context: Context) -> tuple[Hidden, Routing | None]:
        config, watch, layer = context.config, context.watch, context.layer
        first = _Residual(self.attention_norm, config, 2 * layer)
        x = first.join(x, watch(self.attention(first.split(x), context), "attention", layer))
        second = _Residual(self.feed_forward_norm, config, 2 * layer + 1)
        y, routing = self.feed_forward(second.split(x), context)
        return second.join(x, watch(y, "feed_forward", layer)), routing


class _Residual:
    """The way into the model's n-th branch, and out of it.

    Under unit scaling the branch's weight meets the gradient at its input, so that none inside is made small.
    """

    def __init__(self, norm: Norm, config: ModelConfig, n: Any) -> None:
        self._norm, self._config = norm, config
        self._alpha: Any = 1 / (1 + n) if config.residual_alpha == "mean" else config.residual_alpha

    def split(self, x: Hidden) -> Hidden:
        x = scaled(x, 1.0, self._alpha**0.5) if self._config.unit_scale else x
        return self._norm(x, self._config) if self._config.norm_placement == "pre" else x

    def join(self, x: Hidden, y: Hidden) -> Hidden:
        if self._alpha is not None:
            kept, added = (1 - self._alpha) ** 0.5, self._alpha**0.5
            x, y = scaled(x, kept, kept), scaled(y, added, 1.0 if self._config.unit_scale else added)
        return x + y if self._config.norm_placement == "pre" else self._norm(x + y, self._config)
