"""The one decision about a step's files, and how a plan's decisions stay apart from a run's outcomes."""

import copy

import pytest

from executor import ExecutorStep, versioned
from executor.flags import Flags
from executor.graph import Graph
from executor.planning.changes import Change
from executor.planning.fate import Redo, fate_of
from executor.planning.plan import Plan
from executor.planning.selection import Selection
from executor.records.state import Checkpoint, Result, State, StepSpec
from executor.running.run import run_plan

SPEC = StepSpec(None, {}, {}, {}, {}, {})
STATES = {
    "no record": None,
    "cleaned up": State("a", "0", removed=SPEC),
    "begun": State("a", "0", spec=SPEC),
    "checkpoint": State("a", "0", spec=SPEC, checkpoint=Checkpoint(5)),
    "among other files": State("a", "0", spec=SPEC, found_files=True),
    "finished": State("a", "0", spec=SPEC, result=Result("id", "success", 0, 1, {}, {})),
}
CONDITIONS = {
    "drift": {"drift": [Change("value", "rate", "1", "2")]},
    "accept": {"is_accepted": True},
    "force": {"redo": Redo("forced")},
    "force-if-changed": {"redo": Redo("an input is redone", only_if_changed=True)},
    "carries-on": {"can_carry_on": True},
    "files": {"has_unrecorded_files": True},
    "overridden": {"is_overridden": True},
}


@pytest.mark.parametrize(
    ("state", "conditions", "fate"),
    [
        ("no record", "", "start"),
        ("no record", "overridden", "start"),
        ("no record", "files", "start clean"),
        ("no record", "files accept", "start clean"),
        ("no record", "files overridden", "run on top"),
        ("no record", "files overridden force", "redo"),
        ("no record", "files overridden force-if-changed", "run on top"),
        ("no record", "force-if-changed", "start"),
        ("cleaned up", "drift", "start"),
        ("cleaned up", "drift force-if-changed", "start"),
        ("begun", "", "resume"),
        ("begun", "drift", "start clean"),
        ("begun", "drift overridden", "start clean"),
        ("begun", "drift accept", "resume"),
        ("begun", "force", "redo"),
        ("checkpoint", "", "resume"),
        ("checkpoint", "drift", "refuse"),
        ("checkpoint", "drift carries-on", "refuse"),
        ("checkpoint", "drift accept", "resume"),
        ("checkpoint", "force", "redo"),
        ("checkpoint", "force-if-changed", "resume"),
        ("checkpoint", "drift force-if-changed", "redo"),
        ("checkpoint", "drift force carries-on", "reopen"),
        ("among other files", "overridden", "resume"),
        ("among other files", "overridden drift", "refuse"),
        ("among other files", "overridden drift accept", "resume"),
        ("finished", "", "keep"),
        ("finished", "drift", "keep"),
        ("finished", "drift carries-on", "keep"),
        ("finished", "force", "redo"),
        ("finished", "force accept", "redo"),
        ("finished", "force-if-changed", "redo"),
        ("finished", "drift force-if-changed carries-on", "reopen"),
    ],
)
def test_the_fate_of_a_steps_files(state, conditions, fate):
    arguments = {"drift": []} | {name: value for each in conditions.split() for name, value in CONDITIONS[each].items()}
    stored = copy.deepcopy(STATES[state])
    assert fate_of(stored, **arguments) == fate
    assert stored == STATES[state]


def test_a_run_leaves_what_was_planned_as_it_was(tmp_path):
    good = ExecutorStep("good", lambda config: None, {"number": versioned(1)})
    bad = ExecutorStep("bad", lambda config: 1 / 0, {"input": good})
    after = ExecutorStep("after", lambda config: None, {"input": bad})
    graph = Graph([after], str(tmp_path))
    plan = Plan.of(graph, Selection.of((), ["good"], ()))
    entries = list(plan.entries.values())
    planned = [repr(entry.planned) for entry in entries]
    run_plan(graph, plan, Flags(str(tmp_path), backend="local"), lambda: None)
    assert [(entry.state, len(entry.endings)) for entry in entries] == [("done", 1), ("failed", 1), ("blocked", 0)]
    assert [repr(entry.planned) for entry in entries] == planned
    assert (entries[0].planned.redo, entries[0].redo) == (Redo("forced"), None)
