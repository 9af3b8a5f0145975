"""The subcommands that change a prefix: pin and gc."""

import argparse

from executor.exits import FAILED, OK
from executor.records.state import State, update_state
from executor.upkeep.cleanup import Choice, delete, find_garbage
from infra import InputError
from infra.errors import explained
from infra.table import columns
from infra.units import format_bytes, parse_seconds, plural
from steps.command.base import STEP_HELP, Command, Report, open_inventory, show_lines


def pin(arguments: argparse.Namespace, report: Report) -> int:
    step = open_inventory(arguments).find(arguments.step)

    def mark(state: State | None) -> State:
        if state is None or (state.spec is None and not arguments.remove):
            raise InputError(f"{step.key} has been cleaned up, so there is nothing to pin")
        state.pinned = not arguments.remove
        return state

    update_state(step.path, mark)
    report |= {"output_path": step.path, "pinned": not arguments.remove}
    show_lines(arguments, [f"{step.key} is {'no longer pinned' if arguments.remove else 'pinned'}."])
    return OK


def gc(arguments: argparse.Namespace, report: Report) -> int:
    if arguments.name == "":
        raise InputError("--name is empty; to mean every step, pass '.'")
    age = None if arguments.older_than is None else parse_seconds("--older-than", arguments.older_than)
    inventory = open_inventory(arguments)
    found = find_garbage(inventory, Choice(arguments.name, age, arguments.unreferenced))
    status = OK
    for garbage in sorted(found, key=lambda garbage: -garbage.bytes):  # Largest first, to free a full disk.
        if arguments.delete and not garbage.kept:
            try:
                delete(inventory.prefix, garbage)
            except OSError as error:
                garbage.kept, status = f"it could not be deleted: {explained(error)}", FAILED
    to_delete = [garbage for garbage in found if not garbage.kept]
    report |= {
        "deleted": arguments.delete,
        "bytes": sum(garbage.bytes for garbage in to_delete),
        "items": [{name: value for name, value in vars(garbage).items() if name != "step"} for garbage in found],
    }
    verb = "deleted" if arguments.delete else "would delete"
    rows = [
        (
            "kept" if garbage.kept else verb,
            garbage.path.removeprefix(f"{inventory.prefix}/"),
            format_bytes(garbage.bytes),
            garbage.kept or f"{garbage.kind} ({garbage.note})",
        )
        for garbage in found
    ]
    total = f"{verb.capitalize()} {plural(len(to_delete), 'folder')}, {format_bytes(report['bytes'])}."
    show_lines(
        arguments, [*columns(rows), total + (" To do so, pass --delete." if to_delete and not arguments.delete else "")]
    )
    return status


def _pin_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("step", metavar="STEP", help=STEP_HELP)
    parser.add_argument("--remove", action="store_true", help="take the pin away")


def _gc_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--delete", action="store_true", help="delete; without this, only show what would go")
    choice = parser.add_argument_group("to select steps instead, finished ones too (all that are given must hold)")
    choice.add_argument("--name", metavar="REGEX", help="its name matches, or this is its path")
    choice.add_argument(
        "--older-than", metavar="AGE", help="no run has made or used it for so long, such as 12h or 30d"
    )
    choice.add_argument(
        "--unreferenced",
        action="store_true",
        help="no experiment's latest run refers to it, and no run has for 30 days (or for --older-than)",
    )


COMMANDS = [
    Command("pin", "keep a step safe from gc and --force", _pin_arguments, pin),
    Command("gc", "clean up set-aside outputs and abandoned attempts, or chosen steps", _gc_arguments, gc),
]
