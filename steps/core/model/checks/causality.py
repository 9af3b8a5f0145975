"""Before a user's own parts are trained, check that a token's loss depends only on what it may see.

Two batches that differ only in tokens that must stay unseen must get the same scores.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array

from infra import InputError
from steps.config.model.settings import ModelConfig
from steps.core.batches.inputs import FIRST_CONVERSATION, Batch
from steps.core.model.checks.noisy_models import ROWS, TOLERANCE, model_to_try, random_batch, scores_of
from steps.core.model.sharded import ShardedModel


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
    if not (found := model_to_try(trained, step, trained.shape.context)):
        print("warning: its own parts give no finite loss with noisy weights, so what a token sees was not checked")
        return
    model, seq, _ = found
    # With one of the two shifts, a boundary falls within a block's chunk, whether rows or documents align it.
    for (make_trial, seen, remedy), shift in itertools.product(rules, range(2)):
        # Rounding can tip a close choice of experts, so a leak must show in two trials.
        trials = [make_trial(random_batch(config, seq, seed), shift, seed) for seed in range(2)]
        if all(_largest_change(model, trial) > TOLERANCE for trial in trials):
            raise InputError(f"{_first_changed_part(model, trials[0])} lets a token see {seen}; {remedy}")


def _rules(config: ModelConfig, has_conversations: bool) -> Iterator[tuple[Callable[..., _Trial], str, str]]:
    meant = f"If this is meant, set {{}} = True in the class {type(config).__name__}"
    if not config.sees_later_tokens:
        remedy = f"mix a token only with earlier ones. {meant.format('sees_later_tokens')}"
        yield _with_other_later_tokens, "later tokens, so its loss would be too low", remedy
    if (config.mask_documents or has_conversations) and not config.sees_other_documents:
        remedy = "use context.shift, or start afresh where context.positions is 0, and do not mix the rows of a batch"
        yield _with_other_documents, "other documents", f"{remedy}. {meant.format('sees_other_documents')}"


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


def _largest_change(model: ShardedModel, trial: _Trial) -> float:
    return float(np.max(np.abs(scores_of(model, trial.first) - scores_of(model, trial.second))[trial.protected]))


def _first_changed_part(model: ShardedModel, trial: _Trial) -> str:
    seen: dict[tuple[int, str], np.ndarray] = {}

    def record(name: str, layer: Any, values: Any) -> None:
        seen[-1 if layer is None else int(layer), name] = np.asarray(values)

    def watch(x: Array, name: str, layer: Any = None) -> Array:
        if name != "final" and x.shape[:2] == trial.first.tokens.shape:
            jax.debug.callback(lambda *given: record(name, *given), layer, x[0, trial.protected, :16])
        return x

    watched, records = model.in_float32(ROWS, watch=watch), []
    for batch in (trial.first, trial.second):
        scores_of(watched, batch)
        jax.effects_barrier()
        records.append(dict(seen))
    for layer, name in sorted(seen):
        first, second = (each[layer, name] for each in records)
        if np.max(np.abs(first - second)) > TOLERANCE / 10 * np.max(np.abs(first)):
            if layer < 0:
                return "the embedding"
            return f"layer {layer} ({type(model.transformer.stacks.layers[layer].params).__name__})"
    return "the head"
