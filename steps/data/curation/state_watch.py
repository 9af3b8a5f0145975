"""Refuse a user's function that remembers earlier records. Each shard has its own copy, which misses all the others'.

A variable may be filled once, as when a model is loaded at its first use, and a library's object may have caches. Such
changes pass only if the function then answers some earlier records as it did before. Any other change is state.
"""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

from executor import InputError
from executor.identity.fingerprints import fingerprint
from executor.identity.functions import module_of
from executor.identity.reach import MOST_GLOBAL_BYTES
from executor.process.attempt import running_job
from steps.data.curation.variables import Variable, Variables, is_from_a_library
from steps.data.sources.documents import Documents
from steps.data.sources.records import Record

T = TypeVar("T")

_MOST_LIBRARY_BYTES = 2**24
_CONTAINERS = (list, dict, set)


class StateWatch:
    """Watches `functions` for the length of one shard. Make each call through `call`, and `check` at the end."""

    def __init__(self, functions: Sequence[object]) -> None:
        self._functions, job = functions, running_job()
        self._exempt = job.unversioned if job else ()
        self._first: dict[Variable, str] = {}  # The fingerprint of each variable when it first held something.
        self._code: list[Any] = []  # The functions and classes inside those values.
        self._empty: list[Any] = []
        self._answers: list[tuple[Callable[[Record], object], Record, str]] = []
        self._look()
        self._filled_at_start = set(self._first)

    def call(
        self, judge: Callable[[Documents, Record, int], T], documents: Documents, record: Record, number: int
    ) -> T:
        if not self._functions:
            return judge(documents, record, number)
        is_sampled = number & (number - 1) == 0  # The numbers 0, 1, 2, 4, 8 and so on.
        original = copy.deepcopy(record) if is_sampled else dict(record) if self._empty else record
        answer = judge(documents, record, number)
        if is_sampled or any(self._empty):
            self._answers.append((partial(_ask, judge, documents, number), original, repr(answer)))
            self._look()
        return answer

    def check(self) -> None:
        values = self._look()
        changed = [each for each, text in self._first.items() if _describe(values.get(each))[0] != text]
        if state := [each for each in changed if not is_from_a_library(values.get(each))]:
            raise _refusal(state[0])
        loaded = [each for each in self._first if each not in self._filled_at_start]
        if (suspects := changed + loaded) and self._answers_differently():
            raise _refusal(suspects[0])

    def _look(self) -> dict[Variable, Any]:
        """Return the present value of each variable, and note those that hold something for the first time."""
        variables = Variables(self._exempt)
        for function in self._functions:
            owner = getattr(function, "__self__", getattr(function, "func", function))
            variables.add(getattr(owner, "__name__", type(owner).__name__), function, function)
        while True:
            variables.follow(self._code)
            values = variables.values
            if not (new := [each for each in values if each not in self._first and not _is_unset(values[each])]):
                break
            for each in new:
                self._first[each], code = _describe(values[each])
                self._code += code
        self._empty = [value for each, value in values.items() if each not in self._first and _is_empty(value)]
        return values

    def _answers_differently(self) -> bool:
        """Ask twice more. If those rounds disagree, the answers depend on chance or the time, and prove nothing."""
        second, third = ([repr(ask(record)) for ask, record, _ in self._answers] for _ in range(2))
        return second == third != [answer for _, _, answer in self._answers]


def _describe(value: Any) -> tuple[str, list[Any]]:
    found = fingerprint(value, most_bytes=_MOST_LIBRARY_BYTES if is_from_a_library(value) else MOST_GLOBAL_BYTES)
    if module_of(type(value)).startswith("datatrove."):  # Its filters count what they see, and load their models.
        return "", found.code
    return f"{found.text} {len(value) if isinstance(value, _CONTAINERS) else ''}", found.code


def _ask(judge: Callable[[Documents, Record, int], T], documents: Documents, number: int, record: Record) -> T:
    return judge(documents, copy.deepcopy(record), number)


def _is_empty(value: Any) -> bool:
    return isinstance(value, _CONTAINERS) and not value


def _is_unset(value: Any) -> bool:
    return value is None or value is False or _is_empty(value)


def _refusal(variable: Variable) -> InputError:
    name = variable.name.partition("[")[0]
    return InputError(
        f"each shard has its own copy of a function, which must therefore keep no state, and this one has changed "
        f"{name}; to drop repeats use dedup_step, or, if that is only a cache, give the step unversioned=[{name!r}]"
    )
