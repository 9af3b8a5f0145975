"""Read and write what a task step leaves: `tasks.json` with each task's means, and `items.jsonl` with each item."""

import json
import math
import re
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from infra import InputError
from infra.errors import require_format
from infra.storage import store_for

FORMAT = 1
SCORES_FILE, ITEMS_FILE = "tasks.json", "items.jsonl"
_LOWER_IS_BETTER = re.compile(
    r"(bits_per_byte|bpb|loss|perplexity|brier_score|cross_entropy|^objective|^divergence|(^|_)(ppl|ter|wer|cer|error_rate))$"
)
_HIGHER_IS_BETTER = re.compile(
    r"(^|_)(acc|acc_norm|accuracy|exact_match|f1|mcc|bleu|chrf|per_second|pass@\d+)$|^margin$"
)


@dataclass(frozen=True)
class TaskScores:
    metrics: dict[str, float]
    errors: dict[str, float | None]  # The standard error of each metric, where it is known.
    items: list[dict[str, Any]]  # Each holds its own value of the metrics that are means over items.
    digest: str  # It identifies the items' texts. Scores pair up only where it is equal.
    directions: dict[str, bool] = field(default_factory=dict)  # Whether higher is better, where the task says so.

    @classmethod
    def of_items(cls, items: list[dict[str, Any]], metrics: Sequence[str], digest: str) -> "TaskScores":
        columns = {name: [item[name] for item in items] for name in metrics}
        means = {name: statistics.fmean(values) for name, values in columns.items()}
        return cls(means, {name: standard_error(values) for name, values in columns.items()}, items, digest)

    def as_json(self) -> dict[str, Any]:
        errors = {f"{name}_stderr": error for name, error in self.errors.items()}
        return {"count": len(self.items), **self.metrics, **errors}

    def direction_of(self, metric: str) -> bool | None:
        """Return whether a higher value is better, or None if neither the task nor the metric's name says so."""
        return self.directions.get(metric.partition(",")[0], higher_is_better(metric))

    def by_item(self, metric: str) -> list[float] | None:
        """Return the values whose mean the metric is, or None if it is another kind of figure, such as a perplexity."""
        values: list[Any] = [item.get(metric) for item in self.items]
        if not values or not all(isinstance(value, int | float) for value in values):
            return None
        return values if math.isclose(statistics.fmean(values), self.metrics[metric], abs_tol=1e-9) else None


def standard_error(values: Sequence[float]) -> float | None:
    return statistics.stdev(values) / math.sqrt(len(values)) if len(values) > 1 else None


def higher_is_better(metric: str) -> bool | None:
    """Tell a metric's direction by its name, which may follow a task's and precede a filter's. None means unknown."""
    name = metric.rpartition("/")[2].partition(",")[0]
    return False if _LOWER_IS_BETTER.search(name) else True if _HIGHER_IS_BETTER.search(name) else None


def write_task_scores(folder: str, scores: dict[str, TaskScores]) -> None:
    lines = (json.dumps({"task": name} | item) + "\n" for name, task in scores.items() for item in task.items)
    store_for(folder).write(f"{folder}/{ITEMS_FILE}", "".join(lines).encode())
    tasks = {name: task.as_json() | {"digest": task.digest} | _stored_directions(task) for name, task in scores.items()}
    store_for(folder).write(
        f"{folder}/{SCORES_FILE}", json.dumps({"format": FORMAT, "tasks": tasks}, indent=1).encode()
    )


def _stored_directions(task: TaskScores) -> dict[str, Any]:
    return {"higher_is_better": task.directions} if task.directions else {}


def read_task_scores(folder: str, *, with_items: bool = False) -> dict[str, TaskScores]:
    """Read a task step's scores. There are none if its model diverged."""
    store, scores = store_for(folder), {}
    try:
        stored = json.loads(store.read(f"{folder}/{SCORES_FILE}") or b"")
        require_format(folder, stored["format"], FORMAT)
        for name, task in stored["tasks"].items():
            errors = {key.removesuffix("_stderr"): error for key, error in task.items() if key.endswith("_stderr")}
            scores[name] = TaskScores(
                {metric: task[metric] for metric in errors},
                errors,
                [],
                task["digest"],
                task.get("higher_is_better", {}),
            )
        if with_items:
            for item in map(json.loads, (store.read(f"{folder}/{ITEMS_FILE}") or b"").splitlines()):
                scores[item.pop("task")].items.append(item)
    except (json.JSONDecodeError, UnicodeError, KeyError, TypeError):
        raise InputError(f"the task scores in {folder} are missing or damaged; redo that step with --force") from None
    return scores
