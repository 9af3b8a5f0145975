"""The compiled functions of generation: one for each end of the model, and one for each kind of layer.

A loop over the layers inside one program would copy each layer's cache, and its weights, for every token.
"""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array, Int, PyTree

from infra import InputError
from steps.core.axes import BATCH_AXES, MESH_AXES
from steps.core.blocks.channels.memory import Kept, blank_for, only_for
from steps.core.blocks.ends import Logits
from steps.core.blocks.place import Place
from steps.core.kernels.cross_entropy import logits_of, whole_vocabulary
from steps.core.model.parts import Weights
from steps.core.model.sharded import ShardedModel
from steps.core.model.stacks import as_list
from steps.core.model.transformer import Transformer

PerRow = Int[Array, " rows"]
Stored = list[Kept]  # For the embedding, each layer and the head. The first two axes are the device and the row.

_WHOLE, _BY_ROW = PartitionSpec(), PartitionSpec(BATCH_AXES)
_BY_DEVICE, _STORED = PartitionSpec(MESH_AXES), PartitionSpec("tensor", BATCH_AXES)


class Passes:
    """Each function is compiled once for each shape of its arguments."""

    def __init__(self, model: ShardedModel) -> None:
        self.model, transformer = model, model.transformer
        self._sharding = NamedSharding(model.mesh, _STORED)
        self._embed = self._part(partial(_embed, transformer), model.weight_specs)
        self._head = self._part(partial(_head, transformer), model.weight_specs, _BY_ROW)
        self._head_without_logits = self._part(lambda *given: (None, _head(transformer, *given)[1]), model.weight_specs)
        stack_specs = as_list(model.weight_specs.blocks)
        self._groups = [
            self._part(partial(_layer, transformer, index), (stack_specs[group.first.stack], _WHOLE, _WHOLE))
            for index, group in enumerate(transformer.stacks.groups)
        ]
        self._move = jax.jit(_move_rows, donate_argnums=0, out_shardings=self._sharding)
        self._reread = model.jit(model.on_devices(partial(_reread, transformer), [_WHOLE, _BY_ROW, _BY_ROW], _BY_ROW))

    def extend(
        self, stored: Stored, tokens: np.ndarray, seen: np.ndarray, counts: np.ndarray, *, with_logits: bool = True
    ) -> tuple[Any, Stored]:
        """Pass on the first `counts` of each row's `tokens`, which follow `seen` others. This uses `stored` up."""
        rows, after = jax.tree.map(self.by_row, (tokens, seen, counts)), []
        step, passed = jax.device_put(self.model.step, self.model.replicated), None
        for (function, weights), kept in zip(self._parts(with_logits), stored, strict=True):
            passed, kept = function(weights, passed, kept, step, *rows)
            after.append(kept)
        return passed, after

    def reread(self, tokens: np.ndarray, last: np.ndarray) -> Array:
        """Return the logits after the `last` place of each whole row."""
        return self._reread(self.model.weights, self.model.step, self.by_row(tokens), self.by_row(last))

    def move(self, target: Stored, source: Stored, slots: np.ndarray, rows: np.ndarray) -> Stored:
        return [self._move(into, taken, slots, rows) for into, taken in zip(target, source, strict=True)]

    def shapes(self, rows: int, length: int) -> Stored:
        """Return the shapes of what the model keeps of `rows` texts of up to `length` tokens."""
        return [blank_for(kept, rows, length) for kept in self._shapes_of_one_token]

    def zeros(self, rows: int, length: int) -> Stored:
        return jax.tree.map(lambda like: jnp.zeros_like(like, device=self._sharding), self.shapes(rows, length))

    def by_row(self, values: Any) -> Array:
        whole = np.asarray(values)
        return jax.make_array_from_callback(whole.shape, self.model.batch_sharding, whole.__getitem__)

    @cached_property
    def _shapes_of_one_token(self) -> Stored:
        per_row, passed, shapes = np.zeros(3 * self.model.shape.batch_shards, np.int32), None, []
        for function, weights in self._parts(with_logits=False):
            passed, kept = function.eval_shape(
                weights, passed, None, self.model.step, per_row[:, None], per_row, per_row
            )
            shapes.append(kept)
        return shapes

    def _parts(self, with_logits: bool) -> list[tuple[Any, Any]]:
        head = self._head if with_logits else self._head_without_logits
        return [(self._embed, self.model.weights), *self._layers, (head, self.model.weights)]

    @cached_property
    def _layers(self) -> list[tuple[Any, Any]]:
        """Each layer's function, with a stack that holds its weights, its row in that stack, and its number."""
        model, found = self.model, {}
        stacks = as_list(model.weights.blocks)
        for function, (first, numbers, rows) in zip(self._groups, model.transformer.stacks.groups, strict=True):
            for number, row in zip(numbers, rows, strict=True):
                stack = stacks[first.stack]
                if model.transformer.platform == "cpu" and model.mesh.size == 1:
                    stack, row = jax.tree.map(partial(_view_of_row, row), stack), 0
                found[number] = function, (stack, *jax.device_put((np.int32(row), np.int32(number)), model.replicated))
        return [found[number] for number in sorted(found)]

    def _part(self, function: Callable[..., Any], weight_specs: Any, out_spec: PartitionSpec = _BY_DEVICE) -> Any:
        """Compile `function(weights, carry, past, place)`, which returns what it passes on and what it keeps."""

        def local(
            weights: Any, carry: Any, past: Kept | None, step: Array, tokens: Array, seen: PerRow, counts: PerRow
        ) -> Any:
            carry, past = jax.tree.map(lambda each: each[0], (carry, past))
            passed, kept = function(weights, carry, past, Place.after(seen, tokens, step))
            if any(each.shape[:1] != seen.shape for each in jax.tree.leaves(kept)):
                raise InputError("the first axis of a value that is remembered is not the batch")
            kept = kept if past is None else only_for(counts > 0, past, kept)
            return _with_device_axis(passed) if out_spec == _BY_DEVICE else passed, _with_device_axis(kept)

        specs = [_BY_DEVICE, _STORED, _WHOLE, *[_BY_ROW] * 3]
        return self.model.jit(self.model.on_devices(local, specs, (out_spec, _STORED), weight_specs), donate_argnums=2)


def _embed(model: Transformer, weights: Weights, _: None, past: Kept | None, place: Place) -> tuple[Any, Kept]:
    embedding, store = model.embedding_of(weights), model.empty_store(weights, place)
    carry, context = model.embed(embedding, model.contexts_at(place), store, past)
    return carry, context.memory.kept


def _layer(
    model: Transformer, index: int, weights: Any, carry: Any, past: Kept | None, place: Place
) -> tuple[Any, Kept]:
    (stack, row, number), (first, numbers, _) = weights, model.stacks.groups[index]
    leaves = [lax.dynamic_index_in_dim(leaf, row, keepdims=False) for leaf in jax.tree.leaves(stack)]
    block, number = (
        jax.tree.unflatten(jax.tree.structure(first.params), leaves),
        number if model.stacks.looped else numbers[0],
    )
    carry, _, kept = model.layer(model.contexts_at(place), carry, block, index, number, past=past)
    return carry, kept


def _head(model: Transformer, weights: Weights, carry: Any, past: Kept | None, place: Place) -> tuple[Array, Kept]:
    logits, context = model.head(model.head_of(weights), model.contexts_at(place), carry, past)
    return _last_logits(model, logits), context.memory.kept


def _reread(model: Transformer, weights: Weights, step: Array, tokens: Int[Array, "rows seq"], last: PerRow) -> Array:
    logits = model.run(weights, Place.in_rows(tokens, None, step)).logits
    return _last_logits(model, logits._replace(x=jnp.take_along_axis(logits.x, last[:, None, None], axis=1)))


def _last_logits(model: Transformer, logits: Logits) -> Array:
    own = logits_of(logits.settings(model.config, model.platform), logits.x[:, -1], logits.table)
    return whole_vocabulary(own)[:, : model.config.vocab_size]


def _move_rows(target: Kept, source: Kept, slots: PerRow, rows: PerRow) -> Kept:
    return jax.tree.map(lambda into, taken: into.at[:, slots].set(taken[:, rows]), target, source)


def _with_device_axis(values: PyTree) -> PyTree:
    return jax.tree.map(lambda each: each[None], values)


def _view_of_row(row: int, stack: Array) -> Array:
    """On a CPU this shares the stack's memory, whereas a slice inside a program is a copy."""
    return jax.device_put(np.asarray(stack)[row : row + 1], stack.sharding, may_alias=True)
