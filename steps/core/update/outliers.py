"""Tell whether a step's loss or gradient is an outlier among the steps before it. See `SkipOutliers`."""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from steps.config.optimizer_settings import SkipOutliers

Recent = Float[Array, "window 2"]  # The latest losses and gradients' norms, oldest first. An empty place is NaN.


def empty_window(settings: SkipOutliers) -> Recent:
    return jnp.full((settings.window, 2), jnp.nan, jnp.float32)


def is_outlier(recent: Recent, figures: Float[Array, " 2"], settings: SkipOutliers) -> Bool[Array, ""]:
    is_known = jnp.isfinite(recent)
    count = jnp.sum(is_known, axis=0)
    mean = jnp.sum(jnp.where(is_known, recent, 0), axis=0) / count
    deviation = jnp.sqrt(jnp.sum(jnp.where(is_known, jnp.square(recent - mean[None]), 0), axis=0) / (count - 1))
    is_high = (count + 1 >= settings.window // 2) & (figures - mean > settings.sigmas * deviation)
    return jnp.any(is_high | ~jnp.isfinite(figures))


def with_step(recent: Recent, figures: Float[Array, " 2"]) -> Recent:
    """An outlier enters the window too. Otherwise a lasting rise, as after a change of data, would stop the run."""
    return jnp.concatenate([recent[1:], figures[None]])
