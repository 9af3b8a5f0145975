"""Give the user's modules in a worker the values that they have in the driver.

A worker imports the modules itself, and then compares each value that the step reads with the driver's. If they are
equal, the worker keeps its own object. If not, it uses a copy of the driver's. Pickles refer to these values by number,
so that names which share an object in the driver share one in the worker too.
"""

import contextlib
import importlib
import io
import pickle
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from executor.identity.fingerprints import SCALARS, fingerprint
from executor.identity.modules import adopt_users_packages, is_installed, loaded_users_packages, text_of_file
from executor.identity.reach import MOST_GLOBAL_BYTES, Place
from executor.process.imports import show_as_planned
from executor.process.messages import Setting, Setup
from executor.process.pickling import dumps
from infra import InputError

_ABSENT = object()


class Collector:
    """Runs in the driver: fingerprints and pickles the values at a set of places."""

    def __init__(self, places: dict[Place, str], modules: Iterable[str]) -> None:
        self._values: list[Any] = []
        self._numbers: dict[int, int] = {}  # By the value's id.
        self._pickles: dict[int, bytes | None] = {}
        self._being_pickled: set[int] = set()
        self._texts: dict[str, str] = {}
        found: dict[int, tuple[str, str, list[Place]]] = {}
        for place in sorted(places, key=lambda place: len(place.path)):  # Set a global before the values inside it.
            if chosen := _part_to_send(place):
                part, value, text = chosen
                number = (
                    len(self._values)
                    if type(value) in SCALARS
                    else self._numbers.setdefault(id(value), len(self._values))
                )
                if number == len(self._values):
                    self._values.append(value)
                found.setdefault(number, (places[place], text, []))[2].append(part)
        settings = [Setting(name, text, parts, self._pickle(number)) for number, (name, text, parts) in found.items()]
        wanted = {*modules, *(place.module for place in places)}
        in_order = [name for name in sys.modules if name in wanted]
        self.setup = Setup(in_order, loaded_users_packages(), list(sys.argv), settings, self._texts)

    def dumps(self, value: Any) -> bytes:
        pickled = dumps(value, self._number_of if self._numbers else None, files := set[str]())
        self._texts |= {file: text_of_file(file) for file in files - self._texts.keys() if not is_installed(file)}
        return pickled

    def _number_of(self, value: Any) -> int | None:
        """Return the number that refers to a value in a pickle, or None to pickle a copy.

        A reference back to a value that is still being pickled is copied, since a worker builds one value at a time.
        """
        number = self._numbers.get(id(value))
        return None if number is None or number in self._being_pickled or self._pickle(number) is None else number

    def _pickle(self, number: int) -> bytes | None:
        if number not in self._pickles:
            self._being_pickled.add(number)
            try:
                self._pickles[number] = self.dumps(self._values[number])
            except Exception:  # This matters only if the worker's own value turns out to differ.
                self._pickles[number] = None
            self._being_pickled.remove(number)
        return self._pickles[number]


class Restorer:
    """Runs in a worker: imports the user's modules, and replaces the values that differ from the driver's."""

    def __init__(self, setup: Setup) -> None:
        self._settings = setup.settings
        self._values: dict[int, Any] = {}
        for file, text in setup.texts.items():
            show_as_planned(file, text)
        adopt_users_packages(setup.users_packages)
        own_argv, sys.argv = sys.argv, setup.argv  # A module may parse flags when it is imported.
        try:
            for module in setup.modules:
                importlib.import_module(module)
        finally:
            sys.argv = own_argv
        for number, setting in enumerate(self._settings):
            for place in setting.places:
                if (value := self._value(number)) is not _value_at(place):
                    _assign(place, value)
        for number, setting in enumerate(self._settings):
            if _is_imported_by_name(self._values[number]) and _exact_text(self._values[number]) != setting.text:
                raise _cannot_restore(setting)

    def loads(self, data: bytes) -> Any:
        unpickler = _Unpickler(io.BytesIO(data))
        unpickler.value_by_number = self._value
        return unpickler.load()

    def _value(self, number: int) -> Any:
        if number not in self._values:
            setting = self._settings[number]
            if (own := _value_at(setting.places[0])) is not _ABSENT and _exact_text(own) == setting.text:
                self._values[number] = own
            elif setting.pickled is None:
                raise _cannot_restore(setting)
            else:
                self._values[number] = self.loads(setting.pickled)
        return self._values[number]


class _Unpickler(pickle.Unpickler):
    value_by_number: Any

    def persistent_load(self, number: Any) -> Any:
        return self.value_by_number(number)


def _part_to_send(place: Place) -> tuple[Place, Any, str] | None:
    """Choose the whole global if it has a full fingerprint (the driver may have replaced it), else the part read."""
    for length in range(1, len(place.path) + 1):
        value = _value_at(part := Place(place.module, place.path[:length]))
        is_on_the_way = length < len(place.path) and (_is_imported_by_name(value) or "__closure__" in part.path)
        if value is not _ABSENT and not is_on_the_way:
            found = fingerprint(value, most_bytes=MOST_GLOBAL_BYTES, exact=True)
            if not found.unseen:
                return part, value, found.text
    return None


def _exact_text(value: Any) -> str:
    return fingerprint(value, most_bytes=MOST_GLOBAL_BYTES, exact=True).text


def _is_imported_by_name(value: Any) -> bool:
    """Whether the value is a class or function, whose pickle contains its name but none of the values inside it."""
    return isinstance(value, type | staticmethod | classmethod) or (callable(value) and hasattr(value, "__qualname__"))


def _value_at(place: Place) -> Any:
    with contextlib.suppress(AttributeError, LookupError, TypeError, ValueError):
        return _follow(sys.modules[place.module], place.path)
    return _ABSENT


def _follow(owner: Any, path: Sequence[str | int]) -> Any:
    """Return the value at `path` inside `owner`. Class attributes are read raw, so a static method stays static."""
    for part in path:
        if isinstance(part, int):
            owner = owner[part]
        else:
            owner = vars(owner)[part] if isinstance(owner, type) else getattr(owner, part)
    return owner


def _assign(place: Place, value: Any) -> None:
    owner, name = _follow(sys.modules[place.module], place.path[:-1]), str(place.path[-1])
    try:
        setattr(owner, name, value)
    except AttributeError:  # The owner is frozen.
        object.__setattr__(owner, name, value)


def _cannot_restore(setting: Setting) -> InputError:
    return InputError(
        f"{setting.name} is not in a worker what it is in the driver, and cannot be sent; set it up when "
        f"{setting.places[0].module} is imported, or give the step unversioned=[{setting.name!r}]"
    )
