"""The compiled functions that make a run's state and advance it."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array

from infra.hardware import identify
from steps.config.resolved_run import UpdateRule
from steps.core import axes
from steps.core.batches.inputs import Batch
from steps.core.blocks.context import unwatched
from steps.core.kernels.checks import checked_kernels
from steps.core.kernels.kernel_set import KernelSet
from steps.core.mesh.devices import hardware_of
from steps.core.model.loss import Losses, loss_and_gradients
from steps.core.model.parts import Weights, kernel_uses
from steps.core.model.sharded import ShardedModel
from steps.core.model.transformer import Transformer
from steps.core.update.optimizer_step import TrainState, apply_gradients, initial_state, loss_scale_of
from steps.planner import Estimate, Hardware
from steps.planner.run_layout import training_layout


class StepMetrics(NamedTuple):
    losses: Losses
    grad_norm: Array
    loss_scale: Array | None


class Trainer:
    """Lays a run out over devices, and compiles its training step.

    Without `estimate`, the planner chooses a layout for `hardware`, which defaults to that of the devices. Without
    `kernels`, those are used that pass their checks on the devices. `has_conversations` says whether any batch may
    hold conversations.
    """

    def __init__(
        self,
        rule: UpdateRule,
        devices: list[Any] | None = None,
        *,
        hardware: Hardware | None = None,
        estimate: Estimate | None = None,
        kernels: KernelSet | None = None,
        watch: Callable[..., Array] = unwatched,
        has_conversations: bool = False,
    ) -> None:
        devices = devices or jax.devices()
        self.rule = rule
        self._seed = np.uint32(rule.seed)  # Like the rate, it is an argument, so that trials share a compiled step.
        self.estimate = estimate or training_layout(rule, hardware or hardware_of(devices), len(devices))
        precision, recompute = rule.precision, self.estimate.layout.recompute
        uses = kernel_uses(rule.model, self.estimate.layout.tp, has_conversations=has_conversations)
        kernels = kernels or checked_kernels(uses, precision.compute, devices)
        transformer = Transformer(
            rule.model, precision, kernels, recompute, rule.length.batch_tokens, watch, has_conversations
        )
        self.model = model = ShardedModel.laid_out(transformer, self.estimate, devices)
        chip = identify(devices[0].device_kind)
        self.peak_flops_per_second = chip and chip.flops_per_second * len(devices)

        self._shardings = jax.tree.map(lambda leaf: leaf.sharding, self.abstract_state)
        self._steps_sharding = NamedSharding(model.mesh, PartitionSpec(None, axes.BATCH_AXES))
        self.step = model.jit(self._step, donate_argnums=0, out_shardings=(self._shardings, model.replicated))
        self._multi_step = model.jit(self._steps, donate_argnums=0, out_shardings=(self._shardings, model.replicated))
        self.all_finite = jax.jit(
            lambda weights: jnp.all(jnp.array([jnp.all(jnp.isfinite(w)) for w in jax.tree.leaves(weights)]))
        )

    @cached_property
    def abstract_state(self) -> TrainState:
        """The state's shapes and shardings. An optimizer or average array that mirrors a weight is sharded like it."""
        weights = axes.by_name(self.model.weights)

        def place(path: Any, leaf: Any) -> jax.ShapeDtypeStruct:
            endings = (axes.name_of(path[start:]) for start in range(len(path)))
            mirrored = next((name for name in endings if name in weights and weights[name].shape == leaf.shape), None)
            sharding = weights[mirrored].sharding if mirrored else self.model.replicated
            return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)

        return jax.tree.map_with_path(place, jax.eval_shape(self._state_with, self.model.weights))

    @cached_property
    def compiled(self) -> Any:
        """What `dispatch` runs. Compiling it takes no memory on the devices."""
        return self.traced().lower().compile()

    def traced(self) -> Any:
        size, rows = self.rule.steps_per_dispatch, (self.rule.length.batch_size, self.rule.model.max_seq_len)
        shape, sharding = (rows, self.model.batch_sharding) if size == 1 else ((size, *rows), self._steps_sharding)
        kinds = np.int32, np.int32, np.int32, np.float32
        inputs = self.abstract_state, Batch(*(jax.ShapeDtypeStruct(shape, kind, sharding=sharding) for kind in kinds))
        if size == 1:
            return self.step.trace(*inputs, np.float32(0), np.int32(1), self._seed)
        return self._multi_step.trace(*inputs, np.zeros(size, np.float32), np.int32(1), np.int32(size), self._seed)

    def initial_state(self, weights: Weights | None = None) -> TrainState:
        if weights is None:
            weights = jax.jit(self._draw_weights, out_shardings=self._shardings.weights)(self._seed)
        return jax.jit(self._state_with, donate_argnums=0, out_shardings=self._shardings)(weights)

    def place_steps(self, local: Batch, steps: int) -> Batch:
        """Put this host's rows of several consecutive steps on its devices, in the form that `dispatch` takes."""
        size, batch_size = self.rule.steps_per_dispatch, self.rule.length.batch_size
        if size == 1:
            return self.model.place(local, batch_size)

        def place(part: np.ndarray) -> Array:
            stack = np.pad(part.reshape(steps, -1, part.shape[1]), [(0, size - steps), (0, 0), (0, 0)])
            return jax.make_array_from_process_local_data(
                self._steps_sharding, stack, (size, batch_size, part.shape[1])
            )

        return Batch(*map(place, local))

    def dispatch(self, state: TrainState, batches: Batch, steps: range) -> tuple[TrainState, StepMetrics]:
        """Start `steps`. If `steps_per_dispatch` is above 1, batches and metrics have a first axis of that size."""
        size = self.rule.steps_per_dispatch
        rates = np.zeros(size, np.float32)
        rates[: len(steps)] = [self.rule.learning_rate_at(step) for step in steps]
        if size == 1:
            return self.compiled(state, batches, rates[0], np.int32(steps[0]), self._seed)
        return self.compiled(state, batches, rates, np.int32(steps[0]), np.int32(len(steps)), self._seed)

    def gradients(
        self, weights: Weights, batch: Batch, loss_scale: Array, step: Any = 1, seed: Any = None
    ) -> tuple[Losses, Weights]:
        model, whole = self.model, PartitionSpec()
        local = partial(
            loss_and_gradients,
            model.transformer,
            z_loss_weight=self.rule.z_loss_weight,
            micro_batch_size=model.micro_batch_size,
        )
        on_devices = model.on_devices(local, [model.batch_sharding.spec, *[whole] * 3], (whole, model.weight_specs))
        random_key = jax.random.fold_in(jax.random.key(self._seed if seed is None else seed), step)
        return on_devices(weights, batch, loss_scale, random_key, jnp.int32(step))

    def _step(
        self, state: TrainState, batch: Batch, learning_rate: Array, step: Any = 1, seed: Any = None
    ) -> tuple[TrainState, StepMetrics]:
        scale, model = loss_scale_of(state), self.model.transformer
        losses, gradients = self.gradients(state.weights, batch, scale, step, seed)
        after, norm = apply_gradients(state, gradients, losses.reports, learning_rate, step, model, self.rule)
        return after, StepMetrics(losses, norm, scale if state.loss_scale else None)

    def _steps(
        self, state: TrainState, batches: Batch, rates: Array, first: Array, count: Array, seed: Array
    ) -> tuple[TrainState, StepMetrics]:
        """Run `count` steps. The count is not compiled in, so a shorter dispatch runs the same compiled code."""
        step = jax.jit(self._step)  # With jit, the step is traced only once for its two uses below.

        def advance(index: Any, state: TrainState) -> tuple[TrainState, StepMetrics]:
            return step(state, Batch(*(part[index] for part in batches)), rates[index], first + index, seed)

        def body(index: Array, carried: tuple[TrainState, StepMetrics]) -> tuple[TrainState, StepMetrics]:
            state, metrics = advance(index, carried[0])
            return state, jax.tree.map(lambda column, value: column.at[index].set(value), carried[1], metrics)

        shapes = jax.eval_shape(advance, np.int32(0), state)[1]
        columns = jax.tree.map(lambda leaf: jnp.zeros((len(rates), *leaf.shape), leaf.dtype), shapes)
        return jax.lax.fori_loop(0, count, body, (state, columns))

    def _draw_weights(self, seed: Any) -> Weights:
        transformer, key = self.model.transformer, jax.random.key(seed)
        dtype = transformer.precision.params
        return axes.initialise(transformer.params, key, self.rule.model, self.model.padded_vocab, dtype)

    def _state_with(self, weights: Weights) -> TrainState:
        return initial_state(weights, self.model.transformer.params, self.rule)
