"""Kill or fail a command at each of its storage operations in turn."""

import itertools
import math
import random
import re
import shutil
import sys
from pathlib import Path

import pytest

from executor.records.state import read_state
from tests.support.project import ROOT, THOROUGH, is_gone, output, wait_until

EXPERIMENT = "executor_main([step('b', step('a', fn=commit_then_work))])"
RIGHT = {"a": "a(0)", "b": "b(0,a(0))"}
COMMANDS = {
    "run": ["experiment.py"],
    "force": ["experiment.py", "--force", "^a"],
    "gc": [ROOT / "steps/command/__main__.py", "gc", "--name", "^b", "--delete"],
}
# Most operations are reads, which fail alike, and a forced run ends as a first one does.
STRIDES = {("run", "fail"): 5, ("force", "fail"): 5, ("gc", "fail"): 3, ("force", "kill"): 2}


def outline(project, steps):
    """What a fault left, less ids and times. Many faults leave the same, and one recovery from it is enough."""
    wait_until(lambda: all(map(is_gone, project.pids("a") + project.pids("b"))))
    names = sorted(re.sub(r"[0-9a-f-]{8,}", "", str(path)) for path in Path(project.prefix).rglob("*"))
    states = [read_state(step["output_path"]) for step in steps]
    parts = [state and [bool(part) for part in vars(state).values()] for state in states]
    return repr((names, parts, [state and state.failure is None for state in states], [output(step) for step in steps]))


class RefusingWrites:
    def __init__(self, after):
        self.after, self.writes, self.refused = after, 0, 0

    def __call__(self, method, path):
        self.writes += method != "GET"
        if method == "GET" or self.writes <= self.after:
            return None
        self.refused += 1
        return 403


def check_recovery(project, steps):
    wait_until(lambda: all(map(is_gone, project.pids("a") + project.pids("b"))))
    for step in steps:
        if (state := read_state(step["output_path"])) and state.result:
            assert output(step) == RIGHT[step["name"]], "a partial output is a hit"
    again = project.run()
    assert output(again["b"]) == RIGHT["b"]
    assert again["a"]["state"] == "unneeded" or output(again["a"]) == RIGHT["a"]


@pytest.mark.slow
@pytest.mark.parametrize("how", ["kill", "fail"])
@pytest.mark.parametrize("command", COMMANDS)
def test_on_disk(project, command, how):
    stride = 1 if THOROUGH else STRIDES.get((command, how), 1)
    project.write(EXPERIMENT)
    steps = project.run().json["steps"]
    Path(steps[0]["output_path"], "precious").write_text("paid for")
    shutil.move(project.prefix, finished := project.folder / "finished")
    recovered = set()
    for number in itertools.count(1, stride):
        shutil.rmtree(project.prefix, ignore_errors=True)
        (project.folder / "ran.log").unlink(missing_ok=True)
        if command != "run":
            shutil.copytree(finished, project.prefix)
        faulty = [sys.executable, ROOT / "tests/support/faulty.py", how, number, *COMMANDS[command]]
        run = project.launch(faulty).finish(None)
        if "FAULT" not in run.text:
            break
        assert "Traceback" not in run.text
        if (left := outline(project, steps)) not in recovered:
            check_recovery(project, steps)
            recovered.add(left)
        if command == "force":
            assert list(Path(project.prefix).rglob("precious")), run.text
    assert run.process.returncode == 0, run.text
    assert number > 10, "too few faults fired"
    assert len(recovered) > 2, "the faults all left the same"


@pytest.mark.slow
def test_on_gcs_with_seeded_faults(project, emulator):
    """Here the workers' requests count too. From the chosen write on, the bucket refuses all until the run is over."""
    project.write(EXPERIMENT)
    project.env["STEPSTONE_PREFIX"] = emulator.new_bucket()
    emulator.fault = counted = RefusingWrites(after=math.inf)
    project.run()
    for chosen in random.Random(0).sample(range(6, counted.writes), 8 if THOROUGH else 3):
        project.env["STEPSTONE_PREFIX"] = emulator.new_bucket()
        emulator.fault = fault = RefusingWrites(after=chosen)
        run = project.run(status=None)
        assert fault.refused > 0, f"the run made only {fault.writes} writes"
        emulator.fault = lambda method, path: None
        check_recovery(project, run.json["steps"])
