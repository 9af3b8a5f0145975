"""Send pickled messages between two processes.

After a fork, each page of memory that a process touches is copied. This touches far fewer than `multiprocessing` does.
"""

import os
import pickle
import select
from typing import Any

_HEADER_BYTES = 8


class Channel:
    """It owns the descriptors that it is given. The same socket can serve as both, and a one-way channel has one."""

    def __init__(self, reading: int = -1, writing: int = -1) -> None:
        self.reading = reading
        self._writing = writing

    def send(self, message: object) -> None:
        """A short message is a single write, so that several processes can share a pipe."""
        data = pickle.dumps(message)
        unwritten = memoryview(len(data).to_bytes(_HEADER_BYTES) + data)
        while unwritten:
            unwritten = unwritten[os.write(self._writing, unwritten) :]

    def receive(self) -> Any:
        """Wait for a message. Raises `EOFError` if the other end was closed."""
        return pickle.loads(self._read(int.from_bytes(self._read(_HEADER_BYTES))))

    def has_news(self, seconds: float = 0) -> bool:
        """Whether a message arrives within `seconds`, or the other end is closed."""
        waiting = select.poll()
        waiting.register(self.reading, select.POLLIN)
        return bool(waiting.poll(1000 * seconds))

    def close(self) -> None:
        descriptors = {self.reading, self._writing} - {-1}
        self.reading = self._writing = -1
        for descriptor in descriptors:
            os.close(descriptor)

    def _read(self, size: int) -> bytes:
        parts = []
        while size:
            if not (part := os.read(self.reading, min(size, 2**20))):
                raise EOFError
            parts.append(part)
            size -= len(part)
        return b"".join(parts)
