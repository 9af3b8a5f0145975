"""The state of a run on its mesh, and the compiled functions that make, advance and evaluate it."""

import math
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array

from infra import machine
from infra.hardware import identify
from steps.core import axes, unit_scaling
from steps.core.config import Precision, TrainConfig
from steps.core.data import Batch
from steps.core.layout import mesh_of
from steps.core.loss import Losses, loss_and_gradients, summed_loss
from steps.core.model import Model, Weights
from steps.core.rounding import round_weights
from steps.planner import Hardware, find_hardware
from steps.planner.hardware import in_slices_of
from steps.planner.layout import share_of

_FIRST_DYNAMIC_SCALE = 2.0**16
_STEPS_BEFORE_DOUBLING = 1000


class LossScale(NamedTuple):
    scale: Array
    good_steps: Array


class TrainState(NamedTuple):
    weights: Weights
    optimizer: optax.OptState
    average: Weights | None
    loss_scale: LossScale | None


class StepMetrics(NamedTuple):
    losses: Losses
    grad_norm: Array
    loss_scale: Array | None


class Trainer:
    """`hardware` and `platform` are those of the devices, unless the step is to be laid out or lowered for others."""

    def __init__(
        self,
        config: TrainConfig,
        devices: list[Any] | None = None,
        *,
        hardware: Hardware | None = None,
        platform: str | None = None,
    ) -> None:
        devices = devices or jax.devices()
        self.config = config
        self.estimate = config.layout_on(hardware or hardware_of(devices), len(devices))
        layout, self.shape = self.estimate.layout, mesh_of(self.estimate)
        self.mesh, self.micro_batch_size = axes.build_mesh(self.shape, devices), layout.micro_batch
        self.padded_vocab = share_of(config.job, layout).vocab * layout.tp
        precision, remat = Precision.parse(config.mp), layout.recompute == "full"
        self.model = Model(config.model, precision, platform or devices[0].platform, remat, config.batch_tokens)
        chip = identify(devices[0].device_kind)
        self.peak_flops_per_second = chip and chip.flops_per_second * len(devices)
        self.batch_sharding = NamedSharding(self.mesh, PartitionSpec(axes.BATCH_AXES))
        self.replicated = NamedSharding(self.mesh, PartitionSpec())
        self._shardings = jax.tree.map(lambda leaf: leaf.sharding, self.abstract_state)
        # XLA would otherwise skip roundings, and float16 would seem to have more range than it has.
        self.jit = partial(
            jax.jit, compiler_options={"xla_allow_excess_precision": False} if "float16" in precision else {}
        )
        self.step = self.jit(self._step, donate_argnums=0, out_shardings=(self._shardings, self.replicated))
        self._several = self.jit(self._steps, donate_argnums=0, out_shardings=(self._shardings, self.replicated))
        self.summed_loss = self.jit(self._on_devices(partial(summed_loss, self.model), PartitionSpec()))
        self.all_finite = jax.jit(
            lambda weights: jnp.all(jnp.array([jnp.all(jnp.isfinite(w)) for w in jax.tree.leaves(weights)]))
        )

    @cached_property
    def abstract_state(self) -> TrainState:
        """Shapes and shardings. Whatever mirrors a weight, in the optimizer or the average, is sharded like it."""
        state = jax.eval_shape(lambda: self._state_around(self._draw_weights(np.uint32(0))))
        shapes, places = axes.by_name(state.weights), axes.by_name(axes.shardings(self.mesh, self.model.params))

        def place(path: Any, leaf: Any) -> jax.ShapeDtypeStruct:
            endings = (axes.name_of(path[start:]) for start in range(len(path)))
            mirrored = next((name for name in endings if name in shapes and shapes[name].shape == leaf.shape), None)
            return jax.ShapeDtypeStruct(
                leaf.shape, leaf.dtype, sharding=places[mirrored] if mirrored else self.replicated
            )

        return jax.tree.map_with_path(place, state)

    def initial_state(self, weights: Weights | None = None) -> TrainState:
        if weights is None:
            weights = jax.jit(self._draw_weights, out_shardings=self._shardings.weights)(np.uint32(self.config.seed))
        return jax.jit(self._state_around, donate_argnums=0, out_shardings=self._shardings)(weights)

    def dispatch(self, state: TrainState, batches: Batch, steps: range) -> tuple[TrainState, StepMetrics]:
        """Start `steps`. With `steps_per_dispatch`, batches and metrics have a first axis of that size."""
        config, size = self.config, self.config.trainer.steps_per_dispatch
        rates = np.zeros(size, np.float32)
        rates[: len(steps)] = [config.optimizer.learning_rate_at(step, config.steps) for step in steps]
        if size == 1:
            return self.step(state, batches, rates[0], np.int32(steps[0]))
        return self._several(state, batches, rates, np.int32(steps[0]), np.int32(len(steps)))

    def gradients(self, weights: Weights, batch: Batch, loss_scale: Array) -> tuple[Losses, Weights]:
        settings = {
            "z_loss_weight": self.config.trainer.z_loss_weight,
            "micro_batch_size": self.micro_batch_size,
        }
        local = partial(loss_and_gradients, self.model, **settings)  # type: ignore[arg-type]
        return self._on_devices(local, (PartitionSpec(), self._specs), PartitionSpec())(weights, batch, loss_scale)

    def local_rows(self, batch_size: int) -> list[int]:
        """The rows of a batch that this host's devices hold."""
        slices = self.batch_sharding.addressable_devices_indices_map((batch_size, 1)).values()
        return sorted({row for index in slices if index for row in range(*index[0].indices(batch_size))})

    def place(self, local: Batch, batch_size: int) -> Batch:
        shape = batch_size, local.tokens.shape[1]
        return Batch(*(jax.make_array_from_process_local_data(self.batch_sharding, part, shape) for part in local))

    def place_steps(self, local: Batch, steps: int) -> Batch:
        """For `dispatch`, from this host's rows of so many steps in a row."""
        size, batch_size = self.config.trainer.steps_per_dispatch, self.config.batch_size
        if size == 1:
            return self.place(local, batch_size)
        sharding = NamedSharding(self.mesh, PartitionSpec(None, axes.BATCH_AXES))

        def place(part: np.ndarray) -> Array:
            stack = np.pad(part.reshape(steps, -1, part.shape[1]), [(0, size - steps), (0, 0), (0, 0)])
            return jax.make_array_from_process_local_data(sharding, stack, (size, batch_size, part.shape[1]))

        return Batch(*map(place, local))

    @property
    def _specs(self) -> Weights:
        return jax.tree.map(lambda declared: declared.spec, self.model.params)

    def _on_devices(self, function: Any, out_specs: Any, *more_specs: PartitionSpec) -> Any:
        """`function(weights, batch, ...)`, run by each device on its share."""

        def local(*arguments: Any) -> Any:
            # An accelerator would otherwise multiply float32 in fewer bits.
            with jax.default_matmul_precision("highest" if self.model.precision.compute == "float32" else "default"):
                return function(*arguments)

        in_specs = self._specs, self.batch_sharding.spec, *more_specs
        return jax.shard_map(local, mesh=self.mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)

    def _draw_weights(self, seed: Any) -> Weights:
        dtype = self.model.precision.params
        return axes.initialise(self.model.params, jax.random.key(seed), self.config.model, self.padded_vocab, dtype)

    def _state_around(self, weights: Weights) -> TrainState:
        settings, wide = self.config.trainer, jax.tree.map(lambda weight: weight.astype(jnp.float32), weights)
        scale = _FIRST_DYNAMIC_SCALE if settings.loss_scale == "dynamic" else settings.loss_scale
        return TrainState(
            weights,
            self.config.optimizer.build(0.0, self.model.params).init(wide),
            None if settings.ema_beta is None else jax.tree.map(jnp.copy, wide),
            None if scale is None else LossScale(jnp.float32(scale), jnp.int32(0)),
        )

    def _steps(
        self, state: TrainState, batches: Batch, rates: Array, first: Array, count: Array
    ) -> tuple[TrainState, StepMetrics]:
        """The count is not compiled in, so a dispatch that stops short runs the very same code."""
        step = jax.jit(self._step)  # Traced once for its two uses.

        def advance(index: Any, state: TrainState) -> tuple[TrainState, StepMetrics]:
            return step(state, Batch(*(part[index] for part in batches)), rates[index], first + index)

        def body(index: Array, carried: tuple[TrainState, StepMetrics]) -> tuple[TrainState, StepMetrics]:
            state, metrics = advance(index, carried[0])
            return state, jax.tree.map(lambda column, value: column.at[index].set(value), carried[1], metrics)

        shapes = jax.eval_shape(advance, np.int32(0), state)[1]
        columns = jax.tree.map(lambda leaf: jnp.zeros((len(rates), *leaf.shape), leaf.dtype), shapes)
        return jax.lax.fori_loop(0, count, body, (state, columns))

    def _step(
        self, state: TrainState, batch: Batch, learning_rate: Array, step: Any = 1
    ) -> tuple[TrainState, StepMetrics]:
        config, scale = self.config, state.loss_scale.scale if state.loss_scale else jnp.float32(1)
        losses, gradients = self.gradients(state.weights, batch, scale)
        norm = jnp.sqrt(sum(jnp.sum(jnp.square(gradient / scale)) for gradient in jax.tree.leaves(gradients)))
        limit = config.optimizer.max_grad_norm or math.inf
        factor = jnp.where(norm > limit, limit / norm, 1) / scale
        gradients = jax.tree.map(lambda gradient: gradient * factor, gradients)
        wide = jax.tree.map(lambda weight: weight.astype(jnp.float32), state.weights)
        updates, optimizer = config.optimizer.build(learning_rate, self.model.params).update(
            gradients, state.optimizer, wide
        )
        if config.model.unit_scale:
            updates = unit_scaling.slow_vectors(updates, self.model.params)
        weights, average = round_weights(optax.apply_updates(wide, updates), self.model.precision.params, step), None
        if (beta := config.trainer.ema_beta) is not None:
            average = jax.tree.map(
                lambda old, new: beta * old + (1 - beta) * new.astype(jnp.float32), state.average, weights
            )
        after = TrainState(weights, optimizer, average, state.loss_scale)
        if state.loss_scale:  # A step whose scaled gradients overflowed is skipped.
            after = jax.tree.map(partial(jnp.where, jnp.isfinite(norm)), after, state)
            if config.trainer.loss_scale == "dynamic":
                after = after._replace(loss_scale=_adapt(state.loss_scale, jnp.isfinite(norm)))
        return after, StepMetrics(losses, norm, scale if state.loss_scale else None)


def _adapt(current: LossScale, finite: Array) -> LossScale:
    good_steps = jnp.where(finite, current.good_steps + 1, 0)
    raised = jnp.where(good_steps == _STEPS_BEFORE_DOUBLING, 2 * current.scale, current.scale)
    return LossScale(jnp.where(finite, raised, jnp.maximum(current.scale / 2, 1)), good_steps % _STEPS_BEFORE_DOUBLING)


def hardware_of(devices: list[Any]) -> Hardware:
    """An accelerator that the catalogue lacks is taken for an A100 or a v5e, with the memory that it reports."""
    platform, chip = devices[0].platform, identify(devices[0].device_kind)
    known = find_hardware(chip.name if chip else {"gpu": "a100", "tpu": "v5e"}.get(platform, "cpu"))
    known = in_slices_of(known, len(devices) // axes.count_slices(devices)) if platform == "tpu" else known
    return replace(known, memory_bytes=_memory_bytes())


def _memory_bytes() -> int:
    """Of one device, and the same on every host, since all must choose the same layout."""
    from jax.experimental import multihost_utils

    limit = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")
    own = limit or machine.memory_bytes() // jax.local_device_count()
    return int(np.min(multihost_utils.process_allgather(np.int32(own >> 20)))) << 20 if jax.process_count() > 1 else own
