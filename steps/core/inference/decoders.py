"""The compiled passes that give the logits after each of several growing texts. Each text has a slot in the batch."""

from collections.abc import Sequence
from functools import partial
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array, Float, Int

from infra import InputError
from steps.core.axes import BATCH_AXES
from steps.core.blocks.channels.memory import ATTENTION, Kept, absorbed, blank_for
from steps.core.blocks.ends import Logits
from steps.core.blocks.place import Place
from steps.core.kernels.cross_entropy import logits_of
from steps.core.model.parts import Weights
from steps.core.model.sharded import ShardedModel
from steps.core.model.transformer import Past, Transformer

Ids = Sequence[int]
PerRow = Int[Array, " rows"]
Stored = list[Kept]  # For the embedding, each group of layers and the head. The first axes are device, layer and row.

# A prompt passes through the model in pieces of these sizes, so that few are compiled.
_PIECES_ON_CPU, _PIECES = (16, 4, 1), (128, 16, 1)
_PROMPTS_AT_ONCE = 16  # On each device.
_WHOLE, _BY_ROW, _STORED = PartitionSpec(), PartitionSpec(BATCH_AXES), PartitionSpec("tensor", None, BATCH_AXES)


class Decoder(Protocol):
    slots: int
    prompts_at_once: int

    def admit(self, prompts: dict[int, Ids]) -> None:
        """Begin a text in each of these slots. At most `prompts_at_once` of the prompts differ."""

    def next_logits(self, texts: Sequence[Ids]) -> Float[Array, "slots vocab"]:
        """Each text is its slot's prompt, or has one token more than at the call before. An idle slot has none."""


class Passes:
    """The compiled functions of one model. Each is compiled once for each shape of its arguments."""

    def __init__(self, model: ShardedModel) -> None:
        self.model, transformer = model, model.transformer
        self.stored_sharding = NamedSharding(model.mesh, _STORED)
        self._extend = model.on_devices(
            partial(_extend, transformer), [_STORED, _WHOLE, *[_BY_ROW] * 3], (_BY_ROW, _STORED)
        )
        self.extend = model.jit(self._extend, donate_argnums=1)
        self.fill = model.jit(lambda *arguments: self._extend(*arguments)[1], donate_argnums=1)
        self.move = jax.jit(_move_rows, donate_argnums=0, out_shardings=self.stored_sharding)
        self.reread = model.jit(model.on_devices(partial(_reread, transformer), [_WHOLE, *[_BY_ROW] * 2], _BY_ROW))
        self._shapes: Stored | None = None

    def shapes(self, rows: int, length: int) -> Stored:
        """Return the shapes of what the model keeps of `rows` texts of up to `length` tokens."""
        model, count = self.model, 3 * self.model.shape.batch_shards
        if self._shapes is None:
            tokens, per_row = np.zeros((count, 1), np.int32), np.zeros(count, np.int32)
            self._shapes = jax.eval_shape(self._extend, model.weights, None, model.step, tokens, per_row, per_row)[1]
        return [blank_for(kept, rows, length) for kept in self._shapes]

    def by_row(self, values: Any) -> Array:
        whole = np.asarray(values)
        return jax.make_array_from_callback(whole.shape, self.model.batch_sharding, whole.__getitem__)


class RememberingDecoder:
    """Keeps keys, values and whatever else the parts remember, so that each token passes through the model once."""

    def __init__(self, passes: Passes, slots: int, length: int) -> None:
        model = passes.model
        self.slots, self.prompts_at_once = slots, min(slots, _PROMPTS_AT_ONCE * model.shape.batch_shards)
        self._passes, self._length = passes, length
        # Neither is ever cleared: a text begins at position 0, which hides all that its row held before.
        self._stored, self._of_prompts = self._zeros(slots), self._zeros(self.prompts_at_once)
        pieces = _PIECES_ON_CPU if model.transformer.platform == "cpu" else _PIECES
        # The keys and values of padding are left out. Any other state would take the padding in.
        self._may_pad = all(name == ATTENTION for kept in self._stored for name, _ in kept)
        self._pieces = (min(pieces[0], length),) if self._may_pad else pieces

    def admit(self, prompts: dict[int, Ids]) -> None:
        distinct = list(dict.fromkeys(map(tuple, prompts.values())))
        rows, passes, model = self.prompts_at_once, self._passes, self._passes.model
        # A prompt's last token waits for `next_logits`.
        tokens = _padded([prompt[:-1] for prompt in distinct], rows, self._length + self._pieces[0])
        ends = np.array([len(prompt) - 1 for prompt in distinct] + [0] * (rows - len(distinct)), np.int32)
        stored, seen = self._of_prompts, np.zeros(rows, np.int32)
        for size in self._pieces:
            while (counts := np.minimum(ends - seen, size) * (self._may_pad | (ends - seen >= size))).any():
                piece = np.take_along_axis(tokens, seen[:, None] + np.arange(size), axis=1)
                stored = passes.fill(model.weights, stored, model.step, *map(passes.by_row, (piece, seen, counts)))
                seen = seen + counts
        moves = [(slot, distinct.index(tuple(prompt))) for slot, prompt in prompts.items()]
        for start in range(0, len(moves), rows):
            slots, sources = np.resize(np.array(moves[start : start + rows], np.int32), (rows, 2)).T
            self._stored = passes.move(self._stored, stored, slots, sources)
        self._of_prompts = stored

    def next_logits(self, texts: Sequence[Ids]) -> Array:
        passes, model = self._passes, self._passes.model
        lengths = np.array([len(text) for text in texts], np.int32)
        rows = _padded([text[-1:] for text in texts], self.slots, 1), np.maximum(lengths - 1, 0), np.sign(lengths)
        logits, self._stored = passes.extend(model.weights, self._stored, model.step, *map(passes.by_row, rows))
        return logits

    def _zeros(self, rows: int) -> Stored:
        shapes, sharding = self._passes.shapes(rows, self._length), self._passes.stored_sharding
        return jax.tree.map(lambda each: jnp.zeros(each.shape, each.dtype, device=sharding), shapes)


class RereadingDecoder:
    """Passes the whole text through the model for each token, with one text on each device."""

    def __init__(self, passes: Passes, length: int) -> None:
        self.slots = self.prompts_at_once = passes.model.shape.batch_shards
        self._passes, self._length = passes, length

    def admit(self, prompts: dict[int, Ids]) -> None:
        """Nothing is kept."""

    def next_logits(self, texts: Sequence[Ids]) -> Array:
        passes, model = self._passes, self._passes.model
        rows = _padded(texts, self.slots, self._length), np.array([max(len(text) - 1, 0) for text in texts], np.int32)
        return passes.reread(model.weights, model.step, *map(passes.by_row, rows))


def _padded(texts: Sequence[Ids], rows: int, length: int) -> np.ndarray:
    tokens = np.zeros((rows, length), np.int32)
    for row, text in enumerate(texts):
        tokens[row, : len(text)] = text
    return tokens


def _reread(model: Transformer, weights: Weights, step: Array, tokens: Int[Array, "rows seq"], last: PerRow) -> Array:
    logits = model.run(weights, Place.in_rows(tokens, None, step)).logits
    return _whole_logits(model, logits._replace(x=jnp.take_along_axis(logits.x, last[:, None, None], axis=1)))


def _extend(
    model: Transformer,
    weights: Weights,
    stored: Stored | None,
    step: Array,
    tokens: Int[Array, "rows new"],
    seen: PerRow,
    counts: PerRow,
) -> tuple[Array, Stored]:
    """Pass on the first `counts` of each row's `tokens`. Without `stored`, return only what these tokens add."""
    stored, past = jax.tree.map(lambda each: each[0], stored), None
    if stored:
        embedding, head = jax.tree.map(lambda each: each[0], (stored[0], stored[-1]))
        past = Past(embedding, stored[1:-1], head)
    logits, _, found = model.run(weights, Place.after(seen, tokens, step), past)
    embedding, head = jax.tree.map(lambda each: each[None], (found.embedding, found.head))
    new = [embedding, *(found.layers or []), head]
    if any(each.shape[1:2] != seen.shape for each in jax.tree.leaves(new)):
        raise InputError("the first axis of a value that is remembered is not the batch")
    if stored:
        new = [absorbed(*pair, seen, counts) for pair in zip(stored, new, strict=True)]
    return _whole_logits(model, logits), jax.tree.map(lambda each: each[None], new)


def _whole_logits(model: Transformer, logits: Logits) -> Array:
    own = logits_of(logits.settings(model.config, model.platform), logits.x[:, -1], logits.table)
    return lax.all_gather(own, "tensor", axis=1, tiled=True)[:, : model.config.vocab_size]


def _move_rows(target: Stored, source: Stored, slots: PerRow, rows: PerRow) -> Stored:
    return jax.tree.map(lambda into, taken: into.at[:, :, slots].set(taken[:, :, rows]), target, source)
