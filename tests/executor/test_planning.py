"""What the plan would run, and the reasons that it gives."""

import json
import re
import shutil
import sys
from pathlib import Path

import pytest

from executor.records.layout import state_url
from tests.support.project import output, slow_in_buckets, snapshot

CHAIN = """
@dataclass(frozen=True)
class Optimizer:
    learning_rate: float

@dataclass(frozen=True)
class Config(IdentityConfig):
    optimizer: Optimizer

a = ExecutorStep("a", repr, Config(Optimizer(0.003)))
executor_main([step("c", step("b", a)), step("other")])
"""


def test_a_dry_run_writes_nothing(project):
    project.write(CHAIN)
    assert {step["reason"] for step in project.plan().json["steps"]} == {"never run"}
    assert not Path(project.prefix).exists()


def test_the_plan_names_the_field_and_counts_what_follows(project):
    project.write(CHAIN)
    project.run()
    project.edit("0.003", "0.001")
    plan = project.plan()
    project.launch([sys.executable, "experiment.py", "--dry-run"], PYTHONIOENCODING="ascii").finish()
    assert plan["a"]["reason"] == "optimizer.learning_rate: 0.003 → 0.001 (2 more steps follow from this)"
    assert plan["b"]["reason"] == '["inputs"][0]: input a moved'
    assert plan["other"]["state"] == "cached"


def test_the_nearest_earlier_run_is_the_one_compared(project):
    project.write("executor_main([step('a', value=[1, 1, 1]), step('a', value=[5, 6, 7])])")
    project.run()
    project.write("executor_main([step('a', value=[5, 6, 8])])")
    assert project.plan()["a"]["reason"] == '["value"][2]: 7 → 8'


def test_the_printed_line_keeps_the_output_until_the_next_edit(project):
    project.write(CHAIN)
    before = project.run()
    project.edit("0.003", "0.001")
    line = re.search(r"declare_equivalent\(.*\)", project.plan().text)[0]
    project.edit("executor_main(", f"{line}\nexecutor_main(")
    after = project.run("--strict")
    assert set(after.states.values()) == {"cached"}
    assert after["c"]["output_path"] == before["c"]["output_path"]
    project.edit("0.001", "0.002")
    assert project.plan().states == {"a": "todo", "b": "todo", "c": "todo", "other": "cached"}


def test_a_new_field_gets_the_suggestion_that_keeps_the_path(project):
    project.write(CHAIN)
    project.run()
    project.edit("    optimizer: Optimizer\n", "    optimizer: Optimizer\n    nesterov: bool = False\n")
    assert "added_field(False)" in project.plan().text
    project.edit("bool = False", "bool = added_field(False)")
    assert set(project.run("--strict").states.values()) == {"cached"}


def test_ancestors_of_a_cached_step_are_not_rebuilt(project):
    project.write("executor_main([step('c', step('b', step('a')))])")
    first = project.run()
    project.ran()
    for name in "ab":
        shutil.rmtree(first[name]["output_path"])
    assert project.run("--strict").states == {"a": "unneeded", "b": "unneeded", "c": "cached"}
    assert project.ran() == []


@slow_in_buckets
def test_a_step_whose_files_were_all_deleted_is_no_hit(anywhere):
    from infra.storage import store_for

    anywhere.write("executor_main([step('a')])")
    path = anywhere.run()["a"]["output_path"]
    store_for(path).delete(f"{path}/value")
    assert output(anywhere.run()["a"]) == "a(0)"


def test_equal_steps_run_once(project):
    project.write("executor_main([step('b', step('a')), step('c', step('a')), step('a')])")
    project.run()
    assert project.ran() == ["a", "b", "c"]


@pytest.mark.slow
def test_cache_hits_leave_steps_untouched_and_need_no_right_to_write(project, emulator, bucket):
    project.write(CHAIN)
    project.run()
    before = snapshot(project.prefix)
    project.run()
    assert all("/.stepstone/runs" in str(path) for path, _ in snapshot(project.prefix).items() - before.items())

    project.run("--prefix", bucket)
    emulator.fault = lambda method, path: None if method == "GET" else 403
    assert set(project.run("--prefix", bucket).states.values()) == {"cached"}


def test_a_copied_prefix_still_serves(project):
    project.write(CHAIN)
    project.run()
    shutil.move(project.prefix, project.folder / "elsewhere")
    assert set(project.run("--prefix", "elsewhere", "--strict").states.values()) == {"cached"}


@pytest.mark.parametrize("flags", [("--run-only", "^b$"), ("--run_only", '["^b$"]', "--dry_run", "false")])
def test_run_only_takes_those_steps_and_what_they_need(project, flags):
    project.write("executor_main([step('c', step('b', step('a'))), step('other')])")
    project.run(*flags)
    assert project.ran() == ["a", "b"]


def test_a_paths_file_catches_a_re_key(project):
    project.write(CHAIN)
    project.run("--write-paths", "paths.txt")
    project.run("--check-paths", "paths.txt")
    project.edit("0.003", "0.001")
    assert len(re.findall(r"moved +[abc]-", project.run("--check-paths", "paths.txt", status=1).text)) == 3
    assert "not a paths file" in project.run("--write-paths", "experiment.py", status=2).text
    assert not Path(project.prefix).exists()


@pytest.mark.parametrize("status", ["SUCCESS", '{"status": "RUNNING"}\n{"status": "SUCCESS"}\n'])
def test_a_folder_that_marin_finished_is_adopted(project, status):
    folder = Path(project.prefix, "old-1a2b3c")
    folder.mkdir(parents=True)
    (folder / "value").write_text("marin's")
    (folder / ".executor_status").write_text(status)
    project.write("executor_main([step('b', step('a', override_output_path='old-1a2b3c'))])")
    assert output(project.run()["b"]) == "b(0,marin's)"
    assert project.ran() == ["b"]
    project.edit("step('a', ", "step('a', value=5, ")
    assert project.plan().drift("a") == ['["value"]: 0 → 5']
    project.stepstone("pin", "old-1a2b3c")


def test_files_that_were_there_first_are_never_set_aside_unasked(project):
    (project.folder / "corpus").mkdir()
    (project.folder / "corpus/theirs").touch()
    (project.folder / "fail-a").touch()
    project.write("executor_main([step('a', plain=1).with_output_path(os.path.abspath('corpus'))])")
    project.run(status=1)
    (project.folder / "fail-a").unlink()
    project.edit("plain=1", "plain=2")
    assert "files that it did not make" in project.run(status=1)["a"]["reason"]
    project.run("--accept", "a")
    assert (project.folder / "corpus/theirs").exists()


def test_a_folder_with_no_record_is_adopted_only_on_request(project):
    (project.folder / "found").mkdir()
    (project.folder / "found/value").write_text("found")
    project.write("executor_main([step('b', step('a').with_output_path(os.path.abspath('found')))])")
    assert project.plan()["a"]["state"] == "todo"
    assert output(project.run("--accept", "^a")["b"]) == "b(0,found)"
    assert project.run().states == {"a": "cached", "b": "cached"}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda record: json.dumps(record | {"format": 99}), "format 99"),
        (lambda record: json.dumps(record)[:50], "is damaged"),
        (lambda record: json.dumps(record | {"digest": record["digest"][:12] + "0" * 52}), "hash begins alike"),
    ],
)
def test_a_record_that_cannot_be_trusted_stops_the_run(project, change, message):
    project.write("executor_main([step('b', step('a'))])")
    state = Path(state_url(project.run("--run-only", "a")["a"]["output_path"]))
    state.write_text(change(json.loads(state.read_text())))
    assert message in project.run(status=2).text
    assert project.ran() == ["a"]


@pytest.mark.parametrize(
    ("declaration", "flags", "message"),
    [
        ("step('b')", ["--run-only", "goood"], "did you mean 'good'"),
        ("step('b')", ["--force", "("], "not one"),
        ("step('b')", ["--force", ""], "is empty"),
        ("step('b')", ["--dryrun"], "did you mean '--dry-run'"),
        ("step('b')", ["--max-concurrent", "0"], "1 or more"),
        ("step('b')", ["--prefix", "az://bucket"], "gs://bucket/folder"),
        ("step('b')", ["--prefix", "kit.py"], "is a file"),
        ("step('b')", ["--ray-address", "127.0.0.1:1"], "cannot reach Ray"),
        ("step('../b')", [], "inside the prefix"),
        ("step('b', fn=lambda config, lock=__import__('threading').Lock(): 0)", [], "cannot be pickled"),
        ("step('b', resources=ResourceConfig.with_tpu('v5p-9'))", [], "did you mean 'v5p-8'"),
        ("step('b', resources=ResourceConfig.with_cpu(cpu=10_000))", [], "this machine has"),
        ("step('b', plain=f'{this_output_path()}/x')", [], "has no text until its step runs"),
        ("step('b', fn=lambda config: (yield))", [], "would not run its body"),
        ("step('b', plain={1: step('c')}.values())", [], "wrap it in list()"),
        ("step('b', plain=local_input('.'))", [], "holds the prefix"),
        ("step('b', fn=__import__('functools').partial(print, versioned(1)))", [], "not in a partial"),
        ("step('b') / 3", [], "is text, not 3"),
        ("'b'", [], "list of ExecutorStep"),
    ],
)
def test_bad_input_is_refused_before_any_work(project, declaration, flags, message):
    project.write(f"executor_main([step('good'), {declaration}])")
    assert message in project.run(*flags, status=2).json["error"]
    assert project.ran() == []
    assert not Path(project.prefix).exists()
