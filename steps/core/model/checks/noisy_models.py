"""Score random rows with noisy weights. The initial ones would hide a fault behind a weight that starts at zero."""

import zlib
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from steps.config.model.settings import ModelConfig
from steps.core.axes import Param, name_of, with_own_initial_values
from steps.core.batches.inputs import FIRST_CONVERSATION, Batch
from steps.core.model.sharded import ShardedModel

TOLERANCE = 1e-4  # In nats. It is well above the rounding errors of float32.
ROWS = 2  # On each device. The first is examined, and the second is its neighbour in the batch.
_MOST_TOKENS = 512
_MOST_IDS = 32  # With few ids, tokens repeat, which shows a leak that needs equal tokens.


class NoisyModel(NamedTuple):
    model: ShardedModel
    seq: int  # A length of sequence that it takes.
    signed: bool  # Whether the noise on its vectors has both signs.


def model_to_try(trained: ShardedModel, step: int, length_multiple: int) -> NoisyModel | None:
    """Return the model in float32 with noisy weights, if some such weights give finite losses."""
    model, whole = trained.in_float32(ROWS), trained.config.max_seq_len
    for signed in (True, False):  # A block may take the root or the logarithm of a weight.
        model, seq = with_noise(model, signed, step), min(whole, _MOST_TOKENS - _MOST_TOKENS % length_multiple)
        try:
            scores = scores_of(model, random_batch(model.config, seq, 0))
        except Exception:  # This is the user's code, which may need a whole sequence.
            scores = scores_of(model, random_batch(model.config, seq := whole, 0))
        if np.isfinite(scores).all():
            return NoisyModel(model, seq, signed)
    return None


def with_noise(model: ShardedModel, signed: bool, step: int) -> ShardedModel:
    config = model.config

    def draw(path: Any, declared: Param) -> Array:
        is_vector = declared.role in ("gain", "bias", "state") or sum(axis != "layers" for axis in declared.axes) < 2
        inputs = 1 if is_vector else declared.shape[-1 if declared.role in ("embedding", "output") else -2]
        spread = 0.3 if is_vector else 1 if config.unit_scale else inputs**-0.5
        usual = jnp.full(declared.shape, float(declared.role == "gain" and not config.zero_centered_gains))
        values = with_own_initial_values(usual, declared, jax.random.key(0), config)
        noise = _noise(name_of(path), declared.shape)
        return jnp.pad(
            values + spread * (noise if signed or not is_vector else abs(noise)), declared.padding(model.padded_vocab)
        )

    shardings = jax.tree.map(lambda weight: weight.sharding, model.weights)
    weights = jax.jit(lambda: jax.tree.map_with_path(draw, model.transformer.params), out_shardings=shardings)()
    return model.with_weights(weights, step)


def random_batch(config: ModelConfig, seq: int, seed: int) -> Batch:
    """Its rows have three conversations, which are kept apart whatever `mask_documents` says."""
    tokens, targets = np.random.default_rng(seed).integers(
        0, min(config.vocab_size, _MOST_IDS), (2, ROWS, seq), np.int32
    )
    segments = FIRST_CONVERSATION + np.searchsorted([seq // 4, seq - seq // 8], np.arange(seq), side="right")
    return Batch(tokens, targets, np.tile(segments.astype(np.int32), (ROWS, 1)), np.ones((ROWS, seq), np.float32))


def placed(model: ShardedModel, batch: Batch) -> Batch:
    """Give every device the same rows."""
    rows = np.array(model.local_rows(model.sequences_at_once)) % ROWS
    return model.place(jax.tree.map(lambda part: part[rows], batch), model.sequences_at_once)


def scores_of(model: ShardedModel, batch: Batch) -> np.ndarray:
    """Return the log-probabilities of the first row."""
    scores = model.log_probabilities(placed(model, batch))
    return np.asarray(jax.jit(_first_row, out_shardings=model.replicated)(scores))


def _first_row(scores: Array) -> Array:
    return scores[0]


def _noise(name: str, shape: tuple[int, ...]) -> Array:
    """Hash each index to a number between -1 and 1. This compiles far more quickly than JAX's generator."""
    bits = jnp.full(shape, np.uint32(zlib.crc32(name.encode())))
    for axis in [*range(len(shape)), None]:
        bits = (bits + (0 if axis is None else lax.broadcasted_iota(jnp.uint32, shape, axis))) * np.uint32(0x9E3779B1)
        bits ^= bits >> 15
    return bits.astype(jnp.float32) / 2.0**31 - 1
