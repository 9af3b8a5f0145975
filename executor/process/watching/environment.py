"""Notice the packages that a step imports, and the variables that its own code reads."""

import os
import sys
from collections.abc import Iterator, Sequence

from executor.identity.modules import OWN_PACKAGES
from executor.identity.observed import PACKAGE, VARIABLE, describes_machine
from executor.process.messages import WorkerJob
from executor.process.watching.callers import is_called_by_user
from executor.process.watching.reports import Reports

# These packages move bytes or show them, so their versions bear on no result.
_PLUMBING = frozenset(
    "absl aiobotocore aiofiles aiohappyeyeballs aiohttp aioitertools aiosignal anyio boto3 botocore certifi cffi "  # noqa: SIM905
    "charset_normalizer click cloudpickle colorama cryptography filelock frozenlist fsspec gcsfs google google_crc32c "
    "grpc h11 hf_xet httpcore httpx huggingface_hub humanize idna jmespath loguru multidict oauthlib packaging pip "
    "pkg_resources platformdirs propcache psutil pyasn1 pygments ray requests requests_oauthlib rich s3fs sentry_sdk "
    "setuptools six tensorboard tqdm typing_extensions urllib3 wandb wrapt yarl zipp".split()
)

preloaded_modules: list[str] = []  # The top-level modules that a spawner has imported on behalf of its workers.


def watch_imports(job: WorkerJob, reports: Reports) -> None:
    sys.meta_path.insert(0, watcher := _ImportWatcher(job, reports))
    for name in preloaded_modules:
        watcher.find_spec(name, None)


def watch_variables(job: WorkerJob, reports: Reports) -> None:
    _WatchedEnviron.job, _WatchedEnviron.reports = job, reports
    os.environ.__class__ = _WatchedEnviron


class _ImportWatcher:
    """A finder that finds nothing. The launcher adds each package's version."""

    def __init__(self, job: WorkerJob, reports: Reports) -> None:
        self._job, self._reports = job, reports

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> None:
        is_ours = name in self._job.sources or name in OWN_PACKAGES or name.startswith("_")
        if path is None and not (is_ours or name in sys.stdlib_module_names or name in _PLUMBING):
            self._reports.tell(f"{PACKAGE} {name}", "")


class _WatchedEnviron(os._Environ):
    """Names that come from going over all variables, as `copy` does, are not counted as read."""

    job: WorkerJob
    reports: Reports
    _listed: dict[int, str] = {}  # noqa: RUF012 (it is replaced, and never changed)

    def __iter__(self) -> Iterator[str]:
        names = list(super().__iter__())
        self._listed = {id(name): name for name in names}
        return iter(names)

    def __getitem__(self, name: str) -> str:
        is_new = id(name) not in self._listed and isinstance(name, str) and f"{VARIABLE} {name}" not in self.reports
        if is_new and not describes_machine(name) and is_called_by_user(self.job):
            self.reports.tell(f"{VARIABLE} {name}", "")  # The driver adds its own value.
        return super().__getitem__(name)
