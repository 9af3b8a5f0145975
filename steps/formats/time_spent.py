"""Split a run's wall time by what it was spent on, and keep the totals of all its attempts in `time.json`."""

import contextlib
import json
import threading
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping

from infra.storage import store_for
from infra.units import format_seconds

FORMAT = 1
START_UP = "start-up"
# These two are what attempts did after their last checkpoint.
LOST = "lost to preemption"
LOST_TO_ERRORS = "lost to errors"
UNMEASURED = "not measured"  # The attempts of an earlier release.
_ALWAYS_SHOWN = (START_UP, "compiling", "steps", "waiting for data", "evaluation", "checkpoints", LOST)


class Stopwatch:
    """Charges each moment to the innermost activity under way. Any thread may read it."""

    def __init__(self, earlier: Mapping[str, float] | None = None) -> None:
        self._seconds = defaultdict(float, dict.fromkeys(_ALWAYS_SHOWN, 0.0) | dict(earlier or {}))
        self._activity = START_UP
        self._since = time.monotonic()
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def on(self, activity: str) -> Iterator[None]:
        former = self._switch(activity)
        try:
            yield
        finally:
            self._switch(former)

    @property
    def seconds(self) -> dict[str, float]:
        with self._lock:
            return self._seconds | {self._activity: self._seconds[self._activity] + time.monotonic() - self._since}

    def _switch(self, activity: str) -> str:
        with self._lock:
            former, now = self._activity, time.monotonic()
            self._seconds[former] += now - self._since
            self._activity, self._since = activity, now
        return former


def write_seconds(run: str, seconds: Mapping[str, float]) -> None:
    store_for(run).write(f"{run}/time.json", json.dumps({"format": FORMAT, "seconds": seconds}, indent=1).encode())


def read_seconds(run: str) -> dict[str, float] | None:
    """The figures are only shown, so a file that cannot be read counts as absent."""
    with contextlib.suppress(ValueError, KeyError, TypeError):
        stored = json.loads(store_for(run).read(f"{run}/time.json") or b"")
        return dict(stored["seconds"]) if stored["format"] <= FORMAT else None
    return None


def describe_seconds(seconds: Mapping[str, float]) -> str:
    total = sum(seconds.values())
    shares = ", ".join(f"{activity} {spent / total:.1%}" for activity, spent in seconds.items())
    return f"{format_seconds(total)} in all: {shares}"
