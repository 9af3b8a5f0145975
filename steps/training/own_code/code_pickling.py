"""Pickle a model with all the code and globals that it uses from the user's modules, for `StoredCode` to load."""

import contextlib
import dataclasses
import importlib
import importlib.util
import inspect
import io
import os
import sys
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

from executor.identity import bytecode
from executor.identity.functions import module_of
from executor.identity.modules import OWN_PACKAGES, is_installed
from executor.process.pickling import Pickler
from steps.formats.stored_code import IMPORTER, MODULE, TEXT, set_state_and_register
from steps.training.own_code.code_secrets import Secrets

Attributes = dict[str, set[str]]  # Names of attributes, by the name of their module.

_NEVER_STORED = {*OWN_PACKAGES, "cloudpickle", "equinox", "jax", "jaxlib", "jaxtyping", "numpy", "optax"}
_LOCKS = {type(threading.Lock()): threading.Lock, type(threading.RLock()): threading.RLock}


def pickle_with_code(value: Any, use: Callable[[], object]) -> tuple[bytes, list[str]]:
    """Return the pickle, and the user's packages in it. `use` runs the code, which shows the names that it computes."""
    wanted, secrets = _attributes_read_by(use), Secrets()
    while True:  # Each round may find code that refers to further modules, and further secrets.
        secrets_before = len(secrets.found)
        modules = {name: sys.modules[name] for name in wanted if name in sys.modules}
        attributes = {
            name: {each: vars(module)[each] for each in sorted(wanted[name]) if each in vars(module)}
            for name, module in modules.items()
        }
        packages = {"__main__", *(name.partition(".")[0] for name in users_modules())}
        pickler = _CodePickler(buffer := io.BytesIO(), packages, secrets)
        with users_modules_hidden():
            pickler.dump((value, attributes))
        found = {name: set(names) for name, names in wanted.items()}
        for name in (*wanted, *filter(is_in_project, pickler.modules)):
            found[name] = found.get(name, set()) | (pickler.names & _attributes_of(name))
        if found == wanted and len(secrets.found) == secrets_before:
            return buffer.getvalue(), sorted(packages)
        wanted = found


def is_in_project(module: str) -> bool:
    """Whether a module is the user's own Python. In a worker, `is_users` knows only those that the driver loaded."""
    package = module.partition(".")[0]
    if package in _NEVER_STORED or package == "__main__":
        return package == "__main__"
    try:
        spec = importlib.util.find_spec(package)
    except (ImportError, ValueError):
        return False
    if spec is None or not spec.has_location:
        return any(not is_installed(folder) for folder in (spec and spec.submodule_search_locations) or ())
    return str(spec.origin).endswith(".py") and not is_installed(str(spec.origin))


@contextlib.contextmanager
def users_modules_hidden() -> Iterator[None]:
    """Make the user's modules impossible to import. cloudpickle then pickles all that they define by value."""
    hidden = users_modules()
    packages = {name.partition(".")[0] for name in hidden}

    def find_spec(name: str, *_: object) -> None:
        if name.partition(".")[0] in packages:
            raise ModuleNotFoundError(f"the module {name} is not reached by an import in the block", name=name)

    finder: Any = types.SimpleNamespace(find_spec=find_spec)
    sys.meta_path.insert(0, finder)
    for name in hidden:
        del sys.modules[name]
    try:
        yield
    finally:
        sys.modules.update(hidden)
        sys.meta_path.remove(finder)


def users_modules() -> dict[str, types.ModuleType]:
    packages = set(filter(is_in_project, {name.partition(".")[0] for name in list(sys.modules)} - {"__main__"}))
    return {name: module for name, module in list(sys.modules.items()) if module and name.partition(".")[0] in packages}


def _attributes_of(name: str) -> set[str]:
    """Import a module, and list what it holds. The code may name a module in a branch that it never takes."""
    try:
        return {each for each in vars(importlib.import_module(name)) if not _is_special(each)}
    except Exception:
        return set()


def _is_special(name: str) -> bool:
    return name.startswith("__") and name.endswith("__") and name != "__version__"


def _attributes_read_by(use: Callable[[], object]) -> Attributes:
    read: Attributes = {}

    class Watched(types.ModuleType):
        def __getattribute__(self, name: str) -> Any:
            if not _is_special(name):
                read.setdefault(super().__getattribute__("__name__"), set()).add(name)
            return super().__getattribute__(name)

    watched = [module for module in users_modules().values() if type(module) is types.ModuleType]
    for module in watched:
        module.__class__ = Watched
    try:
        use()
    finally:
        for module in watched:
            module.__class__ = types.ModuleType
    return read


class _CodePickler(Pickler):
    """Stores the user's modules as references, and notes what must be stored of them."""

    def __init__(self, file: io.BytesIO, packages: set[str], secrets: Secrets) -> None:
        self.modules: set[str] = set()  # Those that the code holds or imports.
        self.names: set[str] = set()  # All the attributes that the code may read, of whatever object.
        self._packages = packages
        self._secrets = secrets
        self._checked: set[str | bytes] = set()
        super().__init__(file)

    def persistent_id(self, value: Any) -> tuple[str, Any] | None:
        if type(value) in (str, bytes) and value not in self._checked:
            cleaned = self._secrets.remove_from(value)
            self._checked.add(cleaned)
            return None if cleaned == value else (TEXT, cleaned)
        if value is importlib.import_module:
            return IMPORTER, None
        if value is importlib:
            return MODULE, "importlib"
        if isinstance(value, types.ModuleType) and self._is_users(value.__name__):
            self.modules.add(value.__name__)
            return MODULE, value.__name__
        self._secrets.look_at(value)
        return None

    def reducer_override(self, value: Any) -> Any:
        if type(value) in _LOCKS:
            return _LOCKS[type(value)], ()
        if not self._is_users(module_of(type(value))) and (place := _place_in_library(value)):
            return getattr, place
        reduction = super().reducer_override(self._secrets.remove_from(value) if inspect.iscode(value) else value)
        if reduction is NotImplemented:
            return reduction
        if inspect.iscode(value):
            self._checked.add(reduction[1][0])  # These bytes hold no more than the constants that were just checked.
        if inspect.isfunction(value) and self._is_users(module_of(value)):
            self._note_function(value, stored_globals=reduction[2][1]["__globals__"])
        if isinstance(value, type) and self._is_users(module_of(value)) and (registration := _registration_of(value)):
            make, arguments, state, _, _, set_state = reduction
            return make, arguments, (set_state, state, *registration), None, None, set_state_and_register
        return reduction

    def _is_users(self, module: str) -> bool:
        return module.partition(".")[0] in self._packages

    def _note_function(self, function: types.FunctionType, stored_globals: dict[str, Any]) -> None:
        code, namespace = function.__code__, function.__globals__
        names = {name for each in (code, *bytecode.nested_in(code)) for name in each.co_names}
        self.names |= names
        for imported, _ in bytecode.imports_of(code, namespace.get("__package__") or ""):
            self.modules |= {imported, imported.rpartition(".")[0]} - {""}  # Its last part may be an attribute.
        if "globals" in names:
            stored_globals |= {name: each for name, each in namespace.items() if callable(each)}


def _place_in_library(value: Any) -> tuple[types.ModuleType, str] | None:
    """Return the module and name of an object that a library shares with everybody, such as its logger."""
    if value is os.environ:
        return os, "environ"
    package = type(value).__module__.partition(".")[0]
    if callable(value) or package == "builtins" or not (module := sys.modules.get(package)):
        return None
    return next(((module, name) for name, each in vars(module).items() if each is value), None)


def _registration_of(cls: type) -> tuple[Callable[..., Any], tuple[Any, ...]] | None:
    """Return the function and the arguments by which the user registered a class as a pytree, if the user did."""
    import equinox
    from jax import tree_util
    from jax._src.tree_util import _registry

    if issubclass(cls, equinox.Module) or (entry := _registry.get(cls)) is None:
        return None
    if hasattr(cls, "tree_flatten_with_keys"):
        return tree_util.register_pytree_with_keys_class, ()
    given = inspect.getclosurevars(entry.to_iter).nonlocals if inspect.isfunction(entry.to_iter) else {}
    if dataclasses.is_dataclass(cls) and "data_fields" in given:
        return tree_util.register_dataclass, (given["data_fields"], given["meta_fields"])
    return tree_util.register_pytree_node, (entry.to_iter, entry.from_iter)
