"""How the answers to open questions are written, found in a model's text, and judged."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any, Self

from executor import InputError, recorded_field
from infra.errors import require_int
from steps.config.sampling import Sampling, check_sample_count

_MARK = "####"  # GSM8K puts this before a final answer.
# A dash after a digit or a bracket is a subtraction or a range, and no sign.
_DIGITS = r"(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+|/[1-9]\d*)?|(?<![\w.])\.\d+)"
_NUMBER = re.compile(rf"(?:(?<![\w)])[-−])?\$?{_DIGITS}", re.ASCII)
_MOST_DIGITS = 1000  # Python refuses to convert a few thousand.


@dataclass(frozen=True, kw_only=True)
class Answers(Sampling):
    """The `answers` of a `Task` with open questions. It has the options of `Sampling`, and is greedy by default.

    By default, the right answer is what follows the last "####" of the item's `answer`, or all of it. If that is a
    number, the model's answer is a number that it puts after "####", or else its last number. Otherwise it is the
    model's first line, and neither case nor a final full stop counts.

    Attributes:
        samples: How many answers are drawn for each question. `acc` is the share of them that is right.
        pass_at: Each k for which `pass@k` is given. By default that is `samples`, if it is above 1.
        extract: A function from the model's text to its answer, or None if it has none.
        match: A function of the model's answer and the right one, which says whether they agree.
    """

    tokens: int = 256
    temperature: float = 0.0
    samples: int = 1
    pass_at: Sequence[int] = ()
    extract: Callable[[str], str | None] | None = recorded_field(default=None)
    match: Callable[[str, str], bool] | None = recorded_field(default=None)

    @property
    def ks(self) -> Sequence[int]:
        return self.pass_at or ([self.samples] if self.samples > 1 else [])

    @property
    def metrics(self) -> list[str]:
        return ["acc", *(f"pass@{k}" for k in self.ks)]

    def checked(self) -> Self:
        sampling = super().checked()
        check_sample_count(self.samples, sampling)
        pass_at: Any = self.pass_at if isinstance(self.pass_at, list | tuple) else [self.pass_at]
        for k in pass_at:
            require_int("each of pass_at", k)
            if k > self.samples:
                raise InputError(f"pass@{k} needs at least {k} samples, not {self.samples}; raise samples")
        for name in ("extract", "match"):
            if (function := getattr(self, name)) is not None and not callable(function):
                raise InputError(f"{name} must be a function, not {function!r:.80}")
        return replace(sampling, pass_at=tuple(sorted(set(pass_at))))

    def judge(self, text: str, solution: str) -> tuple[str | None, bool]:
        """Return the answer in a model's text, and whether it is that of the item's `solution`."""
        right = solution.rpartition(_MARK)[2].strip()
        found = self.extract(text) if self.extract else _answer_in(text, is_number=_value_of(right) is not None)
        if found is None:
            return None, False
        return str(found), bool((self.match or _agree)(str(found), right))


def _answer_in(text: str, *, is_number: bool) -> str | None:
    if not is_number:
        return next(iter(text.rpartition(_MARK)[2].strip().splitlines()), None)
    # Markdown's headings begin with the mark too, so it counts only before a number that ends its line.
    marked = re.findall(rf"{_MARK} *({_NUMBER.pattern})[ .*]*$", text, re.ASCII | re.MULTILINE)
    return next(iter(marked or _NUMBER.findall(text)[-1:]), None)


def _agree(found: str, right: str) -> bool:
    if (value := _value_of(right)) is not None:
        return _value_of(found) == value
    return found.casefold().strip().removesuffix(".").split() == right.casefold().removesuffix(".").split()


def _value_of(text: str) -> Fraction | None:
    number = _NUMBER.fullmatch(text.strip().removesuffix("."))
    return (
        Fraction(re.sub("[$,]", "", number[0]).replace("−", "-")) if number and len(number[0]) <= _MOST_DIGITS else None
    )
