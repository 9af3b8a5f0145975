"""The subcommand that writes an experiment's HTML report."""

import argparse
import os
import re
import sys
from typing import Any

from executor.exits import OK
from executor.flags import choose_prefix
from executor.records.runs import read_runs
from infra import InputError
from infra.errors import suggest
from infra.storage import normalise
from infra.table import printable
from steps.command.base import Command, Report, show_lines
from steps.report.content import given_flags
from steps.report.page import write_page

_MOST_LISTED = 10


def report(arguments: argparse.Namespace, result: Report) -> int:
    prefix, output = choose_prefix(arguments.prefix), arguments.output and normalise(arguments.output)
    if output and (os.path.isdir(output) or not output.lower().endswith((".html", ".htm"))):
        raise InputError(f"--output takes a file whose name ends in .html, not {arguments.output!r}")
    runs = read_runs(prefix, damaged := list[str]())
    for problem in damaged:
        print(printable(f"warning: {problem}"), file=sys.stderr)
    if not runs:
        raise InputError(f"no experiment has run at {prefix}; name the prefix with --prefix or STEPSTONE_PREFIX")
    wanted = arguments.experiment
    matches = [run for run in runs if not wanted or _is_named(run, wanted)]
    if not matches:
        raise InputError(f"no experiment {wanted!r} has run at {prefix}; {suggest(wanted, map(_name, runs))}")
    result["report"] = url = write_page(prefix, matches[-1], output)
    others = [f"  {run['id'][:8]}  {_describe(run)}" for run in reversed(runs) if run is not matches[-1]]
    listed = ["", "Other experiments here; name one for its page:", *others[:_MOST_LISTED]] if others else []
    show_lines(arguments, [_describe(matches[-1]), f"Report: {url}", *listed])
    return OK


def _name(run: dict[str, Any]) -> str:
    return (run["script"] or "experiment").removesuffix(".py")


def _is_named(run: dict[str, Any], wanted: str) -> bool:
    """Whether `wanted` names the experiment: as a file, a module, a bare name, or the first digits of its id."""
    ending = re.fullmatch(rf"(.*[./])?{re.escape(_name(run))}(\.py)?", wanted)
    return bool(ending) or (len(wanted) >= 4 and run["id"].startswith(wanted))


def _describe(run: dict[str, Any]) -> str:
    return " ".join([_name(run), *given_flags(run), f"({run['who']})"])


def _arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "experiment", nargs="?", metavar="EXPERIMENT", help="its file's name or its id; else the latest"
    )
    parser.add_argument("--output", metavar="FILE", help="write the page here, and not under the prefix")


COMMANDS = [Command("report", "write an experiment's HTML page, also while it runs", _arguments, report)]
