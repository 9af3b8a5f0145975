"""Say which text stands behind declared tokens, before any step has run."""

import fnmatch
import functools
import os
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

from executor import ExecutorStep, InputName, unwrap_versioned_value, versioned
from executor.identity.comparison import identity_digest
from executor.identity.values import Values, digest_of
from executor.search import SearchStep
from executor.step import LocalInput
from infra.fields import IDENTITY
from infra.storage.schemes import is_on_hub, is_on_web_server
from steps.config.mixture import MegatronPair, Portion
from steps.data.curation.dedup import DedupConfig
from steps.data.curation.functions import FilterConfig
from steps.data.sources.source import Corpus, is_glob
from steps.data.tokens.tokenize import TokenizeConfig


class Place(NamedTuple):
    """A file, a folder or a glob of documents."""

    root: Hashable  # The step, revision or listing in which `path` lies. It is None for this machine's disk.
    path: str
    content: str | None = None  # The digest of a local file, which its copies share.


class Origin(NamedTuple):
    """The text of a token cache."""

    cache: Hashable  # It is equal for tokens that hold the same ids.
    places: tuple[Place, ...] = ()  # The documents that were tokenized, in order, if they are known.
    selected_from: tuple[Place, ...] = ()  # The documents from which filters and deduplication chose those.
    fields: tuple[str, ...] = ()  # The fields of a record that were read.
    is_capped: bool = False
    is_chat: bool = False

    @property
    def text(self) -> Hashable:
        """A value that is equal for caches of the same text in the same order, whatever their tokenizers."""
        if not self.places or self.is_capped:
            return self.cache
        return tuple(place.content or place for place in self.places), self.fields

    def shares_documents_with(self, other: "Origin") -> bool:
        return self.fields == other.fields and (
            _any_overlap(self.places, other.places + other.selected_from)
            or _any_overlap(other.places, self.selected_from)
        )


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
    fields = (chat.messages, chat.prompt, chat.completion) if chat else (source.text_field,)
    places = tuple(_place_of(file, source) for file in source.files)
    return Origin(_key_of(step), places, (*_selected_from(source),), fields, bool(config.max_tokens), bool(chat))


def _selected_from(source: Corpus) -> Iterator[Place]:
    for file in source.files:
        config = getattr(file.step if isinstance(file, InputName) else file, "config", None)
        if isinstance(config, FilterConfig | DedupConfig):
            yield from (_place_of(each, config.source) for each in config.source.files)
            yield from _selected_from(config.source)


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


def _any_overlap(ones: tuple[Place, ...], others: tuple[Place, ...]) -> bool:
    if not {place.content for place in ones if place.content}.isdisjoint(place.content for place in others):
        return True
    return _any_inside(ones, others) or _any_inside(others, ones)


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
