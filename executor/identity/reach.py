"""Follow a step's function and config through the live objects that they reach, and record each value on the way.

`code.py` records the source text. This records what the source does not show: globals, class attributes, closures, and
whatever a config's canonical text leaves out. A value that cannot be recorded is named instead.
"""

import builtins
import contextlib
import dataclasses
import enum
import importlib.util
import inspect
import math
import os
import sys
import types
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from executor.identity import bytecode, syntax
from executor.identity.comparison import identity_digest
from executor.identity.fingerprints import Fingerprint, fingerprint, may_name_a_file
from executor.identity.functions import captured_by, import_path, is_users_code, look_up, module_of
from executor.identity.literals import tag_of
from executor.identity.modules import index_of_users, is_own, is_users, source_of
from executor.identity.orders import orders_in, orders_used_by
from executor.identity.texts import digest_text
from executor.identity.values import Values
from executor.step import UnversionedValue
from infra import InputError

MOST_GLOBAL_BYTES = 2**28

_ABSENT = object()
_SET_BY_PYTHON = {"__builtins__", "__cached__", "__doc__", "__file__", "__loader__", "__name__", "__package__"}
_SET_BY_PYTHON |= {"__annotations__", "__path__", "__spec__", "__warningregistry__"}
# A worker sees what these functions do with a file, so a name that is given to one need not be guessed at.
_SEEN_AS_THEY_RUN = ("open", "open_file", "exists", "isfile", "remove")
_DYNAMIC_CODE_NOTE = "what it leads to is known only when the step runs; to track that, name it directly"
_DYNAMIC_LOADERS = {
    "builtins": ("eval", "exec", "globals", "__import__"),
    "importlib": ("import_module",),
    "importlib.util": ("spec_from_file_location",),
    "runpy": ("run_module", "run_path"),
    "sys": ("modules",),
}


class Place(NamedTuple):
    """The location of a value in a user's module, as a path of attribute names and closure cell indexes."""

    module: str
    path: tuple[str | int, ...]


@dataclass
class Reach:
    details: dict[str, str] = field(default_factory=dict)  # Fingerprints of the function and of config fields.
    reads: dict[str, str] = field(default_factory=dict)  # Globals and class attributes, by name.
    untracked: dict[str, str] = field(default_factory=dict)  # By name: why it is not tracked, and how to fix that.
    variables: set[str] = field(default_factory=set)  # The environment variables that the code reads by name.
    unversioned: set[str] = field(default_factory=set)  # The globals that are wrapped in `unversioned`.
    places: dict[Place, str] = field(default_factory=dict)  # Values that a worker gets from the driver, with names.
    modules: set[str] = field(default_factory=set)  # The modules that a worker imports first, as the driver did.
    stepstone: set[syntax.Name] = field(default_factory=set)  # The parts of Stepstone that are used directly.
    orders: dict[str, str] = field(default_factory=dict)  # The order of the dicts that the code may iterate over.
    omitted: set[str] = field(default_factory=set)  # The values whose fingerprints leave out a logger or a credential.
    strings: set[str] = field(default_factory=set)  # The texts in its code and values that may name a file.
    opened: set[str] = field(default_factory=set)  # The files that its code opens or looks for by a literal name.
    files: set[str] = field(default_factory=set)  # The user's source files that it reaches.


@dataclass
class _Findings(Reach):
    """What one function, class or module adds to a `Reach`. Two modules can share a name, so it can have many texts."""

    texts: dict[tuple[str, str], str] = field(default_factory=dict)  # By name and owner.
    further: list[Any] = field(default_factory=list)  # The functions, classes and modules to examine next.

    def take(self, name: str, found: Fingerprint) -> None:
        self.further += found.code
        self.strings.update(found.file_names)
        if found.omits:
            self.omitted.add(name)
        if found.steps:
            with contextlib.suppress(InputError, RecursionError):
                self.texts[f"{name} (its steps)", ""] = digest_text("steps", identity_digest(found.steps))
        if found.unseen:
            self.untracked[name] = f"it {found.unseen[0]}; to track it, make it inside the step from plain values"


class ReachReader:
    """Finds what steps reach, examining each function, class and value once. Use a new reader if values may change."""

    def __init__(self) -> None:
        self._findings: dict[int, tuple[Any, _Findings]] = {}
        self._fingerprints: dict[tuple[int, bool, str], tuple[Any, Fingerprint]] = {}
        self._reaches: dict[tuple[object, ...], Reach] = {}

    def read(self, fn: Any, values: Values) -> Reach:
        classes = [*dict.fromkeys(each for each in values.code if isinstance(each, type)), *values.classes]
        fingerprints = {name: self._fingerprint(value, is_global=False) for name, value in values.inexact.items()}
        fingerprints["fn"] = self._fingerprint(fn, is_global=False)
        key = (*map(id, classes), *((name, id(found)) for name, found in fingerprints.items()))
        if key not in self._reaches:
            first = _Findings(further=[*classes])
            for name, found in fingerprints.items():
                first.take(name, found)
            subjects = values.inexact | {"fn": fn}
            first.orders = orders_in(fn, "fn")
            details = {
                name: found.text for name, found in fingerprints.items() if not _is_own_definition(subjects[name])
            }
            self._reaches[key] = self._gather(first, Reach(details))
        return self._reaches[key]

    def _gather(self, first: _Findings, reach: Reach) -> Reach:
        parts, seen = [first], set()
        for part in parts:
            for thing in part.further:
                if id(thing) not in seen:
                    seen.add(id(thing))
                    parts.append(self._examine(thing))
        by_name = defaultdict(list)
        for (name, _), text in sorted({each for part in parts for each in part.texts.items()}):
            by_name[name].append(text)
        orders = defaultdict(list)
        for name, text in sorted({each for part in parts for each in part.orders.items()}):
            orders[name].append(text.split())
        reach.orders = {name: " ".join(map("".join, zip(*texts, strict=True))) for name, texts in orders.items()}
        reach.reads = {name: " | ".join(dict.fromkeys(texts)) for name, texts in by_name.items()}
        for part in parts:
            reach.untracked |= part.untracked
            reach.variables |= part.variables
            reach.unversioned |= part.unversioned
            reach.places |= part.places
            reach.modules |= part.modules
            reach.stepstone |= part.stepstone
            reach.omitted |= part.omitted
            reach.strings |= part.strings
            reach.opened |= part.opened
            reach.files |= part.files
        # Another module has a tracked global of the same name.
        reach.unversioned -= {name.partition(".")[0] for name in reach.reads}
        return reach

    def _fingerprint(self, value: Any, *, name: str = "", is_global: bool = True) -> Fingerprint:
        if (key := (id(value), is_global, name if type(value) is str else "")) not in self._fingerprints:
            found = fingerprint(value, name=name, most_bytes=MOST_GLOBAL_BYTES if is_global else math.inf)
            self._fingerprints[key] = value, found
        return self._fingerprints[key][1]

    def _examine(self, thing: Any) -> _Findings:
        if id(thing) not in self._findings:
            self._findings[id(thing)] = thing, (found := _Findings())
            if isinstance(thing, types.ModuleType):
                self._follow_module(thing, bytecode.Read(thing.__name__, ()), found)
            elif is_own(module := module_of(thing)):
                name = thing.__code__.co_qualname if isinstance(thing, types.FunctionType) else thing.__qualname__
                found.stepstone.add((module, (name.partition(".")[0],)))
            elif isinstance(thing, type):
                self._examine_class(thing, found)
            else:
                self._examine_function(thing, found)
        return self._findings[id(thing)][1]

    def _examine_function(self, function: Any, found: _Findings) -> None:
        package = function.__globals__.get("__package__") or ""
        variables: dict[str, Any] = {}
        for read in dict.fromkeys(bytecode.reads_of(function.__code__, package)):
            if read.module:
                self._follow_import(read.module, read, found)
            else:
                self._follow(module_of(function), function.__globals__, read, found)
            if read.key and may_name_a_file(read.key) and read.names:
                (found.opened if read.names[-1] in _SEEN_AS_THEY_RUN else found.strings).add(read.key)
            namespace = _users_namespace(read.module) if read.module else function.__globals__
            variables |= {name: namespace[name] for name in read.names[:1] if name in namespace}
        for name, value in (variables | captured_by(function)).items():
            if name not in found.untracked:
                found.orders |= orders_used_by(function, name, value, name)
        found.files.add(function.__code__.co_filename)
        for module, is_for_effects in bytecode.imports_of(function.__code__, package):
            top = module.partition(".")[0]
            found.modules |= {name for name in (module, module.rpartition(".")[0]) if _is_imported_by_worker(name)}
            if top not in sys.modules and importlib.util.find_spec(top) is None:
                found.untracked[top] = "the step imports it, and the driver cannot find it; put it on the driver's path"
            elif is_for_effects and module not in sys.modules and source_of(module):
                self._follow_source(module, (), found)
        found.places |= _places_in_function(function.__module__, tuple(function.__qualname__.split(".")))

    def _examine_class(self, cls: type, found: _Findings) -> None:
        module, tag, members = module_of(cls), tag_of(cls), dict(_members(cls))
        if not is_users(module) and import_path(cls):
            return
        bases = [base for base in cls.__bases__ if is_users(module_of(base)) or is_own(module_of(base))]
        others = [import_path(base) or base.__name__ for base in cls.__bases__ if base not in bases]
        found.further += bases
        if members or others not in ([], ["builtins.object"]):
            found.texts[f"{tag}.__dict__", module] = fingerprint([others, sorted(members)]).text
        members = {name: value for name, value in members.items() if not _is_generated(value)}
        for name, value in members.items():
            self._record(f"{tag}.{name}", module, value, found)
            found.orders |= orders_in(value, f"{tag}.{name}")
        if attributes := vars(cls).get("__attrs_attrs__"):
            declared = [(each.name, each.default, each.converter) for each in attributes]
            self._record(f"{tag}.__attrs_attrs__", module, declared, found)
        found.files |= _file_of(module)
        if _is_imported_by_worker(module) and import_path(cls):
            path = tuple(cls.__qualname__.split("."))
            defaults = [name for name in getattr(cls, "__dataclass_fields__", ()) if _is_data(vars(cls).get(name))]
            found.places |= {Place(module, (*path, name)): f"{tag}.{name}" for name in (*members, *defaults)}
            for constructor in ("__init__", "__new__"):
                if not _is_generated(vars(cls).get(constructor)):
                    found.places |= _places_in_function(module, (*path, constructor))

    def _follow_import(self, module: str, read: bytecode.Read, found: _Findings) -> None:
        """Follow a name inside a module that the driver may not have imported."""
        if is_own(module):
            found.stepstone.add((module, read.names))
        elif loaded := sys.modules.get(module):
            self._follow_module(loaded, read, found)
        elif is_users(module):
            self._follow_source(module, read.names, found)
        elif read.names[:1] and read.names[0] in _DYNAMIC_LOADERS.get(module, ()):
            found.untracked[f"{module}.{read.names[0]}"] = _DYNAMIC_CODE_NOTE

    def _follow_module(self, module: types.ModuleType, read: bytecode.Read, found: _Findings) -> None:
        name, namespace = module.__name__, vars(module)
        first = read.names[0] if read.names else "__dict__"
        if is_own(name):
            found.stepstone.add((name, read.names))
        elif not is_users_code(module):
            if isinstance(inner := namespace.get(first), types.ModuleType):
                self._follow_module(inner, read._replace(names=read.names[1:]), found)
            else:
                _note_if_dynamic(inner, read, found)
        elif first == "__dict__":  # The module itself is passed around, so any of it may be used.
            for each, value in list(namespace.items()):
                if not isinstance(value, types.ModuleType):
                    self._follow(name, namespace, bytecode.Read(name, (each,)), found)
        elif first in namespace:
            self._follow(name, namespace, read, found)
        else:
            self._follow(name, namespace, bytecode.Read(name, ("__getattr__",)), found)
            self._follow_source(name, read.names, found)

    def _follow(self, module: str, namespace: dict[str, Any], read: bytecode.Read, found: _Findings) -> None:
        """Record the value that a global, or an attribute of one, has now."""
        first, *attributes = read.names
        if first in _SET_BY_PYTHON:
            return
        if (value := namespace.get(first, _ABSENT)) is _ABSENT:
            _note_if_dynamic(getattr(builtins, first, None), read, found)
            return
        if _note_if_dynamic(value, read, found):
            return
        path = [first]
        if isinstance(value, types.ModuleType):
            self._follow_module(value, read._replace(names=tuple(attributes)), found)
            if value.__name__.rpartition(".")[2] == first:
                return
            found.texts[first, module] = f"<module {value.__name__}>"
        elif isinstance(value, UnversionedValue):
            found.unversioned.add(first)
        elif origin := _library_origin(module, first, value):
            found.texts[first, module] = f"<{origin}>"
            return
        else:
            while attributes and (inner := _stored_attribute(value, attributes[0])) is not _ABSENT:
                value = inner
                path.append(attributes.pop(0))
            self._record(".".join(path), module, value, found)
        if _is_imported_by_worker(module) and vars(sys.modules[module]) is namespace:
            found.places[Place(module, tuple(path))] = ".".join(path)

    def _follow_source(self, module: str, names: tuple[str, ...], found: _Findings) -> None:
        """Follow names through source text alone, for a module that the step imports but the driver has not."""

        def index_of(name: str) -> syntax.ModuleIndex | None:
            return index_of_users(name) if name == module or name not in sys.modules else None

        for (owner, dotted), index in syntax.reached([(module, names)], index_of):
            if index is None:
                if owner in sys.modules or is_own(owner):
                    self._follow_import(owner, bytecode.Read(owner, dotted), found)
            elif statements := index.statements.get(name := dotted[0]):
                found.files |= _file_of(owner)
                if (value := syntax.constant_value(statements, _ABSENT)) is not _ABSENT:
                    self._record(name, owner, value, found)
                    continue
                found.texts[f"{name}.__code__", owner] = f"<source {syntax.digest(statements)[:16]}>"
                if syntax.computes_on_import(statements):
                    found.untracked[name] = (
                        f"it gets its value when the step imports {owner}; to track it, import {owner} at the top too"
                    )

    def _record(self, name: str, owner: str, value: Any, found: _Findings) -> None:
        found.take(name, described := self._fingerprint(value, name=name))
        found.files |= _file_of(owner)
        found.texts[name, owner] = described.text


def _is_own_definition(value: Any) -> bool:
    """Whether the value is one of Stepstone's functions or classes, which the digest of its source already covers."""
    return isinstance(value, type | types.FunctionType) and is_own(module_of(value)) and bool(import_path(value))


def _note_if_dynamic(value: Any, read: bytecode.Read, found: _Findings) -> bool:
    """If the value leads to something that is known only when the step runs, note that in `found` and return True."""
    if value is os.environ or value is os.getenv:
        if read.is_discarded and read.names[-1] in ("setdefault", "update", "pop"):
            return True
        if read.key:
            found.variables.add(read.key)
        elif read.names[-1] not in ("get", "getenv"):  # A worker notes each variable that is read by name.
            found.untracked["os.environ"] = "the step may read all of it; only what it reads by name is tracked"
    elif value is sys.argv:
        found.untracked["sys.argv"] = "a step has no command line; to track a flag, pass it in the config"
    elif name := _dynamic_loader_name(value):
        found.untracked[name] = _DYNAMIC_CODE_NOTE
    else:
        return False
    return True


def _dynamic_loader_name(value: Any) -> str | None:
    for module, names in _DYNAMIC_LOADERS.items():
        for name in names if value is not None else ():
            if look_up(module, name) is value:
                return f"{module}.{name}".removeprefix("builtins.")
    return None


def _library_origin(module: str, name: str, value: Any) -> str | None:
    """Return the dotted name of the library callable that a global was imported as, unless it has been rebound."""
    index = index_of_users(module)
    for target in index.imports.get(name, []) if index and callable(value) else ():
        is_library = not is_users(target.module) and not is_own(target.module)
        if (
            is_library
            and target.attributes
            and getattr(sys.modules.get(target.module), target.attributes[0], 0) is value
        ):
            return f"{target.module}.{target.attributes[0]}"
    return None


def _stored_attribute(value: Any, name: str) -> Any:
    """Return an instance's plain data attribute, else `_ABSENT`: a method or property may use the whole instance."""
    if isinstance(value, type | types.FunctionType | types.ModuleType):
        return _ABSENT
    declared = inspect.getattr_static(type(value), name, None)
    if isinstance(declared, types.MemberDescriptorType):
        return getattr(value, name, _ABSENT)
    return _ABSENT if hasattr(declared, "__get__") else getattr(value, "__dict__", {}).get(name, _ABSENT)


def _members(cls: type) -> Iterator[tuple[str, Any]]:
    """Yield the methods and attributes that a class's author wrote. Fields and enum members are tracked where used."""
    skipped = {"identity_tag", "_abc_impl", *getattr(cls, "_fields", ())}
    if hasattr(cls, "_fields"):
        skipped |= {"_fields", "_make", "_replace", "_asdict", "_field_defaults"}
    if dataclasses.is_dataclass(cls):
        skipped |= {each.name for each in dataclasses.fields(cls)}
    if issubclass(cls, enum.Enum):
        skipped |= cls.__members__.keys()
    mark = "_" if issubclass(cls, enum.Enum) else "__"  # Python and libraries add names that start and end with this.
    for name, value in list(vars(cls).items()):
        if name in skipped or isinstance(value, types.MemberDescriptorType | types.GetSetDescriptorType):
            continue
        if not (name.startswith(mark) and name.endswith(mark)) or _is_written_by_user(value):
            yield name, value


def _is_written_by_user(method: Any) -> bool:
    function = inspect.unwrap(method) if callable(method) else getattr(method, "__func__", None)
    if not isinstance(function, types.FunctionType):
        return False
    return is_users(module_of(function)) and not function.__code__.co_qualname.startswith("__create_fn__")


def _is_generated(method: Any) -> bool:
    """Whether attrs wrote a method. Its hash differs in each process, and the class's fields say all that it does."""
    return isinstance(method, types.FunctionType) and method.__code__.co_filename.startswith("<attrs generated")


def _users_namespace(module: str) -> dict[str, Any]:
    return vars(sys.modules[module]) if module in sys.modules and is_users(module) else {}


def _file_of(module: str) -> set[str]:
    return {source.file} if (source := source_of(module)) else set()


def _is_data(default: Any) -> bool:
    return default is not None and not isinstance(default, types.MemberDescriptorType)


def _is_imported_by_worker(module: str) -> bool:
    """Whether a worker imports this user's module itself. The script is not imported: its values arrive as pickles."""
    return module != "__main__" and module in sys.modules and source_of(module) is not None


def _places_in_function(module: str | None, path: tuple[str, ...]) -> dict[Place, str]:
    """Return the places of the defaults, attributes and closure of the function at `path` and of those it wraps."""
    if not module or not _is_imported_by_worker(module):
        return {}
    function: Any = sys.modules[module]
    for name in path:
        function = getattr(function, "__dict__", {}).get(name)
    places, owner = dict[Place, str](), ".".join(path)
    while function is not None:
        if isinstance(function, types.FunctionType) and is_users_code(function):
            slots: list[tuple[str | int, ...]] = [(name,) for name in vars(function) if name != "__wrapped__"]
            slots += [(name,) for name in ("__defaults__", "__kwdefaults__") if getattr(function, name)]
            slots += [("__closure__", number, "cell_contents") for number in range(len(function.__closure__ or ()))]
            places |= {Place(module, (*path, *slot)): owner for slot in slots}
        is_wrapper = inspect.getattr_static(function, "__wrapped__", None) is not None
        function, path = function.__wrapped__ if is_wrapper else None, (*path, "__wrapped__")
    return places
