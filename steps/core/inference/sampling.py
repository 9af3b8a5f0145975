"""Score a text, or continue one."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array, Int

from infra import InputError
from steps.core.batches.inputs import to_batch
from steps.core.blocks.context import Context
from steps.core.kernels.cross_entropy import logits_of
from steps.core.model.sharded import ShardedModel
from steps.core.model.stacks import Layer
from steps.core.model.transformer import Transformer, Weights

Cache = list[Any]  # For each group of layers, the keys and the values, both (layers, 1, seq, kv, dim).
Adjust = Callable[[np.ndarray, list[int], int], np.ndarray]  # New logits, given the ids and how many were generated.

_PROMPT_CHUNK = 64
_SHORTEST_WINDOW = 64
_WHOLE, _BY_VOCAB, _BY_HEAD = PartitionSpec(), PartitionSpec("tensor"), PartitionSpec(None, None, None, "tensor")


def nats_of_text(model: ShardedModel, ids: Sequence[int]) -> float:
    """Return the summed cross-entropy of every token but the first, in consecutive windows of the context's length."""
    model.check_ids(ids)
    seq_len = model.padded_length(len(ids) - 1, _SHORTEST_WINDOW)
    windows = (np.array(ids[start : start + seq_len + 1]) for start in range(0, len(ids) - 1, seq_len))
    return math.fsum(model.nats(to_batch([window], seq_len, [-1])) for window in windows)


class Sampler:
    """Continues one prompt at a time, on any mesh. Later prompts reuse what was compiled for earlier ones."""

    def __init__(self, model: ShardedModel) -> None:
        self._model, self._cache_sharding = model, NamedSharding(model.mesh, _BY_HEAD)
        recompute = model.on_devices(partial(_logits_at, model.transformer), [_WHOLE] * 2, _BY_VOCAB)
        self._recompute = model.jit(recompute, out_shardings=model.replicated)
        extend = model.on_devices(partial(_extend, model.transformer), [_BY_HEAD, *[_WHOLE] * 3], (_BY_VOCAB, _BY_HEAD))
        self._extend = model.jit(extend, donate_argnums=1, out_shardings=(model.replicated, self._cache_sharding))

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
        # A user's own block may mix tokens outside attention, which a cache of keys and values would not cover.
        method = self._without_cache if config.has_own_block else self._with_cache
        next_logits, ids = method(self._model.padded_length(length, _SHORTEST_WINDOW)), list(prompt)
        while len(ids) <= length:
            logits = np.asarray(next_logits(ids))[: config.vocab_size]
            if adjust:
                logits = adjust(logits, ids, len(ids) - len(prompt))
            ids.append(int(np.argmax(logits + temperature * random.gumbel(size=logits.shape))))
            yield ids[-1]

    def _without_cache(self, length: int) -> Callable[[list[int]], Array]:
        return lambda ids: self._recompute(self._model.weights, _padded(ids, length), np.int32(len(ids) - 1))

    def _with_cache(self, length: int) -> Callable[[list[int]], Array]:
        """Return a function that gives the logits after a list of ids, which must extend that of its previous call."""
        weights, seen, zero = self._model.weights, 0, np.int32(0)
        # The cache has whole chunks, so that the padding of a prompt's last chunk has a place.
        whole = _padded([], -(-length // _PROMPT_CHUNK) * _PROMPT_CHUNK)
        shapes = self._extend.eval_shape(weights, None, whole, zero, zero)[1]
        cache = jax.tree.map(lambda each: jnp.zeros(each.shape, each.dtype, device=self._cache_sharding), shapes)

        def next_logits(ids: list[int]) -> Array:
            nonlocal cache, seen
            while chunk := ids[seen : seen + _PROMPT_CHUNK]:
                tokens = _padded(chunk, 1 if len(chunk) == 1 else _PROMPT_CHUNK)
                logits, cache = self._extend(weights, cache, tokens, np.int32(seen), np.int32(len(chunk) - 1))
                seen += len(chunk)
            return logits

        return next_logits


def _padded(ids: list[int], length: int) -> np.ndarray:
    return np.array([ids + [0] * (length - len(ids))], np.int32)


def _logits_at(model: Transformer, weights: Weights, tokens: Int[Array, "1 seq"], last: Array) -> Array:
    hidden, _ = model.hidden(weights, tokens, jnp.zeros_like(tokens))
    return logits_of(hidden[:, last], model.output_table(weights), model.config.vocab_size)[0]


def _extend(
    model: Transformer, weights: Weights, cache: Cache | None, tokens: Int[Array, "1 new"], seen: Array, last: Array
) -> tuple[Array, Cache]:
    """Return the logits after `tokens[last]`, and the cache with the keys and values of `tokens` in it.

    Tokens after `last` are padding. No query sees their keys before later tokens have replaced them.
    """
    length = tokens.shape[1] if cache is None else jax.tree.leaves(cache)[0].shape[2]
    positions = seen + jnp.arange(tokens.shape[1])
    distances, rotations = positions[:, None] - jnp.arange(length)[None, :], model.rotations(positions[None])

    def visit(x: Array, block: Any, layer: Layer, number: Array, past: Any) -> tuple[Array, Any]:
        config, stored = layer.config, list[Array]()

        def attend(query: Array, key: Array, value: Array) -> Array:
            # The function below wants values as wide as keys, and latent attention may have either wider.
            width = max(key.shape[-1], value.shape[-1])
            query, *fresh = (jnp.pad(a, [(0, 0)] * 3 + [(0, width - a.shape[-1])]) for a in (query, key, value))
            before = past or fresh
            stored.extend(
                lax.dynamic_update_slice_in_dim(old, new, seen, 1) for old, new in zip(before, fresh, strict=True)
            )
            visible = (distances >= 0) & (distances < (config.sliding_window or length))
            scale = key.shape[-1] ** -0.5
            mixed = jax.nn.dot_product_attention(query, stored[0], stored[1], mask=visible[None, None], scale=scale)
            return mixed[..., : value.shape[-1]]

        context = Context(config, model.platform, rotations(config), attend, number, kernels=model.kernels)
        x, _ = model.gather_block(block, layer)(x, context)
        return x, stored

    x, cache = model.stacks.run(visit, model.embed(weights, tokens, positions[None]), weights.blocks, cache)
    hidden = model.finish(weights, x)[:, last]
    return logits_of(hidden, model.output_table(weights), model.config.vocab_size)[0], cache
