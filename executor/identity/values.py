"""Sort everything in a config into identity, recorded and runtime values, each under the path of its field."""

import dataclasses
import functools
import hashlib
import json
import sys
import types
from collections import deque
from collections.abc import Generator, Mapping, MappingView
from typing import Any, NamedTuple

from executor.identity.fingerprints import LOGGER_TEXT, SCALARS, extra_attributes, fingerprint, is_logger
from executor.identity.functions import import_path
from executor.identity.literals import literal, tag_of
from executor.identity.local_files import content_digest
from executor.identity.modules import is_own, is_users
from executor.identity.texts import file_text
from executor.step import InputName, LocalInput, OutputName, PathMarker, UnversionedValue, VersionedValue
from infra import IdentityConfig, InputError, ResourceConfig
from infra.fields import ADDED, IDENTITY, KIND, RECORDED, RUNTIME, FieldKind
from infra.storage.schemes import is_remote

SCHEME = 1
ROOT = "config"

# Besides the three kinds, a value's mode can be "no declaration" or "inside an explicit `versioned`".
_UNMARKED, _VERSIONED = "unmarked", "versioned"
_KIND_UNDER: dict[str, FieldKind] = {
    _UNMARKED: RECORDED,
    _VERSIONED: IDENTITY,
    IDENTITY: IDENTITY,
    RECORDED: RECORDED,
    RUNTIME: RUNTIME,
}
_DEEPEST_OBJECT = 4
_COMMONEST = frozenset({str, int, float, bool})
_compact_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


class Reference(NamedTuple):
    field: str
    kind: FieldKind
    input: InputName


class Values:
    """A config, flattened. References to steps are kept apart until those steps' paths are known."""

    __slots__ = (
        "by_kind",
        "classes",
        "code",
        "files",
        "grown",
        "identities",
        "inexact",
        "may_hold_dicts",
        "references",
        "untracked_files",
        "urls",
    )

    def __init__(self) -> None:
        self.by_kind: dict[str, dict[str, str]] = {IDENTITY: {}, RECORDED: {}, RUNTIME: {}}
        self.references: list[Reference] = []
        self.code: list[Any] = []  # Functions and classes that the config holds, or is made of.
        self.files: dict[LocalInput, str] = {}  # The digest of each local input that bears on the result.
        self.untracked_files: tuple[str, ...] = ()  # The paths of the other local inputs.
        self.grown: tuple[str, ...] = ()  # Fields declared with `added_field` that differ from their default.
        self.urls: tuple[str, ...] = ()  # The strings and hardcoded paths that are URLs.
        self.identities = 0
        self.may_hold_dicts = False
        # Canonical text enters paths, so it can never be extended. These two record what it leaves out.
        self.inexact: dict[str, Any] = {}  # By field, each value that its text does not describe completely.
        self.classes: tuple[type, ...] = ()  # The classes of the named tuples in the config.

    def add(self, value: Any, field: str = "", mode: str = _UNMARKED, objects: int = 0) -> None:
        cls = type(value)
        if cls in _COMMONEST:
            self._put(field, _KIND_UNDER[mode], literal(value) or "")
            if cls is str and is_remote(value):
                self.urls += (value,)
        elif cls is VersionedValue:
            self.add(value.value, field, _VERSIONED, objects)
        elif cls is UnversionedValue:
            self.add(value.value, field, RUNTIME, objects)
        elif cls is InputName or isinstance(value, PathMarker):
            if objects:
                raise InputError(
                    f"{field} is inside a plain object, where a marker cannot be replaced; use a dataclass"
                )
            self._add_path(value, field, mode)
        elif hasattr(cls, "__dataclass_fields__"):
            self._add_dataclass(value, field, mode, objects)
        elif cls is not list and isinstance(value, Mapping):
            if cls is not dict or not SCALARS.issuperset(map(type, value)):
                self._note_inexact(value, field, mode, objects)
            self.may_hold_dicts = True
            keyed = [(f"{field}[{self._key(key, field, mode)}]", item) for key, item in value.items()]
            self._add_container("dict", keyed, field, mode, objects)
        elif isinstance(value, tuple) and hasattr(value, "_fields"):
            if mode != RUNTIME:
                self.classes += (cls,)
            named = [(_subfield(field, name), item) for name, item in zip(value._fields, value, strict=True)]
            self._add_container(tag_of(cls), named, field, mode, objects)
        elif isinstance(value, list | tuple):
            if cls not in (list, tuple):
                self._note_inexact(value, field, mode, objects)
            numbered = [(f"{field}[{index}]", item) for index, item in enumerate(value)]
            self._add_container("list" if isinstance(value, list) else "tuple", numbered, field, mode, objects)
        elif isinstance(value, set | frozenset):
            if cls not in (set, frozenset) or not SCALARS.issuperset(map(type, value)):
                self._note_inexact(value, field, mode, objects)
            members = [(f"{field}{{{self._key(item, field, mode)}}}", item) for item in value]
            self._add_container("set", members, field, mode, objects)
        else:
            if cls not in SCALARS:
                self._note_inexact(value, field, mode, objects)
            self._add_other(value, field, mode, objects)

    def _note_inexact(self, value: Any, field: str, mode: str, objects: int) -> None:
        if mode != RUNTIME and not objects:  # An enclosing object is noted as a whole.
            self.inexact[field or ROOT], self.may_hold_dicts = value, True

    def _put(self, field: str, kind: FieldKind, text: str) -> None:
        self.identities += kind == IDENTITY
        self.by_kind[kind][sys.intern(field or ROOT)] = sys.intern(text) if type(text) is str else text

    def _add_path(self, marker: Any, field: str, mode: str) -> None:
        kind = IDENTITY if mode == _UNMARKED else _KIND_UNDER[mode]
        if isinstance(marker, OutputName):
            self._put(field, _KIND_UNDER[mode], f"output({literal(marker.name or '')})")
        elif isinstance(marker, LocalInput) and kind == RUNTIME:
            self.untracked_files += (marker.path,)
            self._put(field, kind, "file")
        elif isinstance(marker, LocalInput):
            self.files[marker] = content_digest(marker)
            self._put(field, kind, file_text(self.files[marker]))
        else:
            self.identities += kind == IDENTITY
            reference = marker if isinstance(marker, InputName) else InputName(marker)
            self.references.append(Reference(field or ROOT, kind, reference))
            if reference.name and is_remote(reference.name):
                self.urls += (reference.name,)

    def _add_dataclass(self, config: Any, field: str, mode: str, objects: int) -> None:
        if mode == _UNMARKED and isinstance(config, IdentityConfig):
            mode = IDENTITY
        elif mode != _VERSIONED and isinstance(config, ResourceConfig):
            mode = RUNTIME
        if mode != RUNTIME:
            self.code.append(type(config))
            if not _is_known_by_name(config.__class__):
                self._note_inexact(type(config), field, mode, objects)
            for name, value in extra_attributes(config).items():
                self._note_inexact(value, _subfield(field, name), mode, objects)
        before = self.identities
        for name, declared, default in _fields(config.__class__):
            value, inner = getattr(config, name, None), _subfield(field, name)
            if default is not None:
                if value is default[0] or _flatten(value) == _flatten(default[0]):
                    if value is not default[0] and fingerprint(value).text != fingerprint(default[0]).text:
                        self._note_inexact(value, inner, mode, objects)
                    continue
                self.grown += (inner,)
            overruled = mode in (_VERSIONED, RUNTIME) or (mode, declared) == (RECORDED, IDENTITY)
            self.add(value, inner, mode if overruled else declared or mode, objects)
        self._put(field, IDENTITY if self.identities > before else _KIND_UNDER[mode], tag_of(type(config)))

    def _add_container(self, tag: str, items: list[tuple[str, Any]], field: str, mode: str, objects: int) -> None:
        before = self.identities
        if len(dict(items)) < len(items) and _KIND_UNDER[mode] == IDENTITY:
            raise InputError(f"{field or ROOT} has two keys that cannot be told apart; use strings as keys")
        for inner, item in items:
            self.add(item, inner, mode, objects)
        self._put(field, IDENTITY if self.identities > before else _KIND_UNDER[mode], tag)

    def _add_other(self, value: Any, field: str, mode: str, objects: int) -> None:
        kind, text = _KIND_UNDER[mode], literal(value)
        if isinstance(value, deque | MappingView | Generator) and kind != RUNTIME:
            raise InputError(
                f"{field or ROOT} is {_describe_type(value)}, whose items would go unseen; wrap it in list()"
            )
        if text is None and kind == IDENTITY:
            what = "a lambda or a nested function" if isinstance(value, types.FunctionType) else _describe_type(value)
            raise InputError(
                f"{field or ROOT} would enter the step's path, but {what} has no stable encoding; "
                "use plain data, a dataclass or a top-level function, or wrap it in unversioned()"
            )
        if text is None and is_logger(value):
            self._put(field, kind, LOGGER_TEXT)
            return
        if kind != RUNTIME and (callable(value) or text is None):
            self.code.append(value if callable(value) else type(value))
        if text is None and kind == RECORDED and not callable(value) and objects < _DEEPEST_OBJECT:
            for name, item in ({} if isinstance(value, types.ModuleType) else attributes_of(value)).items():
                if not name.startswith("_") or is_users(type(value).__module__):
                    self.add(item, _subfield(field, name), mode, objects + 1)
        self._put(field, kind, text or f"<{type(value).__name__}>")

    def _key(self, key: Any, field: str, mode: str) -> str:
        if text := literal(key):
            return text
        inner = Values()
        inner.add(key, field, _VERSIONED if _KIND_UNDER[mode] == IDENTITY else RECORDED)
        if inner.references:
            raise InputError(f"{field or ROOT} has a step as a key or in a set; put steps in a list, or as dict values")
        parts = {**inner.by_kind[IDENTITY], **inner.by_kind[RECORDED]}
        return "(" + ", ".join(f"{name[len(field) :]}={text}" for name, text in sorted(parts.items())) + ")"


def attributes_of(value: Any) -> dict[str, Any]:
    slots = [
        name
        for cls in type(value).__mro__
        for name, member in vars(cls).items()
        if isinstance(member, types.MemberDescriptorType) and "__slots__" in vars(cls)
    ]
    return {name: getattr(value, name, None) for name in slots} | dict(getattr(value, "__dict__", {}))


def digest_of(name: str, version: int | str | None, identity: dict[str, str]) -> str:
    canonical = _compact_json([SCHEME, name, version, sorted(identity.items())])
    return hashlib.sha256(canonical.encode()).hexdigest()


@functools.cache
def _fields(cls: type) -> list[tuple[str, str | None, tuple[Any] | None]]:
    """List each field's name, its declared kind and, for an added field, its default in a 1-tuple."""
    return [
        (field.name, field.metadata.get(KIND), (field.metadata[ADDED],) if ADDED in field.metadata else None)
        for field in dataclasses.fields(cls)
    ]


@functools.cache
def _is_known_by_name(cls: type) -> bool:
    """Whether a class's bare name is enough to record.

    It is not for a library's class, since two libraries can use the same name. Any other class's code is recorded.
    """
    return is_users(cls.__module__) or is_own(cls.__module__) or import_path(cls) is None


def _flatten(value: Any) -> object:
    """Return a comparable form of a value, in which `1` differs from `True` but equals `versioned(1)`."""
    values = Values()
    values.add(value, mode=RECORDED)
    return {name: text for kind in values.by_kind.values() for name, text in kind.items()}, values.references


def _subfield(field: str, name: str) -> str:
    return f"{field}.{name}" if field else name


def _describe_type(value: Any) -> str:
    return f"a value of type {type(value).__name__}"
