"""Load pickled code apart from the process that loads it.

Its classes are always new ones, and its imports of the user's modules get the stored copies, never the files on disk or
the modules in `sys.modules`. So any number of versions of one module can be in use at once.

Stored pickles refer to `set_state_and_register` and to cloudpickle's functions by name, so those names must not change.
"""

import builtins
import functools
import importlib
import importlib.util
import io
import pickle
import types
from collections.abc import Callable, Sequence
from typing import Any

from steps.formats.moved_modules import present_module

# The references that a pickle can hold in place of an object. Each is a tuple that begins with its kind.
MODULE, IMPORTER, TEXT = "module", "importer", "text"
# The position of the id by which each of cloudpickle's functions would find and overwrite a class of this process.
_TRACKING_ID = {"_make_skeleton_class": 4, "_make_skeleton_enum": 5, "_make_typevar": 5}


class ModuleNotStored(ModuleNotFoundError):
    """Stored code has asked for a module of the user's that was not stored with it."""


class StoredCode(pickle.Unpickler):
    """Loads one pickle, and then serves the imports of the functions in it. `is_users` takes a module's name."""

    def __init__(self, pickled: bytes, is_users: Callable[[str], bool]) -> None:
        super().__init__(io.BytesIO(pickled))
        self._is_users = is_users
        self._modules: dict[str, types.ModuleType] = {}
        self._builtins = vars(builtins) | {"__import__": self._import}
        self._importlib = types.ModuleType("importlib")
        vars(self._importlib).update(
            import_module=self._import_module, __getattr__=functools.partial(getattr, importlib)
        )

    def load_with_modules(self) -> Any:
        """Load a pickle of a value and of the attributes of each module, and return the value."""
        value, modules = self.load()
        for name, attributes in modules.items():
            vars(self._module(name)).update(attributes)
        return value

    def persistent_load(self, reference: tuple[str, Any]) -> Any:
        kind, value = reference
        if kind == MODULE:
            return self._importlib if value == "importlib" else self._module(value)
        if kind == IMPORTER:
            return self._import_module
        return value

    def find_class(self, module: str, name: str) -> Any:
        if self._is_users(module):
            raise ModuleNotStored(f"the module {module} was not stored with it", name=module)
        found = super().find_class(present_module(module, name), name)
        if module.partition(".")[0] != "cloudpickle":
            return found
        if name in _TRACKING_ID:
            place = _TRACKING_ID[name]
            return lambda *arguments: found(*arguments[:place], None, *arguments[place + 1 :])
        replaced: dict[str, Any] = {
            "_make_function": self._make_function,
            "_function_setstate": functools.partial(self._fill_function, found),
            "subimport": self._import_module,
        }
        return replaced.get(name, found)

    def _make_function(self, code: types.CodeType, namespace: dict[str, Any], *rest: Any) -> types.FunctionType:
        namespace["__builtins__"] = self._builtins
        if self._is_users(namespace.get("__name__") or "__main__"):
            namespace["__name__"] = "__main__"  # To define a dataclass, its module must be in `sys.modules`.
        return types.FunctionType(code, namespace, *rest)

    def _fill_function(self, set_state: Callable[..., None], function: types.FunctionType, state: Any) -> None:
        set_state(function, state)
        function.__globals__["__builtins__"] = self._builtins

    def _module(self, name: str) -> types.ModuleType:
        if name not in self._modules:
            self._modules[name] = types.ModuleType(name)
            parent, _, leaf = name.rpartition(".")
            if parent:
                vars(self._module(parent)).setdefault(leaf, self._modules[name])
        return self._modules[name]

    def _import_module(self, name: str, package: str | None = None) -> types.ModuleType:
        name = importlib.util.resolve_name(name, package)
        if not self._is_users(name):
            return self._importlib if name == "importlib" else importlib.import_module(present_module(name))
        if name not in self._modules:
            raise ModuleNotStored(f"the module {name} was not stored with it", name=name)
        return self._modules[name]

    def _import(
        self, name: str, globals: Any = None, locals: Any = None, fromlist: Sequence[str] | None = (), level: int = 0
    ) -> types.ModuleType:
        whole = importlib.util.resolve_name("." * level + name, globals["__package__"]) if level else name
        if not self._is_users(whole):
            found = builtins.__import__(present_module(name), globals, locals, fromlist, level)
            return self._importlib if found is importlib else found
        module = self._import_module(whole)
        return module if fromlist else self._modules[whole.partition(".")[0]]


def set_state_and_register(cls: type, state: tuple[Callable[..., Any], Any, Callable[..., Any], Any]) -> None:
    """Finish a class, and register it with JAX, as importing its module would have."""
    set_state, attributes, register, arguments = state
    set_state(cls, attributes)
    register(cls, *arguments)
