"""Pass arrays between the workers of two passes, through files in which each reader's entries lie together."""

from collections.abc import Iterable, Iterator

import numpy as np

from infra import InputError
from infra.storage import store_for

BUFFER_ENTRIES = 2**17
_OFFSET = np.dtype("<u4")


class Sender:
    """Writes entries, each for one of several groups. A file begins with the offset of each group in it."""

    def __init__(self, stem: str, groups: int) -> None:
        self._stem, self._groups = stem, groups
        self._buffer: list[tuple[np.ndarray, np.ndarray]] = []
        self._buffered = 0
        self._urls: list[str] = []

    def send(self, entries: np.ndarray, groups: np.ndarray) -> None:
        self._buffer.append((entries, groups))
        self._buffered += len(entries)
        if self._buffered >= BUFFER_ENTRIES:
            self._save()

    def close(self) -> list[str]:
        """Return the names of the files, in the order in which they were written."""
        if self._buffered:
            self._save()
        return [url.rpartition("/")[2] for url in self._urls]

    def _save(self) -> None:
        entries, groups = map(np.concatenate, zip(*self._buffer, strict=True))
        order = np.argsort(groups, kind="stable")
        offsets = np.searchsorted(groups[order], np.arange(self._groups + 1)).astype(_OFFSET)
        self._urls.append(url := f"{self._stem}-{len(self._urls):05d}")
        store_for(url).write(url, offsets.tobytes() + entries[order].tobytes())
        self._buffer, self._buffered = [], 0


def is_whole(url: str, size: int | None, groups: int, dtype: np.dtype) -> bool:
    """Whether a file of this `size` has all the entries that its last offset counts."""
    if size is None or size < (header := (groups + 1) * _OFFSET.itemsize):
        return False
    (entries,) = np.frombuffer(_read(url, header - _OFFSET.itemsize, header), _OFFSET)
    return size == header + int(entries) * dtype.itemsize


def receive(folder: str, names: Iterable[str], groups: int, wanted: range, dtype: np.dtype) -> Iterator[np.ndarray]:
    """Yield the entries of the `wanted` groups from each file. Within a group, they keep the order of sending."""
    header = (groups + 1) * _OFFSET.itemsize
    for name in names:
        url = f"{folder}/{name}"
        offsets = _read(url, wanted.start * _OFFSET.itemsize, (wanted.stop + 1) * _OFFSET.itemsize)
        start, end = (header + int(each) * dtype.itemsize for each in np.frombuffer(offsets, _OFFSET)[[0, -1]])
        if start < end:
            yield np.frombuffer(_read(url, start, end), dtype)


def _read(url: str, start: int, end: int) -> bytes:
    if len(data := store_for(url).read_range(url, start, end)) < end - start:
        raise InputError(f"{url} was cut short while the step ran; the same command writes it again")
    return data
