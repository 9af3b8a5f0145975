"""Record the code that a step reaches in the user's own modules: its function, helpers and constants.

Code is keyed by name alone, so moving a helper to another file is no change. Stored records are compared entry by entry
with this module's output, so a new kind of entry would look like drift. Record anything new in `reach.py` instead.
"""

import argparse
import ast
import contextlib
import dataclasses
import functools
import linecache
import sys
import types
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from executor.identity import syntax
from executor.identity.fingerprints import LOGGER_TEXT
from executor.identity.functions import captured_by
from executor.identity.literals import literal
from executor.identity.modules import OWN_PACKAGES, ModuleSource, index_in, is_users, source_of
from executor.identity.syntax import Name
from executor.identity.texts import decode, digest_text
from executor.identity.values import ROOT, Values, attributes_of, digest_of
from executor.secrets import has_secret_name, is_credential, scrubbed
from executor.step import ExecutorStep, InputName
from infra import InputError
from infra.fields import RECORDED

LIVE = " (its value)"
_PLAIN_DATA = (bool, int, float, str, dict, list, tuple, set, frozenset)

Found = dict[str, set[str]]


class CodeReader:
    """Records the code of all the steps in one graph, reading each function only once."""

    def __init__(self) -> None:
        self._reached: dict[object, tuple[Found, list[Any]]] = {}
        self._records: dict[tuple[int, ...], tuple[object, dict[str, str]]] = {}

    def record(self, fn: Any, others: Iterable[Any]) -> dict[str, str]:
        """Return the source text, by name, of all the code reached from `fn` and from the callables in its config."""
        roots = (fn, *dict.fromkeys(other for other in others if isinstance(other, type)))
        roots += tuple(other for other in others if not isinstance(other, type))
        key = tuple(map(id, roots))
        if key not in self._records:
            found: Found = defaultdict(set)
            pending, seen = list(roots), {}
            while pending:
                if id(thing := pending.pop()) not in seen:
                    seen[id(thing)] = thing
                    pending += self._visit(thing, found)
            self._records[key] = roots, {name: "\n".join(sorted(texts)) for name, texts in sorted(found.items())}
        return self._records[key][1]

    def sources(self) -> dict[str, ModuleSource]:
        """Return the source of the user's modules that are loaded, and of those that they could import."""
        found, seen = {}, set()
        pending = list(sys.modules)
        while pending:
            if (module := pending.pop()) and module not in seen:
                seen.add(module)
                if source := source_of(module):
                    found[module] = source
                    pending += [module.rpartition(".")[0], *index_in(module, source.text).modules_mentioned()]
        found.pop("__main__", None)
        return found

    def _visit(self, thing: Any, found: Found) -> list[Any]:
        """Record one callable or class, and return the other callables and classes that it refers to."""
        if isinstance(thing, functools.partial):
            given = {**{f"argument {index}": value for index, value in enumerate(thing.args)}, **thing.keywords}
            return [thing.func, *_record_values(given, getattr(thing.func, "__name__", "partial"), found)]
        if isinstance(thing, types.MethodType):
            return [thing.__func__, *_record_values({"self": thing.__self__}, thing.__name__, found)]
        wrapped = [thing.__wrapped__] if "__wrapped__" in getattr(thing, "__dict__", {}) else []
        if not isinstance(thing, type | types.FunctionType | types.BuiltinFunctionType):
            attributes = {} if wrapped or not is_users(type(thing).__module__) else attributes_of(thing)
            return [type(thing), *wrapped, *_record_values(attributes, type(thing).__name__, found)]
        module = (isinstance(thing, types.FunctionType) and thing.__globals__.get("__name__")) or thing.__module__ or ""
        if not is_users(module):
            if not (isinstance(thing, type) or wrapped or module.partition(".")[0] in OWN_PACKAGES):
                found[thing.__name__].add(f"{module.partition('.')[0]}.{thing.__name__.strip('<>')}")
            return wrapped
        key = getattr(thing, "__code__", thing), module
        if key not in self._reached:
            self._reached[key] = self._reach(thing, module)
        texts, live = self._reached[key]
        for name, text in texts.items():
            found[name] |= text
        return [*wrapped, *live, *_record_values(_captured(thing), thing.__name__, found)]

    def _reach(self, thing: Any, module: str) -> tuple[Found, list[Any]]:
        found: Found = defaultdict(set)
        code, source = getattr(thing, "__code__", None), source_of(module)
        text = source.text if source else "".join(linecache.getlines(code.co_filename)) if code else ""
        index = index_in(module, text)
        name, line = (code.co_name, code.co_firstlineno) if code else (thing.__name__, None)
        pending = [
            used
            for node in index.find(name, line)
            for used in self._record_source(name, node, module, index, found, as_config=True)
        ]
        live: list[Any] = list(getattr(thing, "__bases__", ()))
        if source is None and code:  # A notebook: other cells' functions are found through the live namespace.
            names = [dotted[0] for _, dotted in pending] or code.co_names
            live += [value for used in names if callable(value := thing.__globals__.get(used))]
        seen = set()
        while pending:
            if (used := pending.pop()) not in seen:
                seen.add(used)
                pending += self._follow(used, found)
                live += self._record_global(used, found)
        return found, live

    def _record_global(self, used: Name, found: Found) -> list[Any]:
        """Record a global's current value, and return the functions and classes in it.

        The source alone does not show a value that was read from a file, a flag or a registry.
        """
        module, dotted = used
        if not dotted or not source_of(module) or dotted[0] not in getattr(sys.modules.get(module), "__dict__", {}):
            return []
        value, path = vars(sys.modules[module])[dotted[0]], dotted[:1]
        if isinstance(value, argparse.Namespace | types.SimpleNamespace) and dotted[1:]:
            value, path = getattr(value, dotted[1], None), dotted[:2]
        if type(value) not in _PLAIN_DATA or dotted[0].startswith("__"):
            return []
        flat = Values()
        with contextlib.suppress(InputError, RecursionError):
            flat.add(value, "", RECORDED)
        # Skip absolute paths, which mostly depend on where the checkout is.
        texts = {field: text for field, text in flat.by_kind[RECORDED].items() if not _is_absolute_path(text)}
        if _has_logger_or_credential(path[-1], texts):
            return flat.code  # Its fingerprint in `reach.py` leaves those parts out.
        short = texts[ROOT] if list(texts) == [ROOT] and len(texts[ROOT]) < 100 else None
        found[".".join(path) + LIVE].add(short or digest_text("content", digest_of("", None, texts)[:12]))
        return flat.code

    def _follow(self, used: Name, found: Found) -> list[Name]:
        module, dotted = used
        if not (source := source_of(module)):
            return []
        index = index_in(module, source.text)
        if not dotted:  # The module itself is passed around, so any of it may be used.
            return [(module, (name,)) for name in index.statements]
        name, rest = dotted[0], dotted[1:]
        further = []
        for target in index.imports.get(name, []):
            further.append((target.module, target.attributes + rest))
            original = target.attributes[0] if target.attributes else target.module
            if not is_users(target.module) and target.module.partition(".")[0] not in OWN_PACKAGES:
                if original != name or target.attributes:
                    found[name].add(f"{name} = {'.'.join([target.module, *target.attributes])}")
            elif target.attributes and original != name:
                found[name].add(f"{name} = {original}")
        if all(is_users(target.module) for target in index.imports.get(name, [])):
            for statement in index.statements.get(name, []):
                further += self._record_source(name, statement, module, index, found)
        if name not in index.imports and name not in index.statements:
            further += [(star.module, dotted) for star in index.imports.get("*", [])]
        if source.folders is not None:
            further.append((f"{module}.{name}", rest))
        return further

    def _record_source(
        self, name: str, node: ast.AST, module: str, index: syntax.ModuleIndex, found: Found, *, as_config: bool = False
    ) -> list[Name]:
        """Record a piece of source, and return the names that it uses."""
        node = syntax.essence(node)
        if isinstance(node, ast.ClassDef) and _is_dataclass(module, node.name):
            # A config's fields are compared as values. Where code names the class, it may also use their defaults.
            node.body = [
                each for each in node.body if not _declares_field(each) or (not as_config and _has_default(each))
            ]
            node.bases = [] if as_config else node.bases  # The bases are visited separately, as configs.
            if not node.body or isinstance(node.body[0], ast.Pass):
                return [(module, dotted) for base in node.bases for dotted in syntax.dotted_names(base)]
        text = ast.unparse(node)
        found[name].add(text)
        return index.names_used(node, text, module)


def _is_dataclass(module: str, name: str) -> bool:
    return dataclasses.is_dataclass(getattr(sys.modules.get(module), name, None))


def _declares_field(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.AnnAssign):
        return "ClassVar" not in ast.unparse(statement.annotation) or "identity_tag" in ast.unparse(statement.target)
    return isinstance(statement, ast.Assign) and ast.unparse(statement.targets[0]) == "identity_tag"


def _has_default(statement: ast.stmt) -> bool:
    default = statement.value if isinstance(statement, ast.AnnAssign) else None
    return default is not None and "added_field(" not in ast.unparse(default)


def _captured(function: Any) -> dict[str, Any]:
    """Return a nested function's closure variables and defaults, whose values its source does not show."""
    code = getattr(function, "__code__", None)
    return {} if code is None or "<" not in code.co_qualname else captured_by(function)


def _record_values(values: dict[str, Any], owner: str, found: Found) -> list[Any]:
    """Record values that a callable carries, as lines of source; return the code among them."""
    flat = Values()
    for name, value in values.items():
        if not isinstance(value, ExecutorStep | InputName):
            with contextlib.suppress(InputError, RecursionError):
                flat.add(value, name, RECORDED)
    for entries in flat.by_kind.values():
        for field, text in entries.items():
            found[f"{field} (given to {owner})"].add(f"value = {literal(text)}")
    return flat.code


def _has_logger_or_credential(name: str, texts: dict[str, str]) -> bool:
    named = ((name if field == ROOT else field.rstrip('"]'), text) for field, text in texts.items())
    if any(has_secret_name(field) and is_credential(field, text.strip('"')) for field, text in named):
        return True
    joined = "\n".join(texts.values())
    return LOGGER_TEXT in texts.values() or scrubbed(joined) != joined


def _is_absolute_path(text: str) -> bool:
    kind, value = decode(text)
    return kind in ("string", "path") and value.startswith("/")
