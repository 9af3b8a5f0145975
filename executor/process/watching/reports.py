"""Tell the driver of each thing that a worker uses, once."""

import contextlib
import os

from executor.identity.observed import FILE, FOLDER, GLOB, WORKING_FOLDER
from executor.process.channel import Channel
from executor.process.messages import Used, WorkerJob


class Reports:
    def __init__(self, job: WorkerJob, pipe: Channel) -> None:
        self._job, self._pipe = job, pipe
        self._told: set[str] = set()

    def __contains__(self, key: str) -> bool:
        return key in self._told

    def tell(self, key: str, text: str) -> None:
        if key not in self._told:
            kind, _, name = key.partition(" ")
            if kind in (FILE, FOLDER, GLOB) and not name.startswith(("/", "{")):
                self.tell(WORKING_FOLDER, os.path.relpath(self._job.folder, self._job.watch.project))
            self.correct(key, text)

    def correct(self, key: str, text: str | None) -> None:
        """Replace what was told of a key. None takes it back for good."""
        self._told.add(key)
        with contextlib.suppress(OSError):
            self._pipe.send(Used(key, text))
