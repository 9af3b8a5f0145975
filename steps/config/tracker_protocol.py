"""The interface of a metrics tracker, and the facts that a tracker is given about a run."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, Protocol

AttemptOutcome = Literal["success", "diverged", "preempted", "failed"]


@dataclass(frozen=True)
class TrackedRun:
    """What a tracker is told about the run that it logs."""

    id: str  # The id is the same for every attempt, and changes when the step starts from scratch.
    name: str
    output_path: str
    config: Any  # The run's `TrainConfig`.
    # Once the rows have ended, this returns "success", "diverged", "preempted" or "failed". Until then it may be None.
    outcome: Callable[[], AttemptOutcome | None] = lambda: None


class Tracker(Protocol):
    def track(self, run: TrackedRun, rows: Iterator[dict[str, Any]]) -> None:
        """Log a run's metrics. This is called once per attempt, on one host, in a thread of its own.

        `rows` yields the rows of `metrics.jsonl`: first those from before this attempt, then each new row. It ends
        with the attempt, however that ends, and `run.outcome()` then says how.
        """
