"""Load the weights of a Hugging Face model or of a run, onto any mesh. A run's adapter is merged into its base."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding

from infra import InputError
from steps.config.model.multi_token import depth_of
from steps.core.model.adapter import Adapter, as_applied, declare_adapter, merged
from steps.core.model.huggingface_weights import has_predictors, load_weights
from steps.core.model.parts import Weights
from steps.core.model.sharded import ShardedModel
from steps.formats.run_result import RunResult, read_result


def load_stored(
    folder: str, model: ShardedModel, *, average: bool = False, step: int | None = None, dtype: str | None = None
) -> Weights:
    """Load a run's checkpoint at `step`, by default its last, or with `average` its moving average in float32.

    The result has no `predictors` unless the folder has those of the model. `dtype` replaces the model's own.
    """
    params, result = model.transformer.parts.params, read_result(folder)
    dtype = "float32" if average else dtype or model.transformer.precision.params
    target = jax.tree.map(
        lambda like, declared: like.update(dtype=jnp.dtype(declared.stored_as(dtype))), _shapes_of(model), params
    )
    if model.config.multi_token and not _has_predictors(folder, result, model):
        target = replace(target, predictors=None)
    if result is None:
        return load_weights(folder, model.transformer, target)
    if not (stored := result.adapter):
        return _load_trained(result, target, average, step)
    base = load_stored(stored.find_base(folder), model, step=stored.base_step, dtype=stored.base_dtype)
    base = replace(base, predictors=target.predictors and base.predictors)

    def merge(base: Weights, adapter: Adapter) -> Weights:
        whole = merged(base, as_applied(adapter, stored.lora))
        return jax.tree.map(lambda weight, like: weight.astype(like.dtype), whole, target)

    shardings, adapter = jax.tree.map(lambda like: like.sharding, target), load_adapter(result, model, average, step)
    return jax.jit(merge, out_shardings=shardings, donate_argnums=(0,) if dtype == stored.base_dtype else ())(
        base, adapter
    )


def load_adapter(result: RunResult, model: ShardedModel, average: bool = False, step: int | None = None) -> Adapter:
    assert result.adapter
    params = model.transformer.parts.params
    if not _has_predictors(result.folder, result, model):
        params = replace(params, predictors=None)
    target = jax.tree.map(
        lambda each: jax.ShapeDtypeStruct(each.shape, jnp.float32, sharding=NamedSharding(model.mesh, each.spec)),
        declare_adapter(params, result.adapter.lora),
    )
    return _load_trained(result, target, average, step)


def _load_trained(result: RunResult, target: Any, average: bool, step: int | None) -> Any:
    # Orbax takes seconds to import, and Hugging Face models do not need it.
    from steps.core.loop.checkpoints import load

    if step is not None and (problem := result.why_no_checkpoint_at(step)):
        raise InputError(problem)
    part = "average" if average else "weights"
    return load(result.final_checkpoint if step is None else result.checkpoints[step], {part: target})[part]


def _shapes_of(model: ShardedModel) -> Weights:
    plain = replace(model.weights, adapter=None)
    return jax.tree.map(lambda each: jax.ShapeDtypeStruct(each.shape, each.dtype, sharding=each.sharding), plain)


def _has_predictors(folder: str, result: RunResult | None, model: ShardedModel) -> bool:
    if result is None:
        return has_predictors(folder, model.config)
    return (result.model_fields.get("multi_token") or {}).get("depth", 0) == depth_of(model.config.multi_token)
