"""List the files that a step made, and check whether they are still intact."""

import functools
import itertools
import math
import os
import re
import stat
from collections.abc import Collection, Iterator

from executor.records import layout
from executor.records.state import Result, read_state
from infra import InputError
from infra.checksums import checksum
from infra.storage import store_for
from infra.storage.disk import DiskStore
from infra.storage.schemes import is_remote

# Reading back more would keep hardware waiting. Checkpoints and token caches have checksums of their own.
MOST_CHECKSUMMED_BYTES = 2**30


def own_files(path: str) -> dict[str, int]:
    """Return the size of each output file by relative path, skipping Stepstone's records and any nested step."""
    store = store_for(path)
    sizes = store.sizes(path, leaving_out=layout.META) if isinstance(store, DiskStore) else store.sizes(path)
    folders = {name[:at] for name in sizes if (at := name.find(f"/{layout.META}/")) >= 0}
    nested = tuple(f"{each}/" for each in folders if layout.state_url(each) in sizes and _is_nested_step(path, each))
    return {name: size for name, size in sizes.items() if layout.is_output(name) and not name.startswith(nested)}


def checksums_of(path: str, sizes: dict[str, int]) -> dict[str, str]:
    """Checksum a step's files, smallest first, up to a total of `MOST_CHECKSUMMED_BYTES`."""
    names = sorted(sizes, key=sizes.__getitem__)
    totals = itertools.accumulate(sizes[name] for name in names)
    return _checksums(
        path, [name for name, total in zip(names, totals, strict=True) if total <= MOST_CHECKSUMMED_BYTES]
    )


def links_in(path: str, result: Result) -> dict[str, str]:
    """Return the resolved target of each symbolic link among the outputs."""
    return {name: os.path.realpath(link) for name in result.outputs if os.path.islink(link := f"{path}/{name}")}


def lost_files(path: str, result: Result, most_read_bytes: float = math.inf) -> Iterator[tuple[str, str]]:
    """Like `damage_in`, but quick: by names and sizes. A file is read only if it was written to since."""
    sizes = store_for(path).sizes(path) if is_remote(path) else None
    for name, size in result.outputs.items():
        if is_staged(name):
            continue
        if sizes is not None:
            found, written = {sizes[name]} if name in sizes else set(), 0.0
        else:
            found, written = _look_at(f"{path}/{name}")
        if not found:
            yield name, "is missing"
        elif size not in found:
            yield name, f"has {max(found):,} bytes, not {size:,}"
        elif size > most_read_bytes or written <= result.finished or name not in result.checksums:
            continue
        elif _checksum_as_of(path, name, written) != result.checksums[name]:
            yield name, "does not match its checksum"


def remove_staged_files(path: str, sizes: dict[str, int]) -> dict[str, int]:
    """Delete what killed writes have left among a step's files, and return the sizes of the others."""
    for name in filter(is_staged, sizes):
        store_for(path).delete(f"{path}/{name}")
    return {name: size for name, size in sizes.items() if not is_staged(name)}


def is_staged(name: str) -> bool:
    return name.endswith(".tmp") and re.search(r"\.[0-9a-f]{8}\.tmp\Z", name) is not None


def damage_in(path: str, result: Result) -> Iterator[tuple[str, str]]:
    """Yield the name of each damaged output file, and what is wrong with it."""
    sizes, checksums, links = store_for(path).sizes(path), _checksums(path, result.checksums), links_in(path, result)
    for name, size in result.outputs.items():
        if name in links:
            if not os.path.exists(links[name]):
                yield name, f"is a broken link to {links[name]}"
            elif name in result.checksums and result.checksums[name] not in (checksums[name], _target_crc(path, name)):
                yield name, f"now leads to {links[name]}"
        elif name not in sizes:
            yield name, "is missing"
        elif sizes[name] != size:
            yield name, f"{'is truncated' if sizes[name] < size else 'has grown'}: {sizes[name]:,} bytes, not {size:,}"
        elif checksums.get(name) != result.checksums.get(name):
            yield name, "does not match its checksum"


def _look_at(file: str) -> tuple[set[int], float]:
    """Return a file's size and the time when it was written. A link has two sizes, and no time."""
    try:
        about = os.lstat(file)
        if stat.S_ISLNK(about.st_mode):
            return {about.st_size, os.stat(file).st_size}, 0
    except (FileNotFoundError, NotADirectoryError):
        return set(), 0
    return {about.st_size}, about.st_mtime if stat.S_ISREG(about.st_mode) else 0


@functools.lru_cache(maxsize=2**16)
def _checksum_as_of(path: str, name: str, written: float) -> str | None:
    """Many steps may read one input of a copied prefix, and its files are read here only once."""
    return _target_crc(path, name)


def _checksums(path: str, names: Collection[str]) -> dict[str, str]:
    """Checksum the named files. For a link, checksum the path that it points to: the step does not own the target."""
    links = {
        name: checksum(os.fsencode(os.readlink(link))) for name in names if os.path.islink(link := f"{path}/{name}")
    }
    files = [name for name in names if name not in links]
    return links | (store_for(path).checksums(path, files) if files else {})


def _target_crc(path: str, name: str) -> str | None:
    """Checksum the file that a link points to. An output may have been moved to another disk and replaced by a link."""
    return store_for(path).checksums(path, [name]).get(name)


def _is_nested_step(path: str, inner: str) -> bool:
    """Whether a subfolder with a state file is another step's real folder, and not a copy that the outer step made."""
    try:
        state = read_state(folder := f"{path}/{inner}")
    except InputError:
        return True
    if state is None:
        return False
    hashed = re.fullmatch(f"{re.escape(state.name.rpartition('/')[2])}(-[0-9a-f]{{12}})", inner.rpartition("/")[2])
    if not (key := state.key or (hashed and state.name + hashed[1])):
        return True  # A format 1 record does not say where a step with an overridden path belongs.
    if folder != key and not folder.endswith(f"/{key}"):
        return False
    runs = layout.shared_folder(folder.removesuffix(f"/{key}"), "runs")
    return len(key) > len(inner) or any(store_for(runs).children(runs))
