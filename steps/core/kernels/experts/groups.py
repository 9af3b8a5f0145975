"""Run all experts at once, with grouped matrix products: Mosaic's on a GPU, and Megablox or XLA's on a TPU."""

from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from steps.core.kernels.experts import expert_math
from steps.core.kernels.experts.expert_math import Products
from steps.planner.kernel_sizes import GPU_EXPERT_TILE, TPU_LANES

_MEGABLOX_ROWS, _MEGABLOX_SIDE_BYTES = 512, 2048  # MaxText's tiles are 512 × 1024 × 1024 in bfloat16.
_OVER_ROWS = lax.RaggedDotDimensionNumbers((([0], [0]), ([], [])), lhs_ragged_dimensions=[0], rhs_group_dimensions=[])


class Groups(NamedTuple):
    kernel: str  # "grouped", "megablox" or "ragged_dot".
    interpret: bool

    @property
    def unit(self) -> int:
        """Each expert's rows are padded to a multiple of this."""
        return GPU_EXPERT_TILE if self.kernel == "grouped" else 1

    @property
    def row_multiple(self) -> int:
        """All rows together are padded to a multiple of this."""
        return _MEGABLOX_ROWS if self.kernel == "megablox" else self.unit

    def forward(self, lengths: Array, *arguments: Any) -> Any:
        return expert_math.forward(self._products(lengths), *arguments)

    def backward(self, lengths: Array, *arguments: Any) -> Any:
        return expert_math.backward(self._products(lengths), *arguments)

    def _products(self, lengths: Array) -> Products:
        if self.kernel == "ragged_dot":
            return Products(
                lambda rows, matrices: lax.ragged_dot(rows, matrices, lengths),
                lambda rows, matrices: lax.ragged_dot(rows, matrices.mT, lengths),
                lambda left, right: lax.ragged_dot_general(left, right, lengths, _OVER_ROWS),
            )
        return _megablox(lengths, self.interpret) if self.kernel == "megablox" else _grouped(lengths)


def _grouped(lengths: Array) -> Products:
    from steps.core.kernels.experts.grouped_gpu import multiply, summed_outers

    times = partial(multiply, lengths=lengths)
    return Products(times, lambda rows, matrices: times(rows, matrices.mT), partial(summed_outers, lengths=lengths))


def _megablox(lengths: Array, interpret: bool) -> Products:
    """Megablox leaves the rows after the last group unwritten. Nothing reads those."""
    from jax.experimental.pallas.ops.tpu.megablox.gmm import gmm, tgmm

    def times(rows: Array, matrices: Array, transposed: bool = False) -> Array:
        tiles = _megablox_tiles(rows.dtype, rows.shape[1], matrices.shape[1 if transposed else 2])
        return gmm(rows, matrices, lengths, rows.dtype, tiles, transpose_rhs=transposed, interpret=interpret)

    def outers(left: Array, right: Array) -> Array:
        tiles = _megablox_tiles(left.dtype, left.shape[1], right.shape[1])
        return tgmm(left.T, right, lengths, left.dtype, tiles, interpret=interpret)

    return Products(times, partial(times, transposed=True), outers)


def _megablox_tiles(dtype: Any, *sides: int) -> tuple[int, ...]:
    """Cut each side of a matrix into as few tiles as fit in a core's memory, of even size."""
    most = _MEGABLOX_SIDE_BYTES // jnp.dtype(dtype).itemsize
    counts = [-(-side // most) for side in sides]
    return _MEGABLOX_ROWS, *(-(-side // (n * TPU_LANES)) * TPU_LANES for side, n in zip(sides, counts, strict=True))
