"""Trackers for Weights & Biases and TensorBoard. Each needs its package extra, imported only where a run trains."""

import contextlib
import dataclasses
import importlib
import io
import json
import os
import re
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from executor.secrets import scrubbed, scrubbed_value
from infra import InputError
from infra.errors import require_choice, require_int, require_type
from infra.storage import store_for
from infra.storage.schemes import BUCKET_SCHEMES, is_in_bucket, is_remote
from steps.config.tracker_protocol import TrackedRun

Rows = Iterator[dict[str, Any]]

_WANDB_SECONDS = 45  # The timeout for W&B's login, its start, and its last uploads.
_UPLOAD_SECONDS = 30
# W&B's client enforces the limits on projects and tags, and its server the one on groups.
_WANDB_LONGEST_NAME = 128
_WANDB_LONGEST_TAG = 64
_WANDB_NOT_IN_PROJECT = "/\\#?%:"
_EVENT_FILE = re.compile(r"events\.out\.tfevents\.(\d+)\.\d+")
_SECONDS_TO_MOVE_ON = 3600  # An open TensorBoard is taken to have left a file this long after the next one began.


@dataclass(frozen=True, kw_only=True)
class WandbConfig:
    """Logs to Weights & Biases, or offline if the connection or login fails. `name` defaults to the run's id."""

    project: str = "stepstone"
    tags: Sequence[str] = ()
    group: str | None = None
    name: str | None = None
    entity: str | None = field(default_factory=lambda: os.environ.get("WANDB_ENTITY") or None)
    mode: str | None = field(default_factory=lambda: os.environ.get("WANDB_MODE") or None)
    folder: str | None = None  # For W&B's local files.

    variables: ClassVar = ("WANDB_API_KEY", "WANDB_BASE_URL")  # The driver passes these on to the workers.

    def check_config(self) -> None:
        require_type("project", self.project, str)
        require_choice("mode", self.mode or "online", ["online", "offline", "disabled", "dryrun"])
        if not isinstance(self.tags, list | tuple) or not all(isinstance(tag, str) for tag in self.tags):
            raise InputError(f"tags must be a list of strings, such as ['moe'], not {self.tags!r}")
        for name in ("group", "name", "entity"):
            if (value := getattr(self, name)) is not None:
                require_type(name, value, str)
        if not isinstance(self.folder or "", str | os.PathLike):
            raise InputError(f"folder must be a path, not {self.folder!r:.80}")
        if self.mode != "disabled":
            self._check_limits()

    def _check_limits(self) -> None:
        if found := [character for character in _WANDB_NOT_IN_PROJECT if character in self.project]:
            raise InputError(
                f"a W&B project has none of {' '.join(_WANDB_NOT_IN_PROJECT)} in its name, and {self.project!r:.80} "
                f"has {' '.join(found)}; rename it, and give a team as entity="
            )
        limits = [("project", self.project, _WANDB_LONGEST_NAME), ("group", self.group or "", _WANDB_LONGEST_NAME)]
        for kind, text, most in [*limits, *(("tag", tag, _WANDB_LONGEST_TAG) for tag in self.tags)]:
            if len(text) > most:
                raise InputError(
                    f"a W&B {kind} has at most {most} characters, and {text!r:.80} has {len(text)}; shorten it"
                )
        if "" in self.tags:
            raise InputError(f"a W&B tag cannot be empty, and the tags are {self.tags!r:.80}; remove that one")
        if (key := os.environ.get("WANDB_API_KEY", "")) != key.strip():
            raise InputError("W&B takes no key that starts or ends with white space; remove it from WANDB_API_KEY")

    def track(self, run: TrackedRun, rows: Rows) -> None:
        wandb = _import_extra("wandb")
        try:
            session = self._open(run, self.mode)
        except wandb.Error as error:
            session = self._open(run, "offline")
            print(f"warning: W&B is offline ({error}); later, run: wandb sync {os.path.dirname(session.dir)}")
        exit_code = 1  # W&B shows a run as finished only with 0.
        try:
            # A resumed W&B run would reject the rows that it has. Some versions give its last step only in the summary.
            first = max(session.step, session.summary.get("_step", -1) + 1)
            for row in rows:
                if row["step"] >= first:
                    session.log(_numbers(row), step=row["step"], commit=True)
            session.summary["outcome"] = outcome = run.outcome() or "success"
            if outcome == "preempted":
                session.mark_preempting()
            exit_code = int(outcome != "success")
        finally:
            session.finish(exit_code=exit_code)

    def _open(self, run: TrackedRun, mode: str | None) -> Any:
        wandb = _import_extra("wandb")
        timeouts = dict.fromkeys(["init_timeout", "finish_timeout", "login_timeout"], _WANDB_SECONDS)
        session = wandb.init(
            id=run.id,
            resume=None if mode in ("offline", "dryrun") else "allow",
            name=self.name or run.name,
            project=self.project,
            entity=self.entity,
            group=self.group,
            tags=list(self.tags),
            mode=mode,
            dir=self.folder,
            config=_config_as_json(run),
            settings=wandb.Settings(console="off", silent=True, **timeouts),
        )
        print(f"W&B: {os.path.dirname(session.dir) if session.offline or session.disabled else session.url}")
        return session


@dataclass(frozen=True)
class TensorBoardConfig:
    """Writes to `tensorboard/` in the step's folder, so `tensorboard --logdir PREFIX` shows every run.

    With `folder`, it writes to a folder inside that one, which is named like the step's. `every` thins out the rows.
    """

    folder: str | None = None
    every: int = 1

    def check_config(self) -> None:
        require_type("folder", self.folder or "", str)
        require_int("every", self.every)
        if self.folder and is_remote(self.folder) and not is_in_bucket(self.folder):
            raise InputError(f"TensorBoard's folder must be a local one, or in {BUCKET_SCHEMES}, not {self.folder!r}")

    def track(self, run: TrackedRun, rows: Rows) -> None:
        """Write all rows to a new file, which first tells TensorBoard to forget the rows of earlier attempts."""
        _import_extra("tensorboard")
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog
        from tensorboard.compat.proto.summary_pb2 import Summary
        from tensorboard.summary.writer.record_writer import RecordWriter

        parent = f"{self.folder}/{os.path.basename(run.output_path)}" if self.folder else run.output_path
        url = _next_event_file(f"{parent}/tensorboard")
        with contextlib.closing(_Upload(url) if is_remote(url) else open(url, "wb", buffering=0)) as file:
            writer = RecordWriter(file)
            writer.write(Event(wall_time=time.time(), file_version="brain.Event:2").SerializeToString())
            restart = Event(wall_time=time.time(), step=0, session_log=SessionLog(status=SessionLog.START))
            for _ in range(2):  # TensorBoard ignores the first such event of a run, and earlier files may have none.
                writer.write(restart.SerializeToString())
            for row in rows:
                if row["step"] % self.every and not any(name.startswith("eval") for name in row):
                    continue
                values = [Summary.Value(tag=name, simple_value=value) for name, value in _numbers(row).items()]
                event = Event(wall_time=time.time(), step=row["step"], summary=Summary(value=values))
                writer.write(event.SerializeToString())


def _next_event_file(folder: str) -> str:
    """Return a URL that sorts after the folder's event files, and delete those that no TensorBoard is still reading.

    TensorBoard reads the files in the order of their names, and never gets past one that is deleted while it is at it.
    """
    store, now = store_for(folder), int(time.time())
    store.make_folder(folder)
    began = {name: int(match[1]) for name in store.children(folder).files if (match := _EVENT_FILE.fullmatch(name))}
    settled = max((moment for moment in began.values() if moment < now - _SECONDS_TO_MOVE_ON), default=0)
    for name, moment in began.items():
        if moment < settled:
            store.delete(f"{folder}/{name}")
    return f"{folder}/events.out.tfevents.{max(now, max(began.values(), default=0) + 1)}.{os.getpid()}"


class _Upload:
    """A file in a bucket that is uploaded whole from time to time, since a bucket cannot append."""

    def __init__(self, url: str) -> None:
        self._url, self._data, self._sent = url, io.BytesIO(), time.monotonic()

    def write(self, data: bytes) -> None:
        self._data.write(data)
        if time.monotonic() - self._sent > _UPLOAD_SECONDS + self._data.tell() / 1e6:
            with contextlib.suppress(OSError):
                self.close()
            self._sent = time.monotonic()

    def close(self) -> None:
        store_for(self._url).write(self._url, self._data.getvalue())


def _import_extra(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        remedy = f"install Stepstone with its [{name}] extra, or run `./run --with {name}` in its checkout"
        raise InputError(f"{name} is not installed here; {remedy}") from None


def _numbers(row: dict[str, Any]) -> dict[str, float]:
    return {name: float("nan") if value is None else value for name, value in row.items() if name != "step"}


def _config_as_json(run: TrackedRun) -> dict[str, Any]:
    def plain(value: Any) -> Any:
        return vars(value) if dataclasses.is_dataclass(value) else str(value)

    settings = json.loads(json.dumps(dataclasses.replace(run.config, tracker=None), default=plain))
    return _without_secrets("", settings)


def _without_secrets(name: str, value: Any) -> Any:
    if isinstance(value, dict):
        return {scrubbed(key): _without_secrets(key, item) for key, item in value.items()}
    if isinstance(value, list):
        return [_without_secrets(name, item) for item in value]
    return scrubbed_value(name, value) if isinstance(value, str) else value
