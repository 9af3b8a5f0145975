"""Position encodings for attention: RoPE, and relative sinusoids."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from steps.config.model.positions import LinearScaling, Llama3Scaling, YarnScaling
from steps.config.model.settings import ModelConfig
from steps.core.kernels.matmul import matmul

Heads = Float[Array, "batch seq heads dim"]
Rotation = tuple[Float[Array, "batch seq 1 angles"], Float[Array, "batch seq 1 angles"]]  # Cosines and sines.


def positions_in(segments: Int[Array, "batch seq"]) -> Int[Array, "batch seq"]:
    """Each token's distance from the start of its document."""
    index = lax.broadcasted_iota(jnp.int32, segments.shape, 1)
    starts = jnp.where(segments != jnp.roll(segments, 1, axis=1), index, 0)
    return index - lax.cummax(starts, axis=1)


def rotation_at(positions: Int[Array, "batch seq"], config: ModelConfig) -> Rotation:
    angles = positions[:, :, None, None].astype(jnp.float32) * _frequencies(config).astype(np.float32)[None, None, None]
    # Without the `lax.map`, XLA recomputes the cosines and sines for each head.
    cos, sin = lax.map(lambda row: (jnp.cos(row), jnp.sin(row)), angles)
    if isinstance(scaling := config.rope_scaling, YarnScaling):
        return cos * scaling.amplitude, sin * scaling.amplitude
    return cos, sin


def rope(x: Heads, rotation: Rotation) -> Heads:
    """Apply RoPE to the start of each head. The two halves of that part are paired, as in Hugging Face's models."""
    cos, sin = rotation
    if (size := 2 * cos.shape[-1]) < x.shape[-1]:
        return jnp.concatenate([rope(x[..., :size], rotation), x[..., size:]], axis=-1) if size else x
    first, second = jnp.split(x.astype(jnp.float32), 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1).astype(x.dtype)


def with_relative_positions(
    query: Heads, key: Heads, projection: Float[Array, "frequencies heads*dim"], rotation: Rotation
) -> tuple[Heads, Heads]:
    """Widen queries and keys, so that their product gains `query · (√2 [cos ωd, sin ωd] @ projection)` at offset d.

    A sinusoid of j - i is a sum of products of sinusoids of i and of j. So the ordinary attention kernels work, with no
    seq × seq array.
    """
    *leading, heads, dim = query.shape
    by_head = projection.reshape(-1, heads, dim).transpose(1, 2, 0)
    amplitudes = jax.vmap(matmul, (1, 0), 1)(query.reshape(-1, heads, dim), by_head).reshape(*leading, heads, -1)
    waves = (math.sqrt(2) * jnp.concatenate(rotation, axis=-1)).astype(key.dtype)
    key = jnp.concatenate([key, jnp.broadcast_to(waves, (*key.shape[:-1], len(projection)))], axis=-1)
    query = jnp.concatenate([query, rope(amplitudes, rotation)], axis=-1)
    # The kernel divides scores by the square root of the widened size, so correct for that.
    return query * math.sqrt(query.shape[-1] / dim), key


def _frequencies(config: ModelConfig) -> np.ndarray:
    if relative := config.relative_positions:
        return 2 * math.pi / np.geomspace(2, relative.max_period, relative.frequencies // 2)
    size, scaling = config.rope_size, config.rope_scaling
    frequencies = float(config.rope_theta) ** (-np.arange(0, size, 2) / max(size, 1))
    if scaling is None:
        return frequencies
    if isinstance(scaling, LinearScaling):
        return frequencies / scaling.factor
    if isinstance(scaling, Llama3Scaling):
        turns = scaling.original_max_seq_len * frequencies / (2 * math.pi)
        kept = np.clip((turns - scaling.low_freq_factor) / (scaling.high_freq_factor - scaling.low_freq_factor), 0, 1)
    else:
        kept = _kept_by_yarn(scaling, size, config.rope_theta)
    return frequencies * (kept + (1 - kept) / scaling.factor)


def _kept_by_yarn(scaling: YarnScaling, size: int, theta: float) -> np.ndarray:
    """Return the share of each frequency that stays unscaled. It falls linearly with the frequency's index."""

    def index_that_turns(times: float) -> float:
        return size / 2 * math.log(scaling.original_max_seq_len / (2 * math.pi * times), theta)

    first = max(math.floor(index_that_turns(scaling.beta_fast)), 0)
    last = min(math.ceil(index_that_turns(scaling.beta_slow)), size - 1)
    return 1 - np.clip((np.arange(size // 2) - first) / ((last - first) or 0.001), 0, 1)
