"""Start attempts on this machine."""

import contextlib
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable

from executor.identity.modules import OWN_ROOT
from executor.identity.observed import PACKAGE, package_version
from executor.process.channel import Channel
from executor.process.messages import Command, Ended, Event, Used, WorkerJob
from executor.threads import in_background

_SERVE = "import sys; sys.path[:] = sys.argv[2:]; from executor.process.spawner import serve; serve(int(sys.argv[1]))"


class Launcher:
    def __init__(self, *, shares_terminal: bool = False) -> None:
        self._streams = None if shares_terminal else subprocess.DEVNULL
        self._lock = threading.Lock()
        self._idle: list[Channel] = []
        self._start_spawner()  # It imports its modules while the driver finishes its checks.

    def start(self, job: WorkerJob, emit: Callable[[Event], None]) -> Callable[[Command], None]:
        """Start a job, and return a function that sends it commands.

        `emit` is called with each event, from another thread. The last event is always `Ended`.
        """
        connection, began = self._connect_to_supervisor(), time.monotonic()
        sending, over = threading.Lock(), threading.Event()

        def send(message: Command | WorkerJob) -> None:
            with sending, contextlib.suppress(OSError):
                if not over.is_set():
                    connection.send(message)

        def relay() -> None:
            try:
                while not isinstance(event := connection.receive(), Ended):
                    if not isinstance(event, Used) or (event := self._with_version(event)):
                        emit(event)
            except (EOFError, OSError):
                event = Ended("killed", "the process that watched over it was killed")
            with sending:
                over.set()
            if event.how == "done" and time.monotonic() - began < job.unwatched_seconds:
                self._idle.append(connection)
            else:
                connection.close()
            emit(event)

        send(job)
        in_background(relay)
        return send

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()
        self._control.close()
        self._spawner.wait()

    def _with_version(self, used: Used) -> Used | None:
        """Look a package up here, on the worker's host, so that each worker need not. It may not be installed."""
        kind, _, name = used.key.partition(" ")
        if kind != PACKAGE:
            return used
        return Used(used.key, version) if (version := package_version(name)) else None

    def _connect_to_supervisor(self) -> Channel:
        with self._lock:
            while self._idle:
                connection = self._idle.pop()
                if not connection.has_news():  # An idle supervisor sends nothing, so news means that it has died.
                    return connection
                connection.close()
            if self._spawner.poll() is not None:
                self._start_spawner()
            ours, theirs = socket.socketpair()
            with theirs:
                socket.send_fds(self._control, [b"."], [theirs.fileno()])
            descriptor = ours.detach()
            return Channel(descriptor, descriptor)

    def _start_spawner(self) -> None:
        self._control, theirs = socket.socketpair()
        with theirs:
            self._spawner = subprocess.Popen(
                [sys.executable, "-c", _SERVE, str(theirs.fileno()), *sys.path, OWN_ROOT],
                stdin=self._streams,
                stdout=self._streams,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C misses the spawner, and it can clean up if the driver's group dies.
            )
