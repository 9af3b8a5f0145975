"""Load the weights of a Hugging Face model or of a run, onto any mesh. A run's adapter is merged into its base."""

from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from infra import InputError
from steps.config.model.multi_token import depth_of
from steps.core.loop.shared_checksums import checksums_among
from steps.core.model.adapter import Adapter, as_applied, declare_adapter, merged
from steps.core.model.huggingface.loading import has_predictors, load_weights
from steps.core.model.parts import Weights
from steps.core.model.sharded import ShardedModel
from steps.formats.run_result import RunResult, read_result


def load_stored(
    folder: str, model: ShardedModel, *, average: bool = False, step: int | None = None, dtype: str | None = None
) -> Weights:
    """Load a run's checkpoint at `step`, by default its last, or with `average` its moving average in float32.

    The result has no `predictors` unless the folder has those of the model. `dtype` replaces the model's own.
    """
    result = read_result(folder)
    dtype = "float32" if average else dtype or model.transformer.precision.params
    target = shapes_to_load(folder, result, model, dtype)
    if result is None:
        return load_weights(folder, model.transformer, target)
    if not (stored := result.adapter):
        return _load_trained(result, target, average, step)
    base = load_stored(find_base(result, model), model, step=stored.base_step, dtype=stored.base_dtype)
    base = replace(base, predictors=target.predictors and base.predictors)

    def merge(base: Weights, adapter: Adapter) -> Weights:
        whole = merged(base, as_applied(adapter, stored.lora))
        return jax.tree.map(lambda weight, like: weight.astype(like.dtype), whole, target)

    shardings, adapter = jax.tree.map(lambda like: like.sharding, target), load_adapter(result, model, average, step)
    return jax.jit(merge, out_shardings=shardings, donate_argnums=(0,) if dtype == stored.base_dtype else ())(
        base, adapter
    )


def shapes_to_load(folder: str, result: RunResult | None, model: ShardedModel, dtype: str | None) -> Weights:
    """Return the shapes, types and shardings of those of the model's weights that the folder has."""
    stored_as = dtype or model.transformer.precision.params
    target = jax.tree.map(
        lambda like, declared: jax.ShapeDtypeStruct(like.shape, declared.stored_as(stored_as), sharding=like.sharding),
        replace(model.weights, adapter=None),
        model.transformer.parts.params,
    )
    if model.config.multi_token and not _has_predictors(folder, result, model):
        return replace(target, predictors=None)
    return target


def find_base(result: RunResult, model: ShardedModel) -> str:
    """Return the folder of an adapter's base. The model's hosts share the check that it has not changed."""
    assert result.adapter
    return result.adapter.find_base(result.folder, partial(checksums_among, list(model.mesh.devices.flat)))


def checkpoint_of(result: RunResult, step: int | None) -> str:
    """Return the folder of a run's checkpoint at `step`, by default its last."""
    if step is not None and (problem := result.why_no_checkpoint_at(step)):
        raise InputError(problem)
    return result.final_checkpoint if step is None else result.checkpoints[step]


def load_adapter(result: RunResult, model: ShardedModel, average: bool = False, step: int | None = None) -> Adapter:
    assert result.adapter
    params = model.transformer.parts.params
    if not _has_predictors(result.folder, result, model):
        params = replace(params, predictors=None)
    target = jax.tree.map(
        lambda each: jax.ShapeDtypeStruct(each.shape, jnp.float32, sharding=model.sharding_of(each)),
        declare_adapter(params, result.adapter.lora),
    )
    return _load_trained(result, target, average, step)


def _load_trained(result: RunResult, target: Any, average: bool, step: int | None) -> Any:
    # Orbax takes seconds to import, and Hugging Face models do not need it.
    from steps.core.loop.checkpoints import load

    part = "average" if average else "weights"
    return load(checkpoint_of(result, step), {part: target})[part]


def _has_predictors(folder: str, result: RunResult | None, model: ShardedModel) -> bool:
    if result is None:
        return has_predictors(folder, model.config)
    return (result.model_fields.get("multi_token") or {}).get("depth", 0) == depth_of(model.config.multi_token)
