"""Record the order of the dicts that a user's code can iterate over.

Canonical texts and fingerprints sort a dict's keys, so that its order moves no path. But rules that are applied in turn
give another result in another order. A dict that the code only looks keys up in is left out, since its order may well
differ in each process.
"""

import ast
import dataclasses
import functools
import hashlib
import inspect
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

from executor.identity import syntax
from executor.identity.fingerprints import SCALARS, fingerprint
from executor.identity.functions import is_users_code, module_of
from executor.identity.literals import literal
from executor.identity.modules import is_own, is_users, text_of_file
from executor.identity.values import ROOT, attributes_of
from executor.step import OutputName, VersionedValue
from infra.fields import KIND, RUNTIME

_ANY_KEY = object()
_MOST_CALLS_FOLLOWED = 4
_ORDERLESS_CALLS = ("sorted", "set", "frozenset")


class _Use(NamedTuple):
    """A part of a variable that a function does more with than look into."""

    path: tuple[tuple[str, Any], ...] = ()  # Each is ("item", key) or ("attribute", name).
    is_passed_on: bool = False  # It is only handed to another function.
    callee: tuple[str, int | str] | None = None  # That function's dotted name, and the argument's position or keyword.


def orders_in(value: Any, name: str = "") -> dict[str, str]:
    """Describe the order of all dicts in a value, under `name`. The result is empty if it has none."""
    return _describe(value, name, _Use())


def orders_used_by(function: Any, variable: str, value: Any, name: str) -> dict[str, str]:
    """Describe the order of the dicts that a function may iterate over, given that its `variable` holds `value`."""
    found: dict[str, str] = {}
    if type(value) not in SCALARS:
        for use in _uses(function, variable, _MOST_CALLS_FOLLOWED):
            found |= _describe(value, name, use)
    return found


def orders_in_config(fn: Any, config: Any) -> dict[str, str]:
    if isinstance(fn, types.FunctionType) and is_users_code(fn) and fn.__code__.co_argcount:
        return orders_used_by(fn, fn.__code__.co_varnames[0], config, "")
    return _describe(config, "", _Use(is_passed_on=True))


def is_reordered(old: str, new: str) -> bool:
    """Whether two descriptions have the same keys in another order. Other keys are a change of the value itself."""
    return old != new and old.split()[0] == new.split()[0]


def _describe(value: Any, name: str, use: _Use) -> dict[str, str]:
    for kind, key in use.path:
        value = value.value if type(value) is VersionedValue else value
        if kind == "item" and type(value) is dict and key is _ANY_KEY:
            value, name = list(value.values()), f"{name}[…]"
            return _summary(name, sorted(_key_lists(value, set())))
        if kind == "item" and type(value) is dict:
            value, name = value.get(key), f"{name}[{literal(key)}]"
        elif kind == "attribute" and key in (parts := _attributes(value)):
            value, name = parts[key], f"{name}.{key}".lstrip(".")
        elif isinstance(value, types.ModuleType):
            return {}
        else:
            break
    if use.is_passed_on and type(value) is dict and any(isinstance(each, OutputName) for each in value.values()):
        return _summary(name, sorted(_key_lists(list(value.values()), set())))  # This dict is a step's settings.
    return _summary(name, list(_key_lists(value, set())))


def _summary(name: str, key_lists: list[list[str]]) -> dict[str, str]:
    digests = (
        hashlib.sha256(ascii(each).encode()).hexdigest()[:12] for each in (sorted(map(sorted, key_lists)), key_lists)
    )
    return {name or ROOT: " ".join(digests)} if key_lists else {}


def _key_lists(value: Any, seen: set[int], depth: int = 0) -> Iterator[list[str]]:
    """Yield the keys of each dict in a value. Stepstone's own configs and the objects of libraries are not entered."""
    if type(value) in SCALARS or id(value) in seen or depth > 100:
        return
    seen.add(id(value))
    inner: Any
    if isinstance(value, dict):
        if len(value) > 1:
            yield [literal(key) or fingerprint(key).text for key in value]
        inner = value.values()
    elif isinstance(value, list | tuple):
        inner = value
    elif isinstance(value, functools.partial):
        inner = [*value.args, *value.keywords.values()]
    elif isinstance(value, types.MethodType):
        inner = [value.__self__]
    elif type(value) is VersionedValue:
        inner = [value.value]
    else:
        inner = () if isinstance(value, types.ModuleType) else _parts_for_users(value)
    if not SCALARS.issuperset(map(type, inner)):
        for each in inner:
            yield from _key_lists(each, seen, depth + 1)


def _parts_for_users(value: Any) -> list[Any]:
    """List an object's attributes. Stepstone sorts the dicts in its own fields, but these may hold a user's values."""
    ours = {
        name
        for base in type(value).__mro__
        if is_own(base.__module__) and base.__module__.startswith("steps.")
        for name in getattr(base, "__dataclass_fields__", ())
    }
    parts = []
    for name, item in _attributes(value).items():
        is_sorted = name in ours and isinstance(item, dict)
        parts += [item[key] for key in sorted(item, key=str)] if is_sorted else [item]
    return parts


def _attributes(value: Any) -> dict[str, Any]:
    if isinstance(value, types.ModuleType):
        return vars(value) if is_users_code(value) else {}
    if isinstance(value, type) or inspect.isroutine(value) or module_of(type(value)).startswith("executor."):
        return {}
    if dataclasses.is_dataclass(value):
        kept = (each.name for each in dataclasses.fields(value) if each.metadata.get(KIND) != RUNTIME)
        return {name: getattr(value, name, None) for name in kept}
    is_plain = is_users(module_of(type(value))) or type(value).__name__ in ("Namespace", "SimpleNamespace")
    return attributes_of(value) if is_plain else {}


def _uses(function: Any, variable: str, depth: int) -> Iterator[_Use]:
    """Yield the uses of a variable. Where it is handed to a function of the user's, yield that function's uses."""
    code = function.__code__
    for use in _uses_in(text_of_file(code.co_filename), code.co_name, code.co_firstlineno, variable):
        if depth and use.callee and (found := _parameter(function, *use.callee)):
            yield from (inner._replace(path=use.path + inner.path) for inner in _uses(*found, depth - 1))
        else:
            yield use


def _parameter(caller: Any, dotted: str, argument: int | str) -> tuple[Any, str] | None:
    first, *attributes = dotted.split(".")
    callee = None if first in caller.__code__.co_varnames else caller.__globals__.get(first)
    for name in attributes:
        callee = vars(callee).get(name) if isinstance(callee, types.ModuleType) else None
    if not isinstance(callee, types.FunctionType) or not is_users_code(callee):
        return None
    code = callee.__code__
    if isinstance(argument, int):
        return (callee, code.co_varnames[argument]) if argument < code.co_argcount else None
    return (callee, argument) if argument in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount] else None


@functools.lru_cache(maxsize=4096)
def _uses_in(text: str, function: str, line: int, variable: str) -> frozenset[_Use]:
    if not (nodes := syntax.index_of(text, "").find(function, line)):
        return frozenset([_Use(is_passed_on=True)])
    parents = {child: node for top in nodes for node in ast.walk(top) for child in ast.iter_child_nodes(node)}
    named = (node for node in parents if isinstance(node, ast.Name) and node.id == variable)
    return frozenset(filter(None, (_use_of(node, parents) for node in named)))


def _use_of(node: ast.AST, parents: dict[ast.AST, ast.AST]) -> _Use | None:
    """Follow a variable outwards through lookups. Return None if nothing else is done with what they find."""
    path: tuple[tuple[str, Any], ...] = ()
    while True:
        match parent := parents[node]:
            case ast.Subscript(value=value, slice=key) if value is node:
                path += (("item", key.value if isinstance(key, ast.Constant) else _ANY_KEY),)
            case ast.Attribute(attr=name):
                call = parents[parent]
                if not (isinstance(call, ast.Call) and call.func is parent):
                    path += (("attribute", name),)
                elif name == "get" and call.args:
                    path += (("item", call.args[0].value if isinstance(call.args[0], ast.Constant) else _ANY_KEY),)
                    parent = call
                elif name in ("items", "keys", "values") and _ignores_order(parents[call]):
                    return _Use((*path, ("item", _ANY_KEY)))
                else:
                    return _Use(path)
            case ast.Compare() | ast.Call(func=ast.Name(id="len")):
                return None
            case _ if _ignores_order(parent):
                return _Use((*path, ("item", _ANY_KEY)))
            case ast.Call(func=callee, args=given) if node in given:
                is_known = not any(isinstance(each, ast.Starred) for each in given)
                return _Use(path, True, (ast.unparse(callee), given.index(node)) if is_known else None)
            case ast.keyword(arg=keyword):
                call = parents[parent]
                return _Use(
                    path, True, (ast.unparse(call.func), keyword) if keyword and isinstance(call, ast.Call) else None
                )
            case _:
                return _Use(path)
        node = parent


def _ignores_order(node: ast.AST) -> bool:
    return isinstance(node, ast.Call) and getattr(node.func, "id", "") in _ORDERLESS_CALLS and not node.keywords
