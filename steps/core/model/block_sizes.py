"""Count the weights and FLOPs of a user's own blocks, from their declarations and a trace. No device is used."""

import hashlib
import math
from typing import Any

import equinox as eqx
import jax
from jax.extend.core import jaxprs_in_params
from jaxtyping import PyTree

from steps.config.model.settings import ModelConfig, OwnBlockSizes
from steps.core.axes import Param, by_name
from steps.core.blocks.block import Block
from steps.core.model.block_trace import trace_block
from steps.core.model.stacks import Stacks

_UNCOUNTABLE = {"while": "a loop of unknown length", "pallas_call": "a kernel of its own", "ffi_call": "a foreign call"}


class _Uncountable(Exception):
    pass


def measure(config: ModelConfig) -> OwnBlockSizes:
    weights, flops, guess, uncounted, unused = 0, 0, 0, None, set[str]()
    stacks = Stacks(config)
    for group in stacks.groups:
        settings, own, layers = group.first.config, group.first.params, len(group.numbers)
        stock = Block.declare(settings)
        weights += layers * (_elements(own) - _elements(stock))
        guess += layers * 2 * (_elements(own, "matrix") - _elements(stock, "matrix"))
        try:
            (own_flops, idle), (stock_flops, _) = _trace(own, settings), _trace(stock, settings)
            flops, unused = flops + layers * (own_flops - stock_flops), unused | idle
        except _Uncountable as error:
            uncounted = f"its block has {error}"
        except Exception as error:  # This is the user's code. Training will show the error in full.
            uncounted = f"its block cannot be traced ({type(error).__name__}: {str(error).partition(chr(10))[0]})"
    kinds = repr([(_class_names(layer.params), by_name(layer.params)) for layer in stacks.layers])
    digest = hashlib.sha256(kinds.encode()).hexdigest()
    averages = any(_averages_tokens(group.first.params, group.first.config) for group in stacks.groups)
    return OwnBlockSizes(weights, guess if uncounted else flops, uncounted, digest, sorted(unused), averages)


def _averages_tokens(params: PyTree, config: ModelConfig) -> bool:
    try:
        jaxpr = trace_block(params, config, with_padding=True).jaxpr
    except Exception:  # This is the user's code. Training will show the error in full.
        return True
    return any(variable is jaxpr.invars[-1] for equation in jaxpr.eqns for variable in equation.invars)


def _class_names(part: Any) -> list[Any]:
    children = [] if isinstance(part, Param) else eqx.tree_flatten_one_level(part)[0]
    return [type(part).__name__, *map(_class_names, children)]


def _elements(block: PyTree, role: str | None = None) -> int:
    return sum(math.prod(each.shape) for each in jax.tree.leaves(block) if role in (None, each.role))


def _trace(params: PyTree, config: ModelConfig) -> tuple[int, set[str]]:
    """Return the FLOPs per token, and the trained weights that are never read.

    FLOPs are counted as in `Architecture`: the matrix products, and attention over the whole sequence or window.
    """
    jaxpr, calls, _ = trace_block(params, config)
    attention = sum(
        math.prod(query[:3]) * min(window or key[1], key[1]) * (2 * query[3] + 2 * value[3] + 3)
        for query, key, value, window in calls
    )
    read = {id(variable) for equation in jaxpr.eqns for variable in equation.invars}
    weights = zip(by_name(params).items(), jaxpr.invars, strict=False)
    unused = {name for (name, declared), variable in weights if id(variable) not in read and declared.role != "state"}
    return round((_products(jaxpr) + attention) / config.max_seq_len), unused


def _products(jaxpr: Any) -> int:
    total = 0
    for equation in jaxpr.eqns:
        name, settings = equation.primitive.name, equation.params
        inner = [_products(each) for each in jaxprs_in_params(settings)]
        if name in _UNCOUNTABLE and (name != "while" or any(inner)):
            raise _Uncountable(_UNCOUNTABLE[name])
        if name == "cond" and len(set(inner)) > 1:
            raise _Uncountable("branches of unequal cost")
        total += max(inner) if name == "cond" else sum(inner) * settings.get("length", 1)
        if name in ("dot_general", "ragged_dot_general", "conv_general_dilated"):
            total += 2 * equation.outvars[0].aval.size * _summed_length(equation)
    return total


def _summed_length(equation: Any) -> int:
    """Return how many products are added for each element of the result."""
    left, right, settings = equation.invars[0].aval, equation.invars[1].aval, equation.params
    if equation.primitive.name == "conv_general_dilated":
        return right.size // right.shape[settings["dimension_numbers"].rhs_spec[0]]
    numbers = settings.get("dimension_numbers") or settings["ragged_dot_dimension_numbers"].dot_dimension_numbers
    return math.prod(left.shape[axis] for axis in numbers[0][0])
