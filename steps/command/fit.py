"""The subcommand that fits a scaling law to a table of runs."""

import argparse

from executor.exits import OK
from infra import InputError
from infra.errors import require_number
from steps.command.base import Command, Report, show_lines
from steps.command.run_table import read_columns


def fit(arguments: argparse.Namespace, report: Report) -> int:
    if malformed := [each for each in arguments.where if "=" not in each]:
        raise InputError(f"--where takes COLUMN=VALUE, such as dataset=c4, not {malformed[0]!r}")
    where = dict(each.split("=", 1) for each in arguments.where)
    return (_fit_optima if arguments.isoflop else _fit_law)(arguments, where, report)


def _fit_law(arguments: argparse.Namespace, where: dict[str, str], report: Report) -> int:
    for parameters, tokens in arguments.predict:
        require_number("the parameters of --predict", parameters, low=1)
        require_number("the tokens of --predict", tokens, low=1)
    rows = read_columns(arguments.table, ["parameters", "tokens", "loss"], where)
    from steps.studies.scaling.law import Run, describe_fit, fit_law, summarise_fit

    runs, predict = list(map(Run._make, rows)), {f"run {n}": size for n, size in enumerate(arguments.predict, 1)}
    report |= describe_fit(runs, fit_law(runs, same_exponent=arguments.same_exponent), predict)
    show_lines(arguments, summarise_fit(report))
    return OK


def _fit_optima(arguments: argparse.Namespace, where: dict[str, str], report: Report) -> int:
    if arguments.predict or arguments.same_exponent:
        raise InputError("--predict and --same-exponent are for the law in parameters and tokens; drop --isoflop")
    rows = read_columns(arguments.table, ["flops", "parameters", "loss"], where)
    from steps.studies.scaling.optimum import Point, describe_optima, summarise_optima

    report |= describe_optima(list(map(Point._make, rows)))
    show_lines(arguments, summarise_optima(report))
    return OK


def _arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("table", metavar="RUNS.csv", help="a table with the columns parameters, tokens and loss")
    add("--isoflop", action="store_true", help="give the best size for each value in the column flops")
    add("--where", action="append", default=[], metavar="COLUMN=VALUE", help="use only these rows")
    add("--same-exponent", action="store_true", help="fit one exponent for parameters and tokens")
    add(
        "--predict",
        action="append",
        default=[],
        nargs=2,
        type=float,
        metavar=("PARAMETERS", "TOKENS"),
        help="also give the loss of such a run",
    )


COMMANDS = [Command("fit", "fit a scaling law to a table of runs", _arguments, fit)]
