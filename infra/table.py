"""Aligned columns of plain text. Rich draws nicer ones, but takes seconds over ten thousand rows."""

import re
from collections.abc import Sequence

_CONTROL = re.compile(r"[\x00-\x08\x0a-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Escape control characters and drop colour codes, so that text cannot move the cursor or restyle a terminal."""
    if text.isprintable():
        return text
    return _CONTROL.sub(lambda match: repr(match[0])[1:-1], re.sub(r"\x1b\[[0-9;]*m", "", text))


def printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))


def width_of(text: str) -> int:
    """Return the number of terminal cells that `text` takes. A wide character takes two, and an accent none."""
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)


def padded(text: str, width: int) -> str:
    return text + " " * (width - width_of(text))


def columns(rows: Sequence[Sequence[str]]) -> list[str]:
    aligned = map(_aligned, zip(*rows, strict=True))
    return ["  ".join(row).rstrip() for row in zip(*aligned, strict=True)]


def _aligned(column: Sequence[str]) -> list[str]:
    if (whole := "".join(column)).isascii() and whole.isprintable():
        width = max(map(len, column))
        return [cell.ljust(width) for cell in column]
    cells = list(map(printable, column))
    width = max(map(width_of, cells))
    return [padded(cell, width) for cell in cells]
