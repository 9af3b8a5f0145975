"""Send tokens to the devices that hold their experts by all-to-all, and bring the results back.

A device's buffers have room for somewhat more than an even load. What does not fit goes in further rounds, so no token
is dropped however uneven the routing is. Those rounds save nothing, and the backward pass repeats them. A token
travels to a device once in a round, however many of that device's experts it has chosen.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from steps.core.axes import MESH_AXES
from steps.core.kernels.experts.dispatch import Load, apply_experts
from steps.core.kernels.experts.expert_math import Experts
from steps.core.kernels.experts.order import Order, collect, spread
from steps.core.kernels.kernel_set import KernelSet
from steps.core.kernels.saving import as_product
from steps.planner.kernel_sizes import exchange_quota


class _Settings(NamedTuple):
    quota: int  # The most assignments that one device sends to another in a round.
    kernels: KernelSet
    activation: str


class _Plan(NamedTuple):
    chosen: Int[Array, "tokens k"]
    peer: Int[Array, "tokens k"]  # The device that holds each chosen expert.
    round: Int[Array, "tokens k"]


def exchange_with_experts(
    x: Float[Array, "tokens embed"],
    chosen: Int[Array, "tokens k"],
    weights: Float[Array, "tokens k"],
    experts: Experts,
    kernels: KernelSet,
    activation: str = "swiglu",
) -> Float[Array, "tokens embed"]:
    """Return the weighted sum of the chosen experts' outputs. `experts` are this device's, and -1 chooses none."""
    if (peers := lax.axis_size("expert")) == 1:
        return apply_experts(x, chosen, weights, experts, kernels, activation)
    settings, peer = _Settings(exchange_quota(chosen.size, peers), kernels, activation), chosen // len(experts[0])
    is_for = peer.ravel()[None] == jnp.arange(peers)[:, None]
    earlier = jnp.sum(is_for * (jnp.cumsum(is_for, axis=1) - 1), axis=0).reshape(chosen.shape)
    plan = _Plan(chosen, peer, as_product(earlier // settings.quota))
    y = _one_round(settings, plan, 0, x, weights, experts)
    if settings.quota < chosen.size:
        rounds = as_product(1 + lax.pmax(jnp.max(plan.round), MESH_AXES))  # All devices must run the same program.
        y = _with_further_rounds(settings, plan, rounds, y, x, weights, experts)
    return as_product(y)


def _one_round(settings: _Settings, plan: _Plan, number: Any, x: Array, weights: Array, experts: Experts) -> Array:
    peers, is_due = lax.axis_size("expert"), plan.round == number
    order = as_product(_by_peer(plan.peer, is_due, peers, min(settings.quota, len(x))))
    exchange = partial(lax.all_to_all, axis_name="expert", split_axis=0, concat_axis=0, tiled=True)
    # Padding has zeros, so experts travel counted from 1. Any that is not this device's ends up out of range.
    chosen = exchange(order.by_row((plan.chosen + 1) * is_due)) - 1 - lax.axis_index("expert") * len(experts[0])
    x, weights = exchange((spread(order, x), spread(order, weights)))
    load = Load(usual=plan.chosen.size, most=peers * settings.quota)
    y = apply_experts(x, chosen, weights, experts, settings.kernels, settings.activation, load)
    return collect(order, exchange(y))


def _by_peer(peer: Array, is_due: Array, peers: int, slots: int) -> Order:
    """Give each device `slots` rows. Of a token's assignments to one device, the first that is due gets a row."""
    is_for = is_due[None] & (peer[None] == jnp.arange(peers)[:, None, None])
    rows = jnp.cumsum(jnp.any(is_for, axis=2), axis=1) - 1 + slots * jnp.arange(peers)[:, None]
    is_first = is_for & (jnp.arange(peer.shape[1])[None, None] == jnp.argmax(is_for, axis=2, keepdims=True))
    return Order.of(jnp.min(jnp.where(is_first, rows[..., None], peers * slots), axis=0), peers * slots)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _with_further_rounds(settings: _Settings, plan: _Plan, rounds: Array, y: Array, *inputs: Any) -> Array:
    return _forward(settings, plan, rounds, y, *inputs)[0]


def _forward(settings: _Settings, plan: _Plan, rounds: Array, y: Array, *inputs: Any) -> tuple[Array, Any]:
    y = lax.fori_loop(1, rounds, lambda number, y: y + _one_round(settings, plan, number, *inputs), y)
    return y, (plan, rounds, inputs)


def _backward(settings: _Settings, saved: Any, d_y: Array) -> tuple[Any, ...]:
    plan, rounds, inputs = saved

    def add_round(number: Array, sums: Any) -> Any:
        return jax.tree.map(jnp.add, sums, jax.vjp(partial(_one_round, settings, plan, number), *inputs)[1](d_y))

    return None, None, d_y, *lax.fori_loop(1, rounds, add_round, jax.tree.map(jnp.zeros_like, inputs))


_with_further_rounds.defvjp(_forward, _backward)
