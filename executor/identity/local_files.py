"""Digests of local input files, memoised so that a large file is read once."""

import contextlib
import hashlib
import json
import os
import time
from collections.abc import Iterator

from executor.step import LocalInput
from infra import InputError
from infra.storage import store_for

_SMALLEST_CACHED_BYTES = 2**20
_SETTLED_SECONDS = 2  # A file changed more recently could change again within one tick of its timestamps.


def content_digest(marker: LocalInput) -> str:
    """Hash a file's bytes, or a folder's files and their relative names. Hidden files in a folder are ignored."""
    path, only = marker.path, marker.only
    try:
        if not os.path.isdir(path):
            return file_digest(path)
        files = files_in(path) if only is None else filter(os.path.exists, (f"{path}/{name}" for name in only))
        listing = sorted((os.path.relpath(file, path), file_digest(file)) for file in files)
        return hashlib.sha256(json.dumps(listing).encode()).hexdigest()
    except OSError as error:
        raise InputError(f"cannot read the input {error.filename or path}: {error.strerror}; check the path") from None


def files_in(top: str) -> list[str]:
    """List the files below a folder, following links and skipping hidden files and Python's caches."""
    return [
        os.path.join(folder, name)
        for folder, names in walk(top, skip="__pycache__")
        for name in names
        if not name.startswith(".")
    ]


def walk(top: str, *, skip: str = "", above: tuple[str, ...] = ()) -> Iterator[tuple[str, list[str]]]:
    """Yield each folder that is not hidden, with its files. Links that would form a cycle are not followed."""
    real = os.path.join(os.path.realpath(top), "")
    if any(earlier.startswith(real) for earlier in above):
        return
    with os.scandir(top) as scan:
        is_folder = {entry.name: os.path.isdir(entry.path) if entry.is_symlink() else entry.is_dir() for entry in scan}
    yield top, [name for name in is_folder if not is_folder[name]]
    for name in is_folder:
        if is_folder[name] and name != skip and not name.startswith("."):
            yield from walk(os.path.join(top, name), skip=skip, above=(*above, real))


def holds_folder(outer: str, inner: str) -> bool:
    """Whether `inner` is `outer` or a non-hidden folder inside it, as written or with links resolved."""
    spellings = [(outer, inner), (os.path.realpath(outer), os.path.realpath(inner) if inner.startswith("/") else "")]
    return any(f"{path}/".startswith(f"{top}/") and "/." not in path[len(top) :] for top, path in spellings)


def file_digest(path: str) -> str:
    stat = os.stat(path)
    if not os.path.isfile(path):
        raise InputError(f"the input {path} is a pipe or a device; save its content to a file")
    use_cache = stat.st_size >= _SMALLEST_CACHED_BYTES and time.time() - stat.st_ctime > _SETTLED_SECONDS
    stamp = f"1 {stat.st_ino} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns} ".encode()
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    cache_file = f"{cache}/stepstone/digests/{hashlib.sha256(os.fsencode(path)).hexdigest()}"
    if use_cache:
        with contextlib.suppress(OSError):
            if (known := store_for(cache_file).read(cache_file)) and known.startswith(stamp):
                return known.removeprefix(stamp).decode()
    with open(path, "rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    if use_cache:
        with contextlib.suppress(OSError):
            store_for(cache_file).write(cache_file, stamp + digest.encode())
    return digest
