"""Tell whether an earlier release has misread a source, from the names of its files and a few of their bytes."""

import contextlib
import io
import itertools
from collections.abc import Iterator, Sequence
from typing import IO

from infra import InputError
from infra.storage.schemes import is_in_bucket, is_remote
from steps.data.sources.files import File, files_at
from steps.data.sources.records import RecordFile
from steps.data.sources.source import Corpus, Source, notes_in
from steps.data.sources.streams import open_bytes

_XZ_MAGIC = b"\xfd7zXZ\0"
_XZ_HEADER_BYTES = _XZ_FOOTER_BYTES = 12


def why_misread(source: Corpus, read: Sequence[str] = ()) -> str | None:
    """Return what was misread, if that can be seen. `read` has the URLs of the files, if the output lists them."""
    for place in source.files:
        if is_at_hand(place, source):
            with contextlib.suppress(InputError, OSError):  # Files that are gone or cannot be read show nothing.
                if why := _why_files_misread(place, [file for file in files_at(place, source) if file.size], source):
                    return why
        elif len(source.files) == 1 and (why := _why_no_documents(place, list(read), source)):
            return why
    return None


def is_at_hand(place: str, source: Source) -> bool:
    """Whether a place is local or in another step. A cached step must need no other storage."""
    return not is_remote(place) or (is_in_bucket(place) and source.revision is None)


def _why_files_misread(place: str, files: list[File], source: Corpus) -> str | None:
    files = [file._replace(stated_format=source.format) for file in files]
    if why := _why_no_documents(place, [file.url for file in files], source):
        return why
    for file in files:
        if file.format.compression == "lzma":
            with open_bytes(file.url)[0] as stream:
                if _has_gap_between_streams(stream):
                    return f"{file.url} has padding or damage after a stream, and was read only up to there"
    if source.is_field_assumed and files:
        with RecordFile(files[0]) as records:
            first = next(records.records(), {})
        if source.text_field in first and isinstance(first.get("text"), str):
            return (
                f"it read {source.text_field!r} of mapped records that also have 'text'; "
                "name the field that you meant with Source(step, text_field=...)"
            )
    return None


def _why_no_documents(place: str, urls: list[str], source: Corpus) -> str | None:
    try:
        notes = notes_in(place, urls, source.format)
    except InputError as error:
        return str(error)
    # Spark's marker is empty, and so gave no document.
    return next((f"it read {url} as a document" for url in sorted(notes) if not url.endswith("/_SUCCESS")), None)


def _has_gap_between_streams(file: IO[bytes]) -> bool:
    """Walk from an xz file's end to its start, by the index of each stream (sections 2.1 and 4 of the format)."""

    def before(end: int, count: int) -> bytes:
        file.seek(start := max(end - count, 0))
        return file.read(end - start)

    if file.read(len(_XZ_MAGIC)) != _XZ_MAGIC:
        return False
    end = file.seek(0, io.SEEK_END)
    while not (tail := before(end, 2**16)).rstrip(b"\0"):  # No record follows the padding at the very end.
        end -= len(tail)
    end -= len(tail) - len(tail.rstrip(b"\0"))
    while end > 0 and (footer := before(end, _XZ_FOOTER_BYTES)).endswith(b"YZ"):
        index_bytes = 4 * (int.from_bytes(footer[4:8], "little") + 1)
        if (end := end - _XZ_FOOTER_BYTES) < index_bytes:
            return True
        numbers = _numbers_in(before(end, index_bytes)[1:])
        block_sizes = itertools.islice(numbers, 0, 2 * min(next(numbers, 0), index_bytes), 2)
        end -= index_bytes + sum(size + -size % 4 for size in block_sizes) + _XZ_HEADER_BYTES
        if end < 0 or before(end + len(_XZ_MAGIC), len(_XZ_MAGIC)) != _XZ_MAGIC:
            return True
    return end != 0


def _numbers_in(data: bytes) -> Iterator[int]:
    """Each byte holds seven bits of a number, the lowest first, and its top bit says that more follow."""
    number = shift = 0
    for byte in data:
        number |= (byte & 0x7F) << shift
        shift += 7
        if byte < 0x80:
            yield number
            number = shift = 0
