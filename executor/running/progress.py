"""Follow an attempt's progress, estimate the time that is left, and publish both for `stepstone ls`."""

import time

from executor.records.activity import Activity, seconds_between_checks, write_activity


class ProgressTracker:
    def __init__(self, path: str, attempt_number: int) -> None:
        self._path, self._activity = path, Activity(attempt_number, time.time())
        self._first: tuple[float, int] | None = None  # The time and the count of the first report, after any compiling.
        self._published = time.monotonic()

    def count(self, done: int, total: int | None, note: str) -> Activity:
        activity, now = self._activity, time.monotonic()
        if self._first is None or total != activity.total or done < (activity.done or 0):
            self._first = now, done
        since, first_count = self._first
        activity.done, activity.total, activity.note = done, total, note
        is_moving = total and first_count < done
        activity.seconds_left = (
            max((total or 0) - done, 0) * (now - since) / (done - first_count) if is_moving else None
        )
        return activity

    def doing(self, what: str) -> None:
        self._activity.note = what

    def publish_if_due(self) -> None:
        if time.monotonic() - self._published > seconds_between_checks(self._path):
            write_activity(self._path, self._activity)
            self._published = time.monotonic()
