"""What a part of the model is given besides its input, and what it can pass on besides its output."""

import zlib
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, PyTree

from infra import InputError
from infra.errors import require_int
from steps.config.model.settings import ModelConfig
from steps.core.blocks.channels.memory import Memory
from steps.core.blocks.channels.reports import Reporter
from steps.core.blocks.channels.shared_values import SharedValues
from steps.core.blocks.place import Targets
from steps.core.blocks.positions import Rotation
from steps.core.blocks.token_weights import TokenWeights
from steps.core.kernels.kernel_set import KernelSet
from steps.core.mesh import split_rows


def unwatched(x: Array, name: str, layer: Any = None) -> Array:
    return x


class Context(NamedTuple):
    """What a block is given besides its input, and how it reports, shares and remembers values."""

    config: ModelConfig  # The settings of this layer: see `ModelConfig.at_layer`.
    layer: Any  # The block's number, which may be traced. For the embedding and the head it is `num_layers`.
    tokens: Int[Array, "batch seq"]
    segments: Int[Array, "batch seq"]  # The number of each token's document within its row, from 0.
    positions: Int[Array, "batch seq"]  # Each token's distance from the start of its document.
    step: Int[
        Array, ""
    ]  # The training step, from 1. When weights are scored or sampled, it is the step that made them.
    dtype: str  # The type in which this part computes.
    token_weights: TokenWeights | None  # In training on conversations. Its `shares` are 0 at padding.
    platform: str
    kernels: KernelSet
    rotation: Rotation
    # `attend(query, key, value)` is the layer's causal attention, on arrays of (batch, sequence, head, size).
    attend: Callable[..., Array]
    watch: Callable[..., Array]  # Returns an activation unchanged, and may record it.
    shared_values: SharedValues
    memory: Memory
    # These three are None outside training.
    report: Reporter | None
    targets: Targets | None
    random_keys: Array | None  # One for each sequence.

    def with_window(self, window: int | None) -> "Context":
        """Return a context in which a query sees `window` tokens, counting its own, or with None all of them."""
        if isinstance(window, jax.Array):
            raise InputError("a window is a plain number, so it cannot follow context.step; choose it in declare_layer")
        return self._replace(attend=partial(self.attend, window=window))

    def share(self, name: str, value: Array) -> None:
        """Offer a value to the later layers and to the head."""
        self.shared_values.write(name, value)

    def shared(self, name: str, default: Array, *, layer: Any = None) -> Array:
        """Return the value that was last shared under `name`, or the one that an earlier `layer` shared.

        `default` stands in where there is none yet, and gives the value's shape and type. `layer` may be traced.
        """
        if self.config.unit_scale:
            raise InputError(
                "under unit_scale, a shared value would add gradients of different scales; drop one of them"
            )
        return self.shared_values.read(name, default, layer)

    def recall(self, name: str, initial: PyTree) -> PyTree:
        """In generation, return what this layer remembered after the earlier tokens. Otherwise return `initial`."""
        return self.memory.recall(name, initial)

    def remember(self, name: str, value: PyTree) -> None:
        """Keep the state after the last token for the next `recall`.

        Its first axis is the batch, and its shape must not depend on the sequence's.
        """
        self.memory.remember(name, value)

    def shift(self, x: Float[Array, "batch seq ..."], by: int = 1) -> Array:
        """Give each token the value of the one `by` places before it, or zeros if its document has none."""
        require_int("the distance of a shift", by, minimum=0)
        if not by:
            return x
        first = self.recall("shift", jnp.zeros((len(x), by, *x.shape[2:]), x.dtype))
        joined = jnp.concatenate([split_rows.tokens_before(x, first), x], axis=1)
        self.remember("shift", joined[:, -by:])
        has_earlier = jnp.expand_dims(self.positions >= by, tuple(range(2, x.ndim)))
        return jnp.where(has_earlier, joined[:, :-by], 0)

    def whole_rows(self, x: Float[Array, "batch seq ..."]) -> Array:
        """On a mesh with a context axis, join the devices' stretches of each row. On any other, return `x`."""
        return split_rows.whole_rows(x)

    def own_tokens(self, x: Float[Array, "batch seq ..."]) -> Array:
        """Undo `whole_rows`: return this device's stretch of each row."""
        return split_rows.own_tokens(x)

    def add_loss(self, name: str, value: Array) -> None:
        """Add the mean of `value` to the loss. Terms are summed over layers, and logged as `block/loss/NAME`.

        Here and in `log`, the mean leaves out padding if the first two axes of `value` are the batch and the sequence.
        """
        if self.report:
            self.report.add_loss(name, self._sum_of_means(value))

    def log(self, name: str, value: Array) -> None:
        """Log the mean of `value`, over the batch and the layers that log it, as `block/NAME`."""
        if self.report:
            self.report.log(name, self._sum_of_means(value))

    def observe(self, name: str, value: Float[Array, "batch ..."], *, part: Any = None) -> None:
        """Pass the mean of `value` along its first axis, over the whole batch, to the block's `next_state`.

        With `part=self`, only that part's `next_state` gets it, and gets the mean over its calls.
        """
        if value.shape[:1] != (self._sequences,):
            raise InputError(f"the first axis of what is observed must be the batch, and {name!r} is {value.shape}")
        if self.report:
            self.report.observe(name, jnp.sum(value.astype(jnp.float32), axis=0), part)

    def dropout(
        self, x: Float[Array, "batch ..."], name: str, rate: float | None = None, *, sharded: bool | None = None
    ) -> Array:
        """In training, drop elements at the model's rate or at `rate`. Each place that drops needs its own `name`.

        `sharded` says whether the last axis is `heads` or `mlp`. It may be left out for an axis of `hidden_dim`.
        """
        if sharded is None and self.random_keys is not None and x.shape[-1] != self.config.hidden_dim:
            raise InputError(f"say whether the last axis of {name!r} is heads or mlp: pass sharded=True or False")
        rate = self.config.dropout if rate is None else rate
        is_stretch = x.shape[:2] == self.tokens.shape
        return dropout(x, self.random_keys, rate, name, self.layer, sharded=bool(sharded), is_stretch=is_stretch)

    @property
    def _sequences(self) -> int:
        return len(self.tokens)

    def _sum_of_means(self, value: Array) -> Array:
        value = jnp.asarray(value, jnp.float32)
        if self.token_weights and value.shape[:2] == self.token_weights.shares.shape:
            return self.token_weights.sum_of_means(value)
        return jnp.mean(value) * self._sequences


def dropout(
    x: Array,
    random_keys: Array | None,
    rate: float,
    name: str,
    layer: Any = 0,
    *,
    sharded: bool = False,
    is_stretch: bool = True,
) -> Array:
    """The mask depends on each sequence's key, the layer and the name, and so not on how a batch is split."""
    if random_keys is None or not rate:
        return x

    splits = [("context", 1)] * is_stretch + [("tensor", x.ndim - 1)] * sharded
    whole = list(x.shape)
    for name_in_mesh, axis in splits:
        whole[axis] *= lax.axis_size(name_in_mesh)
    is_kept = jax.vmap(lambda key: jax.random.bernoulli(key_for(key, layer, name), 1 - rate, whole[1:]))(random_keys)
    for name_in_mesh, axis in splits:
        is_kept = lax.dynamic_slice_in_dim(is_kept, lax.axis_index(name_in_mesh) * x.shape[axis], x.shape[axis], axis)
    return jnp.where(is_kept, x / (1 - rate), 0)


def key_for(key: Array, layer: Any, name: str) -> Array:
    return jax.random.fold_in(jax.random.fold_in(key, layer), np.uint32(zlib.crc32(name.encode())))
