"""Trace a block, or an end of the model, with no device, to see what it does in training.

It works for a user's own part as for the stock one. Attention and the loss are replaced by marks that carry their cost.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from infra import InputError
from steps.config.model.settings import ModelConfig
from steps.core.axes import MESH_AXES
from steps.core.blocks.channels.reports import LOSSES, PassedOn
from steps.core.blocks.channels.shared_values import Wanted
from steps.core.blocks.context import Context
from steps.core.blocks.ends import Embedding, Head, Logits
from steps.core.blocks.place import Place, Targets
from steps.core.blocks.primitives import as_rows
from steps.core.blocks.token_weights import TokenWeights
from steps.core.kernels.cross_entropy import LossSettings
from steps.core.kernels.kernel_set import KernelSet
from steps.core.kernels.saving import as_operand
from steps.core.model.contexts import Contexts
from steps.core.model.program_costs import equations_in, sources_of, with_flops


class AttentionCall(NamedTuple):
    query: tuple[int, ...]  # These three are shapes.
    key: tuple[int, ...]
    value: tuple[int, ...]
    window: int | None
    cap: float | None


@dataclass
class Trace:
    jaxpr: Any = None  # Its first inputs are the part's weights, and its last is the tokens' shares.
    constants: list[Any] = field(default_factory=list)  # The arrays that the part holds besides its weights.
    attention: list[AttentionCall] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)  # Why the part cannot be trained.
    reads: set[str] = field(default_factory=set)  # These two are names of shared values.
    writes: set[str] = field(default_factory=set)
    routings: int = 0  # How often stock experts are called.
    passed_on: set[PassedOn] = field(default_factory=set)  # Their losses that the block returns, or adds itself.
    has_lost_routing: bool = False  # Whether the block drops a loss of some stock experts.
    observed: list[str] = field(default_factory=list)  # The name in each call of `observe`.

    @property
    def calls_the_host(self) -> bool:
        names = {equation.primitive.name for equation in equations_in(self.jaxpr)}
        return not names.isdisjoint({"io_callback", "debug_callback", "debug_print"})


def trace_part(params: PyTree, config: ModelConfig, layer: int | None = None, *, with_padding: bool = False) -> Trace:
    """Without `layer`, the layer's number is traced. `with_padding` traces as in training on conversations."""
    trace, wanted = Trace(), Wanted()

    def attend(query: Array, key: Array, value: Array, window: int | None, cap: float | None) -> Array:
        trace.attention.append(AttentionCall(query.shape, key.shape, value.shape, window, cap))
        return _marked_attention(*as_operand((query, key, value)), window)

    def call(part: Any, x: Array, place: Place, number: Array, shares: Array) -> Any:
        targets = Targets(place.tokens, jnp.ones(shares.shape), 1, 1, _marked_loss)
        weights = TokenWeights(shares, place.segments) if with_padding else None
        place = place._replace(has_documents=True, targets=targets, token_weights=weights)
        # With a TPU's portable kernels the experts are one grouped product, and elsewhere they are loops.
        contexts = Contexts(place, [config], KernelSet("tpu"), wanted, attend=attend)
        context = contexts.of(part, config, number if layer is None else layer, "float32", {}, None)
        output, routing = _call(part, x, context)
        reporter = context.report
        assert reporter
        report = reporter.finish(routing)
        trace.problems, trace.routings = reporter.problems, len(reporter.routings)
        trace.has_lost_routing = reporter.loses_routing(routing)
        trace.reads, trace.writes = {name for name, _ in wanted}, set(context.shared_values.written)
        trace.observed = [name for (_, name), values in reporter.observed.items() for _ in values]
        own_terms = [*report.losses.values(), *map(jnp.asarray, routing[:2] if routing else ())]
        return sum(own_terms), [each[:2] for each in reporter.routings], output, context.shared_values.written

    row, scalar = jax.ShapeDtypeStruct((1, config.max_seq_len), jnp.int32), jax.ShapeDtypeStruct((), jnp.int32)
    traced = jax.make_jaxpr(call, axis_env=[(axis, 1) for axis in MESH_AXES])(
        jax.tree.map(lambda declared: jax.ShapeDtypeStruct(declared.shape, jnp.float32), params),
        jax.ShapeDtypeStruct((*row.shape, config.hidden_dim), jnp.float32),
        Place(row, row, row, scalar, None, is_generating=None),  # type: ignore[arg-type]
        scalar,
        jax.ShapeDtypeStruct(row.shape, jnp.float32),
    )
    trace.jaxpr, trace.constants = traced.jaxpr, traced.consts
    own_terms, *losses = traced.jaxpr.outvars[: 1 + len(LOSSES) * trace.routings]
    sources, keys = sources_of(traced.jaxpr, own_terms), itertools.product(range(trace.routings), LOSSES)
    trace.passed_on = {key for key, loss in zip(keys, losses, strict=True) if id(loss) in sources}
    trace.has_lost_routing |= len(trace.passed_on) < len(losses)
    return trace


def problems_in(traces: list[Trace]) -> Iterator[str]:
    """Yield why a model with these parts cannot be trained."""
    yield from (problem for trace in traces for problem in trace.problems)
    written = {name for trace in traces for name in trace.writes}
    for name in sorted({name for trace in traces for name in trace.reads} - written):
        yield f"nothing shares the value {name!r} that context.shared asks for; call context.share with that name"


def _call(part: Any, x: Array, context: Context) -> tuple[Array, Any]:
    if isinstance(part, Embedding):
        return part(context), None
    if isinstance(part, Head):
        if not isinstance(logits := part(x, context), Logits):
            raise InputError(f"a head returns Logits(x, table) or Logits(values), not a {type(logits).__name__}")
        settings = logits.settings(context.config, context.platform)
        return _marked_loss(settings, as_rows(logits.x), logits.table)[0], None
    if not isinstance(returned := part(x, context), tuple | list):
        raise InputError("a block returns its output and a Routing or None; end it with `return x, None`")
    return returned[0], returned[1]


def _marked_attention(query: Array, key: Array, value: Array, window: int | None) -> Array:
    """FLOPs are counted as in `Architecture`, over the whole sequence or window."""
    keys, size = min(window or key.shape[1], key.shape[1]), value.shape[3]
    result = jnp.broadcast_to(query[..., :1] + jnp.sum(key) + jnp.sum(value), (*query.shape[:3], size))
    return as_operand(with_flops(result, Fraction(keys * (2 * query.shape[3] + 2 * size + 3), size)))


def _marked_loss(settings: LossSettings, x: Array, table: Array | None, *_: Array) -> tuple[Array, None]:
    if table is None:
        return jnp.sum(x), None
    return jnp.sum(with_flops(x, Fraction(2 * settings.vocab_size))) + jnp.sum(table), None
