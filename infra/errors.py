"""The error for bad input, which is shown as a message and never as a traceback."""

import errno
import functools
import json
import os
import sys
from collections.abc import Iterable
from types import TracebackType

from infra.table import printable_lines

BAD_INPUT = 2  # The exit status after an `InputError`.
FULL_DISK = (errno.ENOSPC, errno.EDQUOT)

_HOOK_AT_IMPORT = sys.excepthook


class InputError(ValueError):
    """Something the user can fix. The message gives the rule, the value and the remedy."""

    def __init__(self, *args: object) -> None:
        super().__init__(*args)
        _shorten_uncaught_errors()


@functools.cache
def _shorten_uncaught_errors() -> None:
    """Have an uncaught `InputError` end a script with one line and no traceback. Other errors are shown as before.

    Steps are declared before `executor_main` runs, where it cannot catch their errors.
    """
    former = sys.excepthook
    if former is not _HOOK_AT_IMPORT:  # The program has chosen a hook of its own.
        return

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        if not isinstance(error, InputError) or trace is None or hasattr(sys, "ps1") or sys.flags.inspect:
            former(kind, error, trace)
            return
        while trace.tb_next and trace.tb_frame.f_globals.get("__name__") == "runpy":  # It serves `python -m`.
            trace = trace.tb_next
        message = f"{trace.tb_frame.f_code.co_filename}, line {trace.tb_lineno}: {error}"
        print(printable_lines(f"error: {message}"), file=sys.stderr, flush=True)
        if "--json" in sys.argv:
            print(json.dumps({"steps": [], "error": message}))
        sys.stdout.flush()
        os._exit(BAD_INPUT)

    sys.excepthook = hook


def is_full_disk(error: BaseException) -> bool:
    """Compiled libraries raise errors of their own types, which only quote the system's message."""
    if isinstance(error, OSError) and error.errno in FULL_DISK:
        return True
    return not isinstance(error, InputError) and any(os.strerror(number) in str(error) for number in FULL_DISK)


def explained(error: BaseException) -> str:
    """Return an error's message, plus advice if it is a permission error or a full disk."""
    if isinstance(error, PermissionError) and error.filename:
        return f"{error}; to share a prefix with a group, each owner of files in it must run: chmod -R g+rwX PREFIX"
    if is_full_disk(error):
        return f"{error}; `stepstone gc` shows what can be deleted"
    return str(error)


def suggest(name: object, valid: Iterable[str]) -> str:
    """Return advice for an unknown name: suggest the nearest valid name, or else list them all."""
    import difflib

    by_lower = {option.lower(): option for option in valid}
    nearest = difflib.get_close_matches(str(name).lower(), by_lower, n=1, cutoff=0.5)
    return f"did you mean {by_lower[nearest[0]]!r}?" if nearest else f"use one of {', '.join(by_lower.values())}"


def require_int(name: str, value: object, minimum: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < minimum:
        raise InputError(f"{name} must be a whole number, {minimum} or more, not {value!r}")


def require_number(name: str, value: object, low: float = 0, high: float = float("inf")) -> None:
    if (
        isinstance(value, bool)
        or not isinstance(value, int | float)
        or not low <= value <= high
        or value == float("inf")
    ):
        span = f"{low:g} or more" if high == float("inf") else f"from {low:g} to {high:g}"
        raise InputError(f"{name} must be a number, {span}, not {value!r}")


def require_type(name: str, value: object, kind: type) -> None:
    if not isinstance(value, kind):
        raise InputError(f"{name} must be of type {kind.__name__}, not {value!r:.80}")


def require_format(what: str, found: float, newest: int) -> None:
    if found > newest:
        raise InputError(f"{what} has format {found}, and this Stepstone reads up to {newest}; upgrade Stepstone")


def require_choice(name: str, value: object, valid: Iterable[str]) -> None:
    valid = list(valid)
    if value not in valid:
        raise InputError(f"{name} cannot be {value!r}; {suggest(value, valid)}")
