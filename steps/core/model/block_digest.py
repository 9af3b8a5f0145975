"""Digest what a model's blocks compute, from a trace. No device is used."""

import hashlib
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Literal, jaxprs_in_params

from steps.config.model.settings import ModelConfig
from steps.core.axes import by_name
from steps.core.model.block_trace import Trace
from steps.core.model.parts import Parts


def block_digest(config: ModelConfig) -> str:
    """Hash each part's weight names, operations and constants. Another version of JAX may give another digest."""
    return digest_of(Parts(config))


def digest_of(parts: Parts) -> str:
    """It does not depend on the names of classes, or on which layers share a loop."""
    by_layer: dict[int, str] = {}
    for group, trace in zip(parts.stacks.groups, parts.block_traces, strict=True):
        by_layer |= dict.fromkeys(group.numbers, _part_digest(group.first.params, trace))
    ends = map(_part_digest, (parts.embedding, parts.head), parts.end_traces)
    return hashlib.sha256(repr([*sorted(by_layer.items()), *ends]).encode()).hexdigest()


def _part_digest(params: Any, trace: Trace) -> str:
    digest = hashlib.sha256()
    about = list(by_name(params)), trace.attention, sorted(trace.reads), sorted(trace.writes)
    for piece in (about, *map(_constant, trace.constants), *_parts(trace.jaxpr)):
        digest.update(repr(piece).encode())
    return digest.hexdigest()


def _parts(jaxpr: Any) -> Iterator[object]:
    numbers: dict[int, int] = {}

    def operand(variable: Any) -> object:
        if isinstance(variable, Literal):
            return _constant(variable.val)
        return numbers.setdefault(id(variable), len(numbers)), variable.aval.str_short()

    yield [*map(operand, (*jaxpr.constvars, *jaxpr.invars))]
    for equation in jaxpr.eqns:
        settings = sorted((name, value) for name, value in equation.params.items() if _is_numeric(value))
        yield equation.primitive.name, settings, [*map(operand, (*equation.invars, *equation.outvars))]
        for value in equation.params.values():
            if isinstance(value, ClosedJaxpr):
                yield from map(_constant, value.consts)
        for inner in jaxprs_in_params(equation.params):
            yield from _parts(inner)
    yield [*map(operand, jaxpr.outvars)]


def _is_numeric(setting: object) -> bool:
    """Other settings hold names, functions and addresses, which differ between two copies of one block."""
    return all(map(_is_numeric, setting)) if isinstance(setting, tuple) else isinstance(setting, int | float)


def _constant(value: Any) -> str:
    if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        value = jax.random.key_data(value)
    return hashlib.sha256(np.asarray(value).tobytes()).hexdigest()
