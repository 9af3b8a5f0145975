"""Grouped matrix products for Hopper GPUs, from the kernels that tokamax and JAX have for Mosaic GPU.

Each group of rows is a whole number of tiles. No kernel reads or writes the rows after the last group. With `jit`,
a kernel is traced and lowered once for all layers.
"""

import jax
import jax.numpy as jnp
from jax.experimental.pallas.ops.gpu.transposed_ragged_dot_mgpu import transposed_ragged_dot
from jaxtyping import Array, Float, Int
from tokamax._src.ops.ragged_dot.pallas_mosaic_gpu import Config, PallasMosaicGpuRaggedDot

from steps.planner.kernel_sizes import GPU_EXPERT_TILE as TILE

_SIDE_MULTIPLE = 64  # The kernels copy this many columns at a time.


@jax.jit
def multiply(
    rows: Float[Array, "rows in"], matrices: Float[Array, "experts in out"], lengths: Int[Array, " experts"]
) -> Float[Array, "rows out"]:
    """Multiply each group of rows by its matrix. The tiles are the fastest in tokamax's own measurements on an H100."""
    is_long = rows.shape[1] > 1024
    tiles = {"block_m": TILE, "block_n": _SIDE_MULTIPLE, "block_k": 128, "grid_tile_width": 8 if is_long else 1}
    kernel = PallasMosaicGpuRaggedDot(config=Config(**tiles, num_stages=2 + 2 * is_long, persistent=is_long, split_k=1))
    return kernel(_padded(rows, 1), _padded(matrices, 2), group_sizes=lengths)[:, : matrices.shape[2]]


@jax.jit
def summed_outers(
    left: Float[Array, "rows in"], right: Float[Array, "rows out"], lengths: Int[Array, " experts"]
) -> Float[Array, "experts in out"]:
    """Return `left.T @ right` for each group of rows. tokamax's kernel for this would first copy `left` transposed."""
    padded = _padded(left, 1), _padded(right, 1)
    down, across = (TILE if each.shape[1] % TILE == 0 else _SIDE_MULTIPLE for each in padded)
    found = transposed_ragged_dot(
        *padded, group_sizes=lengths, block_m=down, block_n=across, block_k=64, max_concurrent_steps=5, grid_block_n=8
    )
    return found[:, : left.shape[1], : right.shape[1]]


def _padded(x: Array, sides: int) -> Array:
    padding = [(0, -size % _SIDE_MULTIPLE) for size in x.shape[-sides:]]
    return jnp.pad(x, [(0, 0), *padding])
