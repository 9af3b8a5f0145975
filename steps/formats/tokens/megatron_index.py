"""Read a Megatron `.idx` file by byte range: a header, the sequences' lengths, and their offsets in the `.bin`."""

import bisect
import struct

from infra import InputError
from infra.storage import store_for

_HEADER = struct.Struct("<9sQBQQ")
_DTYPES = {1: "<u1", 2: "<i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}


class MegatronIndex:
    def __init__(self, url: str) -> None:
        self._url = url
        magic, version, code, self.sequences, _ = self._unpack(_HEADER.format, 0)
        if (magic, version) != (b"MMIDIDX\0\0", 1) or code not in _DTYPES or not self.sequences:
            raise InputError(
                f"{url} is not a Megatron index of token ids; write it again with Megatron's preprocessing"
            )
        self.dtype, self.width = _DTYPES[code], int(_DTYPES[code][-1])
        last = self.sequences - 1
        self.tokens: int = self.start_of(last) + self._unpack("<i", _HEADER.size + 4 * last)[0]

    def start_of(self, sequence: int) -> int:
        """Return the offset, in tokens, at which a sequence starts."""
        if sequence == self.sequences:
            return self.tokens
        return self._unpack("<q", _HEADER.size + 4 * self.sequences + 8 * sequence)[0] // self.width

    def span(self, start: float, end: float) -> tuple[int, int]:
        """Return the range of tokens between two fractions of the documents, which is how Megatron splits its data."""
        return self.start_of(round(start * self.sequences)), self.start_of(round(end * self.sequences))

    def sequence_at(self, token: int) -> int:
        return bisect.bisect_right(range(self.sequences), token, key=self.start_of) - 1

    def _unpack(self, layout: str, start: int) -> tuple:
        try:
            return struct.unpack(
                layout, store_for(self._url).read_range(self._url, start, start + struct.calcsize(layout))
            )
        except FileNotFoundError:
            raise InputError(f"there is no file {self._url}; name a Megatron pair without its ending") from None
        except struct.error:
            raise InputError(f"{self._url} is truncated; copy it again") from None
