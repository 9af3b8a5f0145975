"""The portable way to run experts: loop over the experts, and over tiles of each one's rows."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from steps.core.kernels.experts import expert_math
from steps.core.kernels.experts.expert_math import Experts, Products
from steps.core.kernels.matmul import summed_outer

T = TypeVar("T")

_MOST_TILE_SIZES = 8
_PLAIN = Products(jnp.matmul, lambda rows, matrix: rows @ matrix.T, summed_outer)


class Tiles(NamedTuple):
    """Tiles have 1 to `sizes` times `unit` rows. More sizes waste fewer rows, and take longer to compile."""

    unit: int
    sizes: int

    @classmethod
    def fitting(cls, mean_rows: int, platform: str) -> "Tiles":
        """Make one tile fit 1.5 times `mean_rows`, up to the size at which a matmul is fastest."""
        smallest, largest = (32, 1024) if platform == "cpu" else (256, 16384)
        wanted = min(mean_rows * 3 // 2, largest)
        sizes = min(max(wanted // (2 * smallest), 1), _MOST_TILE_SIZES)
        return cls(max(-(-wanted // (sizes * 8)) * 8, 8), sizes)

    @property
    def row_multiple(self) -> int:
        return 1

    def forward(self, lengths: Array, activation: str, experts: Experts, rows: Array, weights: Array) -> Any:
        def one_expert(buffers: tuple[Array, ...], inputs: tuple[Array, Array, Experts]) -> Any:
            matrices = _side_by_side(inputs[2])

            def visit(start: Array, size: int, buffers: tuple[Array, ...]) -> tuple[Array, ...]:
                found = expert_math.forward(_PLAIN, activation, matrices, *_slices(start, size, rows, weights))
                return _with_slices(start, buffers, found)

            return self._each_tile(*inputs[:2], visit, buffers), None

        wide = jnp.zeros((len(rows), sum(matrix.shape[-1] for matrix in experts[:-1])), rows.dtype)
        return lax.scan(one_expert, (jnp.zeros_like(rows), wide), (jnp.cumsum(lengths) - lengths, lengths, experts))[0]

    def backward(self, lengths: Array, activation: str, experts: Experts, *by_row: Array) -> Any:
        def one_expert(buffers: tuple[Array, ...], inputs: tuple[Array, Array, Experts]) -> Any:
            matrices = _side_by_side(inputs[2])

            def visit(start: Array, size: int, sums: Any) -> Any:
                *found, terms = expert_math.backward(_PLAIN, activation, matrices, *_slices(start, size, *by_row))
                return _with_slices(start, sums[0], found), tuple(map(jnp.add, sums[1], terms))

            zeros = tuple(jnp.zeros(matrix.shape, jnp.float32) for matrix in matrices)
            buffers, (d_wide, d_down) = self._each_tile(*inputs[:2], visit, (buffers, zeros))
            totals = *jnp.split(d_wide, len(experts) - 1, axis=1), d_down
            return buffers, tuple(total.astype(experts[0].dtype) for total in totals)

        empty = tuple(map(jnp.zeros_like, by_row[:2]))
        gradients, d_experts = lax.scan(one_expert, empty, (jnp.cumsum(lengths) - lengths, lengths, experts))
        return *gradients, d_experts

    def _each_tile(self, start: Array, length: Array, visit: Callable[[Array, int, T], T], state: T) -> T:
        """Call `visit(first_row, rows, state)` for each of an expert's tiles. Each size has a loop, often empty."""
        largest = self.unit * self.sizes
        whole, rest = jnp.divmod(length, largest)
        for size in range(self.unit, largest + 1, self.unit):
            first, last = (0, whole) if size == largest else (whole, whole + (rest == size).astype(whole.dtype))
            state = lax.fori_loop(
                first, last, lambda tile, state, size=size: visit(start + tile * largest, size, state), state
            )
        return state


def _side_by_side(matrices: Experts) -> Experts:
    """Join an expert's gate and up matrices. One wide product keeps more cores busy than two narrow ones."""
    return jnp.concatenate(matrices[:-1], axis=1), matrices[-1]


def _slices(start: Array, size: int, *arrays: Array) -> list[Array]:
    return [lax.dynamic_slice_in_dim(array, start, size) for array in arrays]


def _with_slices(start: Array, buffers: Any, parts: Any) -> tuple[Array, ...]:
    return tuple(
        lax.dynamic_update_slice_in_dim(buffer, part, start, 0) for buffer, part in zip(buffers, parts, strict=True)
    )
