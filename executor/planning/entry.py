"""What a plan says about one step."""

from dataclasses import dataclass, field
from typing import Any, Literal

from executor.graph import Node
from executor.planning.changes import Change
from executor.records.state import Ending, State

StepState = Literal["unneeded", "todo", "resume", "running", "cached", "done", "failed", "blocked"]


@dataclass(eq=False, slots=True)
class Entry:
    node: Node
    stored: State | None
    state: StepState = "unneeded"
    reason: str = ""
    drift: list[Change] = field(default_factory=list)
    hints: list[str] = field(default_factory=list)
    cause: str = ""  # Why there was no output to use, if that is worth knowing after the step has run.
    redo: str = ""  # Why the output found at planning must be redone; empty if it need not be.
    only_if_changed: bool = False  # The output is redone only if it has drifted once its inputs are finished.
    awaits_inputs: bool = False  # It need not run, but was made from a step that will. Then it is judged again.
    stale_input: "Entry | None" = None  # A step with drift that this one depends on.
    accept: bool = False
    is_selected: bool = False  # Whether it is among the steps that were asked for, or their inputs.
    was_stopped: bool = False  # Whether an interrupt or `stepstone stop` has ended it during this run.
    endings: list[Ending] = field(default_factory=list)  # How each of this run's attempts ended.
    compiled: dict[str, Any] = field(default_factory=dict)  # The result of the `compile_work` hook.
    _described: tuple[StepState, dict[str, Any]] | None = None

    @property
    def work(self) -> dict[str, Any]:
        """The result of the `describe_work` hook. It may read the store, so it is cached until the state changes."""
        if not self._described or self._described[0] != self.state:
            self._described = self.state, self.node.hooks.describe_work()
        return self._described[1] | self.compiled

    @property
    def to_run(self) -> bool:
        return self.state in ("todo", "resume", "running")

    @property
    def outcome(self) -> str | None:
        finished = self.stored and self.state in ("cached", "done")
        return self.stored.result.outcome if finished and self.stored and self.stored.result else None

    @property
    def has_drifted(self) -> bool:
        """Whether it has drift about which the user has yet to decide. Another driver's run is judged when it ends."""
        return bool(self.drift) and not (self.accept or self.redo or self.state == "running")

    @property
    def stale_source(self) -> "Entry | None":
        """The step whose drift keeps this one's output from being used. That may be this step itself."""
        return self.stale_input or (self if self.has_drifted else None)

    def block(self, source: "Entry") -> None:
        """Hold the step back, since it depends on `source`, which has drifted."""
        self.stale_input, self.awaits_inputs = source, False
        if self.state not in ("unneeded", "done", "failed"):
            self.state, self.reason, self.hints = "blocked", f"it depends on {source.node.name}, which has drifted", []
