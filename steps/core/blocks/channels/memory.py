"""What one part of the model keeps between the passes of a generation."""

from collections import Counter
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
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
        is_first = self._place.positions[0, 0] == 0
        return jax.tree.map(lambda first, later: jnp.where(is_first, first, later.astype(first.dtype)), initial, past)

    def remember(self, name: str, value: PyTree) -> None:
        if self._place.length is None:
            return
        if self._level.is_left:
            raise InputError(why_not_inside("remember" if name else "attend"))
        self.kept[name, self._remembered[name]] = value
        self._remembered[name] += 1

    def attend(self, query: Array, key: Array, value: Array, *, window: int | None, cap: float | None) -> Array:
        def blank(like: Array) -> Array:
            return jnp.zeros((len(like), self._place.length, *like.shape[2:]), like.dtype)

        past, positions = self._take(ATTENTION) or (blank(key), blank(value)), self._place.positions
        keys, values = (
            lax.dynamic_update_slice_in_dim(old, new, positions[0, 0], axis=1)
            for old, new in zip(past, (key, value), strict=True)
        )
        self.remember(ATTENTION, (keys, values))
        return cached_attention(query, keys, values, positions, window, cap)

    def _take(self, name: str) -> Any:
        self._recalled[name] += 1
        return self._past.get((name, self._recalled[name] - 1))
