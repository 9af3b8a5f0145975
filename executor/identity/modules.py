"""Which modules are the user's own, and their source as it was at planning."""

import functools
import importlib.machinery
import importlib.util
import linecache
import os
import sys
from typing import NamedTuple

from executor.identity import syntax
from executor.secrets import credential_remover

OWN_PACKAGES = ("executor", "infra", "steps")
OWN_ROOT = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))

_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep


class ModuleSource(NamedTuple):
    file: str
    text: str
    folders: list[str] | None  # A package's `__path__`; None for a plain module.


_drivers_packages: frozenset[str] | None = None  # In a worker: the packages that the driver treats as the user's.


def loaded_users_packages() -> frozenset[str]:
    return frozenset(filter(is_users, {name.partition(".")[0] for name in list(sys.modules)}))


def adopt_users_packages(packages: frozenset[str]) -> None:
    """Make a worker classify modules as its driver does. Their location is no guide: Ray unpacks packages anywhere."""
    global _drivers_packages
    _drivers_packages = packages
    is_users.cache_clear()


@functools.cache
def is_users(module: str) -> bool:
    """Whether a module is the user's: it is not installed, or it is one of Stepstone's editable example experiments."""
    package = module.partition(".")[0]
    if package in ("__main__", "experiments"):
        return True
    if _drivers_packages is not None:
        return package in _drivers_packages
    spec = _spec(package)
    if spec is None or (package in OWN_PACKAGES and spec.origin == f"{OWN_ROOT}/{package}/__init__.py"):
        return False
    places = [spec.origin] if spec.has_location else spec.submodule_search_locations or []
    return any(place and not is_installed(place) for place in places)


def is_own(module: str) -> bool:
    return module.partition(".")[0] in OWN_PACKAGES and not is_users(module)


def is_installed(path: str) -> bool:
    return "site-packages" in path or "dist-packages" in path or (path + os.sep).startswith(_STANDARD_LIBRARY)


def source_of(module: str) -> ModuleSource | None:
    """Return the source of a user's module without importing it, or None for any other module."""
    if not is_users(module):
        return None
    if module == "__main__":
        file, folders = getattr(sys.modules[module], "__file__", None), None
    elif spec := _spec(module):
        locations = spec.submodule_search_locations
        file, folders = spec.origin, None if locations is None else list(locations)
    else:
        return None
    if file is None:
        return None if folders is None else ModuleSource("", "", folders)
    text = _read(file) if module == "__main__" or file.endswith(".py") else None
    return None if text is None else ModuleSource(file, text, folders)


def text_of_file(file: str) -> str:
    """Return a source file as it was at planning. A notebook's cell is no real file, and only `linecache` has it."""
    return _read(file) or "".join(linecache.getlines(file))


def index_in(module: str, text: str) -> syntax.ModuleIndex:
    """Index source text that belongs to a module: its file, or a cell of a notebook."""
    if module == "__main__":
        return syntax.index_of(text, sys.modules[module].__package__ or "")
    source = source_of(module)
    return syntax.index_of(text, module if source and source.folders is not None else module.rpartition(".")[0])


def index_of_users(module: str) -> syntax.ModuleIndex | None:
    source = source_of(module)
    return source and index_in(module, source.text)


def relative_to_project(path: str) -> str | None:
    """Return a path relative to the script's folder if it is inside the project (and so moves with it), else None."""
    home, roots = _project_folders()
    return os.path.relpath(path, home) if f"{path}/".startswith(roots) else None


def project_folder() -> str:
    return _project_folders()[0]


def project_roots() -> tuple[str, ...]:
    return _project_folders()[1]


def forget_sources() -> None:
    """Clear the caches of source files. Between two calls each file is read once, so all steps see the same code."""
    global _drivers_packages
    _drivers_packages = None  # A step may run an experiment of its own.
    _read.cache_clear()
    is_users.cache_clear()
    _project_folders.cache_clear()
    credential_remover.cache_clear()


@functools.cache
def _project_folders() -> tuple[str, tuple[str, ...]]:
    """Return the script's folder and the project's roots: that folder, its repository and the working folder."""
    script = getattr(sys.modules["__main__"], "__file__", None)
    home = os.path.dirname(os.path.abspath(script)) if script and not is_installed(script) else os.getcwd()
    repository = home
    while repository != "/" and not any(os.path.exists(f"{repository}/{name}") for name in (".git", "pyproject.toml")):
        repository = os.path.dirname(repository)
    roots = [home, repository, *([os.getcwd()] if home.startswith(f"{os.getcwd()}/") else [])]
    return home, tuple(f"{root}/" for root in roots if root != "/")


@functools.cache
def _read(file: str) -> str | None:
    try:
        with open(file, "rb") as stream:
            return importlib.util.decode_source(stream.read())
    except (OSError, SyntaxError, UnicodeError):
        return None


def _spec(module: str) -> importlib.machinery.ModuleSpec | None:
    if spec := getattr(sys.modules.get(module), "__spec__", None):
        return spec
    parent, _, leaf = module.rpartition(".")
    if not parent:
        try:
            return importlib.util.find_spec(module)
        except (ImportError, ValueError):
            return None
    package = _spec(parent)
    folders = list(package.submodule_search_locations or []) if package else []
    return importlib.machinery.PathFinder.find_spec(leaf, folders) if folders else None
