"""The state with which a run begins: random weights, a Hugging Face model's weights, or another run's checkpoint."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from infra import InputError
from steps.config.branch import Branch, Origin
from steps.config.resolved_run import Start
from steps.core.loop.checkpoints import Saved, load, load_saved
from steps.core.loop.stored_weights import load_stored
from steps.core.model.parts import Weights
from steps.core.model.sharded import ShardedModel, random_weights
from steps.core.update.optimizer_step import TrainState
from steps.core.update.trainer import Trainer, Untrained
from steps.formats.checkpoint_files import DamagedCheckpoint
from steps.formats.run_result import RunResult, read_result, require_result
from steps.formats.tokens.text_rules import (
    differences_in_beginning,
    differences_in_splitting,
    expects_begin_token,
    why_begin_token_is_lost,
    why_ids_conflict,
)
from steps.formats.tokens.token_reader import TokenCache, check_caches
from steps.formats.tokens.tokenizer_files import read_tokenizer


def starting_point(start: Start, trainer: Trainer, tokens: TokenCache) -> Saved:
    if start.checkpoint:
        return load_saved(start.checkpoint, trainer.abstract_state)
    if start.branch:
        parent = require_result(start.branch.run)
        check_caches([tokens], trainer.rule.model.vocab_size, parent.tokenizer_digest)
        _check_beginning(start, parent.begin, tokens)
        return _from_branch(trainer, start.branch, parent)
    if start.initial_weights:
        _check_encoding(start, start.initial_weights, tokens)
    return Saved(0, _state_from(Origin(start.initial_weights, None, trainer.rule.seed), trainer), b"", {})


def untrained_weights(start: Start, trainer: Trainer, tokens: TokenCache) -> Untrained:
    """Load the base of an adapter, and the frozen model of an objective. Every attempt does this."""
    base = frozen = step = None
    if trainer.rule.adapter:
        base = _weights_of(start.origin, trainer.model, may_add_predictors=False)
    if trainer.frozen_model and start.frozen:
        _check_frozen_encoding(start, start.frozen, tokens)
        frozen, result = load_stored(start.frozen, trainer.frozen_model), read_result(start.frozen)
        step = np.int32(result.step if result else 0)
    elif trainer.frozen_model and not base:
        frozen = _weights_of(start.origin, trainer.frozen_model)
    return Untrained(base, frozen, step)


def _state_from(origin: Origin, trainer: Trainer) -> TrainState:
    return trainer.initial_state(None if trainer.rule.adapter else _weights_of(origin, trainer.model))


def _weights_of(origin: Origin, model: ShardedModel, *, may_add_predictors: bool = True) -> Weights:
    if origin.weights is None:
        return random_weights(model, origin.seed)
    weights = load_stored(origin.weights, model, step=origin.step)
    if not model.config.multi_token or weights.predictors:
        return weights
    if not may_add_predictors:
        raise InputError(
            f"{origin.weights} has no weights for a multi_token of depth {model.config.multi_token.depth}, and an "
            "adapter cannot train new ones; set multi_token=None (in a recipe, mtp_num_layers=0)"
        )
    print(f"{origin.weights} has no such multi-token prediction, so its weights start at random")
    return replace(weights, predictors=random_weights(model, origin.seed).predictors)


def _check_frozen_encoding(start: Start, folder: str, tokens: TokenCache) -> None:
    model, data, result = read_tokenizer(folder), read_tokenizer(tokens.path), read_result(folder)
    conflict = why_ids_conflict(model, data) if model and data else None
    if conflict or (result and not (model and data) and result.tokenizer_digest != tokens.vocabulary.tokenizer_digest):
        raise InputError(
            f"a teacher or a reference must have the tokenizer of the run's data, and {folder} has another; "
            "tokenize with tokenizer= set to that model"
        )
    _check_beginning(
        start, result.begin if result else model.leading_ids if model and expects_begin_token(model) else (), tokens
    )


def _check_encoding(start: Start, folder: str, tokens: TokenCache) -> None:
    """The plan checks this too, but only once the weights have been fetched."""
    model, data = read_tokenizer(folder), read_tokenizer(tokens.path)
    if model and data:
        if conflict := why_ids_conflict(model, data):
            raise InputError(conflict)
        beginning = differences_in_beginning(expects_begin_token(model), bool(tokens.vocabulary.begin))
        for warning in (*differences_in_splitting(model, data), *(() if tokens.conversations else beginning)):
            print(f"warning: {warning}")
    if model and expects_begin_token(model):
        _check_beginning(start, model.leading_ids, tokens)


def _check_beginning(start: Start, begin: Sequence[int], tokens: TokenCache) -> None:
    """A Megatron pair does not say how its documents begin, so the first ids are looked at too."""
    if not begin or start.may_drop_begin_token or tokens.conversations:
        return
    begins = bool(tokens.vocabulary.begin) or tokens.read(0, len(begin)).tolist() == list(begin)
    if problem := why_begin_token_is_lost(True, begins):
        raise InputError(problem)


def _from_branch(trainer: Trainer, branch: Branch, parent: RunResult) -> Saved:
    """Load the parent's weights and the parts of its state that the branch inherits. The other parts start afresh."""
    if problem := parent.why_no_checkpoint_at(branch.step):
        raise InputError(problem)
    folder, wanted = parent.checkpoints[branch.step], trainer.abstract_state._asdict()
    inherited = {part: wanted[part] for part in branch.parts}
    cleared: dict[str, Any] = dict.fromkeys(inherited)
    try:
        if branch.weights_only:
            return Saved(0, _state_from(Origin(branch.run, branch.step, trainer.rule.seed), trainer), b"", {})
        state = trainer.initial_state(load(folder, {"weights": wanted["weights"]})["weights"])
        state = state._replace(**cleared)  # Free the fresh parts before loading the parent's.
        saved = load_saved(folder, inherited)
    except DamagedCheckpoint:
        raise
    except (FileNotFoundError, ValueError) as error:
        remedy = "give the branch its parent's shapes, restore the files, or redo that run with --force"
        raise InputError(f"cannot load {folder} ({str(error).splitlines()[0]}); {remedy}") from None
    return saved._replace(state=state._replace(**saved.state), drawn=branch.still_read(saved.drawn))
