"""The error for bad input, which is shown as a message and never as a traceback."""

import errno
import os
from collections.abc import Iterable

FULL_DISK = (errno.ENOSPC, errno.EDQUOT)


class InputError(ValueError):
    """Something the user can fix. The message gives the rule, the value and the remedy."""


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
