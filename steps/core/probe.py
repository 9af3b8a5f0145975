"""Measure the size of each layer's values and gradients on a run's first batch, and how much training changes them."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from steps.config.mesh import MeshConfig
from steps.config.precision import Precision
from steps.config.resolved_run import LayoutRequest, RunData, Start, UpdateRule
from steps.core.batches.inputs import Batch
from steps.core.batches.reading import TrainingData
from steps.core.blocks.context import unwatched
from steps.core.loop.starting_point import starting_point
from steps.core.model.parts import Weights
from steps.core.update.trainer import Trainer

_SMALLEST_NORMAL = float(np.finfo(np.float16).tiny)
_PROBED_ROWS = 4
_PROBED_TOKENS = 64  # Only so many tokens of each row get their logits.

Magnitudes = dict[str, dict[str, dict[str, float]]]


def measure_magnitudes(rule: UpdateRule, run_data: RunData, start: Start) -> Magnitudes:
    """Return each tensor's root mean square, and the share of its nonzero values below float16's normal range.

    The result is keyed by kind of tensor and then by place in the model. Everything is measured in float32 on one
    device, so that small values are not lost, and with the run's loss scale if that is fixed.
    """
    sums: dict[str, dict[str, np.ndarray]] = defaultdict(lambda: defaultdict(lambda: np.zeros(4)))

    def record(kind: str, name: str, layer: Any, moments: Any) -> None:
        sums[kind][name if layer is None else f"{layer}.{name}"] += np.asarray(moments)

    def watch(x: Array, name: str, layer: Any = None) -> Array:
        def forward(x: Array, layer: Any) -> tuple[Array, Any]:
            jax.debug.callback(partial(record, "activations", name), layer, _moments(x))
            return x, layer

        def backward(layer: Any, gradient: Array) -> tuple[Array, None]:
            jax.debug.callback(partial(record, "activation gradients", name), layer, _moments(gradient))
            return gradient, None

        identity = jax.custom_vjp(lambda x, layer: x)
        identity.defvjp(forward, backward)
        return identity(x, layer)

    data, batch_size = TrainingData(run_data), rule.length.batch_size
    trainer = _exact_trainer(rule, data, watch)
    weights = starting_point(start, trainer, next(iter(data.caches.values()))).state.weights
    batch = trainer.model.place(data.batch([1], range(batch_size)), batch_size)
    scale = rule.loss_scale if isinstance(rule.loss_scale, int | float) else 1
    _, gradients = jax.block_until_ready(jax.jit(trainer.gradients)(weights, batch, np.float32(scale)))
    jax.effects_barrier()
    for kind, tree in (("weights", weights), ("weight gradients", gradients)):
        for name, layers, array in trainer.model.transformer.named_weights(jax.device_get(tree)):
            for layer, part in zip(layers, array, strict=True) if layers else [(None, array)]:
                record(kind, name.removeprefix("blocks."), layer, _moments(part, np))
    return {
        kind: {place: _figures(*found[place]) for place in sorted(found, key=_order_in_model)}
        for kind, found in sorted(sums.items())
    }


def measure_changes(rule: UpdateRule, run_data: RunData, steps: int) -> dict[str, float]:
    """Return the root mean square by which some steps at the peak rate change each watched value, and the logits.

    The values are those of a few sequences that these steps do not train on.
    """
    data, batch_size = TrainingData(run_data), rule.length.batch_size
    trainer = _exact_trainer(replace(rule, loss_scale=None), data, unwatched)
    model, state = trainer.model, trainer.initial_state()
    rows = min(batch_size, _PROBED_ROWS)
    probed = model.place(data.batch([steps + 1], range(rows)), rows)
    seen: dict[str, list[np.ndarray]] = defaultdict(list)

    def record(name: str, layer: Any, x: Any) -> None:
        seen[name if layer is None else f"{layer}.{name}"].append(np.array(x, np.float32).ravel())

    def watch(x: Array, name: str, layer: Any = None) -> Array:
        jax.debug.callback(partial(record, name), layer, x, ordered=True)
        return x

    def forward(weights: Weights, batch: Batch) -> None:
        watched = model.transformer.with_changes(watch=watch)
        x, table = watched.run(weights, watched.place_of(batch.tokens, batch.segments, 1)).logits
        x = x[:, :_PROBED_TOKENS]
        watch((x if table is None else x @ table.T)[..., : rule.model.vocab_size], "logits")

    observe = jax.jit(model.on_devices(forward, [model.batch_sharding.spec], None))

    def values_of(weights: Weights) -> dict[str, np.ndarray]:
        seen.clear()
        observe(weights, probed)
        jax.effects_barrier()
        return {place: np.concatenate(parts) for place, parts in seen.items()}

    before = values_of(state.weights)
    for step in range(1, steps + 1):
        batch = model.place(data.batch([step], range(batch_size)), batch_size)
        state, _ = trainer.step(state, batch, np.float32(rule.optimizer.learning_rate), np.int32(step))
    after = values_of(state.weights)
    # The final norm's output is what μP scales down where the embedding is tied. The logits stand for it.
    places = sorted(before.keys() - {"final"}, key=_order_in_model)
    return {place: float(np.sqrt(np.mean((after[place] - before[place]) ** 2))) for place in places}


def _exact_trainer(rule: UpdateRule, data: TrainingData, watch: Callable[..., Array]) -> Trainer:
    layout = LayoutRequest(MeshConfig(), rule.layout.micro_batch_size, "none")
    exact = replace(rule, precision=Precision.parse("float32"), layout=layout)
    return Trainer(exact, jax.local_devices()[:1], watch=watch, has_conversations=data.has_conversations)


def _moments(x: Any, numpy: Any = jnp) -> Any:
    small = (x != 0) & (abs(x) < _SMALLEST_NORMAL)
    return numpy.array([x.size, (x * x).sum(), (x != 0).sum(), small.sum()], "float32")


def _figures(count: float, squares: float, nonzero: float, small: float) -> dict[str, float]:
    return {"rms": float(np.sqrt(squares / count)), "subnormal": float(small / max(nonzero, 1))}


def _order_in_model(place: str) -> tuple[float, str]:
    first = place.partition(".")[0]
    return int(first) if first.isdigit() else -1 if first.startswith("embedding") else float("inf"), place
