"""The `stepstone` command, which knows only the prefix."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.ageing import let_days_pass
from tests.support.project import output, slow_in_buckets, snapshot

CHAIN = "executor_main([step('text/b', step('text/a', value=1))])"


def items(run):
    return sorted((item["kind"], item["kept"]) for item in run.json["items"])


@slow_in_buckets
def test_ls_show_and_diff(anywhere):
    anywhere.write(CHAIN)
    first = anywhere.run()
    listed = anywhere.stepstone("ls")
    assert (listed.states, listed["text/a"]["bytes"]) == ({"text/a": "done", "text/b": "done"}, len("text/a(1)"))
    shown = anywhere.stepstone("show", "text/b").json
    assert [f"{anywhere.prefix}/{step['path']}" for step in shown["lineage"]] == [first["text/a"]["output_path"]]
    anywhere.edit("value=1", "value=2")
    anywhere.run()
    assert [change["message"] for change in anywhere.stepstone("diff", "text/a").json["changes"]] == [
        '["value"]: 1 → 2'
    ]
    assert "could be" in anywhere.stepstone("show", "text/a", status=2).text


def test_every_subcommand_also_speaks_to_a_person(project):
    project.write(CHAIN)
    project.run()
    expected = {"ls": "text/a-", "show text/a": "identity values", "diff text/a text/b": "1 → 0", "gc": "0 folders"}
    expected |= {"logs text/a": "printed nothing", "verify": "0 damaged", "pin text/a": "is pinned"}
    for command, text in expected.items():
        arguments = [Path(sys.executable).with_name("stepstone"), *command.split()]
        assert text in subprocess.check_output(arguments, cwd=project.folder, text=True)


def test_verify_finds_missing_and_truncated_files(project):
    project.write(CHAIN)
    run = project.run()
    project.stepstone("verify")
    Path(run["text/a"]["output_path"], "value").unlink()
    Path(run["text/b"]["output_path"], "value").write_text("x")
    found = project.stepstone("verify", status=1)
    assert found["text/a"]["problems"] == ["value is missing"]
    assert "truncated" in found["text/b"]["problems"][0]


@pytest.mark.slow
def test_gc_previews_and_by_itself_takes_no_finished_step(project):
    project.write(CHAIN)
    project.run()
    project.run("--force", "text/b")
    project.write("executor_main([step('broken')])")
    (project.folder / "fail-broken").touch()
    project.run(status=1)
    project.write("executor_main([step('current')])")
    project.run()
    let_days_pass(project.prefix, 31)
    stranger = Path(project.prefix, "theirs-0123456789ab/data")
    stranger.parent.mkdir()
    stranger.write_text("not ours")

    before = snapshot(project.prefix)
    assert items(project.stepstone("gc")) == [("abandoned", None), ("set aside", None)]
    assert snapshot(project.prefix) == before
    project.stepstone("gc", "--delete")
    assert project.stepstone("ls").states == {"current": "done", "text/a": "done", "text/b": "done"}
    project.stepstone("gc", "--delete", "--name", ".")
    assert (project.stepstone("ls").states, items(project.stepstone("gc"))) == ({}, [])
    assert stranger.read_text() == "not ours"


def test_gc_leaves_a_checkpoint_that_somebody_may_resume(project):
    project.write("executor_main([step('a', fn=commit_then_work)])")
    project.start_held("a").kill_everything()
    let_days_pass(project.prefix, 31)
    assert items(project.stepstone("gc")) == []
    project.write("executor_main([step('other')])")
    project.run()
    assert items(project.stepstone("gc")) == [("abandoned", None)]


@slow_in_buckets
def test_unreferenced_respects_everybodys_experiments(anywhere):
    anywhere.write("executor_main([step('theirs')])", "theirs.py")
    anywhere.launch([sys.executable, "theirs.py"]).finish()
    anywhere.write(CHAIN)
    old = anywhere.run()
    anywhere.edit("value=1", "value=2")
    anywhere.run()
    gone = anywhere.stepstone("gc", "--unreferenced", "--older-than", "0s", "--delete").json["items"]
    assert {item["path"] for item in gone} == {step["output_path"] for step in old.json["steps"]}
    assert output(old["text/a"]) is None
    anywhere.edit("value=2", "value=1")
    assert output(anywhere.run()["text/b"]) == "text/b(0,text/a(1))"


def test_a_step_that_was_cleaned_up_still_shows_its_drift(project):
    project.write("executor_main([step('b', step('a', plain=1))]); executor_main([step('c')], argv=[])")
    project.launch([sys.executable, "experiment.py"]).finish()
    assert items(project.stepstone("gc", "--unreferenced", "--older-than", "0s")) == []
    project.stepstone("gc", "--name", "^a", "--delete")
    project.write("executor_main([step('b', step('a', plain=2))])")
    assert project.run("--strict", status=1).drift("a") == ['["plain"]: 1 → 2']
    project.run("--accept", "^a")
    assert project.run("--strict").states == {"a": "unneeded", "b": "cached"}


@pytest.mark.slow
def test_what_is_pinned_leased_or_being_read_stays(project):
    project.write("executor_main([step('pinned'), step('leased', step('read'))])")
    project.run("--run-only", "pinned")
    project.stepstone("pin", "pinned")
    assert "pinned is pinned" in project.run("--run-only", "pinned", "--force", "pinned", status=2).text
    run = project.start_held("leased")
    kept = [reason.split()[0] for _, reason in items(project.stepstone("gc", "--name", ".", "--delete"))]
    assert kept == ["being", "leased", "pinned"]
    project.let_go("leased")
    assert output(run.finish()["leased"]) == "leased(0,read(0))"
    project.stepstone("pin", "pinned", "--remove")
    assert items(project.stepstone("gc", "--name", "pinned")) == [("selected", None)]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["show", "text/c"], "did you mean"),
        (["gc", "--older-than", "30"], "such as '90m'"),
        (["gc", "--name", ""], "is empty"),
        (["ls", "--prefix", "nowhere"], "there is nothing at"),
        (["eval", "./nowhere", "kit.py"], "there is no folder"),
    ],
)
def test_bad_input(project, arguments, message):
    project.write(CHAIN)
    project.run()
    assert message in project.stepstone(*arguments, status=2).json["error"]
