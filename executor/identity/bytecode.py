"""Find the globals and imports that a compiled function uses. This needs no source, so it works in the REPL too."""

import dis
import hashlib
import importlib.util
import itertools
import types
from collections.abc import Iterator
from typing import NamedTuple

_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_PADDING = ("EXTENDED_ARG", "PUSH_NULL", "NOP")


class Read(NamedTuple):
    """A dotted name that a function reads, such as `settings.LIMIT`."""

    module: str | None  # The module, if an import inside the function binds the name; None for a global.
    names: tuple[str, ...]
    key: str | None = None  # The string that the name is called or indexed with, as in `os.environ["HOME"]`.
    is_discarded: bool = False  # The name is called, and the result is not used.


def reads_of(code: types.CodeType, package: str, enclosing: dict[str, list[Read]] | None = None) -> Iterator[Read]:
    """Yield the names that a function and its nested functions read. Relative imports start at `package`."""
    instructions = [each for each in dis.get_instructions(code) if each.opname not in _PADDING]
    imported = {name: found for name, found in (enclosing or {}).items() if name in code.co_freevars}
    for name, target, _ in _imports(instructions, package):
        imported.setdefault(name, []).append(target)
    for position, instruction in enumerate(instructions):
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            starts = imported.get(instruction.argval) or [Read(None, (instruction.argval,))]
        elif "LOAD_FAST" in instruction.opname or instruction.opname == "LOAD_DEREF":
            # Since Python 3.13 one instruction can load two variables. Attributes apply to the second.
            *others, last = instruction.argval if isinstance(instruction.argval, tuple) else [instruction.argval]
            yield from (target for name in others for target in imported.get(name, ()))
            starts = imported.get(last, [])
        else:
            continue
        for start in starts:
            yield from _with_attributes(start, instructions, position + 1)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from reads_of(constant, package, imported)


def imports_of(code: types.CodeType, package: str) -> Iterator[tuple[str, bool]]:
    """Yield each module that a function or its nested functions may import, and whether only for its side effects."""
    for each in (code, *nested_in(code)):
        instructions = [one for one in dis.get_instructions(each) if one.opname not in _PADDING]
        loads = [one.argval for one in instructions if "LOAD_FAST" in one.opname]
        used = {*each.co_cellvars, *(name for names in loads for name in (names if type(names) is tuple else [names]))}
        for variable, _, module in _imports(instructions, package):
            yield module, variable not in used


def digest(code: types.CodeType) -> str:
    """Hash a function's bytecode, ignoring line numbers. Another version of Python gives another digest."""

    def constant(value: object) -> str:
        if isinstance(value, types.CodeType):
            return digest(value)
        return repr(sorted(map(repr, value)) if isinstance(value, frozenset) else value)

    signature = code.co_argcount, code.co_kwonlyargcount, code.co_varnames, code.co_freevars
    parts = signature, code.co_code, code.co_exceptiontable, code.co_names, [*map(constant, code.co_consts)]
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def nested_in(code: types.CodeType) -> Iterator[types.CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield constant
            yield from nested_in(constant)


def _with_attributes(start: Read, instructions: list[dis.Instruction], position: int) -> Iterator[Read]:
    """Yield `start` with the attributes read from it. Skip an item assignment such as `os.environ["MODE"] = "fast"`."""
    following = itertools.islice(instructions, position, None)
    attributes = [each.argval for each in itertools.takewhile(lambda each: each.opname in _ATTRIBUTE_LOADS, following)]
    argument, *rest = instructions[position + len(attributes) : position + len(attributes) + 2]
    key = argument.argval if argument.opname == "LOAD_CONST" and isinstance(argument.argval, str) else None
    if key is None or not rest or rest[0].opname != "STORE_SUBSCR":
        names = (each.opname for each in itertools.islice(instructions, position, None))
        after_call = itertools.dropwhile(lambda name: not name.startswith("CALL"), names)
        is_discarded = [*itertools.islice(after_call, 1, 2)] == ["POP_TOP"]
        yield Read(start.module, (*start.names, *attributes), key, is_discarded)


def _imports(instructions: list[dis.Instruction], package: str) -> Iterator[tuple[str, Read, str]]:
    """Yield each variable that an import binds, with its target and the full name that is imported."""
    for position, instruction in enumerate(instructions):
        if instruction.opname != "IMPORT_NAME":
            continue
        level, wanted = (each.argval for each in instructions[position - 2 : position])
        try:
            module = importlib.util.resolve_name("." * level + instruction.argval, package)
        except ImportError:
            continue
        stores = (each.argval for each in instructions[position:] if each.opname.startswith("STORE_"))
        variables = (name[0] if isinstance(name, tuple) else name for name in stores)
        if wanted:
            for name, variable in zip(wanted, variables, strict=False):
                yield variable, Read(module, (name,)), f"{module}.{name}"
        elif instructions[position + 1].opname == "IMPORT_FROM":  # import a.b as c
            yield next(variables), Read(module, ()), module
        else:
            yield next(variables), Read(module.partition(".")[0], ()), module
