"""DeepSeek's multi-head latent attention (arXiv 2405.04434): keys, values and queries pass through narrow layers."""

from typing import Self

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array

from steps.config.model.positions import YarnScaling
from steps.config.model.settings import ModelConfig
from steps.core.axes import param, sum_over
from steps.core.blocks.context import Context
from steps.core.blocks.positions import rope
from steps.core.blocks.primitives import Hidden, linear, rms_norm
from steps.core.blocks.self_attention import Heads, with_score_scale

_NORM_EPS = 1e-6  # DeepSeek's models use this for the narrow layers, whatever their other norms use.


class LatentAttention(eqx.Module):
    """DeepSeek's attention, whose keys and values are expanded from one narrow vector for each token."""

    key_value_down: Array
    key_value_gain: Array
    key_value_up: Array
    out: Array
    query: Array | None = None  # A model has either this, or the three below.
    query_down: Array | None = None
    query_gain: Array | None = None
    query_up: Array | None = None

    @classmethod
    def declare(cls, config: ModelConfig) -> Self:
        """Declare the weights that the model's options call for."""
        latent, d, heads = config.latent_attention, config.hidden_dim, config.num_heads
        assert latent is not None
        queries = {"query": param(embed=d, heads=heads * config.head_size)}
        if latent.query_rank:
            queries = {
                "query_down": param(embed=d, rank=latent.query_rank),
                "query_gain": param("gain", rank=latent.query_rank),
                "query_up": param(rank=latent.query_rank, heads=heads * config.head_size),
            }
        return cls(
            param(embed=d, rank=latent.key_value_rank + latent.rope_size),
            param("gain", rank=latent.key_value_rank),
            param(rank=latent.key_value_rank, heads=heads * (config.head_size - latent.rope_size + latent.value_size)),
            param(residual=True, heads=heads * latent.value_size, embed=d),
            **queries,
        )

    def __call__(self, x: Hidden, context: Context) -> Hidden:
        """Apply `mix` and then `project`."""
        return self.project(self.mix(x, context))

    def mix(self, x: Hidden, context: Context) -> Heads:
        """Attend, and return the heads' results side by side."""
        config, latent = context.config, context.config.latent_attention
        assert latent is not None

        def rotate(part: Array) -> Array:
            halves = jnp.concatenate([part[..., 0::2], part[..., 1::2]], axis=-1) if latent.interleaved else part
            return rope(halves, context.rotation)

        plain = config.head_size - latent.rope_size
        query = self._queries(x).reshape(*x.shape[:2], -1, config.head_size)
        query = jnp.concatenate([query[..., :plain], rotate(query[..., plain:])], axis=-1)

        narrow, shared_key = jnp.split(linear(x, self.key_value_down), [latent.key_value_rank], axis=-1)
        wide = linear(rms_norm(narrow, self.key_value_gain, _NORM_EPS), self.key_value_up)
        key, value = jnp.split(wide.reshape(*query.shape[:3], -1), [plain], axis=-1)
        shared_key = jnp.broadcast_to(rotate(shared_key[:, :, None]), (*query.shape[:3], latent.rope_size))

        query = with_score_scale(query, config)
        if isinstance(config.rope_scaling, YarnScaling):
            query *= config.rope_scaling.latent_score_factor
        mixed = context.attend(query, jnp.concatenate([key, shared_key], axis=-1), value)
        return mixed.reshape(*x.shape[:2], -1)

    def project(self, heads: Heads) -> Hidden:
        """Multiply the result of `mix` by the output matrix, and sum it over the devices that share the heads."""
        return sum_over("tensor", linear(heads, self.out))

    def _queries(self, x: Hidden) -> Array:
        if self.query is not None:
            return linear(x, self.query)
        assert self.query_down is not None and self.query_gain is not None and self.query_up is not None
        return linear(rms_norm(linear(x, self.query_down), self.query_gain, _NORM_EPS), self.query_up)
