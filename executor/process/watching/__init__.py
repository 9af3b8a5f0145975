"""In a worker, notice the files, folders, variables and packages that a step uses, and tell the driver of each."""

from executor.process.channel import Channel
from executor.process.messages import WorkerJob
from executor.process.watching.environment import watch_imports, watch_variables
from executor.process.watching.files import FileWatcher
from executor.process.watching.reports import Reports


class Watcher:
    """It sees imports from the moment that it is made, and all else once `begin` is called."""

    def __init__(self, job: WorkerJob, pipe: Channel) -> None:
        self._job, self._reports = job, Reports(job, pipe)
        self._files: FileWatcher | None = None
        watch_imports(job, self._reports)

    def begin(self) -> None:
        """Call this after the user's modules are imported. What they have read by then shows in their globals."""
        self._files = FileWatcher(self._job, self._reports)
        watch_variables(self._job, self._reports)

    def end(self, *, has_succeeded: bool) -> None:
        if self._files:
            self._files.end(has_succeeded=has_succeeded)
