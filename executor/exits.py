"""How a command ends: its exit status, and errors without a traceback."""

import contextlib
import io
import json
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

from infra import InputError
from infra.errors import BAD_INPUT, explained
from infra.table import printable_lines

OK, FAILED, INTERRUPTED = 0, 1, 130


def run_command(work: Callable[[dict[str, Any]], int], report: dict[str, Any], *, as_json: bool) -> int:
    """Call `work`, which fills in `report`, and return the exit status.

    With `as_json`, the report is the only thing written to standard output, even after an error.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Printing must not fail in any locale.
    with _output_to_stderr() if as_json else contextlib.nullcontext():
        try:
            status = work(report)
        except KeyboardInterrupt:
            status = INTERRUPTED
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
            status = FAILED
        except (InputError, OSError) as error:
            report["error"] = explained(error)
            print(printable_lines(f"error: {report['error']}"), file=sys.stderr)
            status = BAD_INPUT if isinstance(error, InputError) else FAILED
    if as_json:
        print(json.dumps(report, default=vars), flush=True)
    return status


@contextlib.contextmanager
def _output_to_stderr() -> Iterator[None]:
    """Redirect standard output to standard error, including what libraries and child processes write."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)
