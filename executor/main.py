"""The entry point of an experiment."""

import argparse
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from executor.display.as_data import as_json
from executor.display.drift_advice import Remedies
from executor.execution import Execution, garbage_collection
from executor.exits import FAILED, INTERRUPTED, OK, run_command
from executor.flags import Flags, parse_flags, without_decisions
from executor.graph import Graph
from executor.planning.selection import Selection
from executor.records.runs import RunRecord
from infra import InputError
from infra.errors import require_int
from infra.table import printable

Steps = Iterable[Any]  # Steps, paths in them, and lists and dicts of those.


def executor_main(
    steps: Steps | Callable[[argparse.Namespace], Steps],
    description: str | None = None,
    max_concurrent: int | None = None,
    *,
    options: Callable[[argparse.ArgumentParser], None] | None = None,
    argv: Sequence[str] | None = None,
) -> None:
    """Plan `steps` and their inputs, and run what is missing. Return on success; otherwise exit with an error status.

    `options` adds the experiment's own flags to the parser; `steps` may then be a function of their values.
    The flags are read from the command line, or from `argv` if that is given.
    If one of `steps` writes a `summary.txt`, that file is printed at the end, even when the step is cached.
    """
    arguments = sys.argv[1:] if argv is None else argv

    def work(report: dict[str, Any]) -> int:
        flags, experiment_flags, defaults = parse_flags(arguments, description, options)
        if max_concurrent is not None:
            require_int("max_concurrent", max_concurrent)
            flags.max_concurrent = min(max_concurrent, flags.max_concurrent or max_concurrent)
        wanted = steps(experiment_flags) if callable(steps) else steps
        if not isinstance(wanted, Iterable):
            raise InputError(f"steps must be a list, such as steps=[my_step], not {wanted!r}")
        graph = Graph(wanted, flags.prefix)
        if flags.write_paths or flags.check_paths:
            return _check_or_write_paths(graph, flags, report)
        values = {name: str(value) for name, value in vars(experiment_flags).items()}
        record = RunRecord.of_script(flags.prefix, [node.key for node in graph.nodes], description, values)
        record.content["defaults"] = defaults
        command = _command_to_repeat(flags) if argv is None and record.content["script"] else None
        selection = Selection.of(flags.run_only, flags.force, flags.accept)
        execution = Execution(graph, flags, record, selection, Remedies.for_command(arguments), command)
        try:
            execution.run(may_ask=not flags.json)
        finally:
            if flags.json:
                report |= as_json(execution.plan) | ({"report": execution.report} if execution.report else {})
        if execution.was_interrupted:
            return INTERRUPTED
        return FAILED if execution.has_failed else INTERRUPTED if execution.was_stopped else OK

    with garbage_collection(False):
        status = run_command(work, {"steps": []}, as_json="--json" in arguments)
    if status:
        sys.exit(status)


def _command_to_repeat(flags: Flags) -> list[str]:
    arguments = without_decisions(sys.orig_argv[1:], "--prefix", "--run-only", "--run_only")
    return [*(each for each in arguments if each != "--json"), "--prefix", flags.prefix]


def _check_or_write_paths(graph: Graph, flags: Flags, report: dict[str, Any]) -> int:
    from executor.planning.paths_file import check_paths, write_paths

    report["steps"] = [{"name": node.name, "output_path": node.path} for node in graph.nodes]
    if flags.check_paths and (differences := check_paths(graph, flags.check_paths)):
        report["differences"] = differences
        remedy = f"The paths differ from {flags.check_paths}. If that is meant, use --write-paths."
        print(*map(printable, [*differences, remedy]), sep="\n")
        return FAILED
    if flags.write_paths:
        write_paths(graph, flags.write_paths)
    print(printable(f"{flags.write_paths or flags.check_paths} holds the paths of these steps."))
    return OK
