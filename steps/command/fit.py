"""The subcommand that fits a scaling law, or a mixture's, to a table of runs."""

import argparse
import math

from executor.exits import OK
from infra import InputError
from infra.errors import require_number
from infra.table import columns
from steps.command.base import Command, Report, show_lines
from steps.command.run_table import RESULT, SIZE, Table, column_name, parse_where, read_columns, read_table


def fit(arguments: argparse.Namespace, report: Report) -> int:
    if arguments.candidates and not arguments.mixture:
        raise InputError("--candidates is for a table of mixtures; add --mixture")
    work = _fit_mixture if arguments.mixture else _fit_optima if arguments.isoflop else _fit_law
    return work(arguments, parse_where(arguments.where), report)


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


def _fit_mixture(arguments: argparse.Namespace, where: dict[str, str], report: Report) -> int:
    if arguments.predict or arguments.same_exponent or arguments.isoflop:
        raise InputError("--predict, --same-exponent and --isoflop are for scaling laws; drop them, or --mixture")
    table = read_table(arguments.table, ["loss"], where)
    sources = _sources_in(table, {"loss", *where})
    if line := next((line for line in table.rows if not math.isfinite(table.number(line, "loss"))), None):
        raise table.refusal(line, "loss", "a number")
    weights = _weights_in(table, sources)
    candidates = (
        _weights_in(_read_candidates(arguments.candidates, table, sources), sources) if arguments.candidates else []
    )
    import numpy as np

    from steps.studies.mixtures.law import MixtureLaw
    from steps.studies.mixtures.stages import describe_quality, fit_warnings

    law = MixtureLaw(np.array(weights), np.array([table.number(line, "loss") for line in table.rows]))
    best, quality = law.best(np.ones(len(sources))), law.quality()
    report |= {
        "best": dict(zip(map(table.title_of, sources), best.round(4).tolist(), strict=True)),
        "predicted": float(law.predict(best[None])[0]),
        **quality,
        "warnings": fit_warnings(quality),
    }
    lines = [describe_quality(quality), f"The best mixture has a predicted loss of {report['predicted']:.4f}:"]
    lines += columns([(name, f"{share:.2%}") for name, share in report["best"].items()])
    if candidates:
        report["predictions"] = law.predict(np.array(candidates)).tolist()
        lines += [f"Candidate {number}: {loss:.4f}" for number, loss in enumerate(report["predictions"], 1)]
    show_lines(arguments, [*lines, *(f"WARNING: {warning}." for warning in report["warnings"])])
    return OK


def _sources_in(table: Table, others: set[str]) -> list[str]:
    """Where each row's weights add up to the same total, that tells which columns are weights."""
    numbers = {
        name: [table.number(line, name) for line in table.rows] for name in table.numeric_columns(with_labels=True)
    }

    def add_up(names: list[str]) -> bool:
        totals = [sum(row) for row in zip(*(numbers[name] for name in names), strict=True)]
        return len(names) > 1 and all(abs(total - totals[0]) <= 0.02 * totals[0] for total in totals)

    sources = [name for name in table.numeric_columns() if name not in others]
    labels = [name for name in numbers if name not in (*others, *sources)]
    if not add_up(sources):
        sources += next(([name] for name in labels if add_up([*sources, name])), [])  # Such as "comments".
    is_normalised = add_up(sources)
    for name in sources:
        is_figure = RESULT.fullmatch(name) or SIZE.fullmatch(name)
        is_extra = add_up([each for each in sources if each != name])
        if (is_figure and is_extra) or (not is_normalised and (is_figure or is_extra)):
            raise InputError(f"in {table.file}, the column {name!r} seems to be no source's weight; delete it")
    if len(sources) < 2:
        raise InputError(f"{table.file} needs a column of weights for each of two or more sources, beside its loss")
    return sources


def _read_candidates(file: str, runs: Table, sources: list[str]) -> Table:
    candidates = read_table(file, sources, {})
    if unknown := [
        name for name in candidates.numeric_columns() if name not in ("loss", *map(column_name, runs.titles))
    ]:
        raise InputError(f"{file} has a column {unknown[0]!r}, and no run in {runs.file} has that source; delete it")
    return candidates


def _weights_in(table: Table, sources: list[str]) -> list[list[float]]:
    for line in table.rows:
        for name in sources:
            if not 0 <= table.number(line, name) < math.inf:
                raise table.refusal(line, name, "a weight of 0 or more")
        if not any(table.number(line, name) for name in sources):
            raise InputError(f"{table.file}, line {line}: a mixture needs a weight above 0; fix or delete that row")
    return [[table.number(line, name) for name in sources] for line in table.rows]


def _arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("table", metavar="RUNS.csv", help="a table with the columns parameters, tokens and loss")
    add("--isoflop", action="store_true", help="give the best size for each value in the column flops")
    add("--mixture", action="store_true", help="fit the loss to the weights of sources, which are the other columns")
    add("--candidates", metavar="OTHER.csv", help="with --mixture, also predict the loss of each of these rows")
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


COMMANDS = [Command("fit", "fit a scaling law, or a mixture's, to a table of runs", _arguments, fit)]
