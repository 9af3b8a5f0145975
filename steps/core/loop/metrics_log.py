"""Write `metrics.jsonl`, and pass its rows on to the trackers."""

import json
import time
from concurrent.futures import Future, ThreadPoolExecutor

from infra.storage import store_for
from infra.storage.schemes import is_remote
from steps.config.resolved_run import Tracking
from steps.config.tracker_protocol import AttemptOutcome
from steps.core.loop.tracker_feeds import close_feeds, open_feeds
from steps.formats.metrics_file import Row, metrics_url, to_line


class MetricsLog:
    """Rewrites the whole file in the background, so a reader never sees half a row and a bucket needs no append."""

    def __init__(self, folder: str, tracking: Tracking, earlier: bytes, *, writes: bool) -> None:
        self._url = metrics_url(folder)
        self._text = bytearray(earlier)
        self._writes = writes
        self._pool = ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None
        self._due = 0.0
        self._feeds = open_feeds(folder, tracking, earlier) if writes else []

    @property
    def text(self) -> bytes:
        return bytes(self._text)

    @property
    def last(self) -> Row:
        return json.loads(self._text.rstrip().rpartition(b"\n")[2] or b"{}")

    def add(self, row: Row) -> None:
        self._text += (line := to_line(row))
        for feed in self._feeds:
            feed.put(line)
        if self._writes and time.monotonic() > self._due and (self._writing is None or self._writing.done()):
            self._due = time.monotonic() + (20 if is_remote(self._url) else 1) + len(self._text) / 1e6
            self._writing = self._pool.submit(store_for(self._url).write, self._url, self.text)

    def close(self) -> None:
        self._pool.shutdown()
        if self._writes:
            store_for(self._url).write(self._url, self.text)

    def end_tracking(self, outcome: AttemptOutcome) -> None:
        close_feeds(self._feeds, outcome)
