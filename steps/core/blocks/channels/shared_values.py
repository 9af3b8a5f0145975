"""Values that pass from one part of the model to later ones.

They travel beside the residual stream, in arrays of fixed shapes, so that the layers still run as one loop.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from infra import InputError
from steps.core.blocks.channels.nesting import Level, why_not_inside
from steps.core.kernels.saving import as_input

Key = tuple[str, bool]  # A name, and whether it is read by layer.
Wanted = dict[Key, jax.ShapeDtypeStruct]


class Slots(NamedTuple):
    """The values under one name: the latest, or one for each layer."""

    values: Array
    is_set: Bool[Array, " slots"]


Store = dict[Key, Slots]


class SharedValues:
    """One part's view of the store. What it reads is noted in `wanted`, so that a first pass can size the store."""

    def __init__(self, store: Store, wanted: Wanted) -> None:
        self.written: dict[str, Array] = {}
        self._store = store
        self._wanted = wanted
        self._level = Level()

    def write(self, name: str, value: Array) -> None:
        if self._level.is_left:
            raise InputError(why_not_inside("share"))
        self.written[name] = jnp.asarray(value)

    def read(self, name: str, default: Array, layer: Any) -> Array:
        key, default = (name, layer is not None), jnp.asarray(default)
        wanted = self._wanted.setdefault(key, jax.ShapeDtypeStruct(default.shape, default.dtype))
        _check_shape(name, default.shape, wanted.shape)
        if layer is None and name in self.written:
            return self.written[name].astype(default.dtype)
        if key not in self._store:
            return default if layer is None else as_input(default)  # A trace counts the memory by that mark.
        values, is_set = self._store[key]
        if layer is None:
            return jnp.where(is_set[0], values[0].astype(default.dtype), default)
        slot = jnp.clip(layer, 0, len(values) - 1)
        return jnp.where(is_set[slot] & (slot == layer), as_input(values[slot]).astype(default.dtype), default)


def empty_store(wanted: Wanted, layers: int) -> Store:
    def slots(count: int, like: jax.ShapeDtypeStruct) -> Slots:
        return Slots(jnp.zeros((count, *like.shape), like.dtype), jnp.zeros(count, bool))

    return {(name, by_layer): slots(layers if by_layer else 1, like) for (name, by_layer), like in wanted.items()}


def with_written(store: Store, written: dict[str, Array], layer: Any) -> Store:
    """`layer` is None for the embedding, whose values are not kept by layer."""
    after = dict(store)
    for (name, by_layer), (values, is_set) in store.items():
        if name in written and not (by_layer and layer is None):
            _check_shape(name, written[name].shape, values.shape[1:])
            slot = layer if by_layer else 0
            value = written[name].astype(values.dtype)
            after[name, by_layer] = Slots(values.at[slot].set(value), is_set.at[slot].set(True))
    return after


def _check_shape(name: str, shape: tuple[int, ...], wanted: tuple[int, ...]) -> None:
    if shape != wanted:
        raise InputError(f"the shared value {name!r} and its default must have one shape, not {shape} and {wanted}")
