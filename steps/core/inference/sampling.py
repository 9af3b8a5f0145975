"""Score a text, or continue one."""

import math
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array, Int

from infra import InputError
from steps.core.batches.inputs import to_batch
from steps.core.blocks.channels.memory import ATTENTION
from steps.core.blocks.ends import Logits
from steps.core.blocks.place import Place
from steps.core.kernels.cross_entropy import logits_of
from steps.core.model.parts import Weights
from steps.core.model.sharded import ShardedModel
from steps.core.model.transformer import Past, Transformer

Adjust = Callable[[np.ndarray, list[int], int], np.ndarray]  # New logits, given the ids and how many were generated.
NextLogits = Callable[[list[int]], Array]  # The logits after a list of ids, which extends that of the call before.

_CHUNKS = (64, 8, 1)  # A prompt passes through the model in pieces of these sizes, so that few are compiled.
_SHORTEST_WINDOW = 64
_TOLERANCE = 3e-5  # Relative to the largest logit, in float32.
_WHOLE, _BY_DEVICE = PartitionSpec(), PartitionSpec("tensor")


def nats_of_text(model: ShardedModel, ids: Sequence[int]) -> float:
    """Return the summed cross-entropy of every token but the first, in consecutive windows of the context's length."""
    model.check_ids(ids)
    seq_len = model.padded_length(len(ids) - 1, _SHORTEST_WINDOW)
    windows = (np.array(ids[start : start + seq_len + 1]) for start in range(0, len(ids) - 1, seq_len))
    return math.fsum(model.nats(to_batch([window], seq_len, [-1])) for window in windows)


class Sampler:
    """Continues one prompt at a time, on any mesh. Later prompts reuse what was compiled for earlier ones."""

    def __init__(self, model: ShardedModel) -> None:
        self._model, self._past_sharding = model, NamedSharding(model.mesh, _BY_DEVICE)
        recompute = model.on_devices(partial(_logits_at, model.transformer), [_WHOLE] * 3, _BY_DEVICE)
        self._recompute = model.jit(recompute, out_shardings=model.replicated)
        self._extenders: dict[int, tuple[Any, Past]] = {}
        self._remembers_enough: dict[int, bool] = {}

    def sample(
        self, prompt: Sequence[int], count: int, temperature: float, seed: int, adjust: Adjust | None = None
    ) -> Iterator[int]:
        """Sample up to `count` tokens, and stop early if the context is full."""
        self._model.check_ids(prompt)
        config, random = self._model.config, np.random.default_rng(seed)
        if len(prompt) > config.max_seq_len:
            raise InputError(
                f"the prompt has {len(prompt):,} tokens, and the context {config.max_seq_len:,}; shorten it"
            )
        length = min(len(prompt) + count - 1, config.max_seq_len)
        next_logits, ids = self.next_logits(self._model.padded_length(length, _SHORTEST_WINDOW)), list(prompt)
        while len(ids) <= length:
            logits = np.asarray(next_logits(ids))[: config.vocab_size]
            if adjust:
                logits = adjust(logits, ids, len(ids) - len(prompt))
            ids.append(int(np.argmax(logits + temperature * random.gumbel(size=logits.shape))))
            yield ids[-1]

    def next_logits(self, length: int) -> NextLogits:
        """Begin a text of at most `length` tokens."""
        if self._model.config.has_own_block and length not in self._remembers_enough:
            is_exact = set(self._model.transformer.precision) == {"float32"}
            problem = (self if is_exact else Sampler(self._model.in_float32(1)))._why_memory_fails(length)
            self._remembers_enough[length] = problem is None
            if problem and jax.process_index() == 0:
                print(
                    f"warning: each new token passes the whole text through the model, since {problem}", file=sys.stderr
                )
        return self._with_memory(length) if self._remembers_enough.get(length, True) else self._without_memory(length)

    def _why_memory_fails(self, length: int) -> str | None:
        """A user's own part may mix tokens in a way that it does not remember, so both ways are compared once."""
        config = self._model.config
        ids = np.random.default_rng(0).integers(0, config.vocab_size, length).tolist()
        ends, whole = range(max(length - 3, 1), length + 1), self._without_memory(length)
        expected = np.array([whole(ids[:end]) for end in ends])[:, : config.vocab_size]
        try:
            stepwise = self._with_memory(length)
            found = np.array([stepwise(ids[:end]) for end in ends])[:, : config.vocab_size]
        except Exception as error:  # This is the user's code, which may need a whole sequence.
            return f"its own parts fail on a few tokens ({type(error).__name__}: {str(error).partition(chr(10))[0]})"
        if np.max(np.abs(found - expected)) <= _TOLERANCE * np.max(np.abs(expected)):
            return None
        return "its own parts mix tokens other than by attention, context.shift, or context.recall and remember"

    def _without_memory(self, length: int) -> NextLogits:
        model = self._model
        return lambda ids: self._recompute(model.weights, model.step, _padded(ids, length), np.int32(len(ids) - 1))

    def _with_memory(self, length: int) -> NextLogits:
        model, seen = self._model, 0
        extend, shapes = self._extender(length)
        past = jax.tree.map(lambda each: jnp.zeros(each.shape, each.dtype, device=self._past_sharding), shapes)
        # Later tokens replace the keys and values of padding before any query sees them. Any other state would keep it.
        names = {name for kept in (shapes.embedding, *(shapes.layers or []), shapes.head) for name, _ in kept or {}}
        may_pad = names <= {ATTENTION}

        def next_logits(ids: list[int]) -> Array:
            nonlocal past, seen
            while left := len(ids) - seen:
                size = _CHUNKS[0] if may_pad and left > 1 else next(each for each in _CHUNKS if each <= left)
                chunk = ids[seen : seen + size]
                where = np.int32(seen), np.int32(len(chunk) - 1)
                logits, past = extend(model.weights, past, model.step, _padded(chunk, size), *where)
                seen += len(chunk)
            return logits

        return next_logits

    def _extender(self, length: int) -> tuple[Any, Past]:
        """Return the compiled function that passes on a few more tokens, and the shapes of what it keeps."""
        if length not in self._extenders:
            model, zero = self._model, np.int32(0)
            local = partial(_extend, model.transformer, length + _CHUNKS[0])  # The last chunk's padding needs room.
            on_devices = model.on_devices(local, [_BY_DEVICE, *[_WHOLE] * 4], (_BY_DEVICE, _BY_DEVICE))
            extend = model.jit(on_devices, donate_argnums=1, out_shardings=(model.replicated, self._past_sharding))
            shapes = jax.eval_shape(on_devices, model.weights, None, zero, _padded([], 1), zero, zero)[1]
            self._extenders[length] = extend, shapes
        return self._extenders[length]


def _padded(ids: list[int], length: int) -> np.ndarray:
    return np.array([ids + [0] * (length - len(ids))], np.int32)


def _logits_at(model: Transformer, weights: Weights, step: Array, tokens: Int[Array, "1 seq"], last: Array) -> Array:
    return _row_of(model, model.run(weights, Place.in_rows(tokens, None, step)).logits, last)


def _extend(
    model: Transformer,
    length: int,
    weights: Weights,
    past: Past | None,
    step: Array,
    tokens: Int[Array, "1 new"],
    seen: Array,
    last: Array,
) -> tuple[Array, Past]:
    """Return the logits after `tokens[last]`, and what the model keeps. That has a first axis of devices."""
    past = jax.tree.map(lambda each: each[0], past)
    result = model.run(weights, Place.after(seen, tokens, step, length), past)
    return _row_of(model, result.logits, last), jax.tree.map(lambda each: each[None], result.past)


def _row_of(model: Transformer, logits: Logits, place: Array) -> Array:
    return logits_of(logits.settings(model.config, model.platform), logits.x[:, place], logits.table)[0]
