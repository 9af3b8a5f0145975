"""The compiled functions that make a run's state and advance it."""

from collections.abc import Callable, Container
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array

from infra.hardware import identify
from steps.config.objectives import applies_dropout, kind_read_by
from steps.config.resolved_run import UpdateRule
from steps.core import axes
from steps.core.batches.inputs import Batch
from steps.core.batches.reading import EXTRAS
from steps.core.blocks.context import unwatched
from steps.core.kernels.checks import checked_kernels
from steps.core.kernels.kernel_set import KernelSet
from steps.core.mesh.devices import hardware_of
from steps.core.model.adapter import as_applied, draw_adapter
from steps.core.model.loss import Frozen, Losses, loss_and_gradients, objective_sums
from steps.core.model.parts import Weights, kernel_uses
from steps.core.model.sharded import ShardedModel, random_weights
from steps.core.model.transformer import Transformer
from steps.core.update.optimizer_step import StepMetrics, TrainState, apply_gradients, initial_state, loss_scale_of
from steps.core.update.weight_norms import squared_norms
from steps.planner import Estimate, Hardware
from steps.planner.run_layout import training_layout


class Untrained(NamedTuple):
    """The weights that a step reads, and that are in no checkpoint."""

    base: Weights | None = None  # Those to which an adapter is added.
    frozen: Weights | None = None  # Those of the objective's frozen model, unless they are the `base`.
    frozen_step: Any = None  # The step that made them. For the run's initial weights, the present step stands in.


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
        checks_kernels = kernels is None
        kernels = kernels or checked_kernels(uses, precision.compute, devices)
        transformer = Transformer(
            rule.model, precision, kernels, recompute, rule.length.batch_tokens, watch, has_conversations, rule.adapter
        )
        self.model = model = ShardedModel.laid_out(transformer, self.estimate, devices)
        self.frozen_model = self._frozen_model(devices, is_checked=checks_kernels)
        # These are abstract until the caller loads them.
        self.untrained = Untrained(
            replace(model.weights, adapter=None) if rule.adapter else None,
            self.frozen_model.weights if self.frozen_model and not rule.compares_with_base else None,
            np.int32(0) if rule.frozen and not rule.frozen.is_initial else None,
        )
        chip = identify(devices[0].device_kind)
        self.peak_flops_per_second = chip.flops_per_second * len(devices) if chip else None

        self._shardings = jax.tree.map(lambda leaf: leaf.sharding, self.abstract_state)
        self._steps_sharding = NamedSharding(model.mesh, PartitionSpec(None, axes.BATCH_AXES))
        self.step = model.jit(self._step, donate_argnums=0, out_shardings=(self._shardings, model.replicated))
        self._multi_step = model.jit(self._steps, donate_argnums=0, out_shardings=(self._shardings, model.replicated))
        self.squared_norms = jax.jit(
            partial(squared_norms, params=transformer.trained_params), out_shardings=model.replicated
        )

    @cached_property
    def abstract_state(self) -> TrainState:
        """The state's shapes and shardings. An optimizer or average array that mirrors a weight is sharded like it."""
        trained = self.model.weights.adapter or self.model.weights
        weights = axes.by_name(trained)

        def place(path: Any, leaf: Any) -> jax.ShapeDtypeStruct:
            endings = (axes.name_of(path[start:]) for start in range(len(path)))
            mirrored = next((name for name in endings if name in weights and weights[name].shape == leaf.shape), None)
            sharding = weights[mirrored].sharding if mirrored else self.model.replicated
            return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)

        return jax.tree.map_with_path(place, jax.eval_shape(self._state_with, trained))

    @cached_property
    def compiled(self) -> Any:
        """What `dispatch` runs. Compiling it takes no memory on the devices."""
        return self.traced().lower().compile()

    def traced(self) -> Any:
        size, rows = self.rule.steps_per_dispatch, (self.rule.length.batch_size, self.rule.model.max_seq_len)
        shape, sharding = (rows, self.model.batch_sharding) if size == 1 else ((size, *rows), self._steps_sharding)
        kinds = np.int32, np.int32, np.int32, np.float32
        *parts, scored = (jax.ShapeDtypeStruct(shape, kind, sharding=sharding) for kind in kinds)
        extras = dict.fromkeys(EXTRAS[kind_read_by(self.rule.objective)], scored)
        inputs = self.abstract_state, Batch(parts[0], parts[1], parts[2], scored, extras or None)
        if size == 1:
            return self.step.trace(*inputs, np.float32(0), np.int32(1), self._seed, self.untrained, np.False_)
        rates, measured = np.zeros(size, np.float32), np.zeros(size, bool)
        return self._multi_step.trace(*inputs, rates, np.int32(1), np.int32(size), self._seed, self.untrained, measured)

    def initial_state(self, weights: Weights | None = None) -> TrainState:
        """Begin with these weights or this adapter, or with random ones."""
        if weights is None and self.rule.adapter:
            draw = partial(draw_adapter, self.model.transformer.params.adapter, self.rule.adapter)
            weights = jax.jit(draw, out_shardings=self._shardings.weights)(jax.random.key(self._seed))
        elif weights is None:
            weights = random_weights(self.model, self._seed)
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

        return jax.tree.map(place, local)

    def dispatch(
        self, state: TrainState, batches: Batch, steps: range, measured: Container[int] = ()
    ) -> tuple[TrainState, StepMetrics]:
        """Start `steps`. Those among `measured` also take the costly statistics of the layers.

        If `steps_per_dispatch` is above 1, batches and metrics have a first axis of that size.
        """
        size, first = self.rule.steps_per_dispatch, np.int32(steps[0])
        rates, flags = np.zeros(size, np.float32), np.zeros(size, bool)
        rates[: len(steps)] = [self.rule.learning_rate_at(step) for step in steps]
        flags[: len(steps)] = [step in measured for step in steps]
        if size == 1:
            return self.compiled(state, batches, rates[0], first, self._seed, self.untrained, flags[0])
        return self.compiled(state, batches, rates, first, np.int32(len(steps)), self._seed, self.untrained, flags)

    def gradients(
        self,
        trained: Any,
        batch: Batch,
        loss_scale: Array,
        step: Any = 1,
        seed: Any = None,
        untrained: Untrained | None = None,
        has_scores: Array | None = None,
    ) -> tuple[Losses, Any]:
        """`trained` are the weights, or the adapter. The gradients have the same form."""
        rule, model, untrained = self.rule, self.model, untrained or self.untrained
        local = partial(loss_and_gradients, z_loss_weight=rule.z_loss_weight, micro_batch_size=model.micro_batch_size)
        specs = PartitionSpec(), model.weight_specs.adapter or model.weight_specs
        random_key = jax.random.fold_in(jax.random.key(self._seed if seed is None else seed), step)
        given = jnp.int32(step), batch, loss_scale, random_key, has_scores
        if not rule.adapter:
            return self._on_devices(local, model.transformer, specs, trained, untrained, *given)
        dropout_key = random_key if applies_dropout(rule.objective) else None
        applied, pull_back = jax.vjp(partial(as_applied, lora=rule.adapter, dropout_key=dropout_key), trained)
        assert untrained.base
        weights = replace(untrained.base, adapter=applied)
        losses, gradients = self._on_devices(local, model.transformer, specs, weights, untrained, *given)
        return losses, pull_back(gradients)[0]

    def model_with(self, trained: Any, step: int) -> ShardedModel:
        """Return the model with these weights, or with this adapter."""
        if self.rule.adapter and self.untrained.base:
            trained = replace(self.untrained.base, adapter=as_applied(trained, self.rule.adapter))
        return self.model.with_weights(trained, step)

    def objective_sums(self, model: ShardedModel, batch: Batch) -> tuple[dict[str, Any], Any]:
        """Return the sums of the objective's figures, and their count, for a result of `model_with`."""
        return jax.device_get(self._objective_sums(model.weights, self.untrained, model.step, batch))

    @cached_property
    def _objective_sums(self) -> Any:
        transformer = self.model.transformer.with_changes(has_conversations=True)
        return self.model.jit(partial(self._on_devices, objective_sums, transformer, PartitionSpec()))

    def _on_devices(
        self,
        function: Callable[..., Any],
        transformer: Transformer,
        out_specs: Any,
        weights: Weights,
        untrained: Untrained,
        step: Array,
        batch: Batch,
        *whole: Any,
    ) -> Any:
        """Run a function of `loss` on each device, with the objective. Each device gets all of `whole`."""
        other = self.frozen_model
        frozen_weights = untrained.base if self.rule.compares_with_base else untrained.frozen
        frozen_step = step if untrained.frozen_step is None else untrained.frozen_step

        def local(weights: Weights, frozen_weights: Weights, frozen_step: Array, step: Array, *given: Any) -> Any:
            frozen = None
            if other:
                apart = other.transformer.with_changes(has_conversations=transformer.has_conversations)
                frozen = Frozen(apart, frozen_weights, frozen_step)
            return function(transformer, weights, *given, step, objective=self.rule.objective, frozen=frozen)

        specs = [
            other and other.weight_specs,
            PartitionSpec(),
            PartitionSpec(),
            self.model.batch_sharding.spec,
            *[PartitionSpec()] * len(whole),
        ]
        return self.model.on_devices(local, specs, out_specs)(weights, frozen_weights, frozen_step, step, batch, *whole)

    def _frozen_model(self, devices: list[Any], *, is_checked: bool) -> ShardedModel | None:
        if not (frozen := self.rule.frozen):
            return None
        own = self.model.transformer
        transformer = own.with_changes(adapter=None, watch=unwatched)
        if not frozen.is_initial:
            uses = kernel_uses(frozen.model, self.estimate.layout.tp, has_conversations=own.has_conversations)
            kernels = checked_kernels(uses, own.precision.compute, devices) if is_checked else own.kernels
            # A teacher's logits are the targets, so they avoid FP8. A reference must round as the trained model does.
            is_teacher = kind_read_by(self.rule.objective) == "text"
            precision = own.precision._replace(matmul=own.precision.compute) if is_teacher else own.precision
            transformer = replace(transformer, config=frozen.model, kernels=kernels, precision=precision)
        return self.model.beside(transformer, self.rule.layout.mesh.vocab_multiple or 1)

    def _step(
        self,
        state: TrainState,
        batch: Batch,
        learning_rate: Array,
        step: Any = 1,
        seed: Any = None,
        untrained: Untrained | None = None,
        is_measured: Any = np.False_,
    ) -> tuple[TrainState, StepMetrics]:
        scale, model = loss_scale_of(state), self.model.transformer
        has_scores = is_measured if self.rule.measures_layers else None
        losses, gradients = self.gradients(state.weights, batch, scale, step, seed, untrained, has_scores)
        return apply_gradients(state, gradients, losses, learning_rate, step, is_measured, model, self.rule)

    def _steps(
        self,
        state: TrainState,
        batches: Batch,
        rates: Array,
        first: Array,
        count: Array,
        seed: Array,
        untrained: Untrained,
        measured: Array,
    ) -> tuple[TrainState, StepMetrics]:
        """Run `count` steps. The count is not compiled in, so a shorter dispatch runs the same compiled code."""
        step = jax.jit(self._step)  # With jit, the step is traced only once for its two uses below.

        def advance(index: Any, state: TrainState) -> tuple[TrainState, StepMetrics]:
            batch = jax.tree.map(lambda part: part[index], batches)
            return step(state, batch, rates[index], first + index, seed, untrained, measured[index])

        def body(index: Array, carried: tuple[TrainState, StepMetrics]) -> tuple[TrainState, StepMetrics]:
            state, metrics = advance(index, carried[0])
            return state, jax.tree.map(lambda column, value: column.at[index].set(value), carried[1], metrics)

        shapes = jax.eval_shape(advance, np.int32(0), state)[1]
        columns = jax.tree.map(lambda leaf: jnp.zeros((len(rates), *leaf.shape), leaf.dtype), shapes)
        return jax.lax.fori_loop(0, count, body, (state, columns))

    def _state_with(self, trained: Any) -> TrainState:
        return initial_state(trained, self.model.transformer.trained_params, self.rule)
