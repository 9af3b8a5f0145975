"""Measure a model's parts against the stock ones, from their declarations and traces. No device is used."""

import hashlib
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import equinox as eqx
import jax
from jaxtyping import PyTree

from infra import InputError
from steps.config.model.measures import Measures
from steps.config.model.settings import ModelConfig
from steps.core.axes import Param, by_name
from steps.core.blocks.block import Block
from steps.core.blocks.ends import Embedding, Head
from steps.core.model.block_digest import digest_of
from steps.core.model.block_trace import Trace, problems_in, trace_part
from steps.core.model.parts import Parts, is_adaptable, weight_name
from steps.core.model.program_costs import Uncountable, flops_of, saved_elements, working_elements


class _Pair(NamedTuple):
    """A part of the model, and the stock part in whose place it stands."""

    config: ModelConfig
    copies: int
    layer: int | None  # The layer's number, if the part needs it as a plain int.
    own: PyTree
    stock: PyTree


def measure(config: ModelConfig) -> Measures:
    parts = Parts(config)
    pairs = list(_pairs(parts))
    kinds = [(_class_names(part), by_name(part)) for part in (parts.embedding, parts.head)]
    kinds += [(_class_names(layer.params), by_name(layer.params)) for layer in parts.stacks.layers]
    declared = Measures(
        further_weights=_excess(pairs, _elements) - _tied_excess(parts),
        further_flops=2 * _excess(pairs, lambda part: _elements(part, "matrix")),  # A guess, unless the trace has one.
        weights=[(weight_name(name), each.role, math.prod(each.shape)) for name, each in by_name(parts.params).items()],
        unsplit_weights=_excess(pairs, _unsplit_elements),
        matrices=[
            (weight_name(name), each.shape[-2], each.shape[-1], math.prod(each.shape[:-2]))
            for name, each in by_name(parts.params).items()
            if is_adaptable(name, each)
        ],
        kinds=hashlib.sha256(repr(kinds).encode()).hexdigest(),
    )
    try:
        return _with_traces(declared, parts, pairs)
    except InputError as error:
        return declared._replace(uncounted="its block cannot be traced", problem=str(error), averages_tokens=True)
    except Exception as error:  # This is the user's code. Training will show the error in full.
        reason = f"its block cannot be traced ({type(error).__name__}: {str(error).partition(chr(10))[0]})"
        return declared._replace(uncounted=reason, averages_tokens=True)


def _pairs(parts: Parts) -> Iterator[_Pair]:
    for layer, numbers, _ in parts.stacks.groups:
        number = None if parts.stacks.looped else numbers[0]
        yield _Pair(layer.config, len(numbers), number, layer.params, Block.declare(layer.config))
    config = parts.settings_of_ends
    embedding, head = Embedding.declare(config), Head.declare(config)
    head = Head.declare(config, table=embedding.table) if config.tie_embeddings else head
    yield _Pair(config, 1, config.num_layers, parts.embedding, embedding)
    yield _Pair(config, 1, config.num_layers, parts.head, head)


def _with_traces(declared: Measures, parts: Parts, pairs: list[_Pair]) -> Measures:
    own, stock = parts.traces, [trace_part(pair.stock, pair.config) for pair in pairs]
    config = parts.config

    def total(traces: list[Trace], count: Callable[[Any], Any]) -> Any:
        return sum(pair.copies * count(trace.jaxpr) for pair, trace in zip(pairs, traces, strict=True))

    def saved_ratio(recompute: str) -> float:
        inputs = config.num_layers * config.max_seq_len * config.hidden_dim
        ours, usual = (inputs + total(each, lambda jaxpr: saved_elements(jaxpr, recompute)) for each in (own, stock))
        return round(ours / usual, 3)

    working, usual = (max(working_elements(trace.jaxpr) for trace in each) for each in (own, stock))
    measures = declared._replace(
        saved=[saved_ratio(recompute) for recompute in ("none", "selective", "full")],
        working=round(max(working - usual, 0) / max(saved_elements(each.jaxpr, "none") for each in stock), 3),
        unused=sorted({name for pair, trace in zip(pairs, own, strict=True) for name in _unused(pair.own, trace)}),
        digest=digest_of(parts),
        averages_tokens=any(map(_averages_tokens, pairs[:-2])),
        problem=next(problems_in(own), None),
    )
    try:
        flops = round((total(own, flops_of) - total(stock, flops_of)) / config.max_seq_len)
    except Uncountable as error:
        return measures._replace(uncounted=f"its block has {error}", earlier_fault=_earlier_fault(own))
    was_miscounted = not parts.stacks.looped or any(map(_was_miscounted, parts.block_traces))
    miscount = "its FLOPs may have been miscounted" if was_miscounted else None
    return measures._replace(further_flops=flops, earlier_fault=_earlier_fault(own) or miscount)


def _earlier_fault(traces: list[Trace]) -> str | None:
    if any(trace.has_lost_routing for trace in traces):
        return "its experts were trained without their router's losses"
    if any(len(set(trace.observed)) < len(trace.observed) for trace in traces):
        return "one of its observations replaced another"
    return None


def _was_miscounted(trace: Trace) -> bool:
    """Release 9edbce0 counted the products, and each call of attention once."""
    attention = sum(
        math.prod(query[:3]) * min(window or key[1], key[1]) * (2 * query[3] + 2 * value[3] + 3)
        for query, key, value, window, _ in trace.attention
    )
    return flops_of(trace.jaxpr) != flops_of(trace.jaxpr, products_only=True) + attention


def _averages_tokens(pair: _Pair) -> bool:
    jaxpr = trace_part(pair.own, pair.config, pair.layer, with_padding=True).jaxpr
    return any(variable is jaxpr.invars[-1] for equation in jaxpr.eqns for variable in equation.invars)


def _unused(params: PyTree, trace: Trace) -> Iterator[str]:
    """Yield the trained weights that are never read."""
    read = {id(variable) for equation in trace.jaxpr.eqns for variable in equation.invars}
    read.update(map(id, trace.jaxpr.outvars))
    for (name, declared), variable in zip(by_name(params).items(), trace.jaxpr.invars, strict=False):
        if id(variable) not in read and declared.role != "state":
            yield name


def _excess(pairs: list[_Pair], count: Callable[[PyTree], int]) -> int:
    return sum(pair.copies * (count(pair.own) - count(pair.stock)) for pair in pairs)


def _tied_excess(parts: Parts) -> int:
    """A tied table is a part of both ends, but is stored once."""
    config = parts.config
    return _elements(parts.head.table) - config.vocab_size * config.hidden_dim if config.tie_embeddings else 0


def _class_names(part: Any) -> list[Any]:
    children = [] if isinstance(part, Param) else eqx.tree_flatten_one_level(part)[0]
    return [type(part).__name__, *map(_class_names, children)]


def _unsplit_elements(part: PyTree) -> int:
    return sum(math.prod(each.shape) for each in jax.tree.leaves(part) if "embed" not in each.axes)


def _elements(part: PyTree, role: str | None = None) -> int:
    return sum(math.prod(each.shape) for each in jax.tree.leaves(part) if role in (None, each.role))
