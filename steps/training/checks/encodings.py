"""Check in the plan that a run's data is encoded as its starting weights, and any teacher, expect.

What is already stored is read. For a step that has not run yet, its declaration says where its tokenizer is from.
"""

import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from executor import ExecutorStep, InputError, unwrap_versioned_value
from executor.identity.comparison import same_identity
from executor.step import LocalInput
from steps.config.mixture import MegatronPair, Portion, folder_of
from steps.config.resolved_run import ResolvedRun, Start
from steps.data.tokens.tokenize import TokenizeConfig
from steps.data.tokens.tokenizer_steps import LearnedTokenizerConfig
from steps.formats.run_result import read_result
from steps.formats.tokens.cache_description import read_description
from steps.formats.tokens.text_rules import (
    differences_in_beginning,
    differences_in_splitting,
    expects_begin_token,
    why_begin_token_is_lost,
    why_ids_conflict,
)
from steps.formats.tokens.tokenizer_files import TokenizerFiles, require_tokenizer
from steps.training.checks.declared_inputs import DeclaredInputs, tokens_by_name
from steps.training.model_source import training_config


class Findings(NamedTuple):
    errors: list[str]
    warnings: list[str]


class _Encoding(NamedTuple):
    """What is known of how some text is encoded. Each part is None while it is unknown."""

    tokenizer: TokenizerFiles | None
    begins: bool | None
    origin: Any  # The folder or the step from which the tokenizer first came.


def check_encodings(run: ResolvedRun, declared: DeclaredInputs) -> Findings:
    found = _compare(run, declared, _of_weights(run.start, declared.weights))
    if folder := run.start.frozen:
        frozen = _of_weights(replace(run.start, branch=None, initial_weights=folder), declared.frozen)
        found.errors.extend(
            f"for its teacher or reference, {error}" for error in _compare(run, declared, frozen).errors
        )
    return found


def _compare(run: ResolvedRun, declared: DeclaredInputs, weights: _Encoding | None) -> Findings:
    declared_tokens, found = declared.tokens, Findings([], [])
    data = {
        name: _of_tokens(folder_of(tokens), declared_tokens.get(name), with_tokenizer=weights is not None)
        for name, tokens in tokens_by_name(run.data.mixture).items()
    }
    beginning = [name for name, each in data.items() if each.begins]
    if beginning and (others := [name for name, each in data.items() if each.begins is False]):
        found.warnings.append(f"{beginning[0]} has a begin token and {others[0]} has none; give both one begin_token=")
    if weights is None:
        return found
    inherited = declared.tokens_of_parent
    for name, encoding in data.items():
        if weights.tokenizer and encoding.tokenizer:
            if conflict := why_ids_conflict(weights.tokenizer, encoding.tokenizer):
                found.errors.append(conflict)
            else:
                found.warnings.extend(differences_in_splitting(weights.tokenizer, encoding.tokenizer))
        else:
            found.warnings.extend(_differences_in_origin(weights.origin, encoding.origin))
        lost = None if run.start.may_drop_begin_token else why_begin_token_is_lost(weights.begins, encoding.begins)
        if lost and not any(same_identity(declared_tokens.get(name), each) for each in inherited):
            found.errors.append(lost)  # A branch may go on with whatever its parent was trained on.
        if weights.begins is not None and encoding.begins is not None:
            found.warnings.extend(differences_in_beginning(weights.begins, encoding.begins))
    return Findings(*(list(dict.fromkeys(messages)) for messages in found))


def _of_weights(start: Start, declared: Any) -> _Encoding | None:
    if not (folder := start.folder):
        return None
    coming = _declared(declared)
    tokenizer = _stored_tokenizer(folder) or coming.tokenizer
    if start.branch:
        result = read_result(folder)
        return _Encoding(tokenizer, bool(result.begin) if result else coming.begins, coming.origin)
    if coming.begins is None and tokenizer:
        return _Encoding(tokenizer, expects_begin_token(tokenizer), coming.origin)
    return coming._replace(tokenizer=tokenizer)


def _of_tokens(folder: str, declared: Any, *, with_tokenizer: bool) -> _Encoding:
    """Tokenizers are large, so they are read only for a run that starts from weights."""
    coming = _declared(declared, with_tokenizer=with_tokenizer)
    if not with_tokenizer and coming.begins is not None:
        return coming
    description = read_description(folder)
    if description is None:
        return coming
    tokenizer = _stored_tokenizer(folder) if with_tokenizer else None
    # A chat template has its own way to begin, and a Megatron pair does not say how it begins.
    is_plain = not description.too_long and all(each.file for each in description.stretches)
    begins = bool(description.vocabulary.begin) if is_plain else None
    return _Encoding(tokenizer, begins, coming.origin)


def _declared(value: Any, *, with_tokenizer: bool = True) -> _Encoding:
    """Follow exports to their runs, runs to their tokens, and tokens to their tokenizer."""
    begins, is_chat = None, False
    while (source := _source_of(value)) is not None:
        if begins is None and isinstance(config := getattr(value, "config", None), TokenizeConfig):
            is_chat = is_chat or config.format is not None
            begins = None if is_chat else bool(unwrap_versioned_value(config.begin_token))
        value = source
    folder = value.path if isinstance(value, LocalInput) else value
    return _Encoding(_stored_tokenizer(folder) if with_tokenizer and isinstance(folder, str) else None, begins, value)


def _source_of(value: Any) -> Any:
    if isinstance(value, Portion):
        return value.tokens
    if isinstance(value, MegatronPair):
        return value.checked
    if not isinstance(value, ExecutorStep):
        return None
    if run := training_config(value):
        return next(iter(tokens_by_name(run.data).values()), None)
    config = unwrap_versioned_value(value.config)
    is_shipped = type(config).__module__.startswith("steps.")
    return getattr(config, "tokenizer", None) or getattr(config, "run", None) if is_shipped else None


def _differences_in_origin(of_weights: Any, of_data: Any) -> Iterator[str]:
    learned = [
        each for each in (of_data, of_weights) if isinstance(getattr(each, "config", None), LearnedTokenizerConfig)
    ]
    if learned and None not in (of_weights, of_data) and not same_identity(of_weights, of_data):
        yield (
            f"its data and its starting weights get their tokenizers from different places, of which {learned[0].name} "
            "trains its own, and the run stops if the ids differ; tokenize with tokenizer= set to those weights"
        )


def _stored_tokenizer(folder: str) -> TokenizerFiles | None:
    try:
        return _remembered_tokenizer(folder)
    except (InputError, OSError):  # It may not be there yet. Otherwise the step that needs it reports the fault.
        return None


_remembered_tokenizer = functools.lru_cache(8)(require_tokenizer)  # The runs of a sweep share their tokenizer.
