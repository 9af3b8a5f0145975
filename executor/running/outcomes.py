"""Keep track of what becomes of each step in a run. What the plan has decided is left as it is."""

from dataclasses import fields

from executor.planning.changes import Change
from executor.planning.entry import Entry, Outcome, StepState, Verdict
from executor.planning.fate import Redo
from executor.planning.plan import Plan
from executor.planning.staleness import hold_back
from executor.records.state import Ending

_COPIED = [field.name for field in fields(Verdict)]


class Outcomes:
    """The only writer of the steps' outcomes. They are read through the properties of each `Entry`."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan

    def settle(self, entry: Entry, state: StepState, reason: str) -> None:
        """Give a step its final state for this run. "resume" means that it was stopped."""
        outcome = self._of(entry)
        outcome.state, outcome.reason, outcome.hints = state, reason, []
        outcome.was_stopped = state == "resume"

    def give_up(self, entry: Entry, state: StepState, reason: str) -> None:
        """End a step on an unforeseen error. Unlike `settle`, this keeps the plan's hints."""
        outcome = self._of(entry)
        outcome.state, outcome.reason = state, reason

    def block(self, entry: Entry, source: Entry) -> None:
        """Hold a step back, since it depends on `source`, which has drifted."""
        self._of(entry).block(source)

    def hold_back_dependents(self) -> None:
        """Block every step that depends on a drifted one."""
        for entry in self._plan.entries.values():
            hold_back(self._plan.entries, entry, self._of(entry))

    def run_after_all(self, entry: Entry, reason: str) -> None:
        """Note that a step must run, though the plan had no need of that."""
        outcome = self._of(entry)
        outcome.state, outcome.reason = "todo", reason

    def note_lost_output(self, entry: Entry) -> None:
        outcome = self._of(entry)
        outcome.redo, outcome.drift = None, []
        self.run_after_all(entry, "its output went away during this run")

    def confirm_redo(self, entry: Entry, reason: str) -> None:
        """Note that a step's inputs have come out differently, so that its redo is now certain."""
        outcome = self._of(entry)
        outcome.redo, outcome.cause, outcome.awaits_inputs = Redo(reason), reason, False

    def withdraw_redo(self, entry: Entry) -> None:
        """Note that a step's inputs have come out the same, so that there is no cause for a redo."""
        outcome = self._of(entry)
        outcome.redo, outcome.cause = None, ""

    def end_redo(self, entry: Entry) -> None:
        """Note that the output which was to be redone is gone or reopened, whether by this run or by another."""
        self._of(entry).redo = None

    def end_waiting(self, entry: Entry) -> None:
        self._of(entry).awaits_inputs = False

    def note_drift(self, entry: Entry, drift: list[Change]) -> None:
        self._of(entry).drift = drift

    def note_acceptance(self, entry: Entry, *, is_accepted: bool) -> None:
        self._of(entry).accept = is_accepted

    def note_other_output(self, entry: Entry, drift: list[Change]) -> None:
        """Note the drift of an output that is newer than the plan. The user's --accept was not about that output."""
        outcome = self._of(entry)
        outcome.drift, outcome.accept = drift, False

    def note_ending(self, entry: Entry, ending: Ending) -> None:
        self._of(entry).endings += (ending,)

    def _of(self, entry: Entry) -> Outcome:
        with self._plan.deciding:
            latest = entry.latest
            if latest is entry.planned or not isinstance(latest, Outcome):
                latest = entry.latest = Outcome(*[getattr(latest, name) for name in _COPIED])
            return latest
