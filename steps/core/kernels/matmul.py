"""Matrix products whose weight gradients are as quick as the products themselves.

XLA's fast CPU library takes no transposed left operand, and what it falls back on is up to four times slower.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float


@jax.custom_vjp
def matmul(x: Float[Array, "tokens in"], weight: Float[Array, "in out"]) -> Float[Array, "tokens out"]:
    """In the type of `x`. A wider weight gets its gradient without that rounding."""
    return x @ weight.astype(x.dtype)


def summed_outer(left: Float[Array, "tokens in"], right: Float[Array, "tokens out"]) -> Float[Array, "in out"]:
    """`left.T @ right`, in float32."""
    return lax.platform_dependent(left, right, cpu=_by_copying, default=lambda left, right: _dot(left.T, right))


def _by_copying(left: Array, right: Array) -> Array:
    if left.shape[1] <= right.shape[1]:
        return _dot(_transposed(left), right)
    return _transposed(_dot(_transposed(right), left))


def _transposed(x: Array) -> Array:
    """Kept apart from its neighbours, it becomes a blocked copy."""
    return lax.optimization_barrier(lax.optimization_barrier(x).T)


def _dot(left: Array, right: Array) -> Array:
    return jnp.matmul(left, right, preferred_element_type=jnp.float32)


def _backward(saved: tuple[Array, Array], d_out: Array) -> tuple[Array, Array]:
    x, weight = saved
    return d_out @ weight.T.astype(x.dtype), summed_outer(x, d_out).astype(weight.dtype)


matmul.defvjp(lambda x, weight: (matmul(x, weight), (x, weight)), _backward)
