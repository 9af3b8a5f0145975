"""The location of a corpus, and how that location enters a step's hash. Nothing here uses the network."""

import glob
import os
import re
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, NamedTuple

from executor import ExecutorStep, IdentityConfig, InputError, InputName, added_field, local_input, runtime_field
from executor.identity.local_files import files_in, walk
from executor.step import LocalInput
from infra.errors import require_choice
from infra.storage.schemes import SCHEMES, is_on_hub, is_on_web_server, is_remote
from steps.data.sources import hub
from steps.data.sources.notes import notes_among
from steps.data.sources.step_files import is_no_document

COMPRESSIONS = {".gz": "gzip", ".gzip": "gzip", ".zst": "zstd", ".zstd": "zstd", ".bz2": "bz2", ".xz": "lzma"}
Kind = Literal["text", "jsonl", "parquet"]

_KINDS: dict[str, Kind] = {".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "jsonl", ".parquet": "parquet"}
_UNREADABLE = {".arrow", ".bin", ".csv", ".docx", ".idx", ".pdf", ".tar", ".tgz", ".tsv", ".xlsx", ".zip"}


@dataclass(frozen=True)
class Source(IdentityConfig):
    """Documents in text, JSON Lines or Parquet files.

    Attributes:
        files: A file, folder or glob, or a list of those: local, in another step, or under gs://, s3://, https:// or hf://.
        text_field: The key or column that holds a document.
        revision: A commit on the hub, or elsewhere any label. With their URLs, it identifies the remote files.
        listing: The URL of a list of a web server's paths, one per line, since a server cannot be listed or globbed.
        format: "text", "jsonl" or "parquet", for files whose endings do not say so. It may name a compression too, as
            in "jsonl.gz".
    """

    files: Any
    text_field: str = "text"
    revision: str | None = None
    listing: str | None = None
    _: KW_ONLY
    format: str | None = added_field(None)


@dataclass(frozen=True)
class Corpus(Source):
    """A source as it is stored in a step's config: `files` is a tuple, and local files are identified by content."""

    kinds: tuple[str, ...] = ()  # The format of each local file, since file names do not enter the hash.
    has_notes: bool = added_field(False)  # Whether a local folder has files, such as a README, that are left out.
    # Whether `text_field` was taken over from a step whose function may have put the text into another field.
    is_field_assumed: bool = runtime_field(default=False)


class Format(NamedTuple):
    kind: Kind
    compression: str | None


_LINE_KINDS: tuple[Kind, ...] = ("text", "jsonl")
_STATED_FORMATS = {"parquet": Format("parquet", None)} | {
    kind + ending: Format(kind, COMPRESSIONS.get(ending)) for kind in _LINE_KINDS for ending in ("", *COMPRESSIONS)
}


def compression_of(url: str) -> str | None:
    return COMPRESSIONS.get(os.path.splitext(_name_in(url))[1])


def _name_in(url: str) -> str:
    return (url.partition("?")[0] if is_on_web_server(url) else url).lower()


def notes_in(place: str, urls: list[str], stated: str | None) -> set[str]:
    """Return the files of a folder or a glob that are no documents."""
    return notes_among(urls, place, lambda url: format_of(url, stated).kind != "text")


def format_of(url: str, stated: str | None = None) -> Format:
    """Return a file's format by its ending, unless its source has `stated` one."""
    stem, ending = os.path.splitext(_name_in(url))
    if compression := COMPRESSIONS.get(ending):
        ending = os.path.splitext(stem)[1]
    if stated is not None:
        require_choice("format", stated, _STATED_FORMATS)
        return Format(_STATED_FORMATS[stated].kind, _STATED_FORMATS[stated].compression or compression)
    if ending in _UNREADABLE or (compression and ending == ".parquet"):
        remedy = "use megatron_tokens" if ending in (".bin", ".idx") else "convert it, or leave it out with a glob"
        raise InputError(f"documents are read from text, JSON Lines and Parquet, and {url} is none of them; {remedy}")
    return Format(_KINDS.get(ending, "text"), compression)


def as_corpus(given: Any) -> Corpus:
    source = given if isinstance(given, Source) else Source(given, _text_field_of(given))
    format_of("", source.format)
    places = source.files if isinstance(source.files, list | tuple) else [source.files]
    if not places:
        raise InputError("a source needs at least one file; its list is empty")
    files = tuple(file for place in places for file in _expand(place, source))
    local = [file.path for file in files if isinstance(file, LocalInput) and not os.path.isdir(file.path)]
    kinds = tuple(format_of(path, source.format).kind for path in local)
    folders = [file.path for file in files if isinstance(file, LocalInput) and os.path.isdir(file.path)]
    return Corpus(
        files,
        source.text_field,
        source.revision,
        source.listing,
        kinds,
        format=source.format,
        has_notes=any(_has_notes(folder, source.format) for folder in folders),
        is_field_assumed=source is not given and source.text_field != "text" and _may_move_text(given),
    )


def _has_notes(folder: str, stated: str | None) -> bool:
    try:
        paths = [path for path in files_in(folder) if not is_no_document(path)]
    except OSError:
        return False  # Hashing the folder reports this.
    return bool(notes_in(folder, sorted(paths), stated))


def _configs_of(given: Any) -> list[Any]:
    places = given if isinstance(given, list | tuple) else [given]
    return [getattr(place.step if isinstance(place, InputName) else place, "config", None) for place in places]


def _may_move_text(given: Any) -> bool:
    return any(getattr(config, "may_move_text", False) for config in _configs_of(given))


def _text_field_of(given: Any) -> str:
    """A step that passes records on, such as a filter, says where their text is."""
    fields = sorted({getattr(config, "output_text_field", "text") for config in _configs_of(given)})
    if len(fields) > 1:
        raise InputError(
            f"a source must have its text in one field, and its parts use {' and '.join(map(repr, fields))}; "
            "make them agree with map_step, and name the field with Source([...], text_field=...)"
        )
    return fields[0] if fields else "text"


def as_input(place: Any) -> Any:
    """Wrap a plain local path so that it is identified by its content, and an edit to the file is noticed."""
    is_local = isinstance(place, os.PathLike) or (isinstance(place, str) and not is_remote(place))
    return local_input(place) if is_local else place


_LABEL_ADVICE = "revision='v1' in the Source or the step that names it, and change it when the files change"


def require_revision(url: str, revision: str | None) -> None:
    if not revision:
        raise InputError(
            f"remote files count by URL and revision, and {url} has none; give one, such as "
            + ("a commit of the repository" if is_on_hub(url) else _LABEL_ADVICE)
        )


def is_glob(place: str) -> bool:
    return bool(re.search(r"[*[]" if is_on_web_server(place) else r"[*?[]", place))


def _expand(place: Any, source: Source) -> list[Any]:
    if isinstance(place, ExecutorStep | InputName | LocalInput):
        return [place]
    if not isinstance(place, str | os.PathLike) or not place:
        raise InputError(f"a source is a path, a glob, a URL or a step, not {place!r}")
    if is_remote(place := os.fspath(place).removeprefix("file://")):
        return [_pin_revision(place, source)]
    if os.path.lexists(path := os.path.expanduser(place)):
        return [local_input(path)]
    matches = sorted(
        each for each in _glob(path) if not os.path.isdir(each) and not is_no_document(os.path.abspath(each))
    )
    if not matches:
        raise InputError(
            f"{'no file matches' if is_glob(path) else 'there is no file or folder'} {place}; check the path"
        )
    notes = notes_in(place, matches, source.format)
    return [local_input(match) for match in matches if match not in notes]


def _glob(pattern: str) -> list[str]:
    """Match like `glob.glob`, except that `**` does not follow a loop of links and find each file dozens of times."""
    if not (parts := re.fullmatch(r"(|.*?/)\*\*(?:/(.*))?", pattern, re.DOTALL)):
        return glob.glob(pattern)
    tops = glob.glob(parts[1]) if parts[1] else ["./"]
    folders = [folder for top in tops for folder, _ in walk(top)]
    inside = (os.path.join(glob.escape(folder), "*" if parts[2] is None else parts[2]) for folder in folders)
    return [match for each in inside for match in _glob(each)]


def _pin_revision(url: str, source: Source) -> str:
    require_choice(f"the scheme of {url}", url.partition("://")[0], SCHEMES)
    if is_on_hub(url):
        place = hub.parse(url)
        require_revision(url, place.revision or source.revision)
        if source.revision and place.revision not in (None, source.revision):
            raise InputError(f"{url} names another revision than {source.revision!r}; keep one")
        return str(place._replace(revision=place.revision or source.revision))
    require_revision(url, source.revision)
    if is_on_web_server(url) and (is_glob(url) or url.endswith("/")) and not source.listing:
        raise InputError(f"a web server cannot be listed or globbed, so {url} needs listing=; or give a list of URLs")
    return url
