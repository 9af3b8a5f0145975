"""Many runs of one config: seeds and grids."""

import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from executor import ExecutorStep, InputError
from infra.errors import require_int
from steps.training.changes import with_changes
from steps.training.config import TrainConfig
from steps.training.given_runs import plain_config
from steps.training.train_step import train_step

Axes = Mapping[str, Iterable[Any] | Mapping[str, Any]]


def seeded_steps(name: str, config: TrainConfig, seeds: int, **options: Any) -> list[ExecutorStep]:
    """Make `seeds` runs of `config`, with consecutive seeds.

    The first is `train_step(name, config)`, so adding seeds later does not change that run.
    """
    require_int("seeds", seeds)
    first = train_step(name, config, **options)
    plain = plain_config(config, "a run")
    seed, run_id = plain.seed, plain.run_id
    require_int("seed", seed, minimum=0)
    return [first] + [
        train_step(
            f"{name}-seed{each}", replace(config, seed=each, run_id=run_id and f"{run_id}-seed{each}"), **options
        )
        for each in range(seed + 1, seed + seeds)
    ]


def grid(
    name: str, config: TrainConfig, axes: Axes, *, seeds: int = 1, **options: Any
) -> dict[str, list[ExecutorStep]]:
    """Make a run for each combination and seed, keyed by a label such as "learning_rate=0.01,num_layers=4".

    `axes` maps each dotted field name to its values. Values that are too complex for a name go in a dict, by label.
    """
    plain = plain_config(config, "a grid")
    if not isinstance(axes, Mapping) or not axes or not all(isinstance(path, str) for path in axes):
        raise InputError(f"a grid takes values by field, such as {{'model.num_layers': [2, 4]}}, not {axes!r:.80}")
    axes = dict(sorted(axes.items()))  # The order of the axes must not affect the steps' names.
    if "batch_size" in axes and plain.eval.eval_batch_size is None:
        # Fix the evaluation's batch size, so that all runs are scored on the same text.
        config = with_changes(config, {"eval.eval_batch_size": plain.batch_size})
    leaves, runs = [path.rpartition(".")[2] for path in axes], {}
    titles = [leaf if leaves.count(leaf) == 1 else path for leaf, path in zip(leaves, axes, strict=True)]
    for point in itertools.product(*(_values_by_label(path, values).items() for path, values in axes.items())):
        label = ",".join(f"{title}={text}" for title, (text, _) in zip(titles, point, strict=True))
        changes = {path: value for path, (_, value) in zip(axes, point, strict=True)}
        run_id = plain.run_id and f"{plain.run_id}-{label}"
        runs[label] = seeded_steps(
            f"{name}/{label}", with_changes(config, changes | {"run_id": run_id}), seeds, **options
        )
    return runs


def _format_label(label: Any) -> str:
    return str(label).removesuffix(".0") if isinstance(label, float) else str(label)


def _values_by_label(path: str, values: Any) -> dict[str, Any]:
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise InputError(f"the values of {path} must be a list, such as [{values!r}]")
    pairs: Sequence[tuple[Any, Any]] = [*values.items()] if isinstance(values, Mapping) else [(v, v) for v in values]
    for label, _ in pairs:
        if type(label) not in (int, float, str, bool, type(None)) or not re.fullmatch(r"[\w.,=+-]+", str(label)):
            raise InputError(
                f"{label!r:.60}, a value of {path}, has no spelling for a name; use plain numbers, or a dict by label"
            )
    if not pairs or len(found := {_format_label(label): value for label, value in pairs}) < len(pairs):
        raise InputError(f"{path} needs one or more values, all different, not {[label for label, _ in pairs]}")
    return found
