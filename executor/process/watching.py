"""In a worker, notice the files, folders, variables and packages that a step uses, and tell the driver of each.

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
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from executor.identity import observed
from executor.identity.modules import OWN_PACKAGES, OWN_ROOT, is_installed
from executor.identity.observed import FILE, FOLDER, GLOB, PACKAGE, VARIABLE, Stamp
from executor.process.messages import Used, WorkerJob
from executor.records.layout import META
from infra.storage.schemes import is_remote

_WRITING = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
_LONGEST_KEY = 1000  # Forks share the pipe, and only a short message is written in one piece.
_CLOCK_TICK_SECONDS = 0.02
_SYSTEM_FOLDERS = ["/bin", "/etc", "/lib", "/lib64", "/proc", "/run/user", "/sbin", "/sys", "/var/run"]
_SYSTEM_FOLDERS += [
    "/usr/bin",
    "/usr/lib",
    "/usr/lib64",
    "/usr/sbin",
    "/usr/share",
    "/usr/local/cuda",
    "/usr/local/lib",
]
_NAMES_A_LIBRARYS_FOLDER = re.compile(
    r"^(?:AWS|CLOUDSDK|CUDA|GOOGLE|HF|HUGGINGFACE|JAX|NUMBA|SSL|TIKTOKEN|TORCH|TRANSFORMERS|TRITON|WANDB|XDG)_"
    r"|_CA_BUNDLE$|^NETRC$|^MPLCONFIGDIR$"
)
# These modules read a variable, or list a folder, on behalf of their caller.
_GO_BETWEENS = ("os", "posixpath", "collections", "_collections_abc", "omegaconf", "pathlib", "shutil")
# These packages move bytes or show them, so their versions bear on no result.
_PLUMBING = frozenset(
    "absl aiobotocore aiofiles aiohappyeyeballs aiohttp aioitertools aiosignal anyio boto3 botocore certifi cffi "  # noqa: SIM905
    "charset_normalizer click cloudpickle colorama cryptography filelock frozenlist fsspec gcsfs google google_crc32c "
    "grpc h11 hf_xet httpcore httpx huggingface_hub humanize idna jmespath loguru multidict oauthlib packaging pip "
    "pkg_resources platformdirs propcache psutil pyasn1 pygments ray requests requests_oauthlib rich s3fs sentry_sdk "
    "setuptools six tensorboard tqdm typing_extensions urllib3 wandb wrapt yarl zipp".split()
)


class Watcher:
    """It sees imports from the moment that it is made, and all else once `begin` is called."""

    def __init__(self, job: WorkerJob, pipe: Connection) -> None:
        self._job, self._pipe = job, pipe
        self._told: set[str] = set()
        self._written: set[str] = set()
        self._scratch: tuple[str, ...] = ()
        self._opened_names: set[str] = set()  # The last part of each path that Python has opened.
        self._named: dict[str, tuple[str, Stamp, str]] = {}  # By path: the key, the stamp, and the text that names it.
        self._updated: dict[str, tuple[str, Stamp]] = {}  # The files that were opened for both reading and writing.
        self._looked_for: dict[str, str] = {}
        self._fresh: dict[str, str] = {}  # By path, the key of each file that was changed since the step began.
        self._has_run_programs = False
        self._busy = threading.local()
        sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> None:
        is_ours = name in self._job.sources or name in OWN_PACKAGES or name.startswith("_")
        if path is None and not (is_ours or name in sys.stdlib_module_names or name in _PLUMBING):
            self._tell(f"{PACKAGE} {name}", "")

    def begin(self) -> None:
        """Call this after the user's modules are imported. What they read by then shows in their globals."""
        self._began, self._folder = time.time() - _CLOCK_TICK_SECONDS, os.getcwd()
        for name in self._job.watch.named:
            self._note_named(name)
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
        _WatchedEnviron.watcher = self
        os.environ.__class__ = _WatchedEnviron
        for owner, name in ((os.path, "exists"), (os.path, "isfile"), (Path, "exists"), (Path, "is_file")):
            setattr(owner, name, self._noting_absence(getattr(owner, name)))

    def end(self, *, has_succeeded: bool) -> None:
        """Take back the files that were only guessed at, if the step turns out to have meant or written others."""
        for path, (key, stamp, name) in self._named.items():
            if os.path.basename(name) in self._opened_names or os.path.exists(f"{self._job.path}/{name}"):
                self._take_back(key)
            elif _stamp_or_none(path) != stamp:
                self._send(Used(key, observed.UNSURE))
        for path, (key, stamp) in self._updated.items():
            if _stamp_or_none(path) != stamp:
                self._take_back(key)
        for path, key in self._looked_for.items():
            if has_succeeded and not os.path.exists(path):
                self._tell(key, observed.LOOKED_FOR)
        for path, key in self._fresh.items():
            if self._has_run_programs or not os.path.exists(path):
                self._take_back(key)

    def on_variable(self, name: str, frame: types.FrameType | None) -> None:
        if f"{VARIABLE} {name}" not in self._told and not observed.describes_machine(name):
            while frame and _package_of(frame) in _GO_BETWEENS:
                frame = frame.f_back
            if frame and self._is_users(frame):
                self._tell(f"{VARIABLE} {name}", "")

    def _noting_absence(self, exists: Callable[..., bool]) -> Callable[..., bool]:
        """Python has no audit event for the question whether a file exists."""

        @functools.wraps(exists)
        def noted(path: Any, *others: Any, **options: Any) -> bool:
            if not (is_there := exists(path, *others, **options)) and self._is_users(sys._getframe(1)):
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
            if key not in self._told and (stamp or (mode and not os.path.exists(path))):
                self._tell(key, observed.text_of(FILE, path))
                if stamp and stamp[2] > self._began * 1e9:
                    self._fresh[path] = key

    def _on_open_in_bucket(self, url: str, mode: str) -> None:
        self._opened_names.add(os.path.basename(url))
        if not mode.startswith("r"):
            self._note_written(url)
        elif (key := self._key(FILE, url)) and key not in self._told and self._is_users(_caller_outside("infra")):
            self._tell(key, observed.text_of(FILE, url))

    def _on_listing(self, name: Any) -> None:
        """Python lists the folders on its path all the time, and a glob is tracked by its matches alone."""
        if isinstance(name, int) or os.path.abspath(name := os.fsdecode(name or ".")) in self._import_folders:
            return
        if (key := self._key(FOLDER, name)) and key not in self._told and os.path.isdir(name):
            caller = sys._getframe(2)
            if (
                _package_of(caller) != "glob"
                and caller.f_code.co_name != "_scandir"
                and self._is_users(_caller_outside())
            ):
                self._tell(key, observed.text_of(FOLDER, name))

    def _on_glob(self, pattern: Any, is_recursive: bool, top: Any, *_: object) -> None:
        pattern = os.fsdecode(pattern) if is_recursive else os.fsdecode(pattern).replace("**", "*")
        pattern = os.path.join(glob.escape(os.fsdecode(top)), pattern) if top else pattern
        if (key := self._key(GLOB, pattern)) and key not in self._told and self._is_users(_caller_outside("glob")):
            self._tell(key, observed.text_of(GLOB, os.path.normpath(pattern)))

    def _on_scratch_folder(self, path: Any) -> None:
        self._scratch += (f"{os.path.abspath(os.fsdecode(path))}/",)

    def _on_program(self, program: Any, arguments: Any, folder: Any = None, *_: object) -> None:
        if self._is_users(_caller_outside("subprocess")):
            self._has_run_programs = True
            parts = [*map(os.fsdecode, arguments if isinstance(arguments, list | tuple) else [arguments])]
            for word in dict.fromkeys(
                [*parts, *(word for part in parts for word in re.split(r"""[\s;|&<>='"]+""", part))]
            ):
                if word and not any(re.search(rf""">\s*['"]?{re.escape(word)}""", part) for part in parts):
                    self._note_named(os.path.join(os.fsdecode(folder or ""), word))

    def _note_named(self, name: Any) -> None:
        """An empty file is left out, since it has nothing to read."""
        path = os.path.abspath(name := os.fsdecode(name))
        if not (stamp := _stamp_or_none(path)) or not stamp[0] or not (key := self._key(FILE, name)):
            return
        is_made_by_program = stamp[2] > self._began * 1e9 and self._has_run_programs
        if key not in self._told and not is_made_by_program:
            self._named[path] = key, stamp, name
            with contextlib.suppress(OSError):
                self._tell(key, observed.text_of(FILE, path))

    def _note_written(self, *names: Any) -> None:
        for name in map(os.fsdecode, names):
            if key := self._key(FILE, name):
                path = name if is_remote(name) else os.path.abspath(name)
                self._written.add(path)
                self._take_back(key)

    def _key(self, kind: str, name: Any) -> str | None:
        """Return the key of a path, or None if it is not among the user's files."""
        job, path = self._job, name if is_remote(name := os.fsdecode(name)) else os.path.abspath(name)
        if path in self._written or f"{path}/".startswith((f"{job.path}/", *self._scratch)) or is_installed(path):
            return None
        if not self._ignored.isdisjoint(f"{path[: end.start()]}/" for end in re.finditer("/|$", path)):
            return None
        if f"{path}/".startswith(self._of_libraries) and not self._is_users(_caller_outside()):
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

    @functools.cached_property
    def _import_folders(self) -> set[str]:
        return {self._folder, *map(os.path.abspath, sys.path)}

    def _is_users(self, frame: types.FrameType | None) -> bool:
        package = _package_of(frame) if frame else ""
        return package == "__main__" or (package in self._job.sources and package not in OWN_PACKAGES)

    def _is_for_user(self) -> bool:
        """Stepstone's own steps declare their files. In one of those, only what the user's code opens counts."""
        if _package_of(sys._getframe(3)) in ("tokenize", "linecache"):  # They fetch the lines of a traceback.
            return False
        return not self._job.watch.is_shipped or any(map(self._is_users, _frames()))

    def _tell(self, key: str, text: str) -> None:
        if key not in self._told:
            self._told.add(key)
            if key.startswith((FILE, FOLDER, GLOB)) and key.partition(" ")[2][0] not in "/{":
                self._tell(observed.WORKING_FOLDER, os.path.relpath(self._job.folder, self._job.watch.project))
            self._send(Used(key, text))

    def _take_back(self, key: str) -> None:
        self._told.add(key)
        self._send(Used(key, None))

    def _send(self, used: Used) -> None:
        with contextlib.suppress(OSError):
            self._pipe.send(used)


class _WatchedEnviron(os._Environ):
    """Names that come from going over all variables, as `copy` does, are not counted as read."""

    watcher: Watcher
    _listed: dict[int, str] = {}  # noqa: RUF012 (it is replaced, and never changed)

    def __iter__(self) -> Iterator[str]:
        names = list(super().__iter__())
        self._listed = {id(name): name for name in names}
        return iter(names)

    def __getitem__(self, name: str) -> str:
        if id(name) not in self._listed and isinstance(name, str):
            self.watcher.on_variable(name, sys._getframe(1))
        return super().__getitem__(name)


def _frames() -> Iterator[types.FrameType]:
    frame: types.FrameType | None = sys._getframe(1)
    while frame:
        if frame.f_globals.get("__name__") == "executor.process.worker":
            return
        yield frame
        frame = frame.f_back


def _caller_outside(*packages: str) -> types.FrameType | None:
    skipped = (*packages, *_GO_BETWEENS)
    inner = (each for each in _frames() if each.f_globals is not globals() and _package_of(each) not in skipped)
    return next(inner, None)


def _package_of(frame: types.FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _stamp_or_none(path: str) -> Stamp | None:
    try:
        return observed.stamp_of(path)
    except (OSError, ValueError):
        return None
