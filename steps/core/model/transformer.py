"""The model's one forward pass, for training, scoring and generation. All of it runs under `shard_map`."""

import itertools
import re
from collections.abc import Callable, Iterator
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
from steps.core.blocks.primitives import Hidden
from steps.core.kernels.kernel_set import KernelSet
from steps.core.kernels.saving import policy_for
from steps.core.model.adapter import declare_adapter, merged
from steps.core.model.block_trace import Trace, problems_in
from steps.core.model.contexts import Contexts
from steps.core.model.parts import Parts, Weights, weight_name
from steps.core.model.stacks import Stacks

_MOST_LAYERS_UNROLLED = 4


class Past(NamedTuple):
    """What the parts keep between the passes of a generation."""

    embedding: Kept | None = None
    layers: list[Kept] | None = None  # For each group of layers, stacked by layer.
    head: Kept | None = None


class Result(NamedTuple):
    logits: Logits
    # In training: for each group of layers, stacked by layer, then for the two ends, and then for each predictor.
    reports: list[Report]
    past: Past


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

    def run(self, weights: Weights, place: Place, past: Past | None = None) -> Result:
        """Pass tokens through the model. In generation, `past` is what the pass before returned."""
        traces, wanted = self._own_traces, Wanted()
        if place.targets and (problem := next(problems_in(traces), None)):
            raise InputError(problem)
        if any(trace.reads for trace in traces):
            jax.eval_shape(lambda: self._run(weights, place, past or Past(), {}, wanted))
        return self._run(weights, place, past or Past(), empty_store(wanted, self.config.num_layers), wanted)

    @property
    def _own_traces(self) -> list[Trace]:
        """A stock model holds no surprises, so it is not traced."""
        return self.parts.traces if self.config.has_own_block else []

    def _run(self, weights: Weights, place: Place, past: Past, store: Store, wanted: Wanted) -> Result:
        parts, precision = self.parts, self.precision
        contexts = Contexts(place, [layer.config for layer in self.stacks.layers], self.kernels, wanted, self.watch)
        embedding, head = parts.ends_with(weights)
        settings, after_layers = parts.settings_of_ends, self.config.num_layers

        # The table is gathered in float32, since a row's gradient is a sum over many tokens.
        embedding = self._gather(embedding, parts.embedding, "float32")
        first = contexts.of(embedding, settings, after_layers, precision.compute, store, past.embedding)
        x = self.watch(embedding(first).astype(precision.compute), "embedding")
        x = dropout(x, place.random_keys, self.config.dropout, "embedding")
        store = with_written(store, first.shared_values.written, None)

        x, store, reports, kept = self._run_layers(x, store, weights, contexts, past.layers)

        head = self._gather(head, parts.head, precision.output)
        last = contexts.of(head, settings, after_layers, precision.output, store, past.head)
        logits = head(x, last)
        for end, trace in itertools.zip_longest((first, last), self._own_traces[-2:]):
            reports.append(jax.tree.map(lambda value: value[None], _report_of(end, None, trace)))
        if place.targets and parts.predictors:
            hidden = head.norm(x, settings) if head.norm else x
            reports += self._run_predictors(hidden, weights, embedding, head, place)
        return Result(logits, reports if place.targets else [], Past(first.memory.kept, kept, last.memory.kept))

    def _run_layers(
        self, x: Hidden, store: Store, weights: Weights, contexts: Contexts, past: list[Kept] | None
    ) -> tuple[Hidden, Store, list[Any], list[Kept]]:
        # On a CPU, copying activations in and out of a loop's stack costs more than compiling a few layers.
        unroll = self.platform == "cpu" and self.config.num_layers <= _MOST_LAYERS_UNROLLED and self.recompute == "none"

        def visit(carry: tuple[Hidden, Store], block: Any, index: int, number: Any, extra: Any) -> Any:
            (layer, numbers, _), traces = self.stacks.groups[index], self._own_traces
            kept, pairs = extra

            def call(x: Hidden, store: Store, block: Any) -> Any:
                block = self._gather(merged(block, pairs), layer.params, self.precision.compute)
                context = contexts.of(block, layer.config, number, self.precision.compute, store, kept)
                y, routing = block(x, context)
                if type(block).__call__ is not Block.__call__:  # The stock block shows each of its branches.
                    y = self.watch(y, "output", number)
                report = _report_of(context, routing, traces[index] if traces else None)
                return y.astype(x.dtype), context.shared_values.written, report, context.memory.kept

            # A layer that reports to the host is not recomputed, not even in part, unless the run asks for that.
            reports_to_host = self.watch is not unwatched or (bool(traces) and traces[index].calls_the_host)
            if not (unroll or (reports_to_host and self.recompute == "none")):
                # Unless a layer has a loop to itself, XLA would move its recomputation earlier, and keep the results.
                needs_barrier = len(numbers) == 1 or numbers.step > 1
                call = jax.checkpoint(call, prevent_cse=needs_barrier, policy=policy_for(self.recompute))
            x, written, report, kept = call(*carry, block)
            return (x, with_written(carry[1], written, number)), (report, kept)

        extras = [
            (past[index] if past else None, self.stacks.named_rows_of(group, "blocks", weights.adapter))
            for index, group in enumerate(self.stacks.groups)
        ]
        (x, store), outputs = self.stacks.run(visit, (x, store), weights.blocks, extras, unroll=unroll)
        return x, store, [report for report, _ in outputs], [kept for _, kept in outputs]

    def _run_predictors(self, hidden: Hidden, weights: Weights, embedding: Any, head: Any, place: Place) -> list[Any]:
        """Return each predictor's report, which has its loss."""
        stacks, settings, precision = self.parts.predictors, self.config.multi_token, self.precision
        assert stacks and settings

        def visit(hidden: Hidden, predictor: Any, index: int, _: Any, pairs: Any) -> tuple[Hidden, Any]:
            layer, number = stacks.layers[index], self.config.num_layers + index
            contexts = Contexts(place_ahead(place, index + 1), [layer.config], self.kernels, Wanted(), self.watch)

            predictor = self._gather(merged(predictor, pairs), layer.params, precision.compute)
            context = contexts.of(predictor, layer.config, number, precision.compute, {}, None)
            x = predictor(hidden, embedding(context).astype(precision.compute), context)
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
        weights = gather(weights, params, "float32" if self.config.unit_scale else dtype)
        if self.config.zero_centered_gains:
            weights = jax.tree.map(lambda weight, each: 1 + weight if each.role == "gain" else weight, weights, params)
        return unit_scaling.scale_weights(weights, params, self.batch_tokens) if self.config.unit_scale else weights


def _report_of(context: Context, routing: Routing | None, trace: Trace | None) -> Report | None:
    return context.report.finish(routing, trace.passed_on if trace else ()) if context.report else None
