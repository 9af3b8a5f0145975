"""Parse the command line, and run the subcommand that it names."""

import contextlib
import sys
from collections.abc import Sequence
from typing import Any

from executor.exits import run_command
from executor.flags import Parser, add_prefix_flag, choose_prefix
from infra.storage.sharing import sharing
from steps.command import eval_and_sample, fit, plan_and_calibrate, recipe_and_train, tune
from steps.command.prefix import batch, cleanup, inspection, reporting, running_steps, verify
from steps.command.site import doctor, slurm

_GROUPS = (
    inspection,
    running_steps,
    batch,
    verify,
    reporting,
    cleanup,
    eval_and_sample,
    fit,
    tune,
    recipe_and_train,
    plan_and_calibrate,
    doctor,
)
_WRITERS = (doctor.doctor, reporting.report, cleanup.gc, cleanup.pin, running_steps.stop)


def main(argv: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if argv is None else argv
    if arguments and arguments[0] == "train":
        return recipe_and_train.train(recipe_and_train.recipe_first(arguments[1:]))
    if arguments and arguments[0] == "slurm":
        return slurm.slurm(arguments[1:])
    if arguments and arguments[0] == "recipe":
        arguments = ["recipe", *recipe_and_train.recipe_first(arguments[1:])]
    parser = Parser(
        prog="stepstone",
        description="Look after a prefix, use a model, fit a law, tune, train from a recipe, or plan a run.",
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in (command for group in _GROUPS for command in group.COMMANDS):
        sub = commands.add_parser(command.name, help=command.summary, description=command.summary)
        command.add_arguments(sub)
        add_prefix_flag(sub)
        sub.add_argument("--json", action="store_true", help="standard output is one JSON object")
        sub.set_defaults(run=command.run)
    commands.add_parser("train", help="run a Megatron recipe as cached steps")
    commands.add_parser("slurm", help=slurm.SUMMARY)

    def work(report: dict[str, Any]) -> int:
        given = parser.parse_args(arguments or ["--help"])
        with sharing(choose_prefix(given.prefix)) if given.run in _WRITERS else contextlib.nullcontext():
            return given.run(given, report)

    return run_command(work, {}, as_json="--json" in arguments)
