"""What a block is given besides its input, and what it can report besides its output."""

import zlib
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from infra import InputError
from steps.config.model.settings import ModelConfig
from steps.core.blocks.positions import Rotation
from steps.core.blocks.token_weights import TokenWeights
from steps.core.kernels.kernel_set import KernelSet


class Routing(NamedTuple):
    """The router's losses and load. Each is computed per sequence, and then summed over the sequences."""

    balance_loss: Float[Array, ""]
    z_loss: Float[Array, ""]
    load: Float[Array, " experts"]  # Each expert's share of the assignments.


class Report(NamedTuple):
    """What one layer has reported. Every value is a sum over sequences, so that micro-batches and devices add up."""

    routing: Routing | None
    losses: dict[str, Array]
    metrics: dict[str, Array]
    observed: dict[str, Array]


def unwatched(x: Array, name: str, layer: Any = None) -> Array:
    return x


class Context(NamedTuple):
    """What a block is given besides its input, and how it reports losses and metrics."""

    config: ModelConfig  # The settings of this layer: see `ModelConfig.at_layer`.
    platform: str
    rotation: Rotation
    # Causal attention on (batch, seq, heads or kv, dim). It takes `window=`, which defaults to the layer's.
    attend: Callable[..., Array]
    layer: Any = 0  # The block's number, which may be traced.
    watch: Callable[..., Array] = unwatched  # Returns an activation unchanged, and may record it.
    report: Report | None = None
    random_keys: Array | None = None  # In training, a key for each sequence.
    kernels: KernelSet = KernelSet("cpu")
    token_weights: TokenWeights | None = None  # In training on conversations. Its `shares` are 0 at padding.

    def with_window(self, window: int | None) -> "Context":
        """Return a context in which a query sees `window` tokens, counting its own, or with None all of them."""
        return self._replace(attend=partial(self.attend, window=window))

    def add_loss(self, name: str, value: Array) -> None:
        """Add the mean of `value` to the loss. Terms are summed over layers, and logged as `block/loss/NAME`.

        Here and in `log`, the mean leaves out padding if the first two axes of `value` are the batch and the sequence.
        """
        if self.report:
            self.report.losses[name] = self.report.losses.get(name, 0) + self._sum_of_means(value)

    def log(self, name: str, value: Array) -> None:
        """Log the mean of `value`, over the batch and the layers that log it, as `block/NAME`."""
        if self.report:
            if name in self.report.metrics:
                raise InputError(f"a layer logs {name!r} twice; give each value its own name")
            self.report.metrics[name] = self._sum_of_means(value)

    def observe(self, name: str, value: Float[Array, "batch ..."]) -> None:
        """Pass the mean of `value` along its first axis, over the whole batch, to the block's `next_state`."""
        if value.shape[:1] != (self._sequences,):
            raise InputError(f"the first axis of what is observed must be the batch, and {name!r} is {value.shape}")
        if self.report:
            self.report.observed[name] = jnp.sum(value.astype(jnp.float32), axis=0)

    def dropout(
        self, x: Float[Array, "batch ..."], name: str, rate: float | None = None, *, sharded: bool | None = None
    ) -> Array:
        """In training, drop elements at the model's rate or at `rate`. Each place that drops needs its own `name`.

        `sharded` says whether the last axis is `heads` or `mlp`. It may be left out for an axis of `hidden_dim`.
        """
        if sharded is None and self.random_keys is not None and x.shape[-1] != self.config.hidden_dim:
            raise InputError(f"say whether the last axis of {name!r} is heads or mlp: pass sharded=True or False")
        rate = self.config.dropout if rate is None else rate
        return dropout(x, self.random_keys, rate, name, self.layer, sharded=bool(sharded))

    @property
    def _sequences(self) -> int:
        return len(self.rotation[0])

    def _sum_of_means(self, value: Array) -> Array:
        value = jnp.asarray(value, jnp.float32)
        if self.token_weights and value.shape[:2] == self.token_weights.shares.shape:
            return self.token_weights.sum_of_means(value)
        return jnp.mean(value) * self._sequences


def dropout(
    x: Array, random_keys: Array | None, rate: float, name: str, layer: Any = 0, *, sharded: bool = False
) -> Array:
    """The mask depends on each sequence's key, the layer and the name, and so not on how a batch is split."""
    if random_keys is None or not rate:
        return x

    def draw(key: Array) -> Array:
        key = key_for(key, layer, name)
        if not sharded:
            return jax.random.bernoulli(key, 1 - rate, x.shape[1:])
        whole = jax.random.bernoulli(key, 1 - rate, (*x.shape[1:-1], x.shape[-1] * lax.axis_size("tensor")))
        return lax.dynamic_slice_in_dim(whole, lax.axis_index("tensor") * x.shape[-1], x.shape[-1], axis=-1)

    return jnp.where(jax.vmap(draw)(random_keys), x / (1 - rate), 0)


def key_for(key: Array, layer: Any, name: str) -> Array:
    return jax.random.fold_in(jax.random.fold_in(key, layer), np.uint32(zlib.crc32(name.encode())))
