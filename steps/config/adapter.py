"""Train a low-rank change to a model's matrices, and leave the model itself as it is."""

from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from infra import IdentityConfig, InputError
from infra.errors import require_choice, require_int, require_number
from steps.config.model.matrices import NamedMatrix, matrices_of
from steps.config.model.settings import ModelConfig


@dataclass(frozen=True, kw_only=True)
class Lora(IdentityConfig):
    """The `adapter` of a run: each target W becomes W + alpha / rank · a · b (Hu et al., arXiv 2106.09685).

    Attributes:
        rank: The inner width of `a` and `b`. Each layer and each expert has its own pair.
        alpha: By default it is `rank`.
        targets: Names of the blocks' matrices, or their ends, as in `["query", "feed_forward.*"]`. By default all.
        dropout: The share of the change's inputs that each step drops. All tokens of a step have the same mask.
        drops: "inputs", or "outputs" to drop those.
        initializer: `a` starts "uniform" within ±1/√inputs, as in peft, or as "xavier" has it. `b` starts at zero.
    """

    rank: int = 8
    alpha: float | None = None
    targets: str | Sequence[str] = ("*",)
    dropout: float = 0.0
    drops: str = "inputs"
    initializer: str = "uniform"

    @property
    def scale(self) -> float:
        return (self.alpha or self.rank) / self.rank

    @property
    def patterns(self) -> tuple[str, ...]:
        return (self.targets,) if isinstance(self.targets, str) else tuple(sorted(set(self.targets)))

    def adapts(self, name: str) -> bool:
        return any(matches(name, pattern) for pattern in self.patterns)

    def matrices_in(self, model: ModelConfig) -> list[NamedMatrix]:
        return [matrix for matrix in matrices_of(model) if self.adapts(matrix.name)]

    def weights_for(self, model: ModelConfig) -> list[tuple[str, str, int]]:
        """Return the name, the role and the number of elements of each weight that is trained."""
        return [
            (f"{matrix.name}.{side}", "matrix", matrix.copies * self.rank * width)
            for matrix in self.matrices_in(model)
            for side, width in (("a", matrix.inputs), ("b", matrix.outputs))
        ]

    def parameters_for(self, model: ModelConfig) -> int:
        return sum(size for _, _, size in self.weights_for(model))

    def check_config(self) -> None:
        require_int("rank", self.rank)
        require_number("alpha", self.rank if self.alpha is None else self.alpha, low=1e-9)
        require_number("the adapter's dropout", self.dropout, 0, 0.99)
        require_choice("drops", self.drops, ["inputs", "outputs"])
        require_choice("the adapter's initializer", self.initializer, ["uniform", "xavier"])
        is_listed = isinstance(self.targets, str | list | tuple)
        if not is_listed or not self.targets or not all(isinstance(each, str) for each in self.targets):
            raise InputError(f'targets is a list of names, such as ["query", "value"], not {self.targets!r:.80}')

    def check_targets(self, model: ModelConfig) -> None:
        names = list(dict.fromkeys(matrix.name for matrix in matrices_of(model)))
        for pattern in self.patterns:
            if not any(matches(name, pattern) for name in names):
                known = ", ".join(name.removeprefix("blocks.") for name in names)
                raise InputError(
                    f"an adapter's targets are matrices of the blocks, and {pattern!r} is none; use {known}"
                )


def matches(name: str, pattern: str) -> bool:
    return fnmatchcase(f".{name}", f"*.{pattern}")
