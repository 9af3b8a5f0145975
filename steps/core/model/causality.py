"""Before a user's own parts are trained, check that a token's loss depends only on what it may see.

Two batches that differ only in tokens that must stay unseen are scored with noisy weights, since a leak through a
weight that starts at zero would not show with the initial ones.
"""

import itertools
import zlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from infra import InputError
from steps.config.model.settings import ModelConfig
from steps.core.axes import Param, name_of, with_own_initial_values
from steps.core.batches.inputs import FIRST_CONVERSATION, Batch
from steps.core.model.sharded import ShardedModel

_TOLERANCE = 1e-4  # In nats. It is well above the rounding errors of float32.
_ROWS = 2  # On each device. The first is examined, and the second is its neighbour in the batch.
_MOST_TOKENS = 512
_MOST_IDS = 32  # With few ids, tokens repeat, which shows a leak that needs equal tokens.


class _Trial(NamedTuple):
    first: Batch
    second: Batch
    protected: slice  # The places of the first row whose losses must be the same in both batches.


def check_causality(trained: ShardedModel, step: int) -> None:
    """Raise an `InputError` that names the first part that lets a token see too much. All hosts call this together."""
    config = trained.config
    if not config.has_own_block or config.max_seq_len < 4:
        return
    if not (rules := list(_rules(config, trained.transformer.has_conversations))):
        return
    if not (found := _model_to_try(trained, step)):
        print("warning: its own parts give no finite loss with noisy weights, so what a token sees was not checked")
        return
    model, seq = found
    # With one of the two shifts, a boundary falls within a block's chunk, whether rows or documents align it.
    for (make_trial, seen, remedy), shift in itertools.product(rules, range(2)):
        # Rounding can tip a close choice of experts, so a leak must show in two trials.
        trials = [make_trial(_random_batch(config, seq, seed), shift, seed) for seed in range(2)]
        if all(_largest_change(model, trial) > _TOLERANCE for trial in trials):
            raise InputError(f"{_first_changed_part(model, trials[0])} lets a token see {seen}; {remedy}")


def _model_to_try(trained: ShardedModel, step: int) -> tuple[ShardedModel, int] | None:
    """Return the model with noisy weights that give finite losses, and a length of sequence that it takes."""
    model, whole = trained.in_float32(_ROWS), trained.config.max_seq_len
    for signed in (True, False):  # A block may take the root or the logarithm of a weight.
        model, seq = model.with_weights(_noisy_weights(model, signed), step), min(whole, _MOST_TOKENS)
        try:
            scores = _scores(model, _random_batch(model.config, seq, 0))
        except Exception:  # This is the user's code, which may need a whole sequence.
            scores = _scores(model, _random_batch(model.config, seq := whole, 0))
        if np.isfinite(scores).all():
            return model, seq
    return None


def _rules(config: ModelConfig, has_conversations: bool) -> Iterator[tuple[Callable[..., _Trial], str, str]]:
    meant = f"If this is meant, set {{}} = True in the class {type(config).__name__}"
    if not config.sees_later_tokens:
        remedy = f"mix a token only with earlier ones. {meant.format('sees_later_tokens')}"
        yield _with_other_later_tokens, "later tokens, so its loss would be too low", remedy
    if (config.mask_documents or has_conversations) and not config.sees_other_documents:
        remedy = "use context.shift, or start afresh where context.positions is 0, and do not mix the rows of a batch"
        yield _with_other_documents, "other documents", f"{remedy}. {meant.format('sees_other_documents')}"


def _random_batch(config: ModelConfig, seq: int, seed: int) -> Batch:
    """Its rows have three conversations, which are kept apart whatever `mask_documents` says."""
    tokens, targets = np.random.default_rng(seed).integers(
        0, min(config.vocab_size, _MOST_IDS), (2, _ROWS, seq), np.int32
    )
    segments = FIRST_CONVERSATION + np.searchsorted([seq // 4, seq - seq // 8], np.arange(seq), side="right")
    return Batch(tokens, targets, np.tile(segments.astype(np.int32), (_ROWS, 1)), np.ones((_ROWS, seq), np.float32))


def _with_other_later_tokens(batch: Batch, shift: int, other_id: int) -> _Trial:
    cut = batch.tokens.shape[1] // 2 + 1 - shift
    tokens, segments = batch.tokens.copy(), batch.segments.copy()
    batch.tokens[0, cut], tokens[0, cut:] = 1 - other_id, other_id
    segments[0, cut + 1 :] += 9  # Where a document ends is later knowledge too.
    return _Trial(batch, batch._replace(tokens=tokens, segments=segments), slice(cut))


def _with_other_documents(batch: Batch, shift: int, other_id: int) -> _Trial:
    batch.segments[:, batch.tokens.shape[1] // 4] -= shift
    places = np.flatnonzero(batch.segments[0] == FIRST_CONVERSATION + 1)
    own, tokens = slice(places[0], places[-1] + 1), np.full_like(batch.tokens, other_id)
    batch.tokens[0, own.start - 1], tokens[0, own] = 1 - other_id, batch.tokens[0, own]
    return _Trial(batch, batch._replace(tokens=tokens), own)


def _noisy_weights(model: ShardedModel, signed: bool) -> Any:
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
    return jax.jit(lambda: jax.tree.map_with_path(draw, model.transformer.params), out_shardings=shardings)()


def _noise(name: str, shape: tuple[int, ...]) -> Array:
    """Hash each index to a number between -1 and 1. This compiles far more quickly than JAX's generator."""
    bits = jnp.full(shape, np.uint32(zlib.crc32(name.encode())))
    for axis in [*range(len(shape)), None]:
        bits = (bits + (0 if axis is None else lax.broadcasted_iota(jnp.uint32, shape, axis))) * np.uint32(0x9E3779B1)
        bits ^= bits >> 15
    return bits.astype(jnp.float32) / 2.0**31 - 1


def _scores(model: ShardedModel, batch: Batch) -> np.ndarray:
    """Return the log-probabilities of the first row. Every device gets the same rows."""
    size = model.sequences_at_once
    rows = np.array(model.local_rows(size)) % _ROWS
    scores = model.log_probabilities(model.place(jax.tree.map(lambda part: part[rows], batch), size))
    return np.asarray(jax.jit(_first_row, out_shardings=model.replicated)(scores))


def _largest_change(model: ShardedModel, trial: _Trial) -> float:
    return float(np.max(np.abs(_scores(model, trial.first) - _scores(model, trial.second))[trial.protected]))


def _first_row(scores: Array) -> Array:
    return scores[0]


def _first_changed_part(model: ShardedModel, trial: _Trial) -> str:
    seen: dict[tuple[int, str], np.ndarray] = {}

    def record(name: str, layer: Any, values: Any) -> None:
        seen[-1 if layer is None else int(layer), name] = np.asarray(values)

    def watch(x: Array, name: str, layer: Any = None) -> Array:
        if name != "final" and x.shape[:2] == trial.first.tokens.shape:
            jax.debug.callback(lambda *given: record(name, *given), layer, x[0, trial.protected, :16])
        return x

    watched, records = model.in_float32(_ROWS, watch=watch), []
    for batch in (trial.first, trial.second):
        _scores(watched, batch)
        jax.effects_barrier()
        records.append(dict(seen))
    for layer, name in sorted(seen):
        first, second = (each[layer, name] for each in records)
        if np.max(np.abs(first - second)) > _TOLERANCE / 10 * np.max(np.abs(first)):
            if layer < 0:
                return "the embedding"
            return f"layer {layer} ({type(model.transformer.stacks.layers[layer].params).__name__})"
    return "the head"
