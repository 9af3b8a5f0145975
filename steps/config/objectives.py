"""What a run minimises in place of the cross-entropy of the next token."""

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar

from infra import IdentityConfig, InputError
from infra.errors import require_choice, require_number

if TYPE_CHECKING:
    from jax import Array

# For each value of `Objective.reads`, the tokens that it stands for.
DATA_KINDS = {
    "text": "tokens of text or of Chat()",
    "pairs": "tokens of format=Preferences()",
    "samples": "tokens of format=Samples()",
}


@dataclass(frozen=True, kw_only=True)
class Objective(IdentityConfig):
    """The `objective` of a run. For one of your own, subclass this as a frozen dataclass, and write `loss`.

    Attributes:
        reads: A class attribute: "text", "pairs" (from `Preferences`) or "samples" (from `Samples`).
        INITIAL_WEIGHTS: In `frozen`, it stands for the weights with which the run began.
    """

    reads: ClassVar[str] = "text"
    INITIAL_WEIGHTS: ClassVar[object] = object()
    logs: ClassVar[tuple[str, ...] | None] = None  # The names of its further figures, if a plan can know them.

    @property
    def frozen(self) -> Any:
        """The model that also scores each batch: None, `INITIAL_WEIGHTS`, or a field with a run or another model."""
        return None

    @property
    def has_dropout(self) -> bool:
        """Whether dropout applies. By default, only on text with no initial weights frozen."""
        return self.reads == "text" and self.frozen is not self.INITIAL_WEIGHTS

    def loss(self, batch: Any) -> "dict[str, Array]":
        """Return "loss", and any further figures to log. `batch` is a `Predictions`.

        Each has a value for each token, or for each pair if the objective reads pairs. The run takes their means over
        the scored tokens, or the pairs, of the whole batch.
        """
        raise NotImplementedError

    def basis_of(self, figure: str) -> Any:
        """Return all that decides what a figure means. It compares only between runs for which this is equal."""
        return None if figure == "cross_entropy" else self

    def check_config(self) -> None:
        if type(self).loss is Objective.loss:
            raise InputError(f"{type(self).__name__} has no loss(); write one, or use Dpo, Distillation or Advantages")
        require_choice("what an objective reads", self.reads, DATA_KINDS)


@dataclass(frozen=True, kw_only=True)
class Dpo(Objective):
    """Direct preference optimization (Rafailov et al., arXiv 2305.18290). It logs `margin` and `accuracy`.

    Attributes:
        beta: A reply's reward is this times the logarithm of how much likelier it is than under the reference.
        loss_type: "dpo"; "ipo", a squared loss on that logarithm per token (arXiv 2310.12036); or "simpo", whose
            reward is `beta` times the log-probability per token, with no reference (arXiv 2405.14734).
        gamma: For "simpo", the margin that is aimed at.
        reference: A run or a Hugging Face model. By default it is the run's own initial weights.
    """

    beta: float = 0.1
    loss_type: str = "dpo"
    gamma: float = 0.5
    reference: Any = None

    reads = "pairs"
    logs = ("margin", "accuracy")

    @property
    def frozen(self) -> Any:
        if self.loss_type == "simpo":
            return None
        return self.INITIAL_WEIGHTS if self.reference is None else self.reference

    def loss(self, batch: Any) -> "dict[str, Array]":
        import jax

        gains = batch.log_probabilities()
        if self.loss_type != "simpo":
            gains -= batch.frozen_log_probabilities()
        chosen, rejected = batch.sums_by_side(gains) if self.loss_type == "dpo" else batch.means_by_side(gains)
        margin = self.beta * (chosen - rejected)
        if self.loss_type == "ipo":
            loss = (chosen - rejected - 1 / (2 * self.beta)) ** 2
        else:
            loss = -jax.nn.log_sigmoid(margin - (self.gamma if self.loss_type == "simpo" else 0))
        return {"loss": loss, "margin": margin, "accuracy": margin > 0}

    def basis_of(self, figure: str) -> Any:
        return replace(self, beta=1.0, gamma=Dpo.gamma) if figure == "accuracy" else self

    def check_config(self) -> None:
        super().check_config()
        require_number("beta", self.beta, low=1e-9)
        require_number("gamma", self.gamma)
        if self.loss_type == "sigmoid":
            raise InputError('the loss that TRL calls "sigmoid" is the default, "dpo"; drop loss_type')
        require_choice("loss_type", self.loss_type, ["dpo", "ipo", "simpo"])
        if self.loss_type == "simpo" and self.reference is not None:
            raise InputError('loss_type="simpo" has no reference; drop reference=')
        if self.loss_type != "simpo" and self.gamma != Dpo.gamma:
            raise InputError(f'gamma={self.gamma} would do nothing; set loss_type="simpo", or drop it')


@dataclass(frozen=True, kw_only=True)
class Distillation(Objective):
    """Learn a teacher's distribution over the next token. It logs `divergence` and `cross_entropy`.

    Attributes:
        teacher: A run or a Hugging Face model, with the tokenizer of the run's data.
        temperature: Both models' logits are divided by this. The loss is not scaled by its square.
        beta: 0 is KL(teacher ‖ student), and 1 is KL(student ‖ teacher). Between them lies the generalized
            Jensen-Shannon divergence, whose mixture has this share of the teacher (Agarwal et al., arXiv 2306.13649).
        label_weight: The share of the loss that is the cross-entropy of the real next token.
    """

    teacher: Any
    temperature: float = 1.0
    beta: float = 0.0
    label_weight: float = 0.0

    logs = ("divergence", "cross_entropy")

    @property
    def frozen(self) -> Any:
        return self.teacher

    def loss(self, batch: Any) -> "dict[str, Array]":
        divergence, cross_entropy = batch.compare_logits(self._divergence), -batch.log_probabilities()
        loss = divergence
        if self.label_weight:
            loss = (1 - self.label_weight) * divergence + self.label_weight * cross_entropy
        return {"loss": loss, "divergence": divergence, "cross_entropy": cross_entropy}

    def _divergence(self, logits: "Array", teachers_logits: "Array") -> "Array":
        import jax
        import jax.numpy as jnp

        def kl(first: "Array", second: "Array") -> "Array":
            return jnp.sum(jnp.exp(first) * (first - second), axis=-1)

        student, teacher = (jax.nn.log_softmax(each / self.temperature) for each in (logits, teachers_logits))
        if self.beta in (0, 1):  # The formula below is 0 at both ends.
            return kl(student, teacher) if self.beta else kl(teacher, student)
        mixture = jnp.logaddexp(teacher + math.log(self.beta), student + math.log1p(-self.beta))
        return self.beta * kl(teacher, mixture) + (1 - self.beta) * kl(student, mixture)

    def check_config(self) -> None:
        super().check_config()
        if self.teacher is None:
            raise InputError("teacher is a run or a Hugging Face model, not None")
        require_number("temperature", self.temperature, low=1e-3)
        require_number("beta", self.beta, 0, 1)
        require_number("label_weight", self.label_weight, 0, 1)


@dataclass(frozen=True, kw_only=True)
class Advantages(Objective):
    """Make each sample likelier in proportion to its advantage, with the clipped ratio of PPO and GRPO.

    The ratio is that of a token's probability now to its probability when it was drawn, both at the temperature at
    which it was drawn. For a sample that does not say how it was drawn, the ratio is 1. It logs `ratio`, and the share
    of tokens that are `clipped`.

    Attributes:
        clip: A token stops counting once its ratio has moved this far from 1 in the direction of its advantage.
        clip_above: That distance for positive advantages, if it differs.
    """

    clip: float = 0.2
    clip_above: float | None = None

    reads = "samples"
    logs = ("ratio", "clipped")

    def loss(self, batch: Any) -> "dict[str, Array]":
        import jax.numpy as jnp

        ratio, advantages = batch.sampling_ratios(), batch.advantages
        clipped = jnp.clip(ratio, 1 - self.clip, 1 + (self.clip_above or self.clip))
        is_clipped = clipped * advantages < ratio * advantages
        return {"loss": -jnp.where(is_clipped, clipped, ratio) * advantages, "ratio": ratio, "clipped": is_clipped}

    def check_config(self) -> None:
        super().check_config()
        require_number("clip", self.clip, 1e-6, 1)
        require_number("clip_above", self.clip if self.clip_above is None else self.clip_above, low=1e-6)


def applies_dropout(objective: Objective | None) -> bool:
    return objective is None or objective.has_dropout


def kind_read_by(objective: Objective | None) -> str:
    return objective.reads if objective else "text"


def why_data_does_not_suit(name: str, holds: str | None, objective: Objective | None) -> str | None:
    """`holds` is that of the component's cache or format."""
    if (holds or "text") == (reads := kind_read_by(objective)):
        return None
    taker = type(objective).__name__ if objective else "next-token prediction"
    remedy = {"pairs": "set objective=Dpo()", "samples": "set objective=Advantages()"}.get(
        holds or "", "tokenize it so"
    )
    return f"{taker} takes {DATA_KINDS[reads]}, and the component {name} has {DATA_KINDS[holds or 'text']}; {remedy}"
