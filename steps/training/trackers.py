"""Trackers for Weights & Biases and TensorBoard. Each needs its package extra, imported only where a run trains."""

import contextlib
import dataclasses
import importlib
import io
import json
import os
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from executor.secrets import scrubbed, scrubbed_value
from infra import InputError
from infra.errors import require_choice, require_int, require_type
from infra.storage import store_for
from infra.storage.schemes import is_remote
from steps.config.tracker_protocol import TrackedRun

Rows = Iterator[dict[str, Any]]

_WANDB_SECONDS = 45  # The timeout for W&B's login, its start, and its last uploads.
_UPLOAD_SECONDS = 30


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

    def track(self, run: TrackedRun, rows: Rows) -> None:
        wandb = _import_extra("wandb")
        try:
            session = self._open(run, self.mode)
        except wandb.Error as error:
            session = self._open(run, "offline")
            print(f"warning: W&B is offline ({error}); later, run: wandb sync {os.path.dirname(session.dir)}")
        with session:
            first = session.step  # A resumed W&B run already has the earlier rows, and would reject them.
            for row in rows:
                if row["step"] >= first:
                    session.log(_numbers(row), step=row["step"], commit=True)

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

    def track(self, run: TrackedRun, rows: Rows) -> None:
        """Write all rows to a new file, so that rows from steps lost in a killed attempt do not remain."""
        _import_extra("tensorboard")
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.compat.proto.summary_pb2 import Summary
        from tensorboard.summary.writer.record_writer import RecordWriter

        parent = f"{self.folder}/{os.path.basename(run.output_path)}" if self.folder else run.output_path
        store, folder = store_for(parent), f"{parent}/tensorboard"
        store.delete_folder(folder)
        store.make_folder(folder)
        url = f"{folder}/events.out.tfevents.{int(time.time())}.{os.getpid()}"
        with contextlib.closing(_Upload(url) if is_remote(url) else open(url, "wb", buffering=0)) as file:
            writer = RecordWriter(file)
            writer.write(Event(wall_time=time.time(), file_version="brain.Event:2").SerializeToString())
            for row in rows:
                if row["step"] % self.every and not any(name.startswith("eval") for name in row):
                    continue
                values = [Summary.Value(tag=name, simple_value=value) for name, value in _numbers(row).items()]
                event = Event(wall_time=time.time(), step=row["step"], summary=Summary(value=values))
                writer.write(event.SerializeToString())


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
        raise InputError(f"{name} is not installed here; install Stepstone with its [{name}] extra") from None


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
