"""Show a user's optax transformation each layer's own weights, although layers are stored in stacks.

Its state is stacked again wherever the layers' states are alike, so it is sharded and stored as the weights are.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import PyTree

from steps.core.axes import Param

Build = Callable[[PyTree], optax.GradientTransformation]  # It takes the `Param` of each weight.


class ByLayer(list):
    """In place of a stack: the weight, or whatever belongs to it, of each layer."""


jax.tree_util.register_pytree_with_keys(
    ByLayer,
    lambda layers: ([(jax.tree_util.SequenceKey(n), each) for n, each in enumerate(layers)], None),
    lambda _, layers: ByLayer(layers),
)


def layer_by_layer(build: Build, params: PyTree) -> optax.GradientTransformation:
    inner = build(jax.tree.map(lambda each: ByLayer(each.by_layer()) if _is_stack(each) else each, params))

    def apart(tree: PyTree) -> PyTree:
        return jax.tree.map(lambda declared, leaf: ByLayer(leaf) if _is_stack(declared) else leaf, params, tree)

    def update(gradients: PyTree, state: Any, weights: PyTree = None) -> tuple[PyTree, Any]:
        weights = apart(weights)
        state = jax.tree.map(_unstacked, jax.eval_shape(inner.init, weights), state, is_leaf=_is_by_layer)
        return _stacked(inner.update(apart(gradients), state, weights))

    return optax.GradientTransformation(lambda weights: _stacked(inner.init(apart(weights))), update)


def depends_on_stacking(build: Build, params: PyTree) -> bool:
    """Whether a transformation updates a stack otherwise than its layers one by one. It is tried on tiny weights."""

    def shrunk(declared: Param) -> Param:
        if _is_stack(declared):
            return Param.stack([shrunk(declared.by_layer()[0])] * min(declared.shape[0], 2))
        return replace(declared, shape=tuple(min(size, 4) for size in declared.shape))

    params, rng = jax.tree.map(shrunk, params), np.random.default_rng(0)
    weights, *gradients = (
        jax.tree.map(lambda each: rng.random(each.shape, np.float32) - 0.5, params) for _ in range(3)
    )

    def second_update(transformation: optax.GradientTransformation) -> np.ndarray:
        def run(weights: PyTree, gradients: list[PyTree]) -> PyTree:
            state = transformation.update(gradients[0], transformation.init(weights), weights)[1]
            return transformation.update(gradients[1], state, weights)[0]

        return np.concatenate([np.ravel(each) for each in jax.tree.leaves(jax.jit(run)(weights, gradients))])

    whole, apart = second_update(build(params)), second_update(layer_by_layer(build, params))
    return not math.isclose(np.linalg.norm(whole - apart), 0, abs_tol=1e-5 * np.linalg.norm(whole))


def _is_stack(declared: Param) -> bool:
    return declared.axes[:1] == ("layers",)


def _is_by_layer(node: Any) -> bool:
    return isinstance(node, ByLayer)


def _are_alike(layers: ByLayer) -> bool:
    first, *others = (jax.tree.map(lambda leaf: (jnp.shape(leaf), jnp.result_type(leaf)), each) for each in layers)
    return all(jax.tree.flatten(each) == jax.tree.flatten(first) for each in others)


def _stacked(tree: PyTree) -> PyTree:
    def stack(node: Any) -> Any:
        return jax.tree.map(lambda *each: jnp.stack(each), *node) if _is_by_layer(node) and _are_alike(node) else node

    return jax.tree.map(stack, tree, is_leaf=_is_by_layer)


def _unstacked(like: Any, stored: Any) -> Any:
    if not _is_by_layer(like) or _is_by_layer(stored):
        return stored
    return ByLayer(jax.tree.map(lambda leaf: leaf[number], stored) for number in range(len(like)))  # noqa: B023
