"""Open a source's file as bytes or as text, whatever its location and compression."""

import codecs
import importlib
import io
import sys
from typing import IO, Any

from infra import InputError, open_file
from infra.storage.schemes import is_in_bucket, is_on_hub, is_remote
from infra.text import open_text
from steps.data.sources import hub
from steps.data.sources.pins import Pin, PinnedBlocks
from steps.data.sources.waiting import unreachable

_BUFFER_BYTES = 2**16


class Span(io.RawIOBase):
    """The bytes of a stream from where it stands up to `end`.

    A failure of the stream becomes an error of its own here, so that no decoder above can take it for a damaged file.
    """

    def __init__(self, stream: IO[bytes], url: str, end: int = sys.maxsize) -> None:
        self._stream, self._url, self._end = stream, url, end

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self._stream.seek(offset, whence)

    def readinto(self, buffer: Any) -> int:
        try:
            data = self._stream.read(min(len(buffer), max(self._end - self._stream.tell(), 0)))
        except InputError:
            raise
        except Exception as error:  # Each storage client has errors of its own.
            raise unreachable(self._url, error) from None
        buffer[: len(data)] = data
        return len(data)


def open_bytes(url: str, pin: Pin | None = None) -> tuple[IO[bytes], str]:
    """Return a seekable stream, and the file's ETag or "" if it has none. The file must be the version of its `pin`."""
    if not is_remote(url):
        return open(url, "rb"), ""
    stream, etag, version = _open_in_bucket(url) if is_in_bucket(url) else _open_on_web(url)
    if pin is None:
        return stream, etag
    try:
        pin.require("version", version)
    except BaseException:
        stream.close()
        raise
    return stream if version else io.BufferedReader(PinnedBlocks(stream, pin), _BUFFER_BYTES), etag


def _open_in_bucket(url: str) -> tuple[IO[bytes], str, str]:
    """Return a stream, its ETag and its version. On GCS the ETag changes even if the same bytes are uploaded again."""
    file = open_file(url, "rb")
    details = file.details  # type: ignore[attr-defined]
    etag = details.get("etag") or details.get("ETag", "")
    return file, etag, f"{details['size']} bytes with CRC {details['crc32c']}" if details.get("crc32c") else etag


def _open_on_web(url: str) -> tuple[IO[bytes], str, str]:
    """Return a stream, its ETag and its version. A weak ETag does not vouch for the bytes, so it is no version."""
    from steps.data.sources.web import WebFile

    file = WebFile(*hub.locate(hub.parse(url))) if is_on_hub(url) else WebFile(url, {})
    etag = file.etag or ""
    return io.BufferedReader(file, _BUFFER_BYTES), etag, "" if etag.startswith("W/") else etag


def buffered_span(stream: IO[bytes], url: str, end: int = sys.maxsize) -> IO[bytes]:
    return io.BufferedReader(Span(stream, url, end), _BUFFER_BYTES)


def slice_of_lines(stream: IO[bytes], number: int, slices: int) -> tuple[int, int]:
    """Return the byte range of the lines that begin in one of a file's equal slices."""
    is_utf16, size = stream.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), stream.seek(0, io.SEEK_END)

    def next_line_from(offset: int) -> int:
        if offset in (0, size) or is_utf16:  # In UTF-16 a byte says nothing, so the first slice takes all lines.
            return offset and size
        stream.seek(offset - 1)
        while (line := stream.readline(_BUFFER_BYTES)) and not line.endswith(b"\n"):
            pass
        return stream.tell()

    return next_line_from(size * number // slices), next_line_from(size * (number + 1) // slices)


def as_text(stream: Any, compression: str | None) -> IO[str]:
    """Decompress and decode a buffered stream. Bad bytes become surrogates, so that the caller can locate them."""
    if compression:
        packed, stream = stream, _decompressed(stream, compression)
        if not stream.peek(1) and not packed.tell():
            raise EOFError("it is empty")
    return open_text(stream, keep_bad_bytes=True)


def _decompressed(stream: IO[bytes], compression: str) -> Any:
    if compression != "zstd":
        return importlib.import_module(compression).open(stream)
    zstd = importlib.import_module("compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd")
    return zstd.open(stream, options={zstd.DecompressionParameter.window_log_max: 31})
