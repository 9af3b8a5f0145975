"""How tokens are drawn from a model, and when a text ends."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Self

from infra import IdentityConfig, InputError
from infra.errors import require_int, require_number


@dataclass(frozen=True, kw_only=True)
class Sampling(IdentityConfig):
    """How a model writes. A text also ends at any of the model's own stop tokens, and when its context is full.

    Attributes:
        tokens: The most new tokens in a text.
        temperature: The logits are divided by this. With 0, the likeliest token is taken.
        top_k: Draw only among so many of the likeliest tokens.
        top_p: Then draw only among the fewest tokens that hold this share of the probability.
        stop: A text ends before the first of these texts.
        stop_tokens: A text ends before the first of these ids.
        seed: A sample follows from this, its prompt, and how many samples of that prompt came before it.
    """

    tokens: int = 64
    temperature: float = 1.0
    top_k: int | None = None
    top_p: float = 1.0
    stop: str | Sequence[str] = ()
    stop_tokens: Sequence[int] = ()
    seed: int = 0

    def checked(self) -> Self:
        """Check the values, and return the one spelling of them that a path holds."""
        require_int("tokens", self.tokens)
        require_number("temperature", self.temperature)
        require_number("temperature, unless it is 0,", self.temperature or 1, low=1e-12)
        if self.top_k is not None:
            require_int("top_k (None for all tokens)", self.top_k)
        require_number("top_p", self.top_p, 0, 1)
        require_int("seed", self.seed, minimum=0)
        stop = [self.stop] if isinstance(self.stop, str) else self.stop
        if not isinstance(stop, list | tuple) or not all(isinstance(text, str) and text for text in stop):
            raise InputError(f"stop is a text or a list of texts, none of them empty, not {self.stop!r:.80}")
        if not isinstance(self.stop_tokens, list | tuple):
            raise InputError(f"stop_tokens is a list of ids, not {self.stop_tokens!r:.80}; for a text, use stop=")
        for token in self.stop_tokens:
            require_int("each of stop_tokens", token, minimum=0)
        return replace(
            self,
            temperature=float(self.temperature),
            top_p=float(self.top_p),
            stop=tuple(sorted(set(stop))),
            stop_tokens=tuple(sorted(set(self.stop_tokens))),
        )


SAMPLING_OPTIONS = tuple(field.name for field in fields(Sampling))


def take_sampling(options: dict[str, Any]) -> Sampling:
    """Remove the options of `Sampling` from those of a step, and return them checked."""
    return Sampling(**{name: options.pop(name) for name in SAMPLING_OPTIONS if name in options}).checked()


def check_sample_count(samples: int, sampling: Sampling) -> None:
    require_int("samples", samples)
    if samples > 1 and not sampling.temperature:
        raise InputError(f"at a temperature of 0, all {samples} samples would be the same; set temperature")
