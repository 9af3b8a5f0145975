"""Start Python commands as forks of a process that has imported Stepstone, which saves most of a short command's time.

A command gets a fresh interpreter wherever a fork could behave otherwise: with options for Python, with variables of
its own, or beside a file that would shadow a module. So does one command in twelve, so that a missing import shows.
STEPSTONE_TEST_COLD=1 gives every command a fresh interpreter.
"""

import atexit
import contextlib
import functools
import itertools
import json
import os
import select
import socket
import subprocess
import sys
import threading
from pathlib import Path

_FORKER = Path(__file__).with_name("forker.py")
_READ_AFTER_IMPORTS = ("STEPSTONE_PREFIX", "PYTEST_CURRENT_TEST")
_usual_environment = {}
# Forks of one server share the seed of their hashes. Commands take turns, so that a result that depends on it shows.
_turns = itertools.cycle([*[0, 1] * 5, 0, None])
_lock = threading.Lock()


def allow(environment):
    """Let the commands that have this environment start warm."""
    if not os.environ.get("STEPSTONE_TEST_COLD"):
        _usual_environment.update(_as_imports_see(environment))


def start(command, folder, environment, out, err):
    """Return the forked process, or None if this command needs a fresh interpreter."""
    if command[0] != sys.executable or (command[1] != "-m" and not Path(folder, command[1]).is_file()):
        return None
    if _as_imports_see(environment) != _usual_environment:
        return None
    with _lock:
        if (turn := next(_turns)) is None:
            return None
        control, modules = _server(turn)
        first_on_path = Path(folder) if command[1] == "-m" else Path(folder, command[1]).parent
        if any(path.stem in modules for path in first_on_path.iterdir() if path.suffix in ("", ".py")):
            return None
        ours, theirs = socket.socketpair()
        with theirs:
            socket.send_fds(control, [b"."], [theirs.fileno(), out.fileno(), err.fileno()])
    ours.sendall(json.dumps([command, str(folder), dict(environment)]).encode() + b"\n")
    return ForkedProcess(command, ours)


class ForkedProcess:
    """The part of `subprocess.Popen` that tests use."""

    def __init__(self, command, connection):
        self.args, self.returncode = command, None
        with connection:
            self._answers = connection.makefile("rb", buffering=0)
        self.pid = int(self._answers.readline())

    def wait(self, timeout=None):
        if self.returncode is None:
            poller = select.poll()
            poller.register(self._answers, select.POLLIN)
            if not poller.poll(None if timeout is None else timeout * 1000):
                raise subprocess.TimeoutExpired(self.args, timeout)
            with self._answers:
                self.returncode = int(self._answers.readline())
        return self.returncode

    def poll(self):
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.wait(0)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)


def _as_imports_see(environment):
    return {name: value for name, value in environment.items() if name not in _READ_AFTER_IMPORTS}


@functools.cache
def _server(turn):
    """Return the socket of a server, which exits when that is closed, and the packages that it has imported."""
    control, theirs = socket.socketpair()
    with theirs:
        server = subprocess.Popen(
            [sys.executable, _FORKER, str(theirs.fileno())],
            env=_usual_environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
            start_new_session=True,
        )
    atexit.register(server.wait)
    atexit.register(control.close)
    with control.makefile() as lines:
        return control, set(json.loads(lines.readline()))
