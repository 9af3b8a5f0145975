"""The types and helpers that all subcommands share."""

import argparse
import sys
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from executor.flags import choose_prefix
from executor.upkeep.inventory import Inventory
from infra.table import printable

Report = dict[str, Any]
STEP_HELP = "a step's path, its name, or the first digits of its hash"


class Command(NamedTuple):
    name: str
    summary: str
    add_arguments: Callable[[argparse.ArgumentParser], object]
    run: Callable[[argparse.Namespace, Report], int]


def open_inventory(arguments: argparse.Namespace) -> Inventory:
    inventory = Inventory(choose_prefix(arguments.prefix))
    for problem in inventory.unreadable:
        print(printable(f"warning: {problem}"), file=sys.stderr)
    return inventory


def show_lines(arguments: argparse.Namespace, lines: Iterable[str]) -> None:
    if not arguments.json:
        print("\n".join(map(printable, lines)))
