"""Columns of plain text."""

import pytest

from infra.table import columns


@pytest.mark.parametrize(
    ("cell", "line"),
    [("ab", "ab      x"), ("日本", "日本    x"), ("e\u0301", "e\u0301       x"), ("\x1b[31ma\n", "a\\n     x")],
)
def test_columns_align_by_the_width_on_a_terminal(cell, line):
    assert columns([("sixsix", "y"), (cell, "x")]) == ["sixsix  y", line]


def test_a_wide_cell_widens_its_column():
    assert columns([("日本語", "y"), ("a", "x")]) == ["日本語  y", "a       x"]
