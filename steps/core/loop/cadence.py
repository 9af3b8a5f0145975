"""The steps at which a run evaluates, saves a checkpoint, measures its layers, or is profiled."""

import time
from collections.abc import Callable, Iterator

from steps.config.resolved_run import Timetable
from steps.core.mesh.hosts import as_first_host_has

_KEEP_REQUEST_SECONDS = 60  # How often to check for branches that were declared while this run trains.


class Cadence:
    """Decides at which steps a run evaluates, saves and traces.

    `steps_to_keep` returns the steps that other runs start from. Every host gets the first host's answer.
    """

    def __init__(self, timetable: Timetable, steps_to_keep: Callable[[], set[int]]) -> None:
        self._timetable = timetable
        self._checkpoints = timetable.checkpoints
        self._steps_to_keep = steps_to_keep
        self.read_keep_requests()
        self.saved_at = time.monotonic()

    def dispatches(self, first: int) -> Iterator[range]:
        """Group the steps from `first` on into dispatches. A group ends early at a step whose state the host needs.

        A step that is skipped is a group of its own.
        """
        first_traced, last_traced = self._timetable.profile_steps or (0, 0)
        for step in range(first, self._timetable.last_step + 1):
            is_full = step - first + 1 == self._timetable.steps_per_dispatch
            is_border = step in (first_traced - 1, last_traced) or self.skips(step) or self.skips(step + 1)
            if is_full or is_border or self.evaluates(step) or self.saves(step):
                yield range(first, step + 1)
                first = step + 1

    def skips(self, step: int) -> bool:
        return step in self._timetable.skip

    def measures(self, step: int) -> bool:
        interval = self._timetable.steps_per_measurement
        return interval is not None and (is_multiple(step, interval) or step == self._timetable.log_every)

    def evaluates(self, step: int) -> bool:
        return step == self._timetable.steps or is_multiple(step, self._timetable.steps_per_eval)

    def saves(self, step: int) -> bool:
        is_regular = is_multiple(step, self._checkpoints.every_steps)
        return is_regular or step == self._timetable.last_step or step in self.requested or self.keeps_for_good(step)

    def keeps_for_good(self, step: int) -> bool:
        return step == self._timetable.decay_start or is_multiple(step, self._checkpoints.keep_every)

    def traces(self, step: int) -> bool:
        first, last = self._timetable.profile_steps or (0, -1)
        return first <= step <= last

    def save_is_overdue(self) -> bool:
        interval = self._checkpoints.every_seconds
        return interval is not None and time.monotonic() - self.saved_at > interval

    def keep_requests_are_old(self) -> bool:
        return time.monotonic() - self._requests_read_at > _KEEP_REQUEST_SECONDS

    def read_keep_requests(self) -> None:
        self.requested, self._requests_read_at = as_first_host_has(self._steps_to_keep()), time.monotonic()


def is_multiple(step: int, interval: int | None) -> bool:
    return interval is not None and step % interval == 0
