"""The subcommand that says which settings to try next, given a table of runs that were made anywhere."""

import argparse
import math
import re
from dataclasses import replace

from executor.exits import OK
from infra import InputError
from infra.errors import suggest
from infra.table import columns
from infra.units import plural
from steps.command.base import Command, Report, show_lines
from steps.command.run_table import RESULT, SIZE, Table, column_name, parse_where, read_table
from steps.studies.tuning.findings import limit_warnings, sensitivity_lines
from steps.studies.tuning.settings import Setting, Trial, scale_for

_DIVERGED = re.compile(r"[+-]?(nan|inf(inity)?)|∞|diverged?|#num!", re.IGNORECASE)
# These are real numbers, even where each value so far is a whole one.
_REAL = re.compile(r"rate|decay|norm|clip|beta|momentum|scale|temperature|(?<![a-z])(lr|wd|std|eps|epsilon)(?![a-z])")
_COUNTED = re.compile(r"step|iter|epoch|token|batch")  # These are not, whatever else their names say.
_MOST_SETTINGS = 12
_MOST_TRIALS = 5000


def tune(arguments: argparse.Namespace, report: Report) -> int:
    where = parse_where(arguments.where)
    chosen = list(dict.fromkeys(map(column_name, arguments.setting)))
    table = read_table(arguments.table, ["loss", *chosen], where)
    names = chosen or _settings_in(table, where)
    if not 0 < len(names) <= _MOST_SETTINGS or "loss" in names:
        raise InputError(
            f"{table.file} needs 1 to {_MOST_SETTINGS} columns of settings beside its loss, and has {len(names)}; "
            "add one, or name them with --setting"
        )
    if len(table.rows) > _MOST_TRIALS:
        raise InputError(
            f"a tuning has at most {_MOST_TRIALS:,} trials, not {len(table.rows):,}; choose some with --where"
        )
    limits = _parse_limits(arguments.limit, names)
    table = _within(table, limits)
    settings = [_setting(table, name, limits.get(name)) for name in names]
    trials = [_trial(table, line, names, settings) for line in table.rows]
    from steps.studies.tuning.tuner import describe_optimum, has_optimum, propose

    titles, proposed = [setting.name for setting in settings], propose(settings, trials)
    report["next"] = [dict(zip(titles, values, strict=True)) for values in proposed]
    report["ignored"] = [each for each in table.titles if column_name(each) not in ("", "loss", *names, *where)]
    lines = [f"These columns are not tuned: {', '.join(report['ignored'])}."] * bool(report["ignored"])
    if has_optimum(trials):
        report |= (found := describe_optimum(settings, trials))
        best = ", ".join(f"{name}={value:g}" for name, value in found["best"].items())
        lines.append(f"The best of {plural(len(trials), 'trial')} has {best}, and a loss of {found['loss']:.6g}.")
        if not proposed:
            lines += [*sensitivity_lines(found), *(f"WARNING: {each}." for each in limit_warnings(found))]
    elif not proposed:
        raise InputError(f"every trial in {table.file} diverged, and the limits leave nothing to try; widen them")
    rows = [titles, *([f"{value:.12g}" for value in values] for values in proposed)]
    show_lines(arguments, [*lines, "Try these next:", *columns(rows)] if proposed else [*lines, "The tuning is done."])
    return OK


def _settings_in(table: Table, where: dict[str, str]) -> list[str]:
    names = [name for name in table.numeric_columns() if name not in where and not RESULT.fullmatch(name)]
    for name in filter(SIZE.fullmatch, names):
        if name != "steps" and len({table.number(line, name) for line in table.rows}) > 1:
            raise InputError(f"the runs differ in {name}, and more always wins; choose some with --where {name}=VALUE")
    return [name for name in names if not SIZE.fullmatch(name)]


def _within(table: Table, limits: dict[str, tuple[float, float]]) -> Table:
    """Leave out the runs beyond a limit. A cell with no number stays, to be refused."""

    def is_beyond(line: int) -> bool:
        return any(
            table.number(line, name) < low or table.number(line, name) > high for name, (low, high) in limits.items()
        )

    if not (rows := {line: row for line, row in table.rows.items() if not is_beyond(line)}):
        raise InputError(f"no run in {table.file} is within the limits; widen them, or add a run that is")
    return replace(table, rows=rows)


def _parse_limits(given: list[list[str]], names: list[str]) -> dict[str, tuple[float, float]]:
    limits = {}
    for name, *ends in given:
        if column_name(name) not in names:
            raise InputError(f"--limit takes one of the settings, not {name!r}; {suggest(name, names)}")
        try:
            low, high = map(float, ends)
        except ValueError:
            low = high = math.nan
        if not low < high:
            raise InputError(
                f"--limit takes a lowest and a highest value, as in batch_size 8 1024, not {' '.join(ends)}"
            )
        limits[column_name(name)] = low, high
    return limits


def _setting(table: Table, name: str, limits: tuple[float, float] | None) -> Setting:
    """A setting that has been 0 or less is searched on a linear scale, in steps of half its range."""
    values = [table.number(line, name) for line in table.rows]
    low, high = limits or (-math.inf, math.inf)
    for line, value in zip(table.rows, values, strict=True):
        if not math.isfinite(value):
            raise table.refusal(line, name, "a number, written as the others are")
    is_real = _REAL.search(name) and not _COUNTED.search(name)
    is_whole = (
        all(value.is_integer() for value in values) and (any(values) or bool(_COUNTED.search(name))) and not is_real
    )
    title, scale = table.title_of(name), scale_for(name, values)
    if scale == "odds":
        high = min(high, max(0.999999, *values))
    if min(values) > 0:
        low = max(low, 1 if is_whole else min(1e-30, *values))
        return Setting(title, scale, low=low, high=min(high, max(1e30, *values)), is_whole=is_whole)
    step = max((max(values) - min(values)) / 2 or abs(values[0]) / 2 or 0.1, is_whole)
    return Setting(title, "linear", step, max(low, 0) if min(values) == 0 and not limits else low, high, is_whole)


def _trial(table: Table, line: int, names: list[str], settings: list[Setting]) -> Trial:
    loss = table.number(line, "loss")
    if not math.isfinite(loss) and not _DIVERGED.fullmatch(table.rows[line]["loss"]):
        raise table.refusal(line, "loss", "a number, or nan for a run that diverged")
    values = [table.number(line, name) for name in names]
    values = [round(value) if each.is_whole else value for value, each in zip(values, settings, strict=True)]
    return Trial(tuple(values), loss if math.isfinite(loss) else None)


def _arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("table", metavar="TRIALS.csv", help="a table with a column for each setting, and one for the loss")
    add("--where", action="append", default=[], metavar="COLUMN=VALUE", help="use only these rows")
    add("--setting", action="append", default=[], metavar="COLUMN", help="tune only these columns")
    add(
        "--limit",
        action="append",
        default=[],
        nargs=3,
        metavar=("COLUMN", "LOW", "HIGH"),
        help="keep a setting within these values",
    )


COMMANDS = [Command("tune", "say which settings to try next, given a table of trials", _arguments, tune)]
