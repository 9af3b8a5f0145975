"""Pass a run's metrics to its trackers on background threads, so that no tracker can stop or delay the run."""

import io
import json
import os
import queue
import threading
import time
from collections.abc import Sequence
from dataclasses import replace

from infra.errors import require_format
from infra.storage import store_for
from steps.config.resolved_run import Tracking
from steps.config.tracker_protocol import AttemptOutcome, TrackedRun, Tracker

FORMAT = 1
_PATIENCE_SECONDS = 120


class Feed:
    """A queue and a thread that deliver the lines of `metrics.jsonl` to one tracker."""

    def __init__(self, tracker: Tracker, run: TrackedRun, earlier: bytes) -> None:
        self._name, self._lines = type(tracker).__name__, queue.SimpleQueue[bytes | None]()
        self._outcome: AttemptOutcome | None = None
        run = replace(run, outcome=lambda: self._outcome)
        self._thread = threading.Thread(target=self._serve, args=(tracker, run, earlier), daemon=True)
        self._thread.start()

    def put(self, line: bytes | None) -> None:
        if self._thread.is_alive():
            self._lines.put(line)

    def end(self, outcome: AttemptOutcome) -> None:
        self._outcome = outcome
        self.put(None)

    def wait(self, deadline: float) -> None:
        self._thread.join(max(deadline - time.monotonic(), 0))
        if self._thread.is_alive():
            print(f"warning: {self._name} has not finished, and is left behind; metrics.jsonl is whole")

    def _serve(self, tracker: Tracker, run: TrackedRun, earlier: bytes) -> None:
        try:
            tracker.track(
                run, (json.loads(line) for part in (io.BytesIO(earlier), iter(self._lines.get, None)) for line in part)
            )
        except BaseException as error:
            print(f"warning: {self._name} failed, and training goes on without it: {error}")


def open_feeds(folder: str, tracking: Tracking, earlier: bytes) -> list[Feed]:
    if not tracking.trackers:
        return []
    store, url = store_for(folder), f"{folder}/tracking.json"
    if (data := store.read(url)) is None:
        store.write(url, data := json.dumps({"format": FORMAT, "id": os.urandom(8).hex()}).encode())
    about = json.loads(data)
    require_format(url, about["format"], FORMAT)
    run = TrackedRun(about["id"], tracking.name, folder, tracking.config)
    return [Feed(tracker, run, earlier) for tracker in tracking.trackers]


def close_feeds(feeds: Sequence[Feed], outcome: AttemptOutcome) -> None:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    for feed in feeds:
        feed.end(outcome)
    for feed in feeds:
        feed.wait(deadline)
