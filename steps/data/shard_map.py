"""Work through a source in shards, side by side, so that a killed step redoes only the unfinished ones."""

import json
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

from executor import InputError, spread
from infra.storage import read_each, store_for
from infra.storage.schemes import is_remote
from infra.units import plural
from steps.data.sources.files import File

T = TypeVar("T")
# It takes a shard's result, and the size of each file in the step's folder by relative path.
IsWhole = Callable[[Any, dict[str, int]], bool]

SHARD_BYTES = 2**26
_MOST_FILES = 1000  # In one shard.
_FORMAT = 2


class ShardMap:
    """The progress of one step, which it keeps in `progress/` until it is done.

    Shards depend on the list of files, so earlier progress is discarded if that list has changed.
    """

    def __init__(self, output_path: str, files: list[File], workers: int | None) -> None:
        self.folder, self._store, self._workers = f"{output_path}/progress", store_for(output_path), workers
        self._output_path = output_path
        listed = [(file.name if file.pin else file.url if is_remote(file.url) else "", file.size) for file in files]
        listing = json.dumps({"format": _FORMAT, "files": listed}).encode()
        if self._store.read(f"{self.folder}/files.json") != listing:
            self._store.delete_folder(self.folder)
            self._store.write(f"{self.folder}/files.json", listing)

    def run(self, stage: str, work: Callable[[T], Any], shards: Sequence[T], is_whole: IsWhole) -> list[Any]:
        """Return `work(shard)` for each shard. A result must be JSON, since it is stored for later attempts.

        A stored result is used only if `is_whole` finds all the files that it stands for.
        """
        urls = [f"{self.folder}/{stage}-{number:05d}.done" for number in range(len(shards))]
        stored = {url: parse_progress(data) for url, data in read_each(self._store.read, urls).items()}
        results = self._whole({url: result for url, result in stored.items() if result is not None}, is_whole)
        if lost := sum(result is not None for result in stored.values()) - len(results):
            print(f"{stage}: redoing {plural(lost, 'shard')} whose files are gone or cut short")
        if results:
            print(f"{stage}: keeping {len(results):,} of {len(shards):,} shards from an earlier attempt")
        missing = [(url, shard) for url, shard in zip(urls, shards, strict=True) if url not in results]
        call = partial(_work_and_store, work)
        found = spread(call, missing, max_parallel=self._workers) if len(missing) > 1 else map(call, missing)
        results |= {url: json.loads(result) for (url, _), result in zip(missing, found, strict=True)}
        if missing and len(self._whole(results, is_whole)) < len(results):
            raise InputError(
                f"files in {self._output_path} were deleted or cut short while it ran; the same command redoes them"
            )
        return [results[url] for url in urls]

    def finish(self) -> None:
        self._store.delete_folder(self.folder)

    def _whole(self, results: dict[str, Any], is_whole: IsWhole) -> dict[str, Any]:
        sizes = self._store.sizes(self._output_path) if results else {}
        verdicts = read_each(lambda url: is_whole(results[url], sizes), results)
        return {url: result for url, result in results.items() if verdicts[url]}


def parse_progress(data: bytes | None) -> Any:
    """Return the content of a file in `progress/`, or None if that file is absent or cut short."""
    try:
        return json.loads(data or b"")
    except ValueError:
        return None


def in_shards(items: Sequence[T], size_of: Callable[[T], int | None], most_bytes: int) -> list[list[T]]:
    """Group consecutive items into shards of up to `most_bytes`. An item of unknown size gets a shard of its own."""
    shards: list[list[T]] = []
    filled = 0
    for item in items:
        size = most_bytes if (known := size_of(item)) is None else known
        if not shards or filled + size > most_bytes or len(shards[-1]) == _MOST_FILES:
            shards.append([])
            filled = 0
        shards[-1].append(item)
        filled += size
    return shards


def require_one_version(etags: Sequence[Sequence[str]]) -> dict[str, str]:
    """Take the file's name and ETag of each reading, and return the ETags by name. All those of a file must agree."""
    by_name: dict[str, str] = {}
    for name, etag in etags:
        if etag and by_name.setdefault(name, etag) != etag:
            raise InputError(f"{name} changed while it was read; give its source a new revision")
    return by_name


def _work_and_store(work: Callable[[T], Any], job: tuple[str, T]) -> bytes:
    url, shard = job
    store_for(url).write(url, result := json.dumps(work(shard), default=vars).encode())
    return result
