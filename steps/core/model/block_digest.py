"""Digest what a model's blocks compute, from a trace. No device is used."""

import hashlib
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Literal, jaxprs_in_params

from steps.config.model.settings import ModelConfig
from steps.core.axes import by_name
from steps.core.model.block_trace import trace_block
from steps.core.model.stacks import Stacks


def block_digest(config: ModelConfig) -> str:
    """Hash each layer's weight names, operations and constants. Another version of JAX may give another digest."""
    digest = hashlib.sha256()
    for group in Stacks(config).groups:
        trace = trace_block(group.first.params, group.first.config)
        layers = list(group.numbers), list(by_name(group.first.params)), trace.attention
        for part in (layers, *map(_constant, trace.constants), *_parts(trace.jaxpr)):
            digest.update(repr(part).encode())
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
