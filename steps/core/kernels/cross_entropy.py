"""The output layer and its loss, a chunk of tokens at a time, with the vocabulary split along the tensor axis.

Each chunk's gradients are taken while its logits are at hand, so the logits are neither kept nor computed twice.
Without a table, `x` already holds this device's logits.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from steps.core.axes import sum_over
from steps.core.kernels.activations import soft_cap_slope, soft_capped
from steps.core.kernels.matmul import summed_outer
from steps.planner.kernel_sizes import most_loss_tokens

Table = Float[Array, "vocab embed"] | None
PerToken = Float[Array, " tokens"]


class LossSettings(NamedTuple):
    vocab_size: int  # Rows of the table beyond this size are padding.
    chunk: int
    z_loss_weight: float = 0.0
    cap: float | None = None


def chunk_size(tokens: int, vocab: int, platform: str) -> int:
    """Cut the tokens into even chunks. An accelerator's matmul would copy a chunk of an odd size to pad it."""
    even = -(-tokens // -(-tokens // most_loss_tokens(vocab, platform)))
    return even if platform == "cpu" else min(-(-even // 128) * 128, tokens)


def logits_of(settings: LossSettings, x: Float[Array, "tokens embed"], table: Table) -> Float[Array, "tokens vocab"]:
    if table is not None:
        x = jnp.einsum("td,vd->tv", x, table.astype(x.dtype), preferred_element_type=jnp.float32)
    logits = soft_capped(x.astype(jnp.float32), settings.cap)
    if logits.shape[1] * lax.axis_size("tensor") == settings.vocab_size:
        return logits
    return jnp.where(_ids_of(logits) < settings.vocab_size, logits, -jnp.inf)


def whole_vocabulary(logits: Float[Array, "tokens share"]) -> Float[Array, "tokens vocab"]:
    return logits if lax.axis_size("tensor") == 1 else lax.all_gather(logits, "tensor", axis=1, tiled=True)


def token_losses(
    settings: LossSettings, x: Float[Array, "tokens embed"], table: Table, targets: Int[Array, " tokens"]
) -> PerToken:
    """The cross-entropy of each token, for evaluation."""
    losses = lax.map(lambda chunk: _score(settings, chunk[0], table, chunk[1])[0], _chunks(settings, x, targets))
    return losses.ravel()[: len(x)]


def losses_and_first_choices(
    settings: LossSettings, x: Float[Array, "tokens embed"], table: Table, targets: Int[Array, " tokens"]
) -> tuple[PerToken, Int[Array, " tokens"]]:
    """The cross-entropy of each token, and the likeliest id in its place. Of equally likely ids it takes the lowest."""

    def visit(chunk: tuple[Array, ...]) -> tuple[Array, Array]:
        losses, _, logits = _score(settings, chunk[0], table, chunk[1])
        is_peak = logits == lax.pmax(jnp.max(logits, axis=1, keepdims=True), "tensor")
        return losses, lax.pmin(jnp.min(jnp.where(is_peak, _ids_of(logits), settings.vocab_size), axis=1), "tensor")

    losses, choices = lax.map(visit, _chunks(settings, x, targets))
    return losses.ravel()[: len(x)], choices.ravel()[: len(x)]


def log_probabilities_of(logits: Float[Array, "tokens vocab"], targets: Int[Array, " tokens"]) -> PerToken:
    """Take this device's share of the logits. Unlike `token_losses`, this has a gradient."""
    log_total, target_logits = _log_total_and_target(logits, targets)
    return target_logits - log_total


def in_chunks(function: Callable[..., PerToken], chunk: int, *arrays: Array) -> PerToken:
    """Map a function over chunks of tokens. The backward pass computes each chunk again, so no logits are kept."""
    count = len(arrays[0])
    padded = (jnp.pad(a, [(0, -count % chunk)] + [(0, 0)] * (a.ndim - 1), mode="edge") for a in arrays)
    chunks = tuple(a.reshape(-1, chunk, *a.shape[1:]) for a in padded)
    return lax.map(jax.checkpoint(lambda parts: function(*parts), prevent_cse=False), chunks).ravel()[:count]


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def weighted_loss(
    settings: LossSettings,
    x: Float[Array, "tokens embed"],
    table: Table,
    targets: Int[Array, " tokens"],
    weights: PerToken,
) -> tuple[Float[Array, ""], PerToken]:
    """Return the weighted sum of cross-entropy and z-loss, and each token's cross-entropy, which has no gradient."""
    return _forward(settings, x, table, targets, weights)[0]


def _forward(
    settings: LossSettings, x: Array, table: Table, targets: Array, weights: Array
) -> tuple[tuple[Array, Array], Any]:
    def visit(d_table: Any, chunk: tuple[Array, ...]) -> tuple[Array, Any]:
        x, targets, weights = chunk
        losses, log_total, logits = _score(settings, x, table, targets)
        d_log_total = (1 + 2 * settings.z_loss_weight * log_total)[:, None] * jnp.exp(logits - log_total[:, None])
        d_logits = weights[:, None] * jnp.where(_ids_of(logits) == targets[:, None], d_log_total - 1, d_log_total)
        if settings.cap is not None:
            d_logits *= soft_cap_slope(logits, settings.cap)
        d_x = d_logits = d_logits.astype(x.dtype)
        if table is not None:
            d_table, d_x = d_table + summed_outer(d_logits, x), d_logits @ table.astype(x.dtype)
        return d_table, (jnp.sum(weights * (losses + settings.z_loss_weight * log_total**2)), losses, d_x)

    zeros = None if table is None else jnp.zeros(table.shape, jnp.float32)
    d_table: Any
    d_table, (sums, losses, d_x) = lax.scan(visit, zeros, _chunks(settings, x, targets, weights))
    gradients = d_x.reshape(-1, x.shape[1])[: len(x)], None if table is None else d_table.astype(table.dtype)
    return (jnp.sum(sums), losses.ravel()[: len(x)]), gradients


def _backward(settings: LossSettings, gradients: Any, cotangents: tuple[Array, Array]) -> tuple[Any, ...]:
    scale = sum_over("tensor", cotangents[0])  # Each device's logits affect every device's copy of the loss.
    return *jax.tree.map(lambda gradient: gradient * scale.astype(gradient.dtype), gradients), None, None


weighted_loss.defvjp(_forward, _backward)


def _score(settings: LossSettings, x: Array, table: Table, targets: Array) -> tuple[Array, Array, Array]:
    logits = logits_of(settings, x, table)
    log_total, target_logits = _log_total_and_target(logits, targets)
    return log_total - target_logits, log_total, logits


def _log_total_and_target(logits: Array, targets: Array) -> tuple[Array, Array]:
    peak = lax.pmax(lax.stop_gradient(jnp.max(logits, axis=1)), "tensor")
    log_total = peak + jnp.log(sum_over("tensor", jnp.sum(jnp.exp(logits - peak[:, None]), axis=1)))
    columns = targets - lax.axis_index("tensor") * logits.shape[1]
    target_logits = logits.at[jnp.arange(len(logits)), columns].get(
        mode="fill", fill_value=0, wrap_negative_indices=False
    )
    return log_total, sum_over("tensor", target_logits)


def _ids_of(logits: Array) -> Array:
    return (lax.axis_index("tensor") * logits.shape[1] + jnp.arange(logits.shape[1]))[None, :]


def _chunks(settings: LossSettings, *arrays: Array) -> tuple[Array, ...]:
    padded = (jnp.pad(a, [(0, -len(a) % settings.chunk)] + [(0, 0)] * (a.ndim - 1)) for a in arrays)
    return tuple(a.reshape(-1, settings.chunk, *a.shape[1:]) for a in padded)
