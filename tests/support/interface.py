"""The promised signatures and flags as plain data. `python -m tests.support.interface` prints them, to pin a release."""

import argparse
import dataclasses
import dis
import importlib
import inspect
import json
import re
from unittest import mock

from docs.generate_api import pages


def parameters(function):
    """Each as "name kind", followed by its default if it has one."""

    def default(value):
        if value is inspect.Parameter.empty:
            return ""
        if dataclasses.is_dataclass(value) or callable(value):  # Its own defaults are pinned where it is defined.
            return f" {getattr(value, '__name__', type(value).__name__)}"
        return " " + re.sub(r" at 0x\w+", "", repr(value))

    found = inspect.signature(function).parameters.values()
    return [f"{each.name} {each.kind.name.lower()}{default(each.default)}" for each in found]


def promises():
    return [promise for page in pages() for promise in page.promises]


def signatures():
    """By dotted name. What users do not call, such as a constant or a field, has None. A name that is gone raises."""
    found = {}
    for promise in promises():
        for module in filter(None, (promise.module, promise.also_in)):
            value, path = getattr(importlib.import_module(module), promise.name), f"{module}.{promise.name}"
            found[path] = _call_of(value, promise)
            if promise.is_class:
                found |= {f"{path}.{name}": None for name in promise.fields}
                found |= {f"{path}.{name}": _member_of(value, name) for name in promise.members}
    return found


def _call_of(value, promise):
    if promise.text or promise.made_by_stepstone or (promise.is_class and issubclass(value, BaseException)):
        return None
    return [each for each in parameters(value) if each.split()[0] not in promise.internal_fields]


def _member_of(cls, name):
    is_set_by_the_constructor = inspect.isfunction(cls.__init__) and any(
        (each.opname, each.argval) == ("STORE_ATTR", name) for each in dis.get_instructions(cls.__init__)
    )
    if is_set_by_the_constructor:
        return None
    member = inspect.getattr_static(cls, name)
    return parameters(getattr(cls, name)) if callable(getattr(cls, name)) and not isinstance(member, property) else None


def flags():
    """By command and flag: how many values it takes, its default and its choices."""
    from executor import executor_main
    from experiments import data_ablation, exp4021, unit_scaling
    from steps import run_at_scale
    from steps.command.entry_point import main

    commands = {
        "executor_main": lambda: executor_main([]),
        "exp4021": lambda: run_at_scale(exp4021.experiment, "", exp4021.flags),
        "unit_scaling": lambda: run_at_scale(unit_scaling.experiment, "", unit_scaling.flags),
        "data_ablation": lambda: run_at_scale(data_ablation.experiment, "", data_ablation.flags),
        "stepstone": lambda: main(["ls"]),
        "stepstone train": lambda: main(["train"]),
    }
    return {name: about for command, start in commands.items() for name, about in _flags(command, _parser(start))}


class _Reached(Exception):
    pass


def _parser(start):
    def stop(parser, *arguments):
        raise _Reached(parser)

    with mock.patch.object(argparse.ArgumentParser, "parse_args", stop):
        try:
            start()
        except _Reached as reached:
            return reached.args[0]
    raise AssertionError("the command parsed no flags")


def _flags(command, parser):
    positions = (f"argument {number}" for number in range(1, 99))
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, inner in action.choices.items():
                yield from _flags(f"{command} {name}", inner)
        else:
            about = {"values": action.nargs, "default": repr(action.default), "required": action.required}
            for flag in action.option_strings or [next(positions)]:
                yield f"{command} {flag}", about | {"choices": sorted(map(str, action.choices or ()))}


if __name__ == "__main__":
    lines = [f"{json.dumps(name)}: {json.dumps(about)}" for name, about in sorted((signatures() | flags()).items())]
    print("{\n" + ",\n".join(lines) + "\n}")
