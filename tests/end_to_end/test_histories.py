"""Random histories of edits, runs, forces, acceptances, clean-ups, deletions, failures and kills, checked against a model.

The model knows nothing of records. Each step writes a digest of its settings and of its inputs' files, and notes each
start. The model keeps what the last output of each step was made from, also after its folder is gone. A run that exits
with 0 is compared with a real run into an empty prefix.
"""

import json
import os
import random
import shutil
import signal
import sys
from pathlib import Path

import pytest

from executor.records.runs import read_runs
from steps.report.content import gather
from tests.support.project import ROOT, THOROUGH, is_gone, slow, wait_until

INPUTS = {"a": "", "b": "a", "c": "b", "d": "ac"}
# An edit of `wording` changes the code, and not what it writes.
SETTINGS = ("code", "wording", "file", "variable", "order")
MOVES = ["edit"] * 5 + ["run"] * 3 + ["force", "force-drifted", "force-drifted", "accept", "accept-drifted"]
MOVES += ["gc", "gc-all", "rm", "empty", "lose", "kill", "kill", "fail"]
STATES_IN_PLAN = {"done": ["cached"], "failed": ["todo", "resume"], "blocked": ["todo", "resume", "blocked"]}
STEPS = """
import hashlib, json, os, sys, time
from executor import *

def work(config, code, wording):
    name = config["name"]
    with open("ran.log", "a") as log:
        log.write(name)
    with open(f"{config['out']}/second", "w") as file:
        file.write("2")
    settings = [code, open(f"{name}.txt").read(), os.environ.get(f"SETTING_{name}"), list(config["rules"])]
    inputs = {other: open(path).read() for other, path in sorted(config["inputs"].items())}
    if os.path.exists(f"hold-{name}"):
        open("held", "w").write(f"{os.getpid()}\\n")
        time.sleep(60)
    if os.path.exists(f"fail-{name}"):
        open("held", "w").close()
        raise InputError("it was told to fail")
    with open(f"{config['out']}/made", "w") as file:
        file.write(hashlib.sha256(json.dumps([settings, inputs]).encode()).hexdigest())
    with open("made.log", "a") as log:
        print(json.dumps([name, inputs]), file=log)

DEFINITIONS

steps = {}
for name, inputs in INPUTS.items():
    config = {"name": name, "inputs": {other: steps[other] / "made" for other in inputs}, "out": this_output_path()}
    steps[name] = ExecutorStep(name, globals()[name], config | {"rules": versioned(rules[name])})
executor_main([steps[name] for name in sys.argv[1]], argv=sys.argv[2:])
"""


def ancestors(names):
    return {*names, *(each for name in names for each in ancestors(INPUTS[name]))}


class History:
    def __init__(self, project):
        self.project, self.folder = project, project.folder
        self.settings = {name: dict.fromkeys(SETTINGS, 0) for name in INPUTS}
        self.made = {}  # The last output of each step.
        self.vouched = {}  # For each step, the settings and inputs that its last output was made from or accepted for.
        self.begun = set()  # The steps that were started again, and have not finished.
        self.was_forced = False  # Whether a run with a force was cut short, so that a later run may finish its work.
        self.paths = {}
        self.last_run = None  # Its targets and its source.
        self.write()

    def write(self):
        lines = ["rules = {}"]
        for name, each in self.settings.items():
            (self.folder / f"{name}.txt").write_text(str(each["file"]))
            lines.append(f"def {name}(config): work(config, {each['code']}, {each['wording']})")
            lines.append(f"os.environ['SETTING_' + {name!r}] = '{each['variable']}'")
            lines.append(f"rules[{name!r}] = dict.fromkeys({['xy', 'yx'][each['order']]!r})")
        source = STEPS.replace("DEFINITIONS", "\n".join(lines)).replace("INPUTS", repr(INPUTS))
        (self.folder / "experiment.py").write_text(source)

    def start(self, *command):
        for log in ("ran.log", "made.log"):
            (self.folder / log).write_text("")
        self.running = self.project.launch([sys.executable, *command, "--json"])
        return self.running.process.pid

    def finish(self):
        status = self.running.finish(None).process.returncode
        assert "Traceback" not in self.running.text, self.running.text
        return status, self.running.json if status >= 0 else {}

    def call(self, *command):
        self.start(*command)
        return self.finish()

    def follow_logs(self, accepted=()):
        """Bring the model up to date with what has run. Return the steps that were started."""
        started = set((self.folder / "ran.log").read_text())
        self.begun |= started
        self.accept(accepted)
        for name, inputs in map(json.loads, (self.folder / "made.log").read_text().splitlines()):
            assert all(map(self.is_sound, ancestors(inputs))), "a step was built on a stale one"
            self.made[name] = Path(self.paths[name], "made").read_text()
            self.vouched[name] = [(dict(self.settings[name]), inputs)]
            self.begun.discard(name)
            self.accept(set(accepted) - started)
        return started

    def exists(self, name):
        return Path(self.paths[name], "made").exists()

    def is_whole(self, name):
        return self.exists(name) and Path(self.paths[name], "second").exists()

    def now(self, name):
        return dict(self.settings[name]), {other: self.made[other] for other in INPUTS[name]}

    def is_sound(self, name):
        return self.now(name) in self.vouched[name]

    def run(self, targets, *flags):
        self.last_run = targets, (self.folder / "experiment.py").read_text(), json.dumps(self.settings)
        finished = {name for name in INPUTS if self.exists(name) and name not in self.begun}
        was_clean = all(map(self.is_whole, INPUTS)) and not self.begun and all(map(self.is_sound, INPUTS))
        accepted = INPUTS if "--accept-drifted" in flags else flags[1:] if "--accept" in flags else ""
        status, report = self.call("experiment.py", targets, *flags)
        started = self.follow_logs([name for name in accepted if name in ancestors(targets)])
        if not self.was_forced and not any("force" in flag for flag in flags):
            assert not started & finished, "a step was redone unasked"
        if was_clean and flags[:1] == ("--force",):
            assert started == {flags[1]}, "a step was redone although its input came out the same"
        assert status == 0 or not (was_clean or "--force-drifted" in flags or "--accept-drifted" in flags)
        if status == 0:
            self.check_outputs(targets)
        else:
            assert status == 1
            assert any(step["drift"] for step in report["steps"])

    def accept(self, names):
        for name in names:
            if name in self.made:
                self.vouched[name].append(self.now(name))

    def check_outputs(self, targets):
        assert all(map(self.exists, targets))
        assert all(map(self.is_sound, ancestors(targets))), "a stale result was served"
        shutil.rmtree(empty := self.folder / "empty", ignore_errors=True)
        status, report = self.call("experiment.py", targets, "--prefix", empty)
        assert status == 0
        for step in report["steps"]:
            if all(self.vouched[name][0] == self.now(name) for name in ancestors(step["name"])):
                assert self.made[step["name"]] == Path(step["output_path"], "made").read_text()

    def check_plan(self, targets):
        """No drift is false, and a dry run fails only under --strict."""
        status, report = self.call("experiment.py", targets, "--dry-run")
        assert status == 0
        self.paths |= {step["name"]: step["output_path"] for step in report["steps"]}
        for name, changes in ((step["name"], step["drift"]) for step in report["steps"] if step["drift"]):
            is_damaged = not self.is_whole(name) and any(change["kind"] == "damage" for change in changes)
            assert is_damaged or self.begun & {name, *INPUTS[name]} or not self.is_sound(name), changes
        return report

    def check_page(self):
        """The page knows the source as it was at the latest run, and the store as it is now."""
        targets, *source = self.last_run
        if source != [(self.folder / "experiment.py").read_text(), json.dumps(self.settings)]:
            return
        page = gather(self.project.prefix, read_runs(self.project.prefix)[-1])
        for step, row in zip(self.check_plan(targets)["steps"], page["steps"], strict=True):
            assert step["state"] in STATES_IN_PLAN.get(row["state"], [row["state"]])
            assert row["drift"] == [change["message"] for change in step["drift"]]

    def move(self, move, rng):
        name, targets = rng.choice([*INPUTS]), rng.choice(["b", "c", "d", "cd", "abcd"])
        within = rng.choice(sorted(ancestors(targets)))
        print(move, name, targets, within)
        if move == "edit":
            self.settings[name][setting := rng.choice(SETTINGS)] ^= 1
            print(setting)
            self.write()
        elif move == "run":
            self.run(targets)
        elif move in ("force", "accept"):
            self.run(targets, f"--{move}", within)
        elif move.endswith("-drifted"):
            self.run(targets, f"--{move}")
        elif move.startswith("gc"):
            choice = ["--name", f"^{name}"] if move == "gc" else rng.choice([[], ["--unreferenced"]])
            before = [*map(self.exists, INPUTS)]
            self.call(ROOT / "steps/command/__main__.py", "gc", *choice, "--delete")
            assert move == "gc" or before == [*map(self.exists, INPUTS)], "gc removed what is in use"
        elif move == "rm":
            shutil.rmtree(self.paths[name], ignore_errors=True)
        elif move in ("empty", "lose"):
            for file in ("second", "made") if move == "empty" else ("second",):
                Path(self.paths[name], file).unlink(missing_ok=True)
        else:
            self.cut_short(move, within, targets, rng.choice([["--force", within], ["--force-drifted"], []]))

    def cut_short(self, how, name, targets, flags):
        """Have the step fail, or kill the driver while the step is at work, if it comes to that."""
        order, held = self.folder / f"{'hold' if how == 'kill' else 'fail'}-{name}", self.folder / "held"
        order.touch()
        self.last_run = targets, None, None
        pid = self.start("experiment.py", targets, "--max-concurrent", 1, *flags)
        if how == "kill":
            wait_until(lambda: is_gone(pid) or (held.exists() and held.read_text().endswith("\n")))
            if held.exists():
                os.kill(pid, signal.SIGKILL)
                wait_until(lambda: is_gone(int(held.read_text())))
        status, _ = self.finish()
        assert status or not held.exists()
        self.follow_logs()
        self.was_forced |= bool(flags)
        held.unlink(missing_ok=True)
        order.unlink()


@pytest.mark.parametrize("seed", [0, *map(slow, range(1, 200 if THOROUGH else 6))])
def test_a_run_that_succeeds_gives_what_a_run_from_nothing_gives(project, seed):
    history, rng = History(project), random.Random(seed)
    history.check_plan("abcd")
    history.run("abcd")
    for _ in range(14):
        history.move(rng.choice(MOVES), rng)
        history.check_page()
    history.check_plan("abcd")
    history.run("abcd", "--force-drifted")
