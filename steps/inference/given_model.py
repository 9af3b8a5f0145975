"""Take any model as a step's input, and load it onto that step's devices."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from executor import InputError, InputName, ResourceConfig, current_attempt
from infra.errors import require_int, require_type
from infra.folder_names import META
from steps.config.mesh import MeshConfig
from steps.config.precision import Precision
from steps.inference.evaluate import Scoring
from steps.training.config import TrainConfig
from steps.training.model_source import as_model, model_source
from steps.training.own_code.trained_model import RunModel
from steps.training.worker import join_gang

if TYPE_CHECKING:
    from steps.core.model.sharded import ShardedModel


def scoring_for(
    model: Any,
    at: int | None,
    ema: bool,
    resources: ResourceConfig | None,
    mesh: MeshConfig | None,
    trust_code: bool,
    options: dict[str, Any],
) -> tuple[Any, Scoring, dict[str, Any]]:
    """Return the model as a config holds it, how it is run, and the step's options with their defaults."""
    if (source := model_source(model)).kind == "run" and (run := source.config):
        _check_choice_of_weights(model.name, run, at, ema)
        scoring, options = Scoring.of_run(run, resources, trust_code), {"env_vars": model.env_vars} | options
    elif at is not None or ema:
        raise InputError("at= and ema= choose among the weights of a training step; drop them for any other model")
    else:
        model, cache = as_model(model), InputName.hardcoded(f"{META}/compiled")
        unknown = RunModel.of(None, trust_code)
        scoring = Scoring(unknown, "float32", 0, False, MeshConfig(), resources or ResourceConfig(), cache)
    require_type("mesh", mesh or scoring.mesh, MeshConfig)
    return model, replace(scoring, mesh=mesh or scoring.mesh), {"resources": scoring.resources} | options


def load_on_mesh(folder: str, scoring: Scoring, *, average: bool, step: int | None) -> "ShardedModel":
    """Start JAX in a step's worker, and load the model."""
    current_attempt().doing("loading the model")
    join_gang(scoring.resources, compile_cache=scoring.compile_cache)
    from steps.core.inference.finished_model import model_for_scoring, with_stored_weights

    settings = scoring.model.load(folder)
    scoring.mesh.check_model(settings)
    model = model_for_scoring(settings, Precision.parse(scoring.mp), scoring.mesh)
    model = with_stored_weights(model, folder, average=average, step=step)
    current_attempt().doing("compiling")
    return model


def _check_choice_of_weights(name: str, run: TrainConfig, at: int | None, ema: bool) -> None:
    if at is not None:
        require_int(f"at, a step that {name} trains,", at, minimum=run.inherited_steps + 1)
        if at > run.steps:
            raise InputError(f"{name} ends at step {run.steps:,}, so it has no checkpoint at {at:,}; lower at=")
    if ema and run.trainer.ema_beta is None:
        raise InputError(f"{name} keeps no moving average to score; set ema_beta, or drop ema=True")
