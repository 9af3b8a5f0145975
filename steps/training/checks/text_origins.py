"""Say which text stands behind declared tokens, before any step has run."""

import fnmatch
import functools
import os
from collections.abc import Hashable
from typing import Any, NamedTuple

from executor import ExecutorStep, InputName, unwrap_versioned_value, versioned
from executor.identity.comparison import identity_digest
from executor.identity.local_files import file_digest, files_in
from executor.identity.values import Values, digest_of
from executor.search import SearchStep
from executor.step import LocalInput
from infra.fields import IDENTITY
from infra.storage.schemes import is_on_hub, is_on_web_server
from steps.config.mixture import MegatronPair, Portion
from steps.data.curation.config import CurationConfig
from steps.data.curation.decontaminate import DecontaminateConfig
from steps.data.curation.dedup import DedupConfig
from steps.data.sources.notes import is_named_like_a_note
from steps.data.sources.source import Corpus, is_glob
from steps.data.sources.step_files import is_no_document
from steps.data.tokens.tokenize import TokenizeConfig

_SHARE_OF_CHANCE_COPIES = 0.01  # Published splits with a file for each document often have a few in common.


class Place(NamedTuple):
    """A file, a folder or a glob of documents."""

    root: Hashable  # The step, revision or listing in which `path` lies. It is None for this machine's disk.
    path: str
    content: str | None = None  # The digest of a local file, which its copies share.


class Lineage(NamedTuple):
    """The documents from which cleaning steps made a source."""

    mostly_kept: tuple[Place, ...] = ()  # Only repeats and the items of tasks were dropped from these.
    partly_kept: tuple[Place, ...] = ()  # A user's function chose among these, perhaps to split them in two.
    removed: tuple[Place, ...] = ()  # The tasks whose items were dropped.


class Origin(NamedTuple):
    """The text of a token cache."""

    cache: Hashable  # It is equal for tokens that hold the same ids.
    places: tuple[Place, ...] = ()  # The documents that were tokenized, in order, if they are known.
    lineage: Lineage = Lineage()
    fields: tuple[str, ...] = ()  # The fields of a record that were read.
    is_capped: bool = False
    is_chat: bool = False

    @property
    def text(self) -> Hashable:
        """A value that is equal for caches of the same text in the same order, whatever their tokenizers."""
        if not self.places or self.is_capped:
            return self.cache
        return tuple(place.content or place for place in self.places), self.fields

    def shares_documents_with(self, held_out: "Origin") -> bool:
        if self.fields != held_out.fields or (held_out.places and set(held_out.places) <= set(self.lineage.removed)):
            return False
        ours, theirs = (each.places + each.lineage.mostly_kept for each in (self, held_out))
        return _overlap(ours + self.lineage.partly_kept, theirs) or _overlap(ours, held_out.lineage.partly_kept)


def as_portion(tokens: Any) -> Portion:
    return tokens if isinstance(tokens, Portion) else Portion(tokens)


def origin_of(tokens: Any) -> Origin:
    """Return the origin of the whole cache, also for a `Portion` of it."""
    whole = as_portion(tokens).tokens
    if isinstance(whole, InputName) and whole.step and not whole.name:
        whole = whole.step
    if isinstance(whole, ExecutorStep):
        return _origin_of_step(whole)
    place = _place_of(whole.bin if isinstance(whole, MegatronPair) else whole, None)
    return Origin(place.content or place)


@functools.lru_cache(1024)  # The runs of a sweep share their tokens.
def _origin_of_step(step: ExecutorStep) -> Origin:
    if not isinstance(config := unwrap_versioned_value(step.config), TokenizeConfig):
        return Origin(_key_of(step))
    chat, source = config.format, config.source
    fields = chat.record_fields if chat else (source.text_field,)
    return Origin(_key_of(step), _places_of(source), _lineage_of(source), fields, bool(config.max_tokens), bool(chat))


def _places_of(source: Corpus) -> tuple[Place, ...]:
    return tuple(_place_of(file, source) for file in source.files)


def _lineage_of(source: Corpus) -> Lineage:
    mostly_kept: list[Place] = []
    partly_kept: list[Place] = []
    removed: list[Place] = []
    for file in source.files:
        config = getattr(file.step if isinstance(file, InputName) else file, "config", None)
        if not isinstance(config, CurationConfig):
            continue
        earlier = _lineage_of(config.source)
        kept = mostly_kept if isinstance(config, DedupConfig | DecontaminateConfig) else partly_kept
        kept += (*_places_of(config.source), *earlier.mostly_kept)
        partly_kept += earlier.partly_kept
        removed += earlier.removed
        if isinstance(config, DecontaminateConfig):
            removed += (place for task in config.tasks.values() for place in _places_of(task.source))
    return Lineage(tuple(mostly_kept), tuple(partly_kept), tuple(removed))


@functools.lru_cache(1024)
def _key_of(step: ExecutorStep) -> Hashable:
    return step if isinstance(step, SearchStep) else identity_digest([step])


def _place_of(file: Any, source: Corpus | None) -> Place:
    if isinstance(file, ExecutorStep):
        return Place(_key_of(file), "")
    if isinstance(file, InputName):
        return Place(_key_of(file.step) if file.step else "prefix", (file.name or "").rstrip("/"))
    if isinstance(file, LocalInput):
        (values := Values()).add(versioned(file))
        is_empty = os.path.isfile(file.path) and not os.path.getsize(file.path)
        content = None if is_empty else digest_of("", None, values.by_kind[IDENTITY])
        return Place(None, os.path.realpath(file.path), content)
    url = str(file).rstrip("/")
    revision = source.revision if source and not is_on_hub(url) else None  # A URL on the hub holds its revision.
    listing = source.listing if source and is_on_web_server(url) else None
    return Place(("remote", revision, listing), url)


@functools.lru_cache(1024)
def _overlap(trained: tuple[Place, ...], held_out: tuple[Place, ...]) -> bool:
    return _any_inside(trained, held_out) or _any_inside(held_out, trained) or _has_copies(trained, held_out)


def _has_copies(trained: tuple[Place, ...], held_out: tuple[Place, ...]) -> bool:
    """Whether held-out files are trained on under other names. Only files of equal size are read."""
    sizes = _local_documents(held_out)
    wanted = set(sizes.values())
    digests = {file_digest(path) for path, size in _local_documents(trained).items() if size in wanted}
    copied = sum(size for path, size in sizes.items() if digests and file_digest(path) in digests)
    return copied > _SHARE_OF_CHANCE_COPIES * sum(sizes.values())


def _local_documents(places: tuple[Place, ...]) -> dict[str, int]:
    """Return the size of each file of documents on this machine's disk."""
    tops = [place.path for place in places if place.root is None]
    paths = [path for top in tops for path in (files_in(top) if os.path.isdir(top) else [top])]
    return {path: os.path.getsize(path) for path in paths if not (is_no_document(path) or is_named_like_a_note(path))}


def _any_inside(inner: tuple[Place, ...], outer: tuple[Place, ...]) -> bool:
    """Whether a place of `inner` is one of `outer`, lies in one of its folders, or matches one of its globs."""
    known = {(place.root, place.path) for place in outer}
    globs = [place for place in outer if place.root is not None and is_glob(place.path)]
    for root, path, _ in inner:
        parts = path.split("/")
        if any((root, "/".join(parts[:count])) in known for count in range(len(parts) + 1)):
            return True
        if any(glob.root == root and _matches(path, glob.path) for glob in globs):
            return True
    return False


def _matches(path: str, pattern: str) -> bool:
    return fnmatch.fnmatchcase(path, pattern) and ("**" in pattern or path.count("/") == pattern.count("/"))
