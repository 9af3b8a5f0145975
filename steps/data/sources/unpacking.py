"""Unpack a compressed file to its very end, in constant memory."""

import bz2
import gzip
import importlib
import io
import lzma
import sys
from typing import IO, Any

GZIP_MAGIC = b"\x1f\x8b"  # Neither UTF-8 nor another of our formats can begin so.
LARGEST_WINDOW_BYTES = 2**31  # That of `zstd --long=31`, which is more than `xz` ever uses.
_READ_BYTES = 2**16
_WINDOW_ERRORS = ("Memory usage limit", "requires too much memory")  # Neither library has a class for this error.


class WindowTooLarge(Exception):
    """A file is sound, but needs more memory to unpack than the limit."""


def unpacked(stream: Any, compression: str | None) -> Any:
    """Return the content of a buffered stream, as another one.

    A file may also have been stored or sent with `Content-Encoding: gzip`, which its name does not show. Some servers
    say that of a `.gz` file and some pack it a second time, so the first bytes decide.
    """
    if compression and not stream.peek(1):
        raise EOFError("it is empty")
    if compression == "gzip":
        stream = io.BufferedReader(gzip.GzipFile(fileobj=stream, mode="rb"), _READ_BYTES)
    if stream.peek(2).startswith(GZIP_MAGIC):
        stream = io.BufferedReader(gzip.GzipFile(fileobj=stream, mode="rb"), _READ_BYTES)
    return stream if compression in (None, "gzip") else io.BufferedReader(_Streams(stream, compression), _READ_BYTES)


class _Streams(io.RawIOBase):
    """The content of all the streams in a bzip2, xz or Zstandard file.

    Python's own readers of bzip2 and xz take a later stream that they cannot begin for rubbish, and stop in silence.
    """

    def __init__(self, packed: IO[bytes], compression: str) -> None:
        self._packed, self._compression = packed, compression
        self._decompressor = _decompressor_for(compression)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while True:
            data = b""
            if self._decompressor.eof:
                if not (data := self._start_of_next_stream()):
                    return 0
                self._decompressor = _decompressor_for(self._compression)
            elif self._decompressor.needs_input and not (data := self._packed.read(_READ_BYTES)):
                raise EOFError("it ends in the middle of a stream")
            if content := self._decompress(data, len(buffer)):
                buffer[: len(content)] = content
                return len(content)

    def _decompress(self, data: bytes, most_bytes: int) -> bytes:
        try:
            content: bytes = self._decompressor.decompress(data, most_bytes)
        except Exception as error:
            if not any(words in str(error) for words in _WINDOW_ERRORS):
                raise
            raise WindowTooLarge(
                f"the window of its compression is past the limit of {LARGEST_WINDOW_BYTES // 2**30} GiB; "
                "pack it again with a smaller one"
            ) from None
        return content

    def _start_of_next_stream(self) -> bytes:
        data: bytes = self._decompressor.unused_data or self._packed.read(_READ_BYTES)
        if self._compression != "lzma":
            return data
        padding = 0  # The xz format allows zero bytes after a stream, in fours (section 2.2).
        while data and not data.lstrip(b"\0"):
            padding += len(data)
            data = self._packed.read(_READ_BYTES)
        start = data.lstrip(b"\0")
        if (padding + len(data) - len(start)) % 4:
            raise lzma.LZMAError("the padding after a stream is not a multiple of four bytes")
        return start


def _decompressor_for(compression: str) -> Any:
    if compression == "bz2":
        return bz2.BZ2Decompressor()
    if compression == "lzma":
        return lzma.LZMADecompressor(memlimit=LARGEST_WINDOW_BYTES + 2**20)  # Its other state takes a little.
    zstd = importlib.import_module("compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd")
    window_log = LARGEST_WINDOW_BYTES.bit_length() - 1
    return zstd.ZstdDecompressor(options={zstd.DecompressionParameter.window_log_max: window_log})
