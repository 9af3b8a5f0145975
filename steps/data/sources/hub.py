"""The Hugging Face hub: its URLs, listings and downloads, and clear errors when a request fails."""

import functools
import re
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from infra import InputError
from steps.data.sources.waiting import BusyServer, is_busy

T = TypeVar("T")
VARIABLES = ("HF_TOKEN", "HF_ENDPOINT")


class Place(NamedTuple):
    repository: str
    revision: str | None
    path: str = ""
    kind: str = "model"

    def __str__(self) -> str:
        root = "hf://datasets/" if self.kind == "dataset" else "hf://"
        return f"{root}{self.repository}@{str(self.revision).replace('/', '%2F')}/{self.path}"


def parse(url: str) -> Place:
    revision = r"refs/(?:convert|pr)/\w+|[^/]+"
    if not (match := re.fullmatch(rf"hf://(datasets/)?([\w.-]+/[\w.-]+)(?:@({revision}))?(?:/(.*))?", url)):
        raise InputError(f"a URL on the hub looks like hf://datasets/OWNER/NAME@COMMIT/PATH, not {url}")
    return Place(
        match[2], match[3] and match[3].replace("%2F", "/"), match[4] or "", "dataset" if match[1] else "model"
    )


def list_folder(place: Place) -> dict[str, int]:
    """Return the size of each file under a folder, by its path in the repository."""
    import huggingface_hub

    def sizes() -> dict[str, int]:
        tree = huggingface_hub.list_repo_tree(
            place.repository, place.path or None, recursive=True, revision=place.revision, repo_type=place.kind
        )
        return {entry.path: entry.size for entry in tree if hasattr(entry, "size")}

    return _ask(place, sizes)


def locate(place: Place) -> tuple[str, dict[str, str]]:
    """Return a file's web address, and the HTTP headers with which to request it."""
    import huggingface_hub.utils

    url = huggingface_hub.hf_hub_url(place.repository, place.path, repo_type=place.kind, revision=place.revision)
    return url, huggingface_hub.utils.build_hf_headers()


def download(place: Place, patterns: list[str]) -> str:
    """Download the files that match `patterns`, and return the repository's folder in the hub's local cache."""
    import huggingface_hub.utils

    huggingface_hub.utils.disable_progress_bars()
    fetch = functools.partial(huggingface_hub.snapshot_download, revision=place.revision, allow_patterns=patterns)
    return str(_ask(place, lambda: fetch(place.repository)))


@functools.cache
def check_access(place: Place) -> None:
    """Raise unless the file that `place` names can be read. Without a path, check the whole repository."""
    import huggingface_hub

    if place.path:
        _ask(place, lambda: huggingface_hub.get_hf_file_metadata(locate(place)[0]))
    else:
        _ask(place, lambda: huggingface_hub.auth_check(place.repository, repo_type=place.kind))


def _ask(place: Place, request: Callable[[], T]) -> T:
    server = BusyServer(place.repository)
    while True:
        try:
            return request()
        except Exception as error:  # The hub's client also raises the errors of its HTTP library.
            response: Any = getattr(error, "response", getattr(error.__cause__, "response", None))
            if response is None or not is_busy(response):
                raise _explained(place, error) from None
            server.wait(response)


def _explained(place: Place, error: Exception) -> InputError:
    from huggingface_hub.errors import GatedRepoError

    if isinstance(error, GatedRepoError):
        page = f"https://huggingface.co/{'datasets/' if place.kind == 'dataset' else ''}{place.repository}"
        return InputError(
            f"{place.repository} is gated; accept its terms at {page}, and set HF_TOKEN to a read token of that account"
        )
    cause = (str(error).strip() or type(error).__name__).splitlines()[0]
    return InputError(
        f"cannot fetch {place.repository!r} from the hub ({cause}); "
        "check the name, the revision and the path, and set HF_TOKEN if it is private"
    )
