"""The weights of a LoRA adapter, and their sum with the matrices that they change.

`a` is sharded as its matrix's inputs are, and `b` as its outputs are. So each device makes its own share of the change,
and every part of a model sees plain matrices.
"""

import zlib
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, PyTree

from steps.config.adapter import Lora
from steps.core.axes import Param, by_name, name_of
from steps.core.model.parts import Weights, is_adaptable, weight_name


class Pair(NamedTuple):
    a: Any  # (..., inputs, rank)
    b: Any  # (..., rank, outputs)


Adapter = dict[str, Pair]  # By the stored name of the matrix.


def declare_adapter(params: Weights, lora: Lora) -> Adapter:
    def declare(matrix: Param) -> Pair:
        (*stack, inputs, outputs), (*axes, of_inputs, of_outputs) = matrix.shape, matrix.axes
        plain = Param((), (), initializer=(None,) * stack[0])
        return Pair(
            replace(plain, shape=(*stack, inputs, lora.rank), axes=(*axes, of_inputs, None)),
            replace(plain, shape=(*stack, lora.rank, outputs), axes=(*axes, None, of_outputs)),
        )

    named = by_name(params).items()
    return {name: declare(each) for name, each in named if is_adaptable(name, each) and lora.adapts(weight_name(name))}


def draw_adapter(declared: Adapter, lora: Lora, key: Array) -> Adapter:
    def draw(name: str, pair: Pair) -> Pair:
        own_key, (inputs, rank) = _key_for(key, f"adapter.{name}"), pair.a.shape[-2:]
        if lora.initializer == "xavier":
            a = jax.random.normal(own_key, pair.a.shape) * (2 / (inputs + rank)) ** 0.5
        else:
            a = jax.random.uniform(own_key, pair.a.shape, minval=-1, maxval=1) * inputs**-0.5
        return Pair(a, jnp.zeros(pair.b.shape))

    return {name: draw(name, pair) for name, pair in declared.items()}


def as_applied(adapter: Adapter, lora: Lora, dropout_key: Array | None = None) -> Adapter:
    """Return pairs whose product is the change itself: scaled, and with a key, after dropout."""

    def apply(name: str, pair: Pair) -> Pair:
        a, b = pair.a, pair.b * lora.scale
        if dropout_key is None or not lora.dropout:
            return Pair(a, b)
        shape = (*a.shape[:-1], 1) if lora.drops == "inputs" else (*b.shape[:-2], 1, b.shape[-1])
        mask = jax.random.bernoulli(_key_for(dropout_key, f"adapter.{name}"), 1 - lora.dropout, shape) / (
            1 - lora.dropout
        )
        return Pair(a * mask, b) if lora.drops == "inputs" else Pair(a, b * mask)

    return {name: apply(name, pair) for name, pair in adapter.items()}


def merged(weights: PyTree, applied: Mapping[str, Pair]) -> PyTree:
    """Add each pair's product to the weight that has its name. Such a weight becomes float32."""

    def add(path: Any, weight: Array) -> Array:
        return weight if (pair := applied.get(name_of(path))) is None else _sum(weight, *pair)

    return jax.tree.map_with_path(add, weights)


@jax.custom_vjp
def _sum(weight: Array, a: Array, b: Array) -> Array:
    return _opaque_sum(weight, a, b)


# A composite hides the product from a layer's policy, which would save a copy of each whole matrix.
@partial(lax.composite, name="stepstone.adapted")
def _opaque_sum(weight: Array, a: Array, b: Array) -> Array:
    return weight.astype(jnp.float32) + jnp.matmul(a, b, precision="highest")


def _backward(pair: Pair, gradient: Array) -> tuple[None, Array, Array]:
    return None, jnp.matmul(gradient, pair.b.mT), jnp.matmul(pair.a.mT, gradient)


_sum.defvjp(lambda weight, a, b: (_opaque_sum(weight, a, b), Pair(a, b)), _backward)


def _key_for(key: Array, name: str) -> Array:
    return jax.random.fold_in(key, np.uint32(zlib.crc32(name.encode())))
