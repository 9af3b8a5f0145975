"""Progress bars for a terminal."""

import sys

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TaskID, TextColumn, TimeElapsedColumn

from executor.display.progress import Reporter
from executor.graph import Node
from executor.planning.entry import Entry
from executor.records.activity import Activity
from executor.records.state import Checkpoint
from infra.table import printable


class LiveReporter(Reporter):
    def __init__(self, steps: int) -> None:
        super().__init__()
        self.view = Progress(
            SpinnerColumn(),
            TextColumn("{task.description}", markup=False),
            BarColumn(bar_width=24),
            TimeElapsedColumn(),
            TextColumn("{task.fields[note]}", markup=False),
            console=Console(file=sys.stdout),
            transient=True,
            refresh_per_second=4,
        )
        self._steps, self._settled = steps, 0
        self._overall = self.view.add_task("steps", total=steps, note=f"0/{steps:,}")
        self._bars: dict[Node, TaskID] = {}

    def _write(self, line: str) -> None:
        self.view.console.print(printable(line), markup=False, emoji=False, highlight=False, soft_wrap=True)

    def planned(self, entry: Entry) -> None:
        with self._lock:
            self._steps += entry.to_run
            self.view.update(self._overall, total=self._steps, note=f"{self._settled:,}/{self._steps:,}")
        super().planned(entry)

    def waiting(self, node: Node, what: str) -> None:
        self.view.update(self._bar(node), note=printable(f"waiting for {what}"))

    def started(self, node: Node, checkpoint: Checkpoint | None) -> None:
        self.view.update(self._bar(node), note=f"resuming from step {checkpoint.step:,}" if checkpoint else "")

    def progress(self, node: Node, activity: Activity) -> None:
        self.view.update(self._bar(node), completed=activity.done, total=activity.total, note=printable(str(activity)))

    def doing(self, node: Node, what: str) -> None:
        self.view.update(self._bar(node), note=printable(what))

    def settled(self, entry: Entry, seconds: float | None) -> None:
        with self._lock:
            if entry.node in self._bars:
                self.view.remove_task(self._bars.pop(entry.node))
            self._settled += 1
            self.view.update(self._overall, completed=self._settled, note=f"{self._settled:,}/{self._steps:,}")
        super().settled(entry, seconds)

    def _bar(self, node: Node) -> TaskID:
        with self._lock:
            if node not in self._bars:
                self._bars[node] = self.view.add_task(printable(node.name), total=None, note="")
            return self._bars[node]
