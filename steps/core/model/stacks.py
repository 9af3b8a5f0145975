"""Store and run layers that may differ.

Layers whose weights have the same names and shapes are stored in one stack, in order. A run of layers that repeats is
one loop, so compiling takes as long as the longest pattern, however deep the model is.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import PyTree

from infra import InputError
from steps.config.model.settings import ModelConfig
from steps.core.axes import Param, by_name
from steps.core.blocks.block import Block


class Layer(NamedTuple):
    config: ModelConfig
    params: PyTree  # The block, with a `Param` for each weight.
    stack: int
    row: int  # The layer's place in its stack.


class LayerGroup(NamedTuple):
    """The layers at one place of a repeating pattern."""

    first: Layer
    numbers: range
    rows: range


# It takes the carry, the block, the index of its group, its number and an extra input. It adds an extra output.
Visit = Callable[[Any, Any, int, Any, Any], tuple[Any, Any]]


class Stacks:
    """Without `looped`, each layer is a group of its own, and gets its number as a plain int."""

    def __init__(self, declared: Sequence[tuple[ModelConfig, PyTree]], *, looped: bool = True) -> None:
        self.looped = looped
        self.layers: list[Layer] = []
        layouts: list[dict[str, Any]] = []
        for settings, block in declared:
            check_declarations(block)
            if (layout := by_name(block)) not in layouts:
                layouts.append(layout)
            stack = layouts.index(layout)
            self.layers.append(Layer(settings, block, stack, len(self.numbers_in(stack))))
        self._loops = list(self._find_loops())
        self.groups = [group for loop in self._loops for group in loop]
        self.params = as_stored([self._stacked_params(stack) for stack in range(len(layouts))])

    def numbers_in(self, stack: int) -> list[int]:
        return [number for number, layer in enumerate(self.layers) if layer.stack == stack]

    def run(
        self, visit: Visit, x: Any, blocks: PyTree, extras: Sequence[Any] | None = None, *, unroll: bool = False
    ) -> tuple[Any, list[Any]]:
        """Pass `x` through all layers. The extra inputs and outputs are listed by group, and stacked by layer."""
        outputs: list[Any] = []
        for loop in self._loops:

            def body(x: Any, inputs: list[Any], first: int = len(outputs)) -> tuple[Any, list[Any]]:
                found = []
                for place, (number, block, extra) in enumerate(inputs, first):
                    x, output = visit(x, block, place, number, extra)
                    found.append(output)
                return x, found

            inputs = [
                (group.numbers, self.blocks_of(group, blocks), extras[place] if extras else None)
                for place, group in enumerate(loop, len(outputs))
            ]
            if unroll or not self.looped:
                x, found = _unrolled(body, x, inputs)
            else:
                x, found = lax.scan(body, x, [(jnp.array(numbers), *rest) for numbers, *rest in inputs])
            outputs += found
        return x, outputs

    def blocks_of(self, group: LayerGroup, blocks: PyTree) -> PyTree:
        """Return a group's part of its stack, as an instance of the class that its layers declared."""
        stack, rows = as_list(blocks)[group.first.stack], group.rows
        leaves = [lax.slice_in_dim(leaf, rows[0], rows[-1] + 1, rows.step) for leaf in jax.tree.leaves(stack)]
        return jax.tree.unflatten(jax.tree.structure(group.first.params), leaves)

    def named_rows_of(self, group: LayerGroup, field: str, stacked: Mapping[str, PyTree] | None) -> dict[str, PyTree]:
        """Take values by the stored names of weights, and return a group's rows of them by their names in a block."""
        prefix = f"{field}.{group.first.stack}." if type(self.params) is tuple else f"{field}."
        rows = slice(group.rows.start, group.rows.stop, group.rows.step)
        own = {name.removeprefix(prefix): each for name, each in (stacked or {}).items() if name.startswith(prefix)}
        return jax.tree.map(lambda leaf: leaf[rows], own)

    def _stacked_params(self, stack: int) -> PyTree:
        blocks = [self.layers[number].params for number in self.numbers_in(stack)]
        by_weight = zip(*map(jax.tree.leaves, blocks), strict=True)
        return jax.tree.unflatten(jax.tree.structure(blocks[0]), map(Param.stack, by_weight))

    def _find_loops(self) -> Iterator[list[LayerGroup]]:
        """From the first layer on, take the repeating pattern that covers most layers, or else a single layer."""
        kinds = [(layer.config, layer.stack, jax.tree.structure(layer.params)) for layer in self.layers]
        codes, start = [kinds.index(kind) for kind in kinds], 0
        while rest := codes[start:]:
            options = [(period, _repeats(rest, period)) for period in range(1, len(rest) // 2 + 1)]
            repeating = [option for option in options if option[1] > 1 and self.looped]
            period, repeats = max(repeating, key=lambda option: option[0] * option[1], default=(1, 1))
            pattern, end = self.layers[start : start + period], start + period * repeats
            strides = [sum(other.stack == layer.stack for other in pattern) for layer in pattern]
            yield [
                LayerGroup(layer, range(number, end, period), range(layer.row, layer.row + stride * repeats, stride))
                for number, (layer, stride) in enumerate(zip(pattern, strides, strict=True), start)
            ]
            start = end


def declare_layers(config: ModelConfig) -> list[tuple[ModelConfig, PyTree]]:
    """Return each layer's settings and block."""
    by_layer = type(config).declare_layer is not ModelConfig.declare_layer
    declared: list[tuple[ModelConfig, PyTree]] = []
    for number in range(config.num_layers):
        settings = config.at_layer(number)
        # A class that is defined inside `declare_block` is new at each call, so like layers share one call.
        earlier = None if by_layer else next((each for each in declared if each[0] == settings), None)
        declared.append(earlier or (settings, settings.declare_layer(number) or Block.declare(settings)))
    return declared


def as_stored(stacks: list[PyTree]) -> PyTree:
    """A model whose layers all have the same weights stores its one stack without a number."""
    return stacks[0] if len(stacks) == 1 else tuple(stacks)


def as_list(blocks: PyTree) -> list[PyTree]:
    return list(blocks) if type(blocks) is tuple else [blocks]


def check_declarations(block: PyTree) -> None:
    for name, leaf in by_name(block).items():
        if not name:
            raise InputError(f"a block is declared as in MyBlock.declare(self), and this is {leaf!r:.80}")
        if not isinstance(leaf, Param):
            remedy = "declare a weight with param(...), and a constant with eqx.field(static=True)"
            raise InputError(f"the block's {name} is a {type(leaf).__name__}; {remedy}")
    _check_states(block)


def _check_states(part: PyTree, name: str = "") -> None:
    """Each weight of role "state" needs a rule, in the part that holds it or in one around that."""
    if isinstance(part, Param):
        if part.role == "state":
            raise InputError(f"the state {name!r} would never change; give its block a `next_state` method")
    elif not hasattr(part, "next_state"):
        for path, child in jax.tree.leaves_with_path(part, is_leaf=lambda each: each is not part):
            _check_states(child, f"{name}{jax.tree_util.keystr(path)}".lstrip("."))


def _repeats(codes: list[int], period: int) -> int:
    count = 1
    while codes[count * period : (count + 1) * period] == codes[:period]:
        count += 1
    return count


def _unrolled(body: Callable[..., Any], x: Any, inputs: list[Any]) -> tuple[Any, Any]:
    # The gradient of one split is one concatenation, whereas each slice's would be as large as the whole stack.
    outputs, (stacks, structure) = [], jax.tree.flatten(inputs)
    for layer in zip(*(each if isinstance(each, range) else jnp.unstack(each) for each in stacks), strict=True):
        x, found = body(x, jax.tree.unflatten(structure, layer))
        outputs.append(found)
    return x, jax.tree.map(lambda *each: jnp.stack(each), *outputs)
