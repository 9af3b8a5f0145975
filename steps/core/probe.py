"""Measure the size of each layer's values and gradients, on a run's first batch."""

from collections import defaultdict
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
from steps.core.batches.reading import TrainingData
from steps.core.loop.starting_point import starting_point
from steps.core.update.trainer import Trainer

_SMALLEST_NORMAL = float(np.finfo(np.float16).tiny)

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
    layout = LayoutRequest(MeshConfig(), rule.layout.micro_batch_size, "none")
    trainer = Trainer(
        replace(rule, precision=Precision.parse("float32"), layout=layout),
        jax.local_devices()[:1],
        watch=watch,
        has_conversations=data.has_conversations,
    )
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


def _moments(x: Any, numpy: Any = jnp) -> Any:
    small = (x != 0) & (abs(x) < _SMALLEST_NORMAL)
    return numpy.array([x.size, (x * x).sum(), (x != 0).sum(), small.sum()], "float32")


def _figures(count: float, squares: float, nonzero: float, small: float) -> dict[str, float]:
    return {"rms": float(np.sqrt(squares / count)), "subnormal": float(small / max(nonzero, 1))}


def _order_in_model(place: str) -> tuple[float, str]:
    first = place.partition(".")[0]
    return int(first) if first.isdigit() else -1 if first.startswith("embedding") else float("inf"), place
