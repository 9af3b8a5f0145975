"""Count the FLOPs and the memory of a traced program. What is inside a loop counts once for each turn."""

import math
from collections.abc import Iterator
from fractions import Fraction
from typing import Any

from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import jaxprs_in_params
from jaxtyping import Array

from steps.core.kernels.saving import is_read_by_layer, policy_for

_MARK = "FLOPs for each element: "
_PRODUCTS = ("dot_general", "ragged_dot_general", "conv_general_dilated")
_FACTORINGS = {"cholesky": Fraction(1, 3), "lu": Fraction(2, 3)}  # Times n³, for a matrix of n × n.
_UNCOUNTABLE = {
    "pallas_call": "a kernel of its own",
    "ffi_call": "a foreign call",
    "pure_callback": "a call to the host",
    **dict.fromkeys(["eig", "eigh", "svd", "qr", "geqrf", "schur"], "a decomposition whose cost depends on the device"),
}


class Uncountable(Exception):
    pass


def with_flops(array: Array, per_element: Fraction) -> Array:
    """Mark an array as the result of work that the trace leaves out. Loops and `vmap` multiply it like any other."""
    return checkpoint_name(array, f"{_MARK}{per_element}")


def flops_of(jaxpr: Any, *, products_only: bool = False) -> Fraction:
    """Count matrix products, convolutions, solves, Fourier transforms and marks. Elementwise work is left out."""
    total = Fraction(0)
    for equation in jaxpr.eqns:
        name = equation.primitive.name
        inner = [flops_of(each, products_only=products_only) for each in _inner_programs(equation)]
        if name in _UNCOUNTABLE:
            raise Uncountable(_UNCOUNTABLE[name])
        if name == "while" and any(inner):
            raise Uncountable("a loop of unknown length")
        if name == "cond" and len(set(inner)) > 1:
            raise Uncountable("branches of unequal cost")
        total += max(inner) if name == "cond" else sum(inner) * _turns(equation)
        if name in _PRODUCTS or not products_only:
            total += _own_flops(equation)
    return total


def saved_elements(jaxpr: Any, recompute: str) -> int:
    """Count what the forward pass keeps for the backward pass, as `steps.core.kernels.saving` decides it."""
    total, is_saved = 0, policy_for(recompute)
    for equation in jaxpr.eqns:
        if is_saved(equation.primitive, **equation.params):
            # A value that is read by layer also lies in the store, and so does its gradient.
            total += _output_size(equation) * (3 if is_read_by_layer(equation.params) else 1)
        elif equation.primitive.name != "remat2":  # A part that recomputes itself keeps nothing.
            total += _turns(equation) * sum(saved_elements(each, recompute) for each in _inner_programs(equation))
    return total


def working_elements(jaxpr: Any) -> int:
    """Estimate what the backward pass holds: the saved values, each turn's carry, and the largest other array.

    The factors allow for gradients, and are chosen to agree with XLA's analysis on a CPU.
    """
    return 3 * saved_elements(jaxpr, "none") // 2 + _carried(jaxpr) + 2 * _largest(jaxpr)


def equations_in(jaxpr: Any) -> Iterator[Any]:
    for equation in jaxpr.eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from equations_in(inner)


def sources_of(jaxpr: Any, variable: Any) -> set[int]:
    """Return the ids of a variable and of all those from which it is computed."""
    found = {id(variable)}
    for equation in reversed(jaxpr.eqns):
        if any(id(each) in found for each in equation.outvars):
            found.update(map(id, equation.invars))
    return found


def _inner_programs(equation: Any) -> list[Any]:
    if equation.primitive.name == "custom_linear_solve":  # Its other programs serve only the gradients.
        return [equation.params["jaxprs"].solve.jaxpr]
    return list(jaxprs_in_params(equation.params))


def _turns(equation: Any) -> int:
    return equation.params["length"] if equation.primitive.name == "scan" else 1


def _output_size(equation: Any) -> int:
    return sum(getattr(each.aval, "size", 0) for each in equation.outvars)


def _own_flops(equation: Any) -> Fraction | int:
    name, settings = equation.primitive.name, equation.params
    if name in _PRODUCTS:
        return 2 * _output_size(equation) * _summed_length(equation)
    if name == "name" and settings["name"].startswith(_MARK):
        return _output_size(equation) * Fraction(settings["name"].removeprefix(_MARK))
    if name == "triangular_solve":
        return _output_size(equation) * equation.invars[0].aval.shape[-1]
    if name in _FACTORINGS:
        return _FACTORINGS[name] * equation.invars[0].aval.size * equation.invars[0].aval.shape[-1]
    if name == "fft":  # The usual 5 n log₂ n. A real transform is about half as large on its complex side.
        size = min(equation.invars[0].aval.size, _output_size(equation))
        return round(5 * size * math.log2(math.prod(settings["fft_lengths"])))
    return 0


def _summed_length(equation: Any) -> int:
    """Return how many products are added for each element of the result."""
    left, right, settings = equation.invars[0].aval, equation.invars[1].aval, equation.params
    if equation.primitive.name == "conv_general_dilated":
        return right.size // right.shape[settings["dimension_numbers"].rhs_spec[0]]
    numbers = settings.get("dimension_numbers") or settings["ragged_dot_dimension_numbers"].dot_dimension_numbers
    return math.prod(left.shape[axis] for axis in numbers[0][0])


def _carried(jaxpr: Any) -> int:
    total = 0
    for equation in jaxpr.eqns:
        carry = equation.outvars[: equation.params["num_carry"]] if equation.primitive.name == "scan" else []
        inner = sum(map(_carried, _inner_programs(equation)))
        total += _turns(equation) * (sum(each.aval.size for each in carry) + inner)
    return total


def _largest(jaxpr: Any) -> int:
    """Return the size of the largest array. Within a loop, the backward pass has one for each turn."""
    sizes = [0]
    for equation in jaxpr.eqns:
        inner = [_turns(equation) * _largest(each) for each in _inner_programs(equation)]
        sizes += [*inner, *(getattr(each.aval, "size", 0) for each in equation.outvars)]
    return max(sizes)
