"""Use a finished model on one device, in float32: score a text, or continue one."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array, Float, Int

from infra import InputError
from steps.core import axes, huggingface, saved_run
from steps.core.config import Precision
from steps.core.data import to_batch
from steps.core.huggingface_config import read_config
from steps.core.kernels.cross_entropy import logits_of
from steps.core.layers import Block, Context
from steps.core.layout import MeshShape
from steps.core.loss import summed_loss
from steps.core.model import Model, Weights
from steps.core.positions import rotation_at

Cache = tuple[Float[Array, "layers 1 seq kv dim"], Float[Array, "layers 1 seq kv dim"]]

_PROMPT_CHUNK = 64


class LoadedModel:
    """From the folder of a finished run or of a Hugging Face model. `average` takes a run's EMA weights."""

    def __init__(self, folder: str, *, average: bool = False) -> None:
        device = jax.local_devices()[0]
        result = saved_run.read(folder)
        self.config = saved_run.model_of(folder) if result else read_config(folder)
        self._model = Model(self.config, Precision.parse("float32"), device.platform)
        self._mesh = axes.build_mesh(MeshShape(1, 1, 1, 1), [device])
        place = NamedSharding(self._mesh, PartitionSpec())
        target = jax.tree.map(
            lambda declared: jax.ShapeDtypeStruct(declared.shape, jnp.float32, sharding=place), self._model.params
        )
        if result:
            from steps.core.checkpoint import load

            part = "average" if average else "weights"
            self.weights = load(f"{folder}/{result['checkpoint']}", {part: target})[part]
        else:
            self.weights = huggingface.load_weights(folder, self.config, target)

    def nats(self, ids: Sequence[int]) -> float:
        """Of every token but the first. A text longer than the context is scored in consecutive windows."""
        self._check(ids)
        seq_len, score = min(self.config.max_seq_len, len(ids) - 1), self._compile(partial(summed_loss, self._model))
        windows = (np.array(ids[start : start + seq_len + 1]) for start in range(0, len(ids) - 1, seq_len))
        return math.fsum(float(score(self.weights, to_batch([window], seq_len, [-1]))) for window in windows)

    def sample(self, prompt: Sequence[int], count: int, temperature: float, seed: int) -> Iterator[int]:
        """Up to `count` tokens, as far as the context allows."""
        self._check(prompt)
        config, random = self.config, np.random.default_rng(seed)
        if len(prompt) > config.max_seq_len:
            raise InputError(
                f"the prompt has {len(prompt):,} tokens, and the context {config.max_seq_len:,}; shorten it"
            )
        length = min(len(prompt) + count - 1, config.max_seq_len)
        width = config.head_size + (config.relative_positions.frequencies if config.relative_positions else 0)
        shape = config.num_layers, 1, length, config.kv_heads, width
        cache, extend = (jnp.zeros(shape), jnp.zeros(shape)), self._compile(self._extend, donate_argnums=1)
        seen, fresh = 0, list(prompt)
        while seen + len(fresh) <= length:
            chunk, fresh = fresh[:_PROMPT_CHUNK], fresh[_PROMPT_CHUNK:]
            logits, cache = extend(self.weights, cache, np.array([chunk], np.int32), np.int32(seen))
            seen += len(chunk)
            if not fresh:
                fresh = [int(np.argmax(np.asarray(logits) + temperature * random.gumbel(size=logits.shape)))]
                yield fresh[0]

    def _extend(self, weights: Weights, cache: Cache, tokens: Int[Array, "1 new"], seen: Array) -> tuple[Array, Cache]:
        """The logits after the last of `tokens`, and the cache with their keys and values in it."""
        model, positions = self._model, seen + jnp.arange(tokens.shape[1])
        rotation = rotation_at(positions[None], self.config)

        def layer(x: Array, inputs: tuple[Array, Block, Any]) -> tuple[Array, Any]:
            number, block, past = inputs[0], inputs[1], list(inputs[2])

            def attend(query: Array, key: Array, value: Array) -> Array:
                past[:] = (
                    lax.dynamic_update_slice_in_dim(old, new, seen, 1)
                    for old, new in zip(past, (key, value), strict=True)
                )
                visible = jnp.arange(past[0].shape[1])[None, :] <= positions[:, None]
                mixed = jax.nn.dot_product_attention(query, past[0], past[1], mask=visible[None, None])
                return mixed[..., : value.shape[-1]]  # The cache is as wide as a key, which may be wider.

            x, _ = model.gather_block(block)(x, Context(self.config, model.platform, rotation, attend, number))
            return x, tuple(past)

        layers = jnp.arange(self.config.num_layers), weights.blocks, cache
        x, cache = lax.scan(layer, model.embed(weights, tokens), layers)
        return logits_of(model.finish(weights, x)[:, -1], model.output_table(weights), self.config.vocab_size)[0], cache

    def _compile(self, function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
        exact = jax.default_matmul_precision("highest")(function)
        return jax.jit(
            jax.shard_map(exact, mesh=self._mesh, in_specs=PartitionSpec(), out_specs=PartitionSpec(), check_vma=False),
            **options,
        )

    def _check(self, ids: Sequence[int]) -> None:
        if max(ids) >= self.config.vocab_size:
            raise InputError(
                f"the model has {self.config.vocab_size:,} token ids, and the tokenizer gave {max(ids):,}; use its own"
            )
