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
from steps.core.kernels.cached_attention import Cached, cached_attention

ATTENTION = ""  # The name under which keys and values are kept.

Kept = dict[tuple[str, int], PyTree]  # By name, and by the order of the calls with that name.


class Memory:
    """Outside a generation it keeps nothing. In one, `past` is None for a pass that only finds the shapes.

    Of keys and values, `past` has all so far, and `kept` only those of this pass. `absorbed` joins the two.
    """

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
        new = key.transpose(0, 2, 3, 1), value.swapaxes(1, 2)
        self.remember(ATTENTION, new)
        return cached_attention(query, new, self._take(ATTENTION), self._place.positions, window, cap)

    def _take(self, name: str) -> Any:
        self._recalled[name] += 1
        return self._past.get((name, self._recalled[name] - 1))


def blank_for(kept: Kept, rows: int, length: int) -> Kept:
    """Return the shapes that hold texts of `length` tokens. The first axes of `kept` are device, layer and row."""

    def shape_for(name: str, value: PyTree) -> PyTree:
        if name == ATTENTION:
            keys, values = value
            value = (
                keys.update(shape=(*keys.shape[:5], length)),
                values.update(shape=(*values.shape[:4], length, values.shape[5])),
            )
        return jax.tree.map(
            lambda each: jax.ShapeDtypeStruct((*each.shape[:2], rows, *each.shape[3:]), each.dtype), value
        )

    return {key: shape_for(key[0], value) for key, value in kept.items()}


def absorbed(past: Kept, kept: Kept, seen: Array, counts: Array) -> Kept:
    """Return the past after a pass in which each row had `counts` real tokens. The first axes are layer and row."""

    def appended(old: Cached, new: Cached) -> Cached:
        (keys, values), offsets = old, jnp.arange(new[1].shape[3])[None]
        places = jnp.where(offsets < counts[:, None], seen[:, None] + offsets, values.shape[3])
        rows = jnp.arange(len(seen))[:, None]
        return (
            keys.at[:, rows, :, :, places].set(new[0].transpose(1, 4, 0, 2, 3), mode="drop"),
            values.at[:, rows, :, places].set(new[1].transpose(1, 3, 0, 2, 4), mode="drop"),
        )

    def replaced(old: PyTree, new: PyTree) -> PyTree:
        return jax.tree.map(jax.vmap(partial(_by_row, counts == 0)), old, new)

    return {key: (appended if key[0] == ATTENTION else replaced)(past[key], kept[key]) for key in past}


def _by_row(takes_first: Array, first: Array, second: Array) -> Array:
    return jnp.where(takes_first.reshape(-1, *[1] * (second.ndim - 1)), first, second.astype(first.dtype))
