"""What a layer saves for its backward pass. All else is computed again there, FSDP's gathered weights included.

| recompute | saved |
|---|---|
| "none" | each matrix product's inputs and outputs, and attention's, so that only elementwise work is repeated |
| "selective" | the outputs of matrix products |
| "full" | the layer's input, and what it reads of an earlier layer's shared values |
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax.ad_checkpoint import checkpoint_name

T = TypeVar("T")

OPERAND, _PRODUCT, _INPUT = "operand", "product", "input"
_PRODUCTS = {"dot_general", "conv_general_dilated", "ragged_dot_general", "psum", "reduce_scatter", _PRODUCT, _INPUT}
_SAVED = {
    "none": {*_PRODUCTS, OPERAND, "dot_product_attention_fwd_wrapper"},  # The last is cuDNN's attention.
    "selective": _PRODUCTS,
    "full": {_INPUT},
}


def as_operand(arrays: T) -> T:
    """Mark what a matrix product or attention will need for its gradients."""
    return jax.tree.map(lambda array: checkpoint_name(array, OPERAND), arrays)


def as_product(arrays: T) -> T:
    """Mark the output of a matrix product that is hidden in a loop or a kernel."""
    return jax.tree.map(lambda array: checkpoint_name(array, _PRODUCT), arrays)


def as_input(array: jax.Array) -> jax.Array:
    """Mark a part of a larger input of the layer, so that the part is saved and not the whole."""
    return checkpoint_name(array, _INPUT)


def is_read_by_layer(settings: dict[str, Any]) -> bool:
    """Whether these are the settings of the mark that `as_input` makes."""
    return settings.get("name") == _INPUT


def policy_for(recompute: str) -> Callable[..., bool]:
    """Return the policy that `jax.checkpoint` takes."""

    def is_saved(primitive: Any, *_: Any, **settings: Any) -> bool:
        return (settings["name"] if primitive.name == "name" else primitive.name) in _SAVED[recompute]

    return is_saved
