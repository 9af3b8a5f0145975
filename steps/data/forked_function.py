"""Call a user's function in a copy of this process, so that whatever it changes is unchanged here."""

import contextlib
import os
import pickle
import random
import signal
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection, Pipe
from typing import Any

from executor import InputError
from executor.process.pickling import dumps


@contextlib.contextmanager
def in_a_fork(function: Callable[[Any], Any]) -> Iterator[Callable[[Any], Any]]:
    """Yield a stand-in for a function of one argument. The function keeps its state from call to call until the end."""
    ours, theirs = Pipe()
    random_state = random.getstate()
    _flush()
    with warnings.catch_warnings(action="ignore"):  # Python and JAX warn of their threads, which the copy never uses.
        pid = os.fork()
    if not pid:
        try:
            ours.close()
            random.setstate(random_state)  # A fork seeds it anew, though the user may have seeded it.
            _answer_calls(function, theirs)
        finally:
            os._exit(0)
    theirs.close()

    def call(argument: Any) -> Any:
        try:
            ours.send(argument)
            has_failed, value = pickle.loads(ours.recv_bytes())
        except (EOFError, ConnectionError):
            name = getattr(function, "__name__", "the function")
            raise InputError(f"{name} ended its process; make it return a value or raise an error") from None
        if has_failed:
            raise value
        return value

    try:
        yield call
    finally:
        ours.close()
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)


def _answer_calls(function: Callable[[Any], Any], channel: Connection) -> None:
    while True:
        argument = channel.recv()
        try:
            answer = dumps((False, function(argument)))
        except Exception as error:
            answer = _pickled_failure(error)
        _flush()
        channel.send_bytes(answer)


def _pickled_failure(error: Exception) -> bytes:
    place = "".join(traceback.format_tb(error.__traceback__)[1:]).rstrip()
    try:
        copy = pickle.loads(pickle.dumps(error))
    except Exception:
        copy = RuntimeError(f"{type(error).__name__}: {error}")
    copy.add_note(f"It was raised here:\n{place}")
    return pickle.dumps((True, copy))


def _flush() -> None:
    for stream in (sys.__stdout__, sys.__stderr__, sys.stdout, sys.stderr):
        if stream and type(stream).__module__ == "_io":  # A notebook's streams wait for a thread, which a fork lacks.
            stream.flush()
