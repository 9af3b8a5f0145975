"""Report a run's progress as plain lines. On a terminal, `live.py` adds progress bars below them."""

import threading
import time

from executor.display.terminal import Printer
from executor.graph import Node
from executor.planning.entry import Entry
from executor.records.activity import Activity
from executor.records.state import Checkpoint
from infra.table import printable
from infra.units import format_seconds

_PLAIN_PROGRESS_SECONDS = 15


class Reporter:
    """Prints the events of a run. Its methods are safe to call from any thread."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._waits: dict[Node, str] = {}
        self._shown: dict[Node, float] = {}
        self.printer = Printer(self._write)

    def say(self, line: str) -> None:
        self.printer.add(line)

    def _write(self, line: str) -> None:
        print(f"{printable(line)}\n", end="", flush=True)

    def event(self, label: str, node: Node, text: str = "") -> None:
        self.say(f"{label:9} {node.name}" + (f": {text}" if text else ""))

    def output(self, node: Node, text: str) -> None:
        for line in text.splitlines() or [""]:
            self.printer.add(f"[{node.name}] {line}", may_drop=True)

    def planned(self, entry: Entry) -> None:
        """Report a step that a search added to the plan during the run."""
        self.event(entry.state, entry.node, entry.reason)

    def waiting(self, node: Node, what: str) -> None:
        if self._waits.get(node) != what:
            self._waits[node] = what
            self.event("waiting", node, f"for {what}")

    def started(self, node: Node, checkpoint: Checkpoint | None) -> None:
        self._waits.pop(node, None)
        self._shown[node] = time.monotonic()
        self.event("start", node, f"from step {checkpoint.step:,}" if checkpoint else "")

    def progress(self, node: Node, activity: Activity) -> None:
        if time.monotonic() - self._shown[node] > _PLAIN_PROGRESS_SECONDS:
            self._shown[node] = time.monotonic()
            self.event("progress", node, str(activity))

    def doing(self, node: Node, what: str) -> None:
        """Report work that has no count, such as compiling."""
        self.event("progress", node, what)

    def settled(self, entry: Entry, seconds: float | None) -> None:
        text = entry.reason if seconds is None else format_seconds(seconds)
        if entry.outcome not in (None, "success"):
            text += f"; WARNING: its outcome is {entry.outcome}"
        self.event("stopped" if entry.state == "resume" else entry.state, entry.node, text)
