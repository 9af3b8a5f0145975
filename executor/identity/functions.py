"""Where a function or class comes from, and a digest of a function's body."""

import ast
import contextlib
import functools
import linecache
import os
import sys
import types
from typing import Any

from executor.identity import bytecode, syntax
from executor.identity.modules import is_installed, is_users, source_of


def module_of(thing: Any) -> str:
    """Return the name of the defining module. A wrapper belongs to its decorator's module, whatever name it copied."""
    if isinstance(thing, types.FunctionType):
        return thing.__globals__.get("__name__") or "__main__"
    return getattr(thing, "__module__", None) or ""


def look_up(module: str, dotted: str) -> Any:
    found: Any = sys.modules.get(module)
    for name in dotted.split("."):
        found = getattr(found, name, None)
    return found


def import_path(thing: Any) -> str | None:
    """Return the shortest dotted name that imports `thing`, or None. Longer, private names change between releases."""
    module, name = getattr(thing, "__module__", None), getattr(thing, "__qualname__", getattr(thing, "__name__", None))
    if not isinstance(module, str) or not isinstance(name, str) or look_up(module, name) is not thing:
        return None
    parts = module.split(".")
    packages = (".".join(parts[:length]) for length in range(1, len(parts) + 1))
    exports = (each for each in packages if getattr(sys.modules.get(each), "__dict__", {}).get(name) is thing)
    return f"{next(exports, module)}.{name}"


def shared_method_path(thing: Any) -> str | None:
    """Return the dotted name of a method that a module exports as a function, such as `random.random`, or None."""
    if not isinstance(thing, types.MethodType | types.BuiltinMethodType):
        return None
    module, name = type(thing.__self__).__module__, getattr(thing, "__name__", "")
    return f"{module}.{name}" if not is_users(module) and look_up(module, name) is thing else None


def is_users_code(thing: Any) -> bool:
    """Whether a function or module is the user's, even if it was loaded from a file that no import would find."""
    is_module = isinstance(thing, types.ModuleType)
    namespace, name = (vars(thing), thing.__name__) if is_module else (thing.__globals__, module_of(thing))
    if is_users(name) or getattr(sys.modules.get(name), "__dict__", None) is namespace:
        return is_users(name)
    file = namespace.get("__file__") if is_module else thing.__code__.co_filename
    return bool(file) and os.path.isfile(file) and not is_installed(file)


def captured_by(function: types.FunctionType) -> dict[str, Any]:
    """Return a function's defaults and closure variables, by name."""
    code, captured = function.__code__, dict(function.__kwdefaults__ or {})
    captured |= zip(reversed(code.co_varnames[: code.co_argcount]), reversed(function.__defaults__ or ()), strict=False)
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The variable is not yet assigned.
            captured[name] = cell.cell_contents
    return captured


def body_digest(function: types.FunctionType) -> str:
    """Hash a function, from its source if possible, so that formatting and the Python version do not matter."""
    code, module = function.__code__, module_of(function)
    source = source_of(module)
    if source and source.file == code.co_filename:
        return _digest_in(source.text, code, module)
    return _digest_in("".join(linecache.getlines(code.co_filename)), code, None)


@functools.lru_cache(maxsize=4096)
def _digest_in(text: str, code: types.CodeType, module: str | None) -> str:
    if module == "__main__" and code not in _compiled(text):
        return bytecode.digest(code)  # The script was edited after it started, and what runs is the old code.
    index = syntax.index_of(text, "")
    nodes = index.find(code.co_name, code.co_firstlineno)
    if not nodes and module and "<" not in code.co_qualname:
        nodes = index.find(code.co_name, None)  # The file was edited after import. A worker gets the new version.
    if len(nodes) > 1 and code.co_name == "<lambda>":
        nodes = _lambda_of(code, nodes) or nodes
    return syntax.digest(nodes) if nodes else bytecode.digest(code)


@functools.lru_cache(maxsize=1)
def _compiled(script: str) -> set[types.CodeType]:
    try:
        return set(bytecode.nested_in(compile(script, "<script>", "exec", dont_inherit=True)))
    except SyntaxError:
        return set()


def _lambda_of(code: types.CodeType, lambdas: list[Any]) -> list[ast.AST]:
    """Find which of several lambdas on one line `code` is: the innermost whose body contains its instructions."""
    starts = [(line, column) for line, _, column, end in code.co_positions() if end]
    containing = [
        node
        for node in lambdas
        if any(
            (node.body.lineno, node.body.col_offset) <= start < (node.body.end_lineno, node.body.end_col_offset)
            for start in starts
        )
    ]
    return sorted(containing, key=lambda node: node.col_offset)[-1:]
