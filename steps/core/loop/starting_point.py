"""The state with which a run begins: random weights, a Hugging Face model's weights, or another run's checkpoint."""

from collections.abc import Sequence
from typing import Any

from infra import InputError
from steps.config.branch import Branch
from steps.config.resolved_run import Start
from steps.core.loop.checkpoints import Saved, load, load_saved
from steps.core.model.huggingface_weights import load_weights
from steps.core.update.trainer import Trainer
from steps.formats.checkpoint_files import DamagedCheckpoint
from steps.formats.run_result import RunResult, require_result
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
    if start.branch:
        parent = require_result(start.branch.run)
        check_caches([tokens], trainer.rule.model.vocab_size, parent.tokenizer_digest)
        _check_beginning(start, parent.begin, tokens)
        return _from_branch(trainer, start.branch, parent)
    weights = None
    if start.initial_weights:
        _check_encoding(start, start.initial_weights, tokens)
        weights = load_weights(start.initial_weights, trainer.model.transformer, trainer.abstract_state.weights)
    return Saved(0, trainer.initial_state(weights), b"", {})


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
        state = trainer.initial_state(load(folder, {"weights": wanted["weights"]})["weights"])
        if branch.weights_only:
            return Saved(0, state, b"", {})
        state = state._replace(**cleared)  # Free the fresh parts before loading the parent's.
        saved = load_saved(folder, inherited)
    except DamagedCheckpoint:
        raise
    except (FileNotFoundError, ValueError) as error:
        remedy = "give the branch its parent's shapes, restore the files, or redo that run with --force"
        raise InputError(f"cannot load {folder} ({str(error).splitlines()[0]}); {remedy}") from None
    new_data = [name for name, tokens in branch.read_before if tokens is None]
    drawn = {name: count for name, count in saved.drawn.items() if name not in new_data}
    return saved._replace(state=state._replace(**saved.state), drawn=drawn)
