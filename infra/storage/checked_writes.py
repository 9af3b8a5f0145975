"""Write a file that is too large for memory, and check that the store holds what was written."""

import contextlib
import os
from collections.abc import Iterator
from typing import IO

import google_crc32c

from infra.storage import open_file, store_for
from infra.storage.schemes import is_remote


class CheckedFile:
    """A file that can only be appended to, and that keeps the CRC-32C of its bytes."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.crc = 0

    def write(self, data: bytes) -> int:
        self.crc = google_crc32c.extend(self.crc, data)
        return self._file.write(data)

    def flush(self) -> None:
        self._file.flush()


@contextlib.contextmanager
def write_checked(url: str) -> Iterator[CheckedFile]:
    """Open a file for writing. On leaving, compare its checksum with the store's, which reads it back if it must."""
    store = store_for(url)
    staged = url if is_remote(url) else f"{url}.{os.urandom(4).hex()}.tmp"  # An upload shows only once it is complete.
    folder, _, name = staged.rpartition("/")
    try:
        with open_file(staged, "wb") as plain:
            yield (file := CheckedFile(plain))
        store.flush(folder, [name])
        if store.checksums(folder, [name]).get(name) != f"{file.crc:08x}":
            raise OSError(f"{url} does not read back as it was written; check the storage, and run the step again")
    except BaseException:
        with contextlib.suppress(OSError):
            store.delete(staged)
        raise
    if staged != url:
        store.move(staged, url)
