"""Advance the weights that change by a rule and not by a gradient."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
from jaxtyping import Array, PyTree

from infra import InputError
from steps.config.model.settings import ModelConfig
from steps.core.axes import by_name, name_of
from steps.core.blocks.channels.reports import Report
from steps.core.model.stacks import Layer, Stacks, as_list, as_stored

Observed = dict[tuple[str, str], Array]


def with_next_state(stacks: Stacks, before: PyTree, trained: PyTree, reports: Sequence[Report]) -> PyTree:
    """Return the `trained` blocks, with each weight of role "state" as its rule makes it from the blocks `before`."""
    kept = jax.tree.map(
        lambda declared, old, new: old if declared.role == "state" else new, stacks.params, before, trained
    )
    flat = [jax.tree.flatten(stack) for stack in as_list(kept)]
    for group, report in zip(stacks.groups, reports, strict=False):
        declared = jax.tree.leaves(group.first.params)
        places = [place for place, each in enumerate(declared) if each.role == "state"]
        if places or hasattr(group.first.params, "next_state"):
            after = jax.vmap(partial(_next_leaves, group.first))(stacks.blocks_of(group, before), report.observed)
            leaves, rows = flat[group.first.stack][0], slice(group.rows.start, group.rows.stop, group.rows.step)
            for place in places:
                leaves[place] = leaves[place].at[rows].set(after[place])
    return as_stored([jax.tree.unflatten(structure, leaves) for leaves, structure in flat])


def _next_leaves(layer: Layer, block: Any, observed: Observed) -> list[Array]:
    after = jax.tree.leaves(_apply_rules(block, observed, layer.config))
    for (name, declared), old, new in zip(by_name(layer.params).items(), jax.tree.leaves(block), after, strict=True):
        if declared.role != "state" and new is not old:
            raise InputError(f'next_state changes {name}, which gradients train; declare it with param("state", ...)')
    return after


def _apply_rules(part: Any, observed: Observed, config: ModelConfig, path: tuple[Any, ...] = ()) -> Any:
    """Call `next_state` on every part of a block that has it, the inner parts first."""
    if isinstance(part, jax.Array):
        return part
    children, structure = jax.tree.flatten_with_path(part, is_leaf=lambda each: each is not part)
    part = jax.tree.unflatten(structure, [_apply_rules(child, observed, config, path + key) for key, child in children])
    if not hasattr(part, "next_state"):
        return part
    visible = {name: value for (owner, name), value in sorted(observed.items()) if owner in ("", name_of(path))}
    return part.next_state(visible, config)
