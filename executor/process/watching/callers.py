"""Find out on whose behalf a file or a variable is read, from the stack."""

import sys
import types
from collections.abc import Iterator

from executor.identity.modules import OWN_PACKAGES
from executor.process.messages import WorkerJob

# These modules read a variable, or list a folder, on behalf of their caller.
_GO_BETWEENS = ("os", "posixpath", "collections", "_collections_abc", "omegaconf", "pathlib", "shutil")


def is_called_by_user(job: WorkerJob, *through: str) -> bool:
    """Whether the user's own code has made the present call, if only through the packages named here."""
    callers = (each for each in map(_package_of, _frames()) if each not in _GO_BETWEENS and each not in through)
    return _is_users(job, next(callers, ""))


def is_below_users_code(job: WorkerJob) -> bool:
    return any(_is_users(job, _package_of(frame)) for frame in _frames())


def nearest_caller() -> tuple[str, str]:
    """Return the package and the name of the function that has made the present call."""
    frame = next(_frames(), None)
    return (_package_of(frame), frame.f_code.co_name) if frame else ("", "")


def _is_users(job: WorkerJob, package: str) -> bool:
    return package == "__main__" or (package in job.sources and package not in OWN_PACKAGES)


def _frames() -> Iterator[types.FrameType]:
    """Yield the frames of the step's own work, innermost first."""
    frame: types.FrameType | None = sys._getframe()
    while frame and (module := str(frame.f_globals.get("__name__"))) != "executor.process.worker":
        if not module.startswith(__package__):
            yield frame
        frame = frame.f_back


def _package_of(frame: types.FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]
