"""Notice the files and folders that a step reads.

Python's audit hook sees whatever Python opens. Compiled libraries and other programs open files unseen, so a file also
counts if the step's code, its config or a command that it runs names that file. What the step writes is no input.
"""

import contextlib
import functools
import glob
import os
import re
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from executor.identity import observed
from executor.identity.observed import FILE, FOLDER, GLOB, Stamp
from executor.process.messages import WorkerJob
from executor.process.watching.callers import is_below_users_code, is_called_by_user, nearest_caller
from executor.process.watching.reports import Reports
from executor.process.watching.user_files import UserFiles
from infra.storage.schemes import is_remote

_WRITING = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
_CLOCK_TICK_SECONDS = 0.02
_CHECK_FOR_THEMSELVES = ("os", "shutil")  # As `makedirs` does.
_BETWEEN_WORDS = re.compile(r"""[\s;|&<>='"]+""")


class FileWatcher:
    """It watches from the moment that it is made."""

    def __init__(self, job: WorkerJob, reports: Reports) -> None:
        self._job, self._reports, self._files = job, reports, UserFiles(job)
        self._began = time.time() - _CLOCK_TICK_SECONDS
        self._opened_names: set[str] = set()  # The last part of each path that Python has opened.
        self._named: dict[str, tuple[str, Stamp, str]] = {}  # By path: the key, the stamp, and the text that names it.
        self._updated: dict[str, tuple[str, Stamp]] = {}  # The files that were opened for both reading and writing.
        self._looked_for: dict[str, str] = {}
        self._fresh: dict[str, str] = {}  # By path, the key of each file that was changed since the step began.
        self._has_run_programs = False
        self._busy = threading.local()
        for name in self._job.watch.named:
            self._note_named(name)
        self._install_hooks()

    def _install_hooks(self) -> None:
        handlers: dict[str, Callable[..., None]] = {
            "open": self._on_open,
            "stepstone.open": self._on_open_in_bucket,
            "sqlite3.connect": self._note_named,
            "os.rename": lambda source, target, *_: self._note_written(source, target),
            "os.remove": lambda path, *_: self._note_written(path),
            "os.listdir": self._on_listing,
            "os.scandir": self._on_listing,
            "glob.glob/2": self._on_glob,
            "pathlib.Path.glob": lambda top, pattern: self._on_glob(pattern, True, top),
            "pathlib.Path.rglob": lambda top, pattern: self._on_glob(f"**/{pattern}", True, top),
            "tempfile.mkdtemp": self._on_scratch_folder,
            "os.system": lambda command: self._on_program(None, [command]),
            "subprocess.Popen": self._on_program,
        }

        def audit(event: str, arguments: tuple[Any, ...]) -> None:
            if event in handlers and not getattr(self._busy, "is_set", False):
                self._busy.is_set = True
                try:
                    with contextlib.suppress(OSError, TypeError, ValueError):  # The step's own call will say so.
                        handlers[event](*arguments)
                finally:
                    self._busy.is_set = False

        sys.addaudithook(audit)
        for owner, name in ((os.path, "exists"), (os.path, "isfile"), (Path, "exists"), (Path, "is_file")):
            setattr(owner, name, self._noting_absence(getattr(owner, name)))

    def end(self, *, has_succeeded: bool) -> None:
        """Take back the files that were only guessed at, if the step turns out to have meant or written others."""
        for path, (key, stamp, name) in self._named.items():
            if os.path.basename(name) in self._opened_names or os.path.exists(f"{self._job.path}/{name}"):
                self._reports.correct(key, None)
            elif _stamp_or_none(path) != stamp:
                self._reports.correct(key, observed.UNSURE)
        for path, (key, stamp) in self._updated.items():
            if _stamp_or_none(path) != stamp:
                self._reports.correct(key, None)
        for path, key in self._looked_for.items():
            if has_succeeded and not os.path.exists(path):
                self._reports.tell(key, observed.LOOKED_FOR)
        for path, key in self._fresh.items():
            if self._has_run_programs or not os.path.exists(path):
                self._reports.correct(key, None)

    def _noting_absence(self, exists: Callable[..., bool]) -> Callable[..., bool]:
        """Python has no audit event for the question whether a file exists."""

        @functools.wraps(exists)
        def noted(path: Any, *others: Any, **options: Any) -> bool:
            if (is_there := exists(path, *others, **options)) or getattr(self._busy, "is_set", False):
                return is_there
            if nearest_caller()[0] not in _CHECK_FOR_THEMSELVES and is_called_by_user(self._job):
                with contextlib.suppress(TypeError, ValueError):
                    if (key := self._key(FILE, path)) and not is_remote(os.fsdecode(path)):
                        self._looked_for[os.path.abspath(os.fsdecode(path))] = key
            return is_there

        return noted

    def _on_open(self, name: Any, mode: str | None, flags: int) -> None:
        if isinstance(name, int):
            return
        if self._named:
            self._opened_names.add(os.path.basename(os.fsdecode(name)))
        if flags & _WRITING:
            self._note_written(name)
        elif (key := self._key(FILE, name)) and self._is_for_user():
            self._named.pop(path := os.path.abspath(os.fsdecode(name)), None)
            if (stamp := _stamp_or_none(path)) and flags & os.O_RDWR:
                self._updated[path] = key, stamp
            # `os.open` may be relative to another folder, so a file that it does not find means nothing.
            if key not in self._reports and (stamp or (mode and not os.path.exists(path))):
                self._reports.tell(key, observed.text_of(FILE, path))
                if stamp and stamp[2] > self._began * 1e9:
                    self._fresh[path] = key

    def _on_open_in_bucket(self, url: str, mode: str) -> None:
        self._opened_names.add(os.path.basename(url))
        if not mode.startswith("r"):
            self._note_written(url)
        elif (key := self._key(FILE, url)) and key not in self._reports and is_called_by_user(self._job, "infra"):
            self._reports.tell(key, observed.text_of(FILE, url))

    def _on_listing(self, name: Any) -> None:
        """Python lists the folders on its path all the time, and a glob is tracked by its matches alone."""
        if isinstance(name, int) or self._files.is_on_import_path(name := os.fsdecode(name or ".")):
            return
        if not (key := self._key(FOLDER, name)) or key in self._reports or not os.path.isdir(name):
            return
        if nearest_caller()[1] != "_scandir" and is_called_by_user(self._job):  # That function serves `Path.glob`.
            self._reports.tell(key, observed.text_of(FOLDER, name))

    def _on_glob(self, pattern: Any, is_recursive: bool, top: Any, *_: object) -> None:
        pattern = os.fsdecode(pattern) if is_recursive else os.fsdecode(pattern).replace("**", "*")
        pattern = os.path.join(glob.escape(os.fsdecode(top)), pattern) if top else pattern
        if (key := self._key(GLOB, pattern)) and key not in self._reports and is_called_by_user(self._job, "glob"):
            self._reports.tell(key, observed.text_of(GLOB, os.path.normpath(pattern)))

    def _on_scratch_folder(self, path: Any) -> None:
        self._files.scratch += (f"{os.path.abspath(os.fsdecode(path))}/",)

    def _on_program(self, program: Any, arguments: Any, folder: Any = None, *_: object) -> None:
        if is_called_by_user(self._job, "subprocess"):
            self._has_run_programs = True
            parts = [*map(os.fsdecode, arguments if isinstance(arguments, list | tuple) else [arguments])]
            words = [word for part in parts for word in _BETWEEN_WORDS.split(part)]
            for word in dict.fromkeys([*parts, *words]):
                if word and not any(re.search(rf""">\s*['"]?{re.escape(word)}""", part) for part in parts):
                    self._note_named(os.path.join(os.fsdecode(folder or ""), word))

    def _note_named(self, name: Any) -> None:
        """An empty file is left out, since it has nothing to read."""
        path = os.path.abspath(name := os.fsdecode(name))
        if not (stamp := _stamp_or_none(path)) or not stamp[0] or not (key := self._key(FILE, name)):
            return
        is_made_by_program = stamp[2] > self._began * 1e9 and self._has_run_programs
        if key not in self._reports and not is_made_by_program:
            self._named[path] = key, stamp, name
            with contextlib.suppress(OSError):
                self._reports.tell(key, observed.text_of(FILE, path))

    def _note_written(self, *names: Any) -> None:
        for name in map(os.fsdecode, names):
            if key := self._key(FILE, name):
                path = name if is_remote(name) else os.path.abspath(name)
                self._files.written.add(path)
                self._reports.correct(key, None)

    def _key(self, kind: str, name: Any) -> str | None:
        return self._files.key(kind, os.fsdecode(name))

    def _is_for_user(self) -> bool:
        """Stepstone's own steps declare their files. In one of those, only what the user's code opens counts."""
        if nearest_caller()[0] in ("tokenize", "linecache"):  # They fetch the lines of a traceback.
            return False
        return not self._job.watch.is_shipped or is_below_users_code(self._job)


def _stamp_or_none(path: str) -> Stamp | None:
    try:
        return observed.stamp_of(path)
    except (OSError, ValueError):
        return None
