"""Flash attention for GPUs, from tokamax's kernels for Mosaic GPU, with documents, windows and grouped queries.

A query sees one run of keys, which ends at itself. So the mask is one number for each token. tokamax's public function
takes no such mask, so this uses the class behind it, and pyproject.toml pins the version.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import tokamax
from jax import lax
from jaxtyping import Array, Float, Int
from tokamax._src.gpu_utils import is_sm90
from tokamax._src.ops.attention.base import Mask
from tokamax._src.ops.attention.pallas_mosaic_gpu import PallasMosaicGpuFlashAttention

from steps.core.kernels.flash_gradients import HEAD_MULTIPLE, LARGEST_HEAD, TILE, Softmax, flash_gradients
from steps.core.kernels.saving import as_operand

# By default it subtracts no maximum from capped scores, whose exponentials then overflow in float16.
_KERNEL = PallasMosaicGpuFlashAttention(use_stable_softmax=True)


def flash_attention(
    query: Float[Array, "batch seq heads dim"],
    key: Float[Array, "batch seq kv dim"],
    value: Float[Array, "batch seq kv out"],
    segments: Int[Array, "batch seq"],
    *,
    window: int | None = None,
    cap: float | None = None,
) -> Float[Array, "batch seq heads out"]:
    # tokamax would read past the end of the mask in a tile that is not whole.
    seq = query.shape[1]
    padding = [(0, 0), (0, -seq % TILE)]
    inputs = (jnp.pad(x, [*padding, (0, 0), (0, -x.shape[3] % HEAD_MULTIPLE)]) for x in (query, key, value))
    softmax = Softmax(query.shape[3] ** -0.5, cap and float(cap))
    out = _attend(softmax, *inputs, *reach_of(jnp.pad(segments, padding, mode="edge"), window))
    return out[:, :seq, :, : value.shape[3]]


def reach_of(segments: Array, window: int | None) -> tuple[Array, Array]:
    """Return for each token the first key that it sees, and the last query that sees it. Neither ever decreases."""
    seq, index = segments.shape[1], lax.broadcasted_iota(jnp.int32, segments.shape, 1)
    first = lax.cummax(jnp.where(segments != jnp.roll(segments, 1, axis=1), index, 0), axis=1)
    last = lax.cummin(jnp.where(segments != jnp.roll(segments, -1, axis=1), index, seq - 1), axis=1, reverse=True)
    return (jnp.maximum(first, index - window + 1), jnp.minimum(last, index + window - 1)) if window else (first, last)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(softmax: Softmax, query: Array, key: Array, value: Array, first: Array, last: Array) -> Array:
    return _forward(softmax, query, key, value, first, last)[0]


def _forward(softmax: Softmax, query: Array, key: Array, value: Array, first: Array, last: Array) -> Any:
    out, sums = as_operand(_forward_kernel(softmax, query, key, value, first))
    return out, (query, key, value, first, last, out, sums)


@partial(jax.jit, static_argnums=0)  # With `jit`, a kernel is traced and lowered once for all layers.
def _forward_kernel(softmax: Softmax, query: Array, key: Array, value: Array, first: Array) -> Any:
    with tokamax.config.ignore_autotuning_cache(True):  # It would warn of each shape that it has not been tuned for.
        return _KERNEL(query, key, value, **_settings(softmax, first))


@partial(jax.jit, static_argnums=0)
def _backward(softmax: Softmax, saved: Any, d_out: Array) -> tuple[Any, ...]:
    query, key, value, first, last, out, (peak, total) = saved
    if is_sm90() and max(query.shape[3], value.shape[3]) <= LARGEST_HEAD:
        log_total = peak + jnp.log(total)
        return *flash_gradients(softmax, (query, key, value), (first, last), out, log_total, d_out), None, None
    settings = _KERNEL.bind(query, key, value, **_settings(softmax, first)).kwargs | {"return_residuals": False}
    with tokamax.config.ignore_autotuning_cache(True):
        found = _KERNEL.vjp((peak, total), out, d_out, query, key, value, **settings)
    return found["q"], found["k"], found["v"], None, None


_attend.defvjp(_forward, _backward)


def _settings(softmax: Softmax, first: Array) -> dict[str, Any]:
    mask = Mask(k_start=first[:, None], is_causal=True)
    return {"mask": mask, "logits_scale": softmax.scale, "logits_soft_cap": softmax.cap, "return_residuals": True}
