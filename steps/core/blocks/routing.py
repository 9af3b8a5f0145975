"""Choose each token's experts, and weigh them."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from steps.config.model.settings import ModelConfig
from steps.core.axes import sum_over
from steps.core.blocks.channels.reports import Routing
from steps.core.blocks.token_weights import TokenWeights
from steps.core.mesh.split_rows import mean_of_stretches, stretches

Logits = Float[Array, "batch seq experts"]
Chosen = Int[Array, "batch seq k"]


def choose_experts(logits: Logits, bias: Array | None, config: ModelConfig) -> Chosen:
    """The balancing bias and the groups bear on which experts are chosen, and not on their weights."""
    groups = config.num_expert_groups
    if bias is None and groups == 1:
        return lax.top_k(logits, config.num_experts_per_token)[1]
    scores = jax.nn.sigmoid(logits) if config.router_scores == "sigmoid" else jax.nn.softmax(logits)
    scores = scores if bias is None else scores + bias[None, None]
    if config.num_groups_per_token < groups:
        by_group = scores.reshape(*scores.shape[:2], groups, -1)
        # As in DeepSeek-V3, a group counts by the sum of its two best scores.
        group_scores = jnp.sum(lax.top_k(by_group, min(2, by_group.shape[-1]))[0], axis=-1)
        best = jax.nn.one_hot(lax.top_k(group_scores, config.num_groups_per_token)[1], groups, dtype=bool)
        scores = jnp.where(jnp.any(best, axis=-2)[..., None], by_group, -jnp.inf).reshape(scores.shape)
    return lax.top_k(scores, config.num_experts_per_token)[1]


def weigh_experts(logits: Logits, chosen: Chosen, config: ModelConfig) -> Float[Array, "batch seq k"]:
    top = jnp.take_along_axis(_log_scores(logits, config), chosen, axis=-1)
    if config.renormalize_routing:
        return jax.nn.softmax(top) * config.routed_scale
    total = 0 if config.router_scores == "sigmoid" else jax.nn.logsumexp(logits, axis=-1, keepdims=True)
    return jnp.exp(top - total) * config.routed_scale


def routing_losses(logits: Logits, chosen: Chosen, config: ModelConfig) -> Routing:
    """Compute the router's losses and load per sequence, so that no split of the batch can change them.

    A sequence's balance loss is 1 if its routing is even.
    """
    experts = logits.shape[-1]
    load = mean_of_stretches(jnp.mean(jax.nn.one_hot(chosen, experts), axis=(1, 2)))
    probability = jnp.mean(jax.nn.softmax(_log_scores(logits, config)), axis=1)
    z_loss = jnp.mean(jax.nn.logsumexp(logits, axis=-1) ** 2, axis=1)
    return Routing(experts * jnp.sum(load * probability), jnp.sum(z_loss), jnp.sum(load, axis=0))


def weighted_routing_losses(logits: Logits, chosen: Chosen, weights: TokenWeights, config: ModelConfig) -> Routing:
    """Compute the router's losses and load as means over the tokens that are not padding.

    Each conversation, and each row of plain text, has a balance loss of its own. So no figure depends on the packing.
    """
    (rows, seq, experts), is_real = logits.shape, weights.shares[..., None] > 0
    assigned = jnp.mean(jax.nn.one_hot(chosen, experts), axis=2) * is_real
    own = jnp.arange(rows)[:, None], weights.conversations
    totals = sum_over("context", jnp.zeros((rows, seq * stretches(), experts)).at[own].add(assigned))[own]
    own_load = totals / jnp.maximum(jnp.sum(totals, axis=-1, keepdims=True), 1)
    balance = experts * jnp.sum(own_load * jax.nn.softmax(_log_scores(logits, config)), axis=-1)
    z_loss = jax.nn.logsumexp(logits, axis=-1) ** 2
    load = jnp.sum(assigned * weights.shares[..., None], axis=(0, 1))
    return Routing(weights.sum_of_means(balance), weights.sum_of_means(z_loss), load)


def _log_scores(logits: Logits, config: ModelConfig) -> Logits:
    """Return the logarithms of the scores. Those of a softmax lack their common divisor."""
    return jax.nn.log_sigmoid(logits) if config.router_scores == "sigmoid" else logits
