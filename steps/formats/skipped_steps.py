"""How many steps a run may skip, for overflows or as outliers, before it counts as diverged."""

from steps.formats.metrics_file import read_lines

SKIPPED = "optim/skipped_steps"
MOST_SKIPPED_IN_A_ROW = 50
MOST_SKIPPED_SHARE = 0.1
_EXPECTED_SKIPS = 20  # A dynamic scale starts high, and halves with each skip. A change of data makes a few outliers.


def most_skipped_steps(steps: int, *, expects_some: bool) -> int:
    return max(int(MOST_SKIPPED_SHARE * steps), min(_EXPECTED_SKIPS, steps // 2) if expects_some else 0)


def logged_too_many_skips(folder: str) -> bool:
    """Judge a finished run that did not count its skipped steps, by the rows that it logged."""
    rows = read_lines(folder)
    return rows.count(b'"grad/norm": null') > most_skipped_steps(rows.count(b"\n"), expects_some=True)
