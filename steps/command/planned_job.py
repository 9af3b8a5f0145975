"""Turn the arguments of `stepstone plan` into the job to plan, and the run to compile."""

import argparse
import importlib
import os
import re
import sys
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, cast

from executor import unwrap_versioned_value
from infra import InputError
from infra.errors import require_int
from infra.text import read_text
from infra.typed_json import parse_object
from steps.config.mixture import Mixture
from steps.config.model.settings import ModelConfig, model_from_json
from steps.config.precision import Precision
from steps.config.resolved_run import UpdateRule
from steps.formats.huggingface.model_families import nearest_model
from steps.formats.own_model import read_own_model
from steps.formats.run_result import RunResult, require_result
from steps.planner import Hardware, Job, Shape
from steps.planner.run_layout import job_of
from steps.training.config import TrainConfig, update_rule_of
from steps.training.frozen_model import with_frozen_model
from steps.training.model_source import training_config
from steps.training.own_code.trained_model import RunModel

_LAYOUT_KEYS = "parallel|micro.batch|recompute"
_TYPE_OF_SIZE = {4: "float32", 2: "bfloat16"}


class Described(NamedTuple):
    """What `--model` names."""

    model: ModelConfig
    job_fields: dict[str, Any]
    run: TrainConfig | None = None
    code_folder: str | None = None  # The run that holds the model's own block. `model` then has the stock one.


@dataclass(frozen=True)
class _StoredModel:
    """Becomes a run's model in the compiler's process. A pickle of that model itself would lose its stored modules."""

    folder: str
    trust_code: bool
    sizes: dict[str, Any]

    def __reduce__(self) -> tuple[Any, ...]:
        return _load_resized, (self.folder, self.trust_code, self.sizes)


def _load_resized(folder: str, trust_code: bool, sizes: dict[str, Any]) -> ModelConfig:
    return replace(RunModel(trust_code=trust_code).load(folder), **sizes)


def job_to_plan(arguments: argparse.Namespace, described: Described, kinds: list[Hardware]) -> Job:
    """The flags override the values in the model's file."""
    known = {"shape": Shape.of(described.model)} | described.job_fields
    if arguments.layers is not None:
        require_int("--layers", arguments.layers)
        known["shape"] = replace(known["shape"], layers=arguments.layers)
    given = {name: getattr(arguments, name) for name in ("seq_len", "global_batch", "steps", "runtime")}
    given["compute_bytes"] = {"float32": 4, "bfloat16": 2, "float8": 2}.get(arguments.precision)
    given["has_float8"] = arguments.precision and arguments.precision == "float8"
    is_for_core = arguments.compile or arguments.fsdp or given["has_float8"] or kinds[0].kind != "gpu"
    needs_megatron = ("selective" in (arguments.recompute or ()) or arguments.cp) and not is_for_core
    needs_megatron = needs_megatron or arguments.pp or arguments.sharding or arguments.stage_layers
    needs_megatron = needs_megatron or arguments.no_sequence_parallel or len(kinds) > 1
    if arguments.compile or given["has_float8"]:
        known.pop("runtime", None)
    defaults = {"runtime": "megatron" if needs_megatron else "jax", "compute_bytes": 4 if kinds[0].kind == "cpu" else 2}
    settings: dict[str, Any] = defaults | {
        name: value for part in (known, given) for name, value in part.items() if value is not None
    }
    for name in ("seq_len", "global_batch"):
        if name not in settings:
            raise InputError(
                f"{arguments.model} does not give the {name.replace('_', ' ')}; pass --{name.replace('_', '-')}"
            )
    if arguments.compile and settings["runtime"] != "jax":
        raise InputError("--compile is for Stepstone's own core, and this plan is for megatron; drop one or the other")
    return Job(**settings)


def rule_to_compile(described: Described, job: Job, trust_code: bool) -> UpdateRule:
    """Without a run to take it from, the optimizer is Adam."""
    sizes: dict[str, Any] = {"num_layers": job.shape.layers, "max_seq_len": job.seq_len}
    model = replace(described.model, **sizes)
    model.check_config()
    run = described.run or TrainConfig(model=model, data=Mixture(components={}), steps=1, batch_size=1)
    compute = _TYPE_OF_SIZE[job.compute_bytes]
    mp = f"params={_TYPE_OF_SIZE[job.weight_bytes]},compute={compute},output={compute}"
    keeps_precision = described.run and job_of(update_rule_of(run)).compute_bytes == job.compute_bytes
    precision = Precision.parse(run.mp if keeps_precision else mp)
    precision = precision._replace(matmul="float8" if job.has_float8 else precision.compute)
    rule = update_rule_of(replace(run, model=model, batch_size=job.global_batch, mp=str(precision)))
    if not described.code_folder:
        return rule
    return replace(rule, model=cast(ModelConfig, _StoredModel(described.code_folder, trust_code, sizes)))


def read_model(place: str, overrides: list[str]) -> Described:
    """Read a config.json, a recipe, a finished run or a `module:NAME`."""
    is_recipe = place.lower().endswith((".yaml", ".yml"))
    if overrides and not is_recipe:
        raise InputError(f"{overrides[0]!r} would override a key of a recipe, and {place} is none; see --help")
    if os.path.isdir(place):
        place = os.path.join(place, "result.json" if os.path.exists(f"{place}/result.json") else "config.json")
    if not os.path.exists(place) and (match := re.fullmatch(r"([\w.]+):(\w+)", place)):
        return _from_python(*match.groups())
    if is_recipe:
        return _from_recipe(place, overrides)
    text = read_text(place)
    try:
        return _from_json(parse_object(text), os.path.dirname(os.path.abspath(place)))
    except InputError as error:
        raise InputError(f"{place}: {error}") from None
    except (ValueError, TypeError, AttributeError, KeyError, ZeroDivisionError) as error:
        raise InputError(f"{place} is not a model's config ({error}); name a config.json, a recipe or a run") from None


def _from_json(config: dict[str, Any], folder: str) -> Described:
    if "outcome" not in config and "hidden_dim" not in config:
        model = nearest_model(config)
        # Models of DeepSeek's kind are mostly too large for anything but a pipeline.
        return Described(model, {"runtime": "megatron" if model.latent_attention or model.num_dense_layers else None})
    if config.get("own_block"):
        return _from_run_with_own_block(require_result(folder))
    model = model_from_json(config.get("model", config))
    model.check_config()
    return Described(model, {"seq_len": model.max_seq_len})


def _from_run_with_own_block(result: RunResult) -> Described:
    """Take the block's sizes from those that the run recorded, so that none of its code runs."""
    if read_own_model(result.folder) is None:  # Without stored code, the result has the stock block's sizes.
        raise InputError("the sizes of this run's own block were not stored; name its config instead, as module:NAME")
    model = model_from_json(result.model_fields)
    stock = Shape.of(model)
    shape = replace(
        stock,
        own_weights=result.size.parameters - stock.parameters,
        own_flops=round(result.size.flops_per_token) - stock.flops_per_token(model.max_seq_len),
    )
    return Described(model, {"shape": shape, "seq_len": model.max_seq_len}, code_folder=result.folder)


def _from_recipe(place: str, overrides: list[str]) -> Described:
    from steps.recipes.recipe import Recipe

    if layout := next((each for each in overrides if re.search(_LAYOUT_KEYS, each.partition("=")[0])), None):
        raise InputError(f"a recipe's layout is searched, so {layout} would do nothing; use flags such as --tp")
    job_fields = (recipe := Recipe(place, overrides)).for_planner()
    assert recipe.model
    return Described(recipe.model, job_fields)


def _from_python(module: str, name: str) -> Described:
    sys.path.insert(0, os.getcwd())
    try:
        found = getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError) as error:
        raise InputError(f"cannot find {module}:{name} ({error}); check the name") from None
    if run := training_config(found):
        run = with_frozen_model(run)
        job = job_of(update_rule_of(run))
        return Described(run.model, {**vars(job), "steps": run.steps or None, "runtime": None}, run)
    found = unwrap_versioned_value(found)
    if not isinstance(found, ModelConfig):
        raise InputError(f"{module}:{name} must be a ModelConfig, a TrainConfig or a training step, not {found!r}")
    return Described(found, {"seq_len": found.max_seq_len})
