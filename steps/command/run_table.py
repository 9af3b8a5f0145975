"""Read a table of runs, as a program writes it or a spreadsheet exports it."""

import csv
import itertools
import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal, InvalidOperation
from functools import cached_property

from infra import InputError
from infra.errors import suggest
from infra.text import read_text

_DELIMITERS = ",;\t"
_SUMMARY = r"((grand |sub)?totals?|sum|average|mean|median):?"
_LABEL = re.compile(r"#|unnamed: \d+|(run|trial)([ _]?(id|name|number))?|id|index|name|seed|notes?|comments?|date")
# The names of columns that tell what a run has reached or cost.
RESULT = re.compile(r"(.*[^a-z])?(loss|bpb|ppl|perplexity|acc|accuracy|flops|seconds|minutes|hours|(run)?time)")
SIZE = re.compile(r"(total_|num_|n_)?(tokens|steps|param(eter)?s)")
_DECIMAL_COMMA = re.compile(r"-?(0,\d+|\d+,(\d{1,2}|\d{4,}))([eE][+-]?\d+| ?%)?")
_NUMBER = r"\s*\d[\d.,eE+\s-]*"


@dataclass
class Table:
    """The rows of a file by their line, each with its cells by column. Columns go by their names in lower case."""

    file: str
    titles: list[str]  # As the file spells them.
    rows: dict[int, dict[str, str]]

    @cached_property
    def decimal(self) -> str:
        """A loss is never in the thousands, so its marks tell. If all losses are whole, the other cells do."""
        losses = "".join(cell for row in self.rows.values() if re.fullmatch(_NUMBER, cell := row.get("loss", "")))
        if "," in losses or "." in losses:
            return "," if "," in losses else "."
        return (
            "," if any(_DECIMAL_COMMA.fullmatch(cell) for row in self.rows.values() for cell in row.values()) else "."
        )

    def number(self, line: int, name: str) -> float:
        """Return a cell's value, or NaN if it holds no number."""
        return _number(self.rows[line][name], self.decimal, is_loss=name == "loss")

    def refusal(self, line: int, name: str, wanted: str) -> InputError:
        cell = self.rows[line][name]
        return InputError(
            f"{self.file}, line {line}: {name} must be {wanted}, not {cell!r:.60}; fix or delete that row"
        )

    def numeric_columns(self, *, with_labels: bool = False) -> list[str]:
        """List the columns that hold any number. One that seems only to label a run, as a seed does, is left out."""
        named = [name for name in map(column_name, self.titles) if name and (with_labels or not _LABEL.fullmatch(name))]
        found = [name for name in named if self._is_meant_as_numbers(name)]
        if twice := next((name for name, count in Counter(found).items() if count > 1), None):
            raise InputError(f"{self.file} has several columns called {twice!r}; keep one")
        return found

    def _is_meant_as_numbers(self, name: str) -> bool:
        """A column of "1k" and "2k" counts too, so that it is refused by its line and not passed over."""
        cells = {row[name] for row in self.rows.values()} - {""}
        looks_like_numbers = len(cells) > 1 and all(re.fullmatch(r"-?\d[\d.,]* ?\w?", cell) for cell in cells)
        return looks_like_numbers or any(math.isfinite(self.number(line, name)) for line in self.rows)

    def title_of(self, name: str) -> str:
        return next(title for title in self.titles if column_name(title) == name)


def read_columns(file: str, names: Sequence[str], where: Mapping[str, str]) -> list[list[float]]:
    """Return the positive numbers in the named columns, for each row whose cells equal those in `where`."""
    table = read_table(file, names, where)
    for line, name in itertools.product(table.rows, names):
        if not 0 < table.number(line, name) < math.inf:
            raise table.refusal(line, name, "a positive number, such as 1.3e9")
    return [[table.number(line, name) for name in names] for line in table.rows]


def parse_where(conditions: Sequence[str]) -> dict[str, str]:
    if malformed := [each for each in conditions if "=" not in each]:
        raise InputError(f"--where takes COLUMN=VALUE, such as dataset=c4, not {malformed[0]!r}")
    return {column_name(name): text for name, text in (each.split("=", 1) for each in conditions)}


def read_table(file: str, names: Sequence[str], wanted: Mapping[str, str]) -> Table:
    """Read the rows whose cells equal those in `wanted`, a result of `parse_where`. `names` must be columns."""
    titles, every = _read_rows(file, [*names, *wanted])
    rows = {line: row for line, row in every.items() if all(_is_same(row[name], wanted[name]) for name in wanted)}
    if not rows:
        raise InputError(f"{file} has no row" + (" that matches --where; check its values" if wanted else "; add runs"))
    for line, row in every.items():
        if line not in rows and all(_is_same(row[name].casefold(), wanted[name].casefold()) for name in wanted):
            raise InputError(
                f"{file}, line {line}: only its capitals keep this row from matching --where; spell it alike"
            )
    return Table(file, titles, rows)


def _is_same(cell: str, wanted: str) -> bool:
    """Compare numbers by their values, so that 0.001 is 1e-3."""
    try:
        return cell == wanted or Decimal(cell) == Decimal(wanted)
    except InvalidOperation:
        return False


def _split(file: str, text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Yield each row with the line on which it begins. A quote that is left open would swallow the rows after it."""
    lines = text.split("\n")
    # A strict reader refuses a space after a closing quote, which does no harm.
    tidy = (re.sub(f'" +(?={delimiter}|$)', '"', line) + "\n" for line in lines)
    reader = csv.reader(tidy, delimiter=delimiter, skipinitialspace=True, strict=True)
    line, width = 1, 0
    try:
        for row in reader:
            width = width or (len(row) if any(row) else 0)
            if any(_is_row(each, delimiter, width) for cell in row if "\n" in cell for each in cell.split("\n")):
                raise csv.Error(f"its quote takes in the rows up to line {reader.line_num}")
            yield line, row
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{file}, line {line}: this is not CSV ({error}); close each quote at the end of its cell, and double any "
            "quote inside it"
        ) from None


def _is_row(text: str, delimiter: str, width: int) -> bool:
    """Whether a line inside a quoted cell looks like a part of a run, and not like a note."""
    cells = text.split(delimiter)
    numbers = sum(bool(re.fullmatch(_NUMBER, cell)) for cell in cells)
    return numbers >= 3 or (len(cells) > 1 and len(cells) >= width)


def _read_rows(file: str, names: Sequence[str]) -> tuple[list[str], dict[int, dict[str, str]]]:
    """Return the titles, and each row that is not blank by its line. The delimiter is what splits the header most."""
    text = re.sub(r"\Asep=.(?=\n)", "", read_text(file))  # Excel may name its delimiter on the first line.
    first_line = text.strip().partition("\n")[0]
    numbered = _split(file, text, max(_DELIMITERS, key=first_line.count))
    rows = {line: [cell.strip() for cell in row] for line, row in numbered if "".join(row).strip()}
    titles = rows.pop(min(rows)) if rows else []
    header = [column_name(cell) for cell in titles]
    for name in names:
        if name not in header:
            advice = suggest(name, header) if header else "it is empty"
            if any(name in map(column_name, row) for row in rows.values()) or len(list(filter(None, header))) == 1:
                advice = "delete any title above the names of the columns"
            raise InputError(f"{file} needs a column {name!r} in its first line; {advice}")
        if header.count(name) > 1:
            raise InputError(f"{file} has {header.count(name)} columns called {name!r}; keep one")
    for line, row in rows.items():
        if re.fullmatch(_SUMMARY, row[0], re.IGNORECASE):
            raise InputError(
                f"{file}, line {line}: a row called {row[0]!r} sums up the others, and is no run; delete it"
            )
        if any(row[len(header) :]):
            raise InputError(f"{file}, line {line}: there are more cells than columns; quote a number that has commas")
        # A cell that was left out moves the later ones to the left. Only notes at the end of a row may be missing.
        if (missing := header[len(row) :]) and any(_holds_numbers(rows, header.index(name)) for name in missing):
            raise InputError(
                f"{file}, line {line}: there are fewer cells than columns; add the missing ones, if only as empty cells"
            )
    return titles, {line: dict(zip(header, row + [""] * len(header), strict=False)) for line, row in rows.items()}


def _holds_numbers(rows: Mapping[int, list[str]], column: int) -> bool:
    cells = [row[column] for row in rows.values() if column < len(row) and row[column]]
    return bool(cells) and all(re.fullmatch(_NUMBER, cell) for cell in cells)


def column_name(cell: str) -> str:
    return cell.strip().lower()


def _number(cell: str, decimal: str, *, is_loss: bool) -> float:
    text = re.sub(r"(?<=\d)[\s'’](?=\d{3}(?!\d))", "", cell.removeprefix("'"))  # Only thousands are set apart.
    grouping = "." if decimal == "," else ","
    if re.fullmatch(rf"[1-9]\d{{0,2}}([{grouping}]\d{{3}})+([{decimal}]\d*)?", text) and not is_loss:
        text = text.replace(grouping, "")
    try:
        return float(text.replace(decimal, ".").removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        return math.nan
