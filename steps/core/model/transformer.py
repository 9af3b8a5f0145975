"""The model's one forward pass, for training, scoring and generation. All of it runs under `shard_map`."""

import itertools
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, PyTree

from infra import InputError
from steps.config.adapter import Lora
from steps.config.model.settings import ModelConfig
from steps.config.precision import Precision
from steps.core.axes import by_name, gather
from steps.core.batches.inputs import FIRST_CONVERSATION
from steps.core.blocks import unit_scaling
from steps.core.blocks.block import Block
from steps.core.blocks.channels.memory import Kept
from steps.core.blocks.channels.reports import Report, Routing
from steps.core.blocks.channels.shared_values import Store, Wanted, empty_store, with_written
from steps.core.blocks.context import Context, dropout, unwatched
from steps.core.blocks.ends import Logits
from steps.core.blocks.place import Place
from steps.core.blocks.predictor import place_ahead
from steps.core.blocks.primitives import Hidden, float8_mode
from steps.core.kernels.kernel_set import KernelSet
from steps.core.kernels.saving import policy_for
from steps.core.model.adapter import declare_adapter, merged
from steps.core.model.block_trace import Trace, problems_in
from steps.core.model.contexts import Contexts
from steps.core.model.parts import Parts, Weights, weight_name
from steps.core.model.stacks import Stacks
from steps.planner.kernel_sizes import unrolls_layers

Carry = tuple[Hidden, Store]  # What passes from each part of the model to the next.


class Result(NamedTuple):
    logits: Logits
    # In training: for each group of layers, stacked by layer, then for the two ends, and then for each predictor.
    reports: list[Report]


@dataclass(frozen=True)
class Transformer:
    config: ModelConfig
    precision: Precision
    kernels: KernelSet
    recompute: str = "none"  # See `steps.core.kernels.saving`.
    batch_tokens: int = 1  # The number of tokens in a global batch. Unit scaling scales gradients by it.
    watch: Callable[..., Array] = unwatched
    has_conversations: bool = False  # Whether some rows may hold conversations, which never see each other.
    adapter: Lora | None = None

    @property
    def platform(self) -> str:
        return self.kernels.platform

    @cached_property
    def parts(self) -> Parts:
        return Parts(self.config)

    @property
    def stacks(self) -> Stacks:
        return self.parts.stacks

    @cached_property
    def params(self) -> Weights:
        plain = self.parts.params
        return replace(plain, adapter=declare_adapter(plain, self.adapter)) if self.adapter else plain

    @property
    def trained_params(self) -> PyTree:
        return self.params.adapter or self.params

    def with_changes(self, **changes: Any) -> "Transformer":
        """Change any field but the config. The parts are kept, since declaring them again may define new classes."""
        changed = replace(self, **changes)
        vars(changed)["parts"] = self.parts
        return changed

    def named_weights(self, weights: Weights) -> Iterator[tuple[str, list[int], Any]]:
        """Yield each weight with its name, less the number of its stack, and the layers along its first axis."""
        for name, weight in by_name(weights).items():
            stack = re.match(r"blocks\.(?:(\d+)\.)?", name)
            layers = self.stacks.numbers_in(int(stack[1] or 0)) if stack else []
            if name.startswith("predictors."):
                layers = [self.config.num_layers + number for number in range(weight.shape[0])]
            yield weight_name(name), layers, weight

    def place_of(self, tokens: Int[Array, "batch seq"], segments: Int[Array, "batch seq"], step: Any) -> Place:
        """`segments` are those of a `Batch`. Without `mask_documents`, only conversations count as documents."""
        if self.config.mask_documents:
            return Place.in_rows(tokens, segments, step)
        conversations = jnp.where(segments >= FIRST_CONVERSATION, segments, 0) if self.has_conversations else None
        return Place.in_rows(tokens, conversations, step)

    def run(self, weights: Weights, place: Place) -> Result:
        """Pass whole rows through the model, and return the logits of this device's stretch of them.

        Generation calls `embed`, `layer` and `head` one by one instead.
        """
        if place.targets and (problem := next(problems_in(self._own_traces), None)):
            raise InputError(problem)
        place = place.of_own_tokens()
        return self._run(weights, self.contexts_at(place), self.empty_store(weights, place))

    def contexts_at(self, place: Place, wanted: Wanted | None = None) -> Contexts:
        configs = [layer.config for layer in self.stacks.layers]
        return Contexts(place, configs, self.kernels, Wanted() if wanted is None else wanted, self.watch)

    def empty_store(self, weights: Weights, place: Place) -> Store:
        """Make room for the values that the model's own parts share."""
        wanted = Wanted()
        if any(trace.reads for trace in self._own_traces):
            jax.eval_shape(lambda: self._run(weights, self.contexts_at(place, wanted), {}))
        return empty_store(wanted, self.config.num_layers)

    def embed(
        self, embedding: Any, contexts: Contexts, store: Store, past: Kept | None = None
    ) -> tuple[Carry, Context]:
        """`embedding` is a result of `embedding_of`, and `past` is what it kept of the earlier tokens."""
        settings, dtype = self.parts.settings_of_ends, self.precision.compute
        context = contexts.of(embedding, settings, self.config.num_layers, dtype, store, past)
        x = self.watch(embedding(context).astype(dtype), "embedding")
        _measure_output(context, x)
        x = dropout(x, contexts.place.random_keys, self.config.dropout, "embedding")
        return (x, with_written(store, context.shared_values.written, None)), context

    def layer(
        self,
        contexts: Contexts,
        carry: Carry,
        block: Any,
        index: int,
        number: Any,
        pairs: Any = None,
        past: Kept | None = None,
    ) -> tuple[Carry, Report | None, Kept]:
        """Apply the layer with this `number`, of the group with this `index`. `pairs` are its part of an adapter."""
        (layer, numbers, _), traces = self.stacks.groups[index], self._own_traces

        def call(x: Hidden, store: Store, block: Any) -> Any:
            block = self._gather(merged(block, pairs or {}), layer.params, self.precision.compute)
            context = contexts.of(block, layer.config, number, self.precision.compute, store, past)
            with self._in_blocks():
                y, routing = block(x, context)
            if type(block).__call__ is not Block.__call__:  # The stock block shows each of its branches.
                y = self.watch(y, "output", number)
            _measure_output(context, y)
            report = _report_of(context, routing, traces[index] if traces else None)
            return y.astype(x.dtype), context.shared_values.written, report, context.memory.kept

        # A layer that reports to the host is not recomputed, not even in part, unless the run asks for that.
        reports_to_host = self.watch is not unwatched or (bool(traces) and traces[index].calls_the_host)
        is_unrolled = self._unrolls(contexts.place)
        if self.recompute != "none" or not (reports_to_host or (is_unrolled and self.platform == "cpu")):
            # Unless a layer has a loop to itself, XLA would move its recomputation earlier, and keep the results.
            needs_barrier = is_unrolled or len(numbers) == 1 or numbers.step > 1
            call = jax.checkpoint(call, prevent_cse=needs_barrier, policy=policy_for(self.recompute))
        x, written, report, kept = call(*carry, block)
        return (x, with_written(carry[1], written, number)), report, kept

    def head(self, head: Any, contexts: Contexts, carry: Carry, past: Kept | None = None) -> tuple[Logits, Context]:
        settings, (x, store) = self.parts.settings_of_ends, carry
        context = contexts.of(head, settings, self.config.num_layers, self.precision.output, store, past)
        return head(x, context), context

    def embedding_of(self, weights: Weights) -> Any:
        """The table is gathered in float32, since a row's gradient is a sum over many tokens."""
        return self._gather(self.parts.ends_with(weights)[0], self.parts.embedding, "float32")

    def head_of(self, weights: Weights) -> Any:
        return self._gather(self.parts.ends_with(weights)[1], self.parts.head, self.precision.output)

    @property
    def _own_traces(self) -> list[Trace]:
        """A stock model holds no surprises, so it is not traced."""
        return self.parts.traces if self.config.has_own_block else []

    def _unrolls(self, place: Place) -> bool:
        gains = place.targets is not None or self.platform == "cpu"  # A GPU gains only where values are saved.
        return gains and unrolls_layers(self.platform, self.config.num_layers, self.recompute)

    def _in_blocks(self) -> AbstractContextManager[None]:
        """Make `linear` multiply in FP8 if the run asks for that. The two ends never do."""
        mode = "unscaled" if self.config.unit_scale else "scaled"
        return float8_mode(mode if self.precision.matmul == "float8" else None)

    def _run(self, weights: Weights, contexts: Contexts, store: Store) -> Result:
        def visit(carry: Carry, block: Any, index: int, number: Any, pairs: Any) -> tuple[Carry, Report | None]:
            return self.layer(contexts, carry, block, index, number, pairs)[:2]

        embedding, place = self.embedding_of(weights), contexts.place
        pairs = [self.stacks.named_rows_of(group, "blocks", weights.adapter) for group in self.stacks.groups]
        carry, first = self.embed(embedding, contexts, store)
        carry, reports = self.stacks.run(visit, carry, weights.blocks, pairs, unroll=self._unrolls(place))
        logits, last = self.head(head := self.head_of(weights), contexts, carry)
        for end, trace in itertools.zip_longest((first, last), self._own_traces[-2:]):
            reports.append(jax.tree.map(lambda value: value[None], _report_of(end, None, trace)))
        if place.targets and self.parts.predictors:
            hidden = head.norm(carry[0], last.config) if head.norm else carry[0]
            reports += self._run_predictors(hidden, weights, embedding, head, place)
        return Result(logits, reports if place.targets else [])

    def _run_predictors(self, hidden: Hidden, weights: Weights, embedding: Any, head: Any, place: Place) -> list[Any]:
        """Return each predictor's report, which has its loss."""
        stacks, settings, precision = self.parts.predictors, self.config.multi_token, self.precision
        assert stacks and settings

        def visit(hidden: Hidden, predictor: Any, index: int, _: Any, pairs: Any) -> tuple[Hidden, Any]:
            layer, number = stacks.layers[index], self.config.num_layers + index
            contexts = Contexts(place_ahead(place, index + 1), [layer.config], self.kernels, Wanted(), self.watch)

            predictor = self._gather(merged(predictor, pairs), layer.params, precision.compute)
            context = contexts.of(predictor, layer.config, number, precision.compute, {}, None)
            embedded = embedding(context).astype(precision.compute)
            with self._in_blocks():
                x = predictor(hidden, embedded, context)
            _measure_output(context, x)
            logits = predictor.head_like(head)(x, context._replace(dtype=precision.output, watch=unwatched))
            loss = logits.loss(context, ahead=index + 2)
            context.add_loss("multi_token", settings.loss_weight / settings.depth * loss)
            context.log("multi_token", loss)
            return predictor.final_norm(x, layer.config), _report_of(context, None, None)

        pairs = [stacks.named_rows_of(group, "predictors", weights.adapter) for group in stacks.groups]
        return stacks.run(visit, hidden, weights.predictors, pairs)[1]

    def _gather(self, weights: PyTree, params: PyTree, dtype: str) -> PyTree:
        # With unit scaling, weights stay in float32 until their matmul, so that a gradient is divided by the batch
        # before it is rounded.
        weights = gather(weights, params, "float32" if self.config.unit_scale else dtype, self.platform)
        if self.config.zero_centered_gains:
            weights = jax.tree.map(lambda weight, each: 1 + weight if each.role == "gain" else weight, weights, params)
        return unit_scaling.scale_weights(weights, params, self.batch_tokens) if self.config.unit_scale else weights


def _measure_output(context: Context, x: Hidden) -> None:
    if context.report:
        context.report.meter.add_activation("output", x)


def _report_of(context: Context, routing: Routing | None, trace: Trace | None) -> Report | None:
    return context.report.finish(routing, trace.passed_on if trace else ()) if context.report else None
