"""Read the weights that `load_stored` would load, but part by part, so that a model need not fit in memory."""

import jax
import numpy as np

from steps.core.axes import by_name
from steps.core.inference.checkpoint_parts import CheckpointParts
from steps.core.loop.stored_weights import checkpoint_of, find_base, shapes_to_load
from steps.core.model.adapter import Adapter, Pair, as_applied, declare_adapter, merged
from steps.core.model.huggingface.loading import HuggingFaceWeights
from steps.core.model.huggingface.saving import OpenWeight, ReadPart
from steps.core.model.parts import Weights
from steps.core.model.sharded import ShardedModel
from steps.formats.run_result import read_result


def open_stored(
    folder: str, model: ShardedModel, *, average: bool = False, step: int | None = None, dtype: str | None = None
) -> tuple[Weights, OpenWeight]:
    """Return the shapes and types of the weights, and a function that opens one. The arguments are `load_stored`'s."""
    result = read_result(folder)
    target = shapes_to_load(folder, result, model, "float32" if average else dtype)
    if result is None:
        return target, _from_huggingface(folder, model, target)
    checkpoint, wanted = CheckpointParts(checkpoint_of(result, step)), by_name(target)
    trained = "average" if average else "weights"
    if not (stored := result.adapter):
        return target, lambda name: checkpoint.open(f"{trained}.{name}", wanted[name].shape, wanted[name].dtype).read
    _, open_base = open_stored(find_base(result, model), model, step=stored.base_step, dtype=stored.base_dtype)
    adapter: Adapter = declare_adapter(model.transformer.parts.params, stored.lora)

    @jax.jit
    def merge(base: jax.Array, pair: Pair) -> jax.Array:
        return merged({"part": base}, as_applied({"part": pair}, stored.lora))["part"]

    def open_merged(name: str) -> ReadPart:
        base, dtype = open_base(name), wanted[name].dtype
        if name not in adapter:
            return lambda at: base(at).astype(dtype, copy=False)
        a, b = (
            checkpoint.open(f"{trained}.{name}.{side}", declared.shape, np.float32).read
            for side, declared in adapter[name]._asdict().items()
        )
        return lambda at: np.asarray(merge(base(at), Pair(a(at), b(at)))).astype(dtype, copy=False)

    return target, open_merged


def _from_huggingface(folder: str, model: ShardedModel, target: Weights) -> OpenWeight:
    stored, wanted = HuggingFaceWeights(folder, model.transformer, target), by_name(target)

    def read(name: str, at: tuple[int, ...]) -> np.ndarray:
        rest = wanted[name].shape[len(at) :]
        return stored.read(name, (*(range(index, index + 1) for index in at), *map(range, rest))).reshape(rest)

    return lambda name: lambda at: read(name, at)
