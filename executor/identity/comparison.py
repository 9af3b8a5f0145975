"""Tell whether two declared values mean the same, before any step in them has a path."""

from collections.abc import Iterable
from typing import Any

from executor.identity.values import Values, digest_of
from executor.search import SearchStep
from executor.step import ExecutorStep, VersionedValue
from infra.fields import IDENTITY


def same_identity(one: Any, other: Any) -> bool:
    """Whether the two values would enter a path alike. Steps that are declared twice with equal settings do."""
    return one is other or _identity(VersionedValue(one)) == _identity(VersionedValue(other))


def same_path(one: Any, other: Any) -> bool:
    """Like `same_identity`, for two configs. Their recorded and runtime fields are left out."""
    return _identity(one) == _identity(other)


def identity_digest(steps: Iterable[ExecutorStep]) -> str:
    """Hash all that would enter the paths of these steps, which need not be part of any graph."""
    digests: dict[ExecutorStep, str] = {}
    pending = list(steps := list(steps))
    opened: dict[ExecutorStep, Values] = {}
    while pending:  # Chains can be long, so this uses a stack instead of recursion.
        if (step := pending[-1]) not in opened:
            opened[step] = Values()
            opened[step].add(step.config)
            pending += [each.input.step for each in opened[step].references if each.input.step]
        elif pending.pop() not in digests:
            inputs = {
                field: f"{reference.step and digests.get(reference.step)}/{reference.name}"
                for field, kind, reference in opened[step].references
                if kind == IDENTITY
            }
            own = digest_of(step.name, step.version, opened[step].by_kind[IDENTITY] | inputs)
            digests[step] = str(step.override_output_path or own)
    return digest_of("", None, dict.fromkeys((digests[step] for step in steps), ""))[:16]


def _identity(config: Any) -> Any:
    (values := Values()).add(config)
    inputs = {
        field: (reference.name, _step_identity(reference.step))
        for field, kind, reference in values.references
        if kind == IDENTITY
    }
    return values.by_kind[IDENTITY], inputs


def _step_identity(step: ExecutorStep | None) -> Any:
    if step is None or isinstance(step, SearchStep):  # A search that has not decided equals only itself.
        return step
    return step.override_output_path or (step.name, step.version, _identity(step.config))
