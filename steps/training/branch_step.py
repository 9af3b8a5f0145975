"""Start a run from a step of another run."""

import numbers
from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import islice
from typing import Any

from executor import ExecutorStep, InputError, InputName
from executor.identity.comparison import same_path
from infra.errors import require_int
from steps.config.branch import Branch
from steps.training.changes import value_of, with_changes
from steps.training.config import TrainConfig
from steps.training.given_runs import after_searches, config_of
from steps.training.train_step import train_step

_MOST_SKIPPED = 100_000


@after_searches
def branch_step(
    name: str,
    parent: ExecutorStep | InputName,
    changes: Mapping[str, Any] | None = None,
    *,
    at: int | None = None,
    skip: Iterable[int] = (),
    weights_only: bool = False,
    **options: Any,
) -> ExecutorStep:
    """Make a run that continues from `parent`'s state after step `at`, with `changes` to its config by dotted name.

    The branch inherits the whole training state and the position in the data, by default from the step where the
    parent's decay begins. Its `steps` still counts from the parent's start. With `weights_only` it is a new run that
    takes only the weights, by default the parent's last. Where the parent has kept no checkpoint, the branch first
    replays it from the one before.

    It trains nothing in the steps that `skip` lists, and then `at` defaults to the step before the first of them.
    With `parent.nonblocking()`, the parent need not finish first.
    """
    run = parent.step if isinstance(parent, InputName) and not parent.name else parent
    config, skip = config_of(run, "branch_step"), _checked_steps(skip)
    assert isinstance(run, ExecutorStep)
    if skip and weights_only:
        raise InputError("skip names steps of the parent, and with weights_only the steps start again; drop one")
    if at is None:
        at = skip[0] - 1 if skip else _usual_start(run.name, config, weights_only)
    require_int(f"at, a step of {run.name},", at, minimum=int(bool(weights_only)))
    if at > config.steps:
        raise InputError(f"{run.name} ends at step {config.steps:,}, so nothing can start at {at:,}; lower at=")
    if skip and at == config.steps and "steps" not in (changes or {}):
        raise InputError(f"{run.name} ends at step {at:,}, so it has no step {skip[0]:,} to skip; take that out")
    if skip and skip[0] <= at:
        raise InputError(f"a branch at step {at:,} has already trained on step {skip[0]:,}; use at={skip[0] - 1}")

    source, skipped_since = _trainer_of(at, parent, carries_on=not weights_only)
    branch = Branch(run=source, step=at, weights_only=bool(weights_only))
    config = with_changes(replace(config, branch=branch, initial_weights=None, run_id=None), changes or {})
    if not weights_only and (skip or skipped_since):
        require_int("steps", steps := value_of(config, "steps"))
        inherited = [step for step in skipped_since if at < step <= steps]
        config = replace(config, branch=replace(branch, skip=tuple(sorted({*skip, *inherited}))))
    return train_step(name, config, **{"env_vars": run.env_vars, **options})


def _checked_steps(skip: Any) -> list[int]:
    if not isinstance(skip, Iterable) or isinstance(skip, str | bytes):
        raise InputError(f"skip is a list of steps, such as [1200] or range(1200, 1210), not {skip!r:.80}")
    steps = [
        int(each) if isinstance(each, numbers.Integral) and each is not True else each
        for each in islice(skip, _MOST_SKIPPED + 1)
    ]
    if len(steps) > _MOST_SKIPPED:
        raise InputError(f"a branch skips at most {_MOST_SKIPPED:,} steps; to leave out more, change its data")
    for step in steps:
        require_int("a step to skip", step)
    return sorted(set(steps))


def _usual_start(name: str, config: TrainConfig, weights_only: bool) -> int:
    at = config.steps if weights_only else config.optimizer.decay_start(config.steps)
    if at <= config.inherited_steps:
        raise InputError(
            f"the learning rate of {name} decays from its start, so there is no flat stretch to carry on; "
            f"give it an optimizer.decay, or take its end with at={config.steps} or weights_only=True"
        )
    return at


def _trainer_of(step: int, given: Any, *, carries_on: bool) -> tuple[Any, set[int]]:
    """Return the run or the ancestor that trained `step`, and the steps that it and its descendants skip.

    An ancestor is not waited for if any of its descendants is not, or does not wait.
    """
    run, waits = getattr(given, "step", given), getattr(given, "block_on_step", True)
    config = config_of(run, "branch_step")
    skipped = set(config.skip)
    while (branch := config.branch) and step < config.inherited_steps:
        earlier = config_of(branch.parent_step, "branch_step")
        settings = (replace(each, branch=None, initial_weights=None) for each in (config, earlier))
        if carries_on and not same_path(*settings):
            raise InputError(
                f"{run.name} has settings of its own only after step {branch.step:,}, so it cannot be repeated from "
                f"step {step:,}; use at={branch.step}, or branch from {branch.parent_step.name}"
            )
        run, config, waits = branch.parent_step, earlier, waits and branch.waits
        skipped.update(config.skip)
    return run if waits else run.nonblocking(), skipped
