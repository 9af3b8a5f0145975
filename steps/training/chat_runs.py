"""What follows for a run from the conversations that its experiment declares. No cache is read."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from executor import ExecutorStep, InputError, InputName, unwrap_versioned_value
from steps.config.loop_settings import EvalConfig
from steps.config.mixture import Mixture, Portion
from steps.config.model.settings import ModelConfig, own_measures
from steps.config.objectives import Objective, why_data_does_not_suit
from steps.data.tokens.tokenize import TokenizeConfig
from steps.formats.tokens.run_conversations import trained_tokens
from steps.training.config import TrainConfig


def training_version(config: TrainConfig) -> int:
    """Return 2 for a run in which version 1 let conversations see each other, or let padding count."""
    if not isinstance(model := config.model, ModelConfig) or not declares_conversations(config.data):
        return 1
    is_corrected = model.num_experts or not model.mask_documents
    return 2 if is_corrected or own_measures(model).averages_tokens else 1


def scoring_version(model: ModelConfig, sets: Iterable[Any]) -> int:
    """Return 2 for held-out scores in which version 1 let conversations see each other."""
    return 2 if isinstance(model, ModelConfig) and not model.mask_documents and _chat_steps(sets) else 1


def with_chat_settings(config: TrainConfig, plain: TrainConfig) -> TrainConfig:
    """Fill in the fields that follow from the run's conversations. A branch's config brings those of its parent.

    `plain` is the same config without its `versioned` and `unversioned` wrappers.
    """
    validation = getattr(plain.data, "validation", None)
    held_out = list(validation.values()) if isinstance(validation, Mapping) else []
    if isinstance(config.eval, EvalConfig):
        is_corrected = scoring_version(plain.model, held_out) > 1
        config = replace(config, eval=replace(config.eval, conversations_apart=is_corrected))
    return replace(config, may_cut=caches_to_cut([*_trained(plain.data), *held_out], plain.may_cut))


def caches_to_cut(sets: Iterable[Any], may_cut: Any) -> tuple[Any, ...]:
    """Return the caches of which any share may be cut: steps whose `Chat` says so, and others that `may_cut` lists."""
    if not isinstance(may_cut, list | tuple):
        raise InputError(f"may_cut must be a list of token caches, not {may_cut!r:.80}")
    stated = [step for step in _chat_steps(sets) if step.config.states_too_long]
    return *stated, *(each for each in may_cut if not _chat_steps([each]))


def check_declared_kinds(config: TrainConfig) -> None:
    """Check that the steps which make the run's tokens give what its objective reads."""
    if not _trained(config.data) or not isinstance(config.objective, Objective | None):
        return
    for name, tokens in trained_tokens(config.data).items():
        if isinstance(made := getattr(_step_of(tokens), "config", None), TokenizeConfig) and (
            problem := why_data_does_not_suit(name, getattr(made.format, "holds", None), config.objective)
        ):
            raise InputError(problem)


def declares_conversations(data: Mixture) -> bool:
    """Whether a step that tokenizes conversations is among the components that are trained on."""
    return bool(_chat_steps(_trained(data)))


def _trained(data: Any) -> list[Any]:
    if not isinstance(data, Mixture):
        return []
    try:
        data.check_weights()
    except InputError:  # The plan reports this, with the step's name.
        return []
    return list(trained_tokens(data).values())


def _chat_steps(sets: Iterable[Any]) -> list[ExecutorStep]:
    found = []
    for tokens in unwrap_versioned_value(list(sets)):
        step = _step_of(tokens)
        if isinstance(step, ExecutorStep) and isinstance(step.config, TokenizeConfig) and step.config.format:
            found.append(step)
    return found


def _step_of(tokens: Any) -> Any:
    step = tokens.tokens if isinstance(tokens, Portion) else tokens
    return step.step if isinstance(step, InputName) else step
