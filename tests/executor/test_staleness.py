"""Drift and damage block what depends on them, and a redo costs no more than it must."""

import json
import re
import shlex
import shutil
import sys
from pathlib import Path

import pexpect
import pytest

from executor.records import content, outputs
from executor.records.state import Result
from tests.support.project import output, slow_in_buckets

CHAIN = """
def first(config):
    begin(config)
    write(config, "value", str(abs(config["plain"])))
    write(config, "other", "x")
def last(config):
    work(config)
    write(config, "summary.txt", "the answer")
a = step("a", fn=first, plain=1)
c = step("c", step("b", a), fn=last)
executor_main([c, *[step("new", c), step("free")] * ("MORE" in os.environ)])
"""


@pytest.fixture
def chain(project):
    project.write(CHAIN)
    project.first = project.run()
    project.ran()
    return project


def test_dependents_are_blocked_others_go_on_and_the_remedies_work_as_printed(chain):
    chain.edit("plain=1", "plain=2")
    run = chain.run(status=1, MORE="1")
    assert run.states == {"a": "cached", "b": "blocked", "c": "blocked", "new": "blocked", "free": "done"}
    assert "the answer" not in run.text
    assert "device-hours" in re.search("A redo would cost.*", run.text)[0]
    assert [step["name"] for step in chain.stepstone("ls").json["steps"] if step["drift"]] == ["a", "b", "c"]
    redo, keep = (shlex.split(re.search(f"To {verb}: +(.*)", run.text)[1]) for verb in ("redo", "keep"))
    chain.launch(redo).finish()
    assert (chain.ran(), output(run["c"])) == (["a", "b", "c", "free"], "c(0,b(0,2))")
    chain.edit("plain=2", "plain=3")
    chain.launch(keep).finish()
    assert (chain.run("--strict").states["c"], chain.ran()) == ("cached", [])


def test_drift_outside_the_selection_stops_nothing(chain):
    chain.edit("plain=1", "plain=2")
    assert chain.run("--run-only", "free", MORE="1").states["free"] == "done"


@pytest.mark.parametrize(("answer", "status", "ran"), [("redo", 0, ["a", "b", "c"]), ("keep", 0, []), ("", 1, [])])
def test_a_terminal_is_asked(chain, answer, status, ran):
    chain.edit("plain=1", "plain=2")
    terminal = pexpect.spawn(sys.executable, ["experiment.py"], cwd=chain.folder, env=chain.environment, timeout=60)
    terminal.expect("Type redo or keep")
    terminal.sendline(answer)
    terminal.expect(pexpect.EOF)
    assert (terminal.wait(), chain.ran()) == (status, ran)


@slow_in_buckets
def test_the_same_bytes_keep_dependents_cached_after_a_force_or_a_clean_up(anywhere):
    anywhere.write(CHAIN)
    anywhere.run(), anywhere.ran()
    anywhere.edit("plain=1", "plain=-1")
    assert anywhere.run("--force-drifted").states == {"a": "done", "b": "cached", "c": "cached"}
    anywhere.stepstone("gc", "--name", "^a$", "--delete")
    anywhere.edit("executor_main([c,", "executor_main([step('new', a, c), c,")
    assert anywhere.run("--strict").states == {"a": "done", "b": "cached", "c": "cached", "new": "done"}
    assert anywhere.ran() == ["a", "a", "new"]


def test_files_beyond_the_checksummed_size_are_compared_with_those_set_aside(tmp_path, monkeypatch):
    monkeypatch.setattr(outputs, "MOST_CHECKSUMMED_BYTES", 2)

    def made(name, text):
        (folder := tmp_path / name).mkdir()
        (folder / "small").write_text("s"), (folder / "large").write_text(text)
        sizes = outputs.own_files(str(folder))
        return str(folder), Result(name, "success", 0, 0, sizes, {}, outputs.checksums_of(str(folder), sizes))

    aside, first = made("first", "abcd")
    former, same, other = content.former_of(first, None), made("same", "abcd"), made("other", "abcX")
    assert content.content_id_of(*same, {}, former) == "same"
    former.aside = aside
    assert [content.content_id_of(*each, {}, former) for each in (same, other)] == ["first", "other"]


def test_a_step_that_reads_through_an_unchanged_list_of_paths_is_redone(project):
    project.write("""
        def listing(config):
            write(config, "value", config["inputs"][0])
        def follow(config):
            os.system(f"cp $(cat {config['inputs'][0]}/value)/value {config['out']}")
        a = step("a", plain=1, fn=lambda config: write(config, "value", str(config["plain"])))
        executor_main([step("c", step("list", a, fn=listing), fn=follow)])
    """)
    project.run()
    project.edit("plain=1", "plain=2")
    assert output(project.run("--force", "^a")["c"]) == "2"


@pytest.mark.parametrize(
    ("harm", "problem"),
    [(Path.unlink, "is missing"), (lambda file: file.write_text(""), "has 0 bytes"), (lambda file: file.write_text("y"), "checksum")],
)  # fmt: skip
def test_a_damaged_input_stops_the_step_that_would_read_it(chain, harm, problem):
    harm(Path(chain.first["a"]["output_path"], "other"))
    chain.run("--strict")
    chain.edit("executor_main([c,", "executor_main([step('new', a), c,")
    run = chain.run(status=1)
    assert (problem in run.drift("a")[0], run.states["new"], chain.ran()) == (True, "blocked", [])
    chain.run("--force-drifted")
    assert chain.ran() == ["a", "new"]


def test_a_damaged_result_is_not_served_until_it_is_accepted(chain):
    Path(chain.first["c"]["output_path"], "value").unlink()
    assert "the answer" not in chain.run(status=1).text
    chain.run("--accept", "^c")
    assert chain.run("--strict", MORE="1").states["new"] == "done"
    assert output(chain.run("--force", "^c", MORE="1")["new"]) == "new(0,c(0,b(0,1)))"


def test_a_dependent_that_stays_cached_is_whole_and_has_no_input_remade_for_it(chain):
    chain.stepstone("gc", "--name", "^b$", "--delete")
    assert (chain.run("--force", "^a").states, chain.ran()) == ({"a": "done", "b": "unneeded", "c": "cached"}, ["a"])
    Path(chain.first["c"]["output_path"], "value").unlink()
    assert (output(chain.run("--force", "^a")["c"]), chain.ran()) == ("c(0,b(0,1))", ["a", "b", "c"])
    chain.stepstone("gc", "--name", "^[ab]$", "--delete")
    chain.edit("plain=1", "plain=2")
    assert output(chain.run("--force-drifted")["c"]) == "c(0,b(0,2))"


def test_a_nonblocking_reader_waits_for_a_drifted_input_to_be_redone(chain):
    chain.edit("plain=1", "plain=2"), chain.edit("executor_main([c,", "executor_main([step('new', a.nonblocking()),")
    assert chain.run(status=1).states["new"] == "blocked"
    assert output(chain.run("--force-drifted")["new"]) == "new(0,2)"


def test_an_input_that_loses_a_file_during_the_run_stops_a_later_step(chain):
    chain.edit("executor_main([c,", "executor_main([step('new', a, step('slow')), c,")
    run = chain.start_held("slow")
    Path(chain.first["a"]["output_path"], "other").unlink()
    chain.let_go("slow")
    assert (run.finish(1).states["new"], chain.ran()) == ("blocked", ["slow"])


def test_an_input_that_somebody_redoes_with_other_code_during_the_run_is_not_built_on(chain):
    shutil.copy(chain.folder / "experiment.py", chain.folder / "theirs.py")
    chain.edit("plain=1", "plain=2", "theirs.py")
    chain.edit("executor_main([c,", "executor_main([step('new', a, step('slow')), c,")
    run = chain.start_held("slow")
    chain.launch([sys.executable, "theirs.py", "--force-drifted"]).finish()
    chain.let_go("slow")
    assert (run.finish(1).states["new"], run.drift("a")) == ("blocked", ['["plain"]: 2 → 1'])


def test_a_search_decides_nothing_on_a_drifted_trial(project):
    project.write("""
        def score(config):
            write(config, "value", str(config["value"] * config["plain"]))
        def decide():
            trials = yield [step(f"try/{n}", value=n, plain=1, fn=score) for n in (1, 2)]
            return min(trials, key=lambda trial: int(read(trial.path, "value"))).step
        executor_main([step("after", search_step("best", decide))])
    """)
    assert output(project.run()["after"]) == "after(0,1)"
    project.edit("plain=1", "plain=-1")
    run = project.run(status=1)
    assert (run.states["best"], run.states["after"]) == ("blocked", "blocked")
    assert output(project.run("--force-drifted")["after"]) == "after(0,-2)"


def test_a_step_that_carries_on_in_spite_of_a_field_keeps_its_files(project):
    project.write("""
        def costly(config):
            attempt = current_attempt()
            if not attempt.checkpoint:
                note("paid"), write(config, "weights", "w"), attempt.commit(7)
            write(config, "value", str([config["plain"], attempt.carried_over]))
        a = step("a", fn=costly, plain=1, hooks=Hooks(carries_on_despite=lambda config, fields: fields == ['["plain"]']))
        executor_main([step("branch", a, hooks=Hooks(reads_checkpoints_of=lambda config: config["inputs"])), step("table", a)])
    """)
    project.run(), project.ran()
    project.edit("plain=1", "plain=2")
    assert "whose checkpoints are kept" in project.run(status=1).text
    assert output(project.run("--force-drifted")["a"]) == str([2, {'["plain"]': 7}])
    assert (project.ran(), project.run("--strict").states["branch"]) == (["table"], "cached")
    assert not any(step["drift"] for step in project.stepstone("ls").json["steps"])
    project.run("--force", "^a")
    assert project.ran() == ["branch", "paid", "table"]


def test_what_a_killed_write_left_is_no_output(project):
    project.write("executor_main([step('a')])")
    project.start_held("a").kill_everything()
    project.let_go("a")
    (folder,) = Path(project.prefix).glob("a-*")
    (folder / "value.0123abcd.tmp").write_text("half")
    project.run()
    (state,) = folder.glob(".stepstone/*/state")
    assert ([*json.loads(state.read_text())["result"]["outputs"]], [*folder.glob("*.tmp")]) == (["value"], [])
