"""Track a worker's descendant processes, and make sure that they end.

On Linux that includes those that left the worker's process group. Elsewhere only the group can be killed.
"""

import _signal
import contextlib
import ctypes
import os
import signal
import sys
from typing import Any

import psutil

from executor.process.messages import STOP_SIGNALS

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else lambda *_: 0


def adopt_orphans() -> None:
    """Make this process the parent of any descendant whose own parent dies."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def handle(number: int, handler: Any) -> None:
    """Like `signal.signal`, without its conversions to enums. In a fresh fork they cost more than the call itself."""
    _signal.signal(number, int(handler) if isinstance(handler, int) else handler)


def handle_stops(handler: Any) -> None:
    for number in STOP_SIGNALS:
        handle(number, handler)


def block_stops() -> None:
    _signal.pthread_sigmask(_signal.SIG_BLOCK, STOP_SIGNALS)


def unblock_stops() -> None:
    _signal.pthread_sigmask(_signal.SIG_UNBLOCK, STOP_SIGNALS)


def lead_group() -> None:
    """Start a new process group, and have this process killed when its parent dies."""
    os.setpgid(0, 0)
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)


def has_exited(pid: int) -> bool:
    """Whether a child has exited. It is not reaped, so that its pid cannot be reused before `end` is called."""
    if not hasattr(os, "waitid"):
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    return os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None


def is_suspended(pid: int) -> bool:
    return psutil.Process(pid).status() == psutil.STATUS_STOPPED


def signal_all(pid: int, number: int) -> None:
    """Signal a worker's process group, and its descendants outside that group."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, number)
    for each in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            each.send_signal(number)


def end(pid: int) -> int:
    """Kill and reap a child and all that it started. Returns the child's exit status, negative for a signal."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)
    os.kill(pid, signal.SIGKILL)
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    with contextlib.suppress(ChildProcessError):
        while True:
            os.waitpid(-1, os.WNOHANG)
            for orphan in psutil.Process().children():
                with contextlib.suppress(ProcessLookupError):
                    os.kill(orphan.pid, signal.SIGKILL)
                os.waitpid(orphan.pid, 0)
    return status


def oom_kills() -> int:
    """Count the processes that the kernel has killed for lack of memory since it booted."""
    try:
        with open("/proc/vmstat", "rb", buffering=0) as file:
            counters = file.read()
    except OSError:
        return 0
    return int(counters.partition(b"\noom_kill ")[2].partition(b"\n")[0] or 0)
