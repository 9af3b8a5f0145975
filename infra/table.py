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


def columns(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, map(printable, row), widths)).rstrip() for row in rows]
