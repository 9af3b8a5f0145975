"""Megatron's learning-rate schedules. A step's rate depends on the number of samples seen before that step."""

import math
from dataclasses import dataclass

from infra import IdentityConfig, added_field
from infra.errors import require_choice, require_number
from steps.config.batch_ramp import BatchRamp, sequences_by, steps_within

STYLES = ("constant", "linear", "cosine", "inverse-square-root", "WSD")
CURVES = {
    "linear": lambda fraction: 1 - fraction,
    "cosine": lambda fraction: (1 + math.cos(math.pi * fraction)) / 2,
    "exponential": lambda fraction: 2 * 0.5**fraction - 1,
    "minus_sqrt": lambda fraction: 1 - math.sqrt(fraction),
}


@dataclass(frozen=True, kw_only=True)
class MegatronSchedule(IdentityConfig):
    """One of Megatron's learning-rate schedules, as an optimizer's `schedule`. It counts samples, not steps."""

    batch_size: int
    style: str
    warmup_samples: int | float
    decay_samples: int  # The number of samples after which the rate reaches `min_lr`.
    min_lr: float = 0.0
    initial_lr: float = 0.0
    wsd_samples: int = 0  # The length of WSD's final decay, in samples.
    wsd_style: str = "exponential"
    batch_ramp: BatchRamp | None = added_field(None)  # This must equal the run's `batch_ramp`.

    def rate_at(self, step: int, peak: float) -> float:
        seen, warmup = sequences_by(step - 1, self.batch_size, self.batch_ramp), self.warmup_samples
        if warmup and seen <= warmup:
            return self.initial_lr + (peak - self.initial_lr) * seen / warmup
        if self.style == "constant":
            return peak
        if seen > self.decay_samples:
            return self.min_lr
        if self.style == "inverse-square-root":
            return max(self.min_lr, peak * math.sqrt(max(warmup, 1) / max(seen, 1)))
        start, curve = (
            (self.decay_samples - self.wsd_samples, self.wsd_style) if self.style == "WSD" else (warmup, self.style)
        )
        fraction = (seen - start) / (self.decay_samples - start) if seen > start else 0
        return self.min_lr + (peak - self.min_lr) * CURVES[curve](fraction)

    @property
    def decay_start(self) -> int | None:
        """The last step at the peak rate, or None if the style does not decay towards a fixed end."""
        if self.style in ("constant", "inverse-square-root"):
            return None
        flat_until = self.decay_samples - self.wsd_samples if self.style == "WSD" else 0
        return steps_within(max(self.warmup_samples, flat_until), self.batch_size, self.batch_ramp) + 1

    def check_config(self) -> None:
        require_choice("style", self.style, STYLES)
        require_choice("wsd_style", self.wsd_style, CURVES)
        for name in ("batch_size", "warmup_samples", "decay_samples", "min_lr", "initial_lr", "wsd_samples"):
            require_number(name, getattr(self, name))
