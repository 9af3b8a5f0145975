"""Find out which model an objective's teacher or reference is, so that a plan can count its FLOPs and memory."""

from dataclasses import fields, replace
from typing import Any

from executor import ExecutorStep, InputError, unwrap_versioned_value
from executor.step import LocalInput
from steps.config.model.settings import ModelConfig, model_from_json
from steps.config.objectives import Objective
from steps.data.sources import hub
from steps.formats.huggingface.model_families import read_config
from steps.formats.run_result import read_result
from steps.training.changes import with_changes
from steps.training.config import TrainConfig
from steps.training.model_source import as_model, model_source
from steps.training.own_code.trained_model import RunModel
from steps.training.worker import adopt_credentials


def with_frozen_model(config: TrainConfig) -> TrainConfig:
    """Return the config with its `frozen_model`, and with a folder of that model as an input."""
    objective = unwrap_versioned_value(config.objective)
    if (
        not isinstance(objective, Objective)
        or objective.frozen is None
        or objective.frozen is Objective.INITIAL_WEIGHTS
    ):
        return replace(config, frozen_model=None)
    names = [each.name for each in fields(objective) if getattr(objective, each.name) is objective.frozen]
    if not names:
        raise InputError(
            f"{type(objective).__name__}.frozen must return one of its fields, so that the run's path has it"
        )
    given = as_model(objective.frozen)
    model = _model_of(given)
    if isinstance(own := unwrap_versioned_value(config.model), ModelConfig) and model.max_seq_len < own.max_seq_len:
        raise InputError(
            f"the {names[0]} has a context of {model.max_seq_len:,} tokens, and the run's sequences have "
            f"{own.max_seq_len:,}; lower max_seq_len"
        )
    return with_changes(config, {f"objective.{names[0]}": given, "frozen_model": RunModel.of(model, False)})


def with_stored_frozen_model(config: TrainConfig) -> TrainConfig:
    """In a worker, take the model that its folder has. A search may have chosen another than the plan assumed."""
    if not config.frozen_model or not config.objective:
        return config
    adopt_credentials()
    model = replace(config.frozen_model, stock=None).load(config.objective.frozen)
    return replace(config, frozen_model=RunModel(stock=model))


def _model_of(given: Any) -> ModelConfig:
    if run := model_source(given).config:
        return run.model
    if isinstance(given, ExecutorStep):
        settings = unwrap_versioned_value(given.config)
        if not hasattr(settings, "repository"):
            raise InputError(
                f"a plan must know the size of a teacher or a reference, and {given.name} does not say; "
                "pass a run, a fetch_model_step or a folder"
            )
        return read_config(hub.download(hub.Place(settings.repository, settings.revision), ["config.json"]))
    if not isinstance(folder := given.path if isinstance(given, LocalInput) else given, str):
        raise InputError(f"a teacher or a reference is a run, a fetch_model_step or a folder, not {given!r:.80}")
    if (result := read_result(folder)) and result.has_own_block:
        raise InputError(f"the run in {folder} has a block of its own, so a plan cannot count it; pass its step")
    return model_from_json(result.model_fields) if result else read_config(folder)
