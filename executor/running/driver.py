"""The state of the driver, which all the steps of one run share."""

import contextlib
import functools
import signal
import threading
from collections.abc import Callable
from dataclasses import dataclass, field

import psutil

from executor.backends import Backend
from executor.display.progress import Reporter
from executor.graph import Graph, Node
from executor.identity.modules import ModuleSource
from executor.planning.plan import Plan
from executor.running.calls import Call
from executor.running.outcomes import Outcomes
from executor.running.provenance import Provenance
from infra.storage.sharing import current_umask


@dataclass
class Driver:
    graph: Graph
    plan: Plan
    outcomes: Outcomes
    backend: Backend
    reporter: Reporter
    calls: dict[Node, Call]
    sources: dict[str, ModuleSource]
    rerun_failed: bool = True
    is_debugged: Callable[[str], bool] = lambda name: False
    umask: int = field(default_factory=current_umask)
    stopping: threading.Event = field(default_factory=threading.Event)  # Steps should checkpoint and exit.
    aborting: threading.Event = field(default_factory=threading.Event)  # Steps should exit at once.
    _debugger: psutil.Process | None = None

    def note_debugger(self, pid: int) -> None:
        with contextlib.suppress(psutil.NoSuchProcess):
            self._debugger = psutil.Process(pid)

    def interrupt_debugger(self) -> bool:
        """Pass Ctrl-C on to a worker that has opened a debugger, and return whether there is one."""
        with contextlib.suppress(psutil.NoSuchProcess):
            if self._debugger:
                self._debugger.send_signal(signal.SIGINT)
                return True
        return False

    @functools.cached_property
    def provenance(self) -> Provenance:
        return Provenance(self.plan.graph.prefix, self.plan.mask, [each.file for each in self.sources.values()])
