"""Write `metrics.jsonl`, and pass its rows on to the trackers."""

import json
import math
import time
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from infra.storage import store_for
from infra.storage.schemes import is_remote
from steps.config.run import TrainConfig
from steps.config.tracker_protocol import AttemptOutcome
from steps.core.loop.tracker_feeds import close_feeds, open_feeds

Row = dict[str, Any]


def to_json(row: Row) -> Row:
    """Replace NaN and infinity, which JSON lacks, with None."""
    return {
        name: None if isinstance(value, float) and not math.isfinite(value) else value for name, value in row.items()
    }


class MetricsLog:
    """Rewrites the whole file in the background, so a reader never sees half a row and a bucket needs no append."""

    def __init__(self, config: TrainConfig, earlier: bytes, *, writes: bool) -> None:
        self._url, self._text, self._writes = f"{config.output_path}/metrics.jsonl", bytearray(earlier), writes
        self._pool = ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None
        self._due = 0.0
        self._feeds = open_feeds(config.trackers if writes else [], config, earlier)

    @property
    def text(self) -> bytes:
        return bytes(self._text)

    @property
    def last(self) -> Row:
        return json.loads(self._text.rstrip().rpartition(b"\n")[2] or b"{}")

    def add(self, row: Row) -> None:
        self._text += (line := json.dumps(to_json(row)).encode() + b"\n")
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
