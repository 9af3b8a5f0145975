"""Compute a fingerprint for any value: a text that changes whenever the value does.

An object is described by what `pickle` would send to a worker, so this works for unknown types. Whatever `pickle`
cannot describe is reported as unseen. The special cases below only give some types a shorter or more stable text.
"""

import collections
import contextlib
import dataclasses
import enum
import functools
import hashlib
import inspect
import math
import re
import types
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple, cast

from executor.identity import bytecode
from executor.identity.functions import body_digest, import_path, is_users_code, module_of, shared_method_path
from executor.identity.literals import literal, tag_of
from executor.identity.modules import is_own, is_users, relative_to_project
from executor.identity.texts import digest_text, function_text
from executor.secrets import REMOVED, credential_remover, is_credential, without_keys
from executor.step import ExecutorStep, LocalInput, UnversionedValue, VersionedValue, field_names
from infra import ResourceConfig
from infra.fields import ADDED, KIND, RUNTIME
from infra.units import format_bytes

SCALARS = frozenset({type(None), bool, int, float, str, bytes, complex, range})

_LONGEST_TEXT = 80
_BYTES_PER_OBJECT = 128  # Each visited object counts as this many bytes towards the size limit.
_EXACT_LITERALS = {"date", "timedelta", "Decimal", "Fraction", "Pattern", "UUID"}
_EXACT_LITERAL_MODULES = {"datetime", "decimal", "fractions", "re", "uuid"}
_FILE_NAME = re.compile(r"[^\0\n:]*(?:\w\.\w{1,12}|[\w.]/[\w.-]+)")
_MOST_FILE_NAMES = 1000  # In one value. More than that are data, such as a list of domains.
_LOGGERS = {("logging", "Logger"), ("logging", "LoggerAdapter"), ("logging", "Handler"), ("loguru", "Logger")}
_LOGGERS |= {("structlog", "BoundLoggerLazyProxy"), ("structlog", "BoundLoggerBase")}
_LOGGERS |= {("rich", "Console"), ("rich", "Progress"), ("tqdm", "tqdm")}
LOGGER_TEXT = "<Logger>"


class Fingerprint(NamedTuple):
    text: str
    code: list[Any]  # The functions, classes and modules in the value that are the user's or Stepstone's.
    unseen: list[str]  # Why the text is incomplete, such as "holds a lock".
    steps: list[ExecutorStep]  # The steps in the value, of which the text has only the names.
    file_names: set[str]  # The strings in it that may name a file.
    omits: bool  # Whether it leaves out a logger or a credential, which a spec without `omitted` may hold.


def fingerprint(value: Any, *, name: str = "", most_bytes: float = math.inf, exact: bool = False) -> Fingerprint:
    """Fingerprint a value for a record. Its `name` may show that it is a credential.

    With `exact`, omit nothing, so that two processes of a run can be compared.
    """
    walk = _Walk(most_bytes, exact)
    try:
        return Fingerprint(
            walk.named_text(name, value),
            walk.code,
            list(dict.fromkeys(walk.unseen)),
            walk.steps,
            walk.file_names,
            walk.omits,
        )
    except RecursionError:
        reason = "is nested too deeply to record"
    except _TooLarge:
        reason = f"is larger than the {format_bytes(most_bytes)} that are recorded of a global"
    return Fingerprint(f"<{type(value).__name__}>", walk.code, [reason], walk.steps, walk.file_names, walk.omits)


def may_name_a_file(text: str) -> bool:
    return ("." in text or "/" in text) and len(text) < 256 and _FILE_NAME.fullmatch(text) is not None


def is_logger(value: Any) -> bool:
    """Whether an object only shows messages or progress. Its state holds times and ids, and bears on no result."""
    return _is_logger_class(cast(Hashable, type(value)))


@functools.cache
def _is_logger_class(cls: Any) -> bool:
    names = {(module_of(base).partition(".")[0], base.__name__) for base in cls.__mro__}
    return not names.isdisjoint(_LOGGERS)


def extra_attributes(config: Any) -> dict[str, Any]:
    """Return a dataclass's attributes other than fields and cached properties, such as `__post_init__` may set."""
    cls, attributes = type(config), getattr(config, "__dict__", {})
    if not (extra := attributes.keys() - field_names(config.__class__)):
        return {}
    return {
        name: attributes[name] for name in extra if not isinstance(getattr(cls, name, None), functools.cached_property)
    }


class _TooLarge(Exception):
    pass


class _Walk:
    def __init__(self, most_bytes: float, exact: bool) -> None:
        self._exact = exact
        self.code: list[Any] = []
        self.unseen: list[str] = []
        self.steps: list[ExecutorStep] = []
        self.file_names: set[str] = set()
        self.omits = False
        self._bytes_left = most_bytes
        # Keyed by id. Each object is kept alive here, so that its id is not reused.
        self._known: dict[int, tuple[Any, str]] = {}

    def text(self, value: Any) -> str:
        self._spend(_BYTES_PER_OBJECT)
        if type(value) in SCALARS:
            return self._scalar(value)
        if id(value) not in self._known:
            self._known[id(value)] = value, f"<enclosing object {len(self._known)}>"
            self._known[id(value)] = value, _shortened(self._describe(value), type(value))
        return self._known[id(value)][1]

    def named_text(self, name: str, value: Any) -> str:
        if type(value) is str and not self._exact and is_credential(name.strip('"'), value):
            self.omits = True
            return f'"{REMOVED}"'
        return self.text(value)

    def _spend(self, size: int) -> None:
        self._bytes_left -= size
        if self._bytes_left < 0:
            raise _TooLarge

    def _scalar(self, value: Any) -> str:
        if isinstance(value, str | bytes):
            self._spend(len(value))
        if isinstance(value, str) and not self._exact and not value.isalpha():
            if len(self.file_names) < _MOST_FILE_NAMES and may_name_a_file(value):
                self.file_names.add(value)
            cleaned = without_keys(credential_remover()(value))
            self.omits, value = self.omits or cleaned != value, cleaned
        if isinstance(value, bytes) and len(value) > _LONGEST_TEXT:
            return digest_text("bytes", _digest(value))
        if (
            isinstance(value, str)
            and value.startswith("/")
            and not self._exact
            and (inside := relative_to_project(value))
        ):
            return _shortened(f"project({literal(inside)})", str)
        return _shortened(literal(value) or "", type(value))

    def _describe(self, value: Any) -> str:
        cls = type(value)
        if cls in (list, tuple):
            items = ", ".join(map(self.text, value))
            return f"[{items}]" if cls is list else f"({items})"
        if cls is dict:
            return self._mapping(value.items())
        if cls in (set, frozenset):
            return f"set({', '.join(sorted(map(self.text, value)))})"
        if cls is types.FunctionType:
            return self._function(value)
        if issubclass(cls, type):
            return self._class(value)
        if issubclass(cls, types.ModuleType):
            self.code.append(value)
            return f"<module {value.__name__}>"
        return self._marker(value) or self._simple(value) or self._object(value)

    def _mapping(self, items: Iterable[tuple[Any, Any]]) -> str:
        keyed = sorted(((self.text(key), item) for key, item in items), key=lambda pair: pair[0])
        return "{" + ", ".join(f"{key}: {self.named_text(key, item)}" for key, item in keyed) + "}"

    def _marker(self, value: Any) -> str | None:
        cls = type(value)
        if cls is VersionedValue:
            return self.text(value.value)
        if issubclass(cls, UnversionedValue | ResourceConfig | LocalInput) and not self._exact:
            return f"<{cls.__name__}>"
        if issubclass(cls, ExecutorStep):
            self.steps.append(value)
            return f"step({literal(value.name)})"
        return None

    def _simple(self, value: Any) -> str | None:
        cls = type(value)
        package = module_of(cls).partition(".")[0]
        if package == "pathlib" and hasattr(value, "as_posix"):
            return f"Path({self.text(value.as_posix())})"
        if package in _EXACT_LITERAL_MODULES and cls.__name__ in _EXACT_LITERALS:
            return literal(value)
        if is_logger(value):
            self.omits = True
            return LOGGER_TEXT
        if (package, cls.__name__) in (("numpy", "ndarray"), ("numpy", "memmap")) and not value.dtype.hasobject:
            self._spend(value.nbytes)
            return f"array({value.dtype}, {value.shape}, {_digest(value.tobytes())})"
        if package == "numpy" and cls.__name__.startswith(("float", "int", "uint", "bool")):
            return f"numpy.{cls.__name__}({value!s})"
        if package == "numpy" and cls.__name__.endswith("DType"):
            return f"dtype({value})"
        return None

    def _function(self, function: Any) -> str:
        module = module_of(function)
        if is_users_code(function) or is_own(module):
            self.code.append(function)
        if module == function.__module__ and not is_users(module) and (path := import_path(function)):
            return f"<stepstone.{function.__qualname__}>" if is_own(module) else f"<{path}>"
        if module == "functools" and hasattr(function, "registry"):  # singledispatch, whose closure holds a cache.
            return function_text(function.__name__, _digest(self.text(dict(function.registry))))
        captured = {
            "defaults": function.__defaults__,
            "keywords": function.__kwdefaults__,
            "attributes": vars(function),
        }
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # The variable is not yet assigned.
                captured[f"cell {name}"] = None if name == "__class__" else cell.cell_contents
        code = function.__code__
        body = f"{code.co_firstlineno} {bytecode.digest(code)}" if self._exact else body_digest(function)
        return function_text(function.__name__, _digest(body + self._mapping(captured.items())))

    def _class(self, cls: type) -> str:
        """Describe a class used as a value. The step may call it, so the defaults of its fields are included."""
        name = self._class_name(cls)
        defaults = _defaults_of(cls) if is_users(module_of(cls)) else {}
        return f"<{name} {self._mapping(defaults.items())}>" if defaults else f"<{name}>"

    def _class_name(self, cls: type) -> str:
        module = module_of(cls)
        if is_own(module):
            self.code.append(cls)
            return f"stepstone.{tag_of(cls)}"
        if not is_users(module) and (path := import_path(cls)):
            return path
        if cls.__flags__ & 1 << 9 and not cls.__flags__ & 1 << 8:  # A heap type that is not immutable.
            self.code.append(cls)
        return tag_of(cls)

    def _object(self, value: Any) -> str:
        cls = type(value)
        name, is_library = self._class_name(cls), not is_users(module_of(cls))
        if issubclass(cls, enum.Enum):
            own = {key: item for key, item in vars(value).items() if not key.startswith("_")}
            return f"{name}.{value.name}({self.text(value.value)}{self._mapping(own.items()) if own else ''})"
        if dataclasses.is_dataclass(cls):
            fields = _all_fields(value) if self._exact else _significant_fields(value)
            return f"{name}({self._mapping([*fields, *extra_attributes(value).items()])})"
        if path := shared_method_path(value):
            return f"<{path}>"
        already_unseen = len(self.unseen)
        try:
            if is_library and callable(value) and not is_users(module_of(value)) and (path := import_path(value)):
                return f"<{path}>"
            parts = _parts_of(value)
        except Exception:  # Each library raises its own error for objects that cannot be pickled.
            parts = None
        described = "" if parts is None else ", ".join(map(self.text, parts))
        if parts is None or (is_library and len(self.unseen) > already_unseen):
            # The rest of such an object is mostly ids and times, which would differ in each process.
            self.unseen[already_unseen:] = [f"holds a {name}, whose state cannot be read"]
            return f"<{name}>"
        return f"{name}({described})"


def _all_fields(config: Any) -> Iterable[tuple[str, Any]]:
    return ((name, getattr(config, name, None)) for name in field_names(config.__class__))


def _defaults_of(cls: type) -> dict[str, Any]:
    """Return the values that a class supplies by itself: an enum's members, or the defaults of its parameters."""
    if issubclass(cls, enum.Enum):
        return {name: member.value for name, member in cls.__members__.items()}
    defaults = {}
    with contextlib.suppress(TypeError, ValueError):  # The class has no signature.
        defaults = {name: each.default for name, each in inspect.signature(cls).parameters.items()}
    for field in dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ():
        if ADDED in field.metadata or field.metadata.get(KIND) == RUNTIME:
            defaults.pop(field.name, None)
        elif field.default_factory is not dataclasses.MISSING:
            defaults[field.name] = field.default_factory
    return {name: default for name, default in defaults.items() if default is not inspect.Parameter.empty}


def _significant_fields(config: Any) -> Iterable[tuple[str, Any]]:
    for field in dataclasses.fields(config):
        value = getattr(config, field.name, None)
        is_default = ADDED in field.metadata and fingerprint(value).text == fingerprint(field.metadata[ADDED]).text
        if field.metadata.get(KIND) != RUNTIME and not is_default:
            yield field.name, value


def _parts_of(value: Any) -> list[Any]:
    """Return the parts that `pickle` would rebuild an object from. Raise an error if it cannot be pickled."""
    import cloudpickle

    if isinstance(value, functools.cached_property):
        return [value.func]
    if isinstance(value, set | frozenset):  # A set's pickle lists the members in an order that varies.
        return [set(value), getattr(value, "__dict__", None)]
    if any((module_of(base), base.__name__) == ("torch", "Tensor") for base in type(value).__mro__):
        return [str(value.dtype), value.requires_grad, tuple(value.shape), _bytes_of_tensor(value)]
    reducer: Callable[[Any], Any] | None = cloudpickle.Pickler.dispatch_table.get(type(value))
    reduction = reducer(value) if reducer else value.__reduce_ex__(4)
    if isinstance(reduction, str):  # The object is pickled by name.
        return [reduction, getattr(value, "__wrapped__", None)]
    rebuild, arguments, state, items, pairs = (*reduction, None, None, None)[:5]
    if isinstance(rebuild, types.FunctionType | type):
        rebuild = rebuild.__name__
    pairs = list(pairs or ())
    is_ordered = isinstance(value, collections.OrderedDict) or not isinstance(value, dict)
    return [rebuild, arguments, state, list(items or ()), pairs if is_ordered else dict(pairs)]


def _bytes_of_tensor(tensor: Any) -> Any:
    """Return a tensor's raw bytes. Its pickle is no use here, since that contains a memory address."""
    import torch

    return tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()


def _shortened(text: str, cls: type) -> str:
    is_short = len(text) <= _LONGEST_TEXT or cls is types.FunctionType
    return text if is_short else digest_text(tag_of(cls), _digest(text))


def _digest(content: str | bytes) -> str:
    data = content.encode(errors="surrogatepass") if isinstance(content, str) else content
    return hashlib.sha256(data).hexdigest()[:16]
