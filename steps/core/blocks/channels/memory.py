"""What one part of the model keeps between the passes of a generation."""

from collections import Counter
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from infra import InputError
from steps.core.blocks.channels.nesting import Level, why_not_inside
from steps.core.blocks.place import Place
from steps.core.kernels.cached_attention import cached_attention

ATTENTION = ""  # The name under which keys and values are kept.

Kept = dict[tuple[str, int], PyTree]  # By name, and by the order of the calls with that name.


class Memory:
    """Outside a generation it keeps nothing. In one, `past` is None for a pass that only finds the shapes."""

    def __init__(self, place: Place, past: Kept | None) -> None:
        self.kept: Kept = {}
        self._place = place
        self._past = past or {}
        self._level = Level()
        self._recalled: Counter[str] = Counter()
        self._remembered: Counter[str] = Counter()

    def recall(self, name: str, initial: PyTree) -> PyTree:
        if (past := self._take(name)) is None:
            return initial
        return jax.tree.map(partial(_by_row, self._place.positions[:, 0] == 0), initial, past)

    def remember(self, name: str, value: PyTree) -> None:
        if not self._place.is_generating:
            return
        if self._level.is_left:
            raise InputError(why_not_inside("remember" if name else "attend"))
        self.kept[name, self._remembered[name]] = value
        self._remembered[name] += 1

    def attend(self, query: Array, key: Array, value: Array, *, window: int | None, cap: float | None) -> Array:
        keys, values, positions = key.transpose(0, 2, 3, 1), value.swapaxes(1, 2), self._place.positions
        if past := self._take(ATTENTION):
            rows = jnp.arange(len(key))[:, None]
            keys = past[0].at[rows, :, :, positions].set(key, mode="drop")
            values = past[1].at[rows, :, positions].set(value, mode="drop")
        self.remember(ATTENTION, (keys, values))
        return cached_attention(query, keys, values, positions, window, cap)

    def _take(self, name: str) -> Any:
        self._recalled[name] += 1
        return self._past.get((name, self._recalled[name] - 1))


def blank_for(kept: Kept, rows: int, length: int) -> Kept:
    """Return the shapes that hold texts of `length` tokens. The first two axes of `kept` are the device and the row."""

    def shape_for(like: Any, axis_of_tokens: int | None = None) -> jax.ShapeDtypeStruct:
        sizes = {1: rows, axis_of_tokens: length}
        return jax.ShapeDtypeStruct([sizes.get(axis, size) for axis, size in enumerate(like.shape)], like.dtype)

    return {
        key: (shape_for(value[0], 4), shape_for(value[1], 3)) if key[0] == ATTENTION else jax.tree.map(shape_for, value)
        for key, value in kept.items()
    }


def only_for(is_active: Array, past: Kept, kept: Kept) -> Kept:
    """Leave the other rows as they were. Their keys and values need no care, since later tokens replace them."""
    return {
        key: new if key[0] == ATTENTION else jax.tree.map(partial(_by_row, ~is_active), past[key], new)
        for key, new in kept.items()
    }


def _by_row(takes_first: Array, first: Array, second: Array) -> Array:
    return jnp.where(takes_first.reshape(-1, *[1] * (second.ndim - 1)), first, second.astype(first.dtype))
