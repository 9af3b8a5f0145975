"""The options for how a model encodes positions."""

import math
from dataclasses import dataclass

from infra import IdentityConfig, InputError
from infra.errors import require_int, require_number


@dataclass(frozen=True, kw_only=True)
class Llama3Scaling(IdentityConfig):
    """Llama 3's RoPE scaling: low frequencies are divided by `factor`, and high frequencies are unchanged."""

    factor: float = 8.0
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    original_max_seq_len: int = 8192


@dataclass(frozen=True, kw_only=True)
class LinearScaling(IdentityConfig):
    """Divide all of RoPE's frequencies by `factor`."""

    factor: float


@dataclass(frozen=True, kw_only=True)
class YarnScaling(IdentityConfig):
    """YaRN (Peng et al., arXiv 2309.00071). The fields have the meaning of transformers' keys of the same names.

    A frequency that turns less than `beta_slow` times in the original context is divided by `factor`, one that turns
    more than `beta_fast` times is unchanged, and those between are blended.
    """

    factor: float
    original_max_seq_len: int
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    attention_factor: float | None = None
    mscale: float | None = None
    mscale_all_dim: float | None = None

    @property
    def amplitude(self) -> float:
        """The factor on the rotated elements of queries and keys."""
        if self.attention_factor is not None:
            return self.attention_factor
        if self.mscale and self.mscale_all_dim:
            return self._growth(self.mscale) / self._growth(self.mscale_all_dim)
        return self._growth(1)

    @property
    def latent_score_factor(self) -> float:
        """The further factor that latent attention puts on its scores."""
        return self._growth(self.mscale_all_dim or 0) ** 2

    def _growth(self, weight: float) -> float:
        return 0.1 * weight * math.log(max(self.factor, 1)) + 1


RopeScaling = Llama3Scaling | LinearScaling | YarnScaling


@dataclass(frozen=True, kw_only=True)
class RelativePositions(IdentityConfig):
    """Transformer-XL's relative positions: a query also scores a projection of sinusoids of each key's distance."""

    frequencies: int = 128  # The number of sines and cosines together. Their periods run from 2 to `max_period`.
    max_period: int = 1024

    def check_config(self) -> None:
        require_int("max_period", self.max_period, minimum=2)
        require_int("frequencies", self.frequencies, minimum=4)
        if self.frequencies % 2:
            raise InputError(f"frequencies come as sine and cosine, so not {self.frequencies}; use an even number")


def check_scaling(scaling: object) -> None:
    if not isinstance(scaling, RopeScaling):
        raise InputError(f"rope_scaling must be a Llama3Scaling, a LinearScaling or a YarnScaling, not {scaling!r}")
    for name, value in vars(scaling).items():
        if value is not None:
            require_number(f"rope_scaling.{name}", value, low=0 if name.startswith("mscale") else 1e-9)
