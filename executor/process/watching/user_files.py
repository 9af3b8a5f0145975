"""Tell a user's files from all others that a step touches, and name them for its record."""

import functools
import os
import re
import sys
from collections.abc import Iterable

from executor.identity import observed
from executor.identity.modules import OWN_PACKAGES, OWN_ROOT, is_installed
from executor.identity.observed import FILE
from executor.process.messages import WorkerJob
from executor.process.watching.callers import is_called_by_user
from executor.records.layout import META
from infra.storage.schemes import is_remote

_LONGEST_KEY = 1000  # Forks share the pipe, and only a short message is written in one piece.
_SYSTEM_FOLDERS = ["/bin", "/etc", "/lib", "/lib64", "/proc", "/run/user", "/sbin", "/sys", "/var/run"]
_SYSTEM_FOLDERS += [f"/usr/{name}" for name in ("bin", "lib", "lib64", "sbin", "share", "local/cuda", "local/lib")]
_NAMES_A_LIBRARYS_FOLDER = re.compile(
    r"^(?:AWS|CLOUDSDK|CUDA|GOOGLE|HF|HUGGINGFACE|JAX|NUMBA|SSL|TIKTOKEN|TORCH|TRANSFORMERS|TRITON|WANDB|XDG)_"
    r"|_CA_BUNDLE$|^NETRC$|^MPLCONFIGDIR$"
)


class UserFiles:
    """The files of one step.

    Attributes:
        written: The paths that the step has written to, which are no inputs.
        scratch: The temporary folders that it has made, each with a slash at its end.
    """

    def __init__(self, job: WorkerJob) -> None:
        self.written: set[str] = set()
        self.scratch: tuple[str, ...] = ()
        self._job, self._folder = job, os.getcwd()

    def is_on_import_path(self, folder: str) -> bool:
        return os.path.abspath(folder) in (self._folder, *map(os.path.abspath, sys.path))

    def key(self, kind: str, name: str) -> str | None:
        """Return the key of a path, or None if it is not among the user's files."""
        job, path = self._job, name if is_remote(name) else os.path.abspath(name)
        if path in self.written or f"{path}/".startswith((f"{job.path}/", *self.scratch)) or is_installed(path):
            return None
        if not self._ignored.isdisjoint(f"{path[: end.start()]}/" for end in re.finditer("/|$", path)):
            return None
        if f"{path}/".startswith(self._of_libraries) and not is_called_by_user(job):
            return None
        if f"/{META}/" in path or "/__pycache__/" in path or len(path) > _LONGEST_KEY:
            return None
        if f"{path}/".startswith(f"{job.prefix}/"):
            return f"{kind} {observed.PREFIX}{path.removeprefix(job.prefix)}" if kind == FILE else None
        if not is_remote(name) and not os.path.isabs(name) and os.getcwd() == self._folder:
            return f"{kind} {os.path.normpath(name)}"
        if path.startswith(job.watch.project_roots):
            return f"{kind} {observed.PROJECT}/{os.path.relpath(path, job.watch.project)}"
        return f"{kind} {path}"

    @functools.cached_property
    def _ignored(self) -> set[str]:
        job = self._job
        code = [*(source.file for source in job.sources.values()), *job.setup.texts, job.watch.script]
        ours = [f"{OWN_ROOT}/{package}" for package in OWN_PACKAGES]
        places = [
            *job.watch.declared,
            *code,
            *ours,
            *self._outside_project([sys.prefix, sys.base_prefix, *_SYSTEM_FOLDERS]),
        ]
        return {f"{place.rstrip('/')}/" for place in places if place.startswith("/") or is_remote(place)}

    @functools.cached_property
    def _of_libraries(self) -> tuple[str, ...]:
        """Libraries keep caches and credentials in these. A file there counts only if the user's own code opens it."""
        named = [value for name, value in os.environ.copy().items() if _NAMES_A_LIBRARYS_FOLDER.search(name)]
        hidden = os.path.expanduser("~/.")
        folders = self._outside_project(each for each in named if each.startswith("/"))
        return (*folders, *([] if self._job.watch.project.startswith(hidden) else [hidden]))

    def _outside_project(self, folders: Iterable[str]) -> list[str]:
        closed = (f"{folder.rstrip('/')}/" for folder in folders)
        return [folder for folder in closed if not f"{self._job.watch.project}/".startswith(folder)]
