"""How many steps a run with a loss scale may skip before it counts as diverged."""

from steps.formats.metrics_file import read_lines

SKIPPED = "optim/skipped_steps"
MOST_SKIPPED_IN_A_ROW = 50
MOST_SKIPPED_SHARE = 0.1
_STEPS_TO_FIND_A_SCALE = 20  # A dynamic scale starts high, and halves with each step that is skipped.


def most_skipped_steps(steps: int, *, is_dynamic: bool) -> int:
    return max(int(MOST_SKIPPED_SHARE * steps), min(_STEPS_TO_FIND_A_SCALE, steps // 2) if is_dynamic else 0)


def logged_too_many_skips(folder: str) -> bool:
    """Judge a finished run that did not count its skipped steps, by the rows that it logged."""
    rows = read_lines(folder)
    return rows.count(b'"grad/norm": null') > most_skipped_steps(rows.count(b"\n"), is_dynamic=True)
