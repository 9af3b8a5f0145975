"""The small pieces that every layer is built from."""

from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from steps.config.model.settings import ModelConfig
from steps.core.axes import param
from steps.core.kernels.float8 import float8_matmul
from steps.core.kernels.matmul import matmul

Hidden = Float[Array, "batch seq embed"]

# While a block with FP8 matmuls is traced, this is "scaled" or "unscaled". JAX keeps the traces for each value apart.
float8_mode = jax.make_user_context(default_value=None)


def rms_norm(x: Array, gain: Array, eps: float) -> Array:
    """Divide the last axis by its root mean square, in float32, and multiply it by `gain`."""
    wide = x.astype(jnp.float32)
    scale = lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + eps)
    return (wide * scale * jnp.broadcast_to(gain, x.shape)).astype(x.dtype)


class Norm(eqx.Module):
    """LayerNorm if it has a bias, and else RMSNorm."""

    gain: Array
    bias: Array | None

    @classmethod
    def declare(cls, config: ModelConfig) -> Self:
        """Declare a norm of the model's kind and width."""
        width = config.hidden_dim
        return cls(param("gain", width=width), param("bias", width=width) if config.norm == "layer" else None)

    def __call__(self, x: Hidden, config: ModelConfig) -> Hidden:
        """Normalise the last axis. In a block, pass `context.config`."""
        if self.bias is None:
            return rms_norm(x, self.gain, config.norm_eps)
        wide = x.astype(jnp.float32)
        centred = wide - jnp.mean(wide, axis=-1, keepdims=True)
        return add_bias(rms_norm(centred, self.gain, config.norm_eps), self.bias).astype(x.dtype)


def as_rows(x: Array) -> Array:
    return x.reshape(-1, x.shape[-1])


def add_bias(x: Array, bias: Array | None) -> Array:
    return x if bias is None else (x + jnp.broadcast_to(bias, x.shape)).astype(x.dtype)


def linear(x: Array, weight: Array, bias: Array | None = None) -> Array:
    """Multiply the last axis of `x` by a weight of the shape (in, out). A run's `matmul=float8` applies here."""
    mode = float8_mode.value
    rows = float8_matmul(as_rows(x), weight, mode == "scaled") if mode else matmul(as_rows(x), weight)
    return add_bias(rows.reshape(*x.shape[:-1], -1), bias)
