"""Links, second disks, full disks, odd characters, copied folders and second users."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import pytest

from executor.records.layout import state_url
from infra import open_file
from infra.storage import store_for
from steps.data.sources.files import list_files
from steps.data.sources.source import Source, as_corpus
from tests.support.project import ROOT, Project, output
from tests.support.skips import NO_MOUNT_NAMESPACE, NO_ROOT, NO_SECOND_DISK

ODD = "we[i]rd *?::%20#{a}"
SYSTEM_PYTHON = f"/usr/bin/python3.{sys.version_info.minor}"


@pytest.fixture
def other_disk(tmp_path):
    if not os.path.isdir("/dev/shm") or os.stat("/dev/shm").st_dev == tmp_path.stat().st_dev:
        pytest.skip(NO_SECOND_DISK)
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        yield Path(folder)


def test_steps_behind_a_link_to_another_disk_are_listed_forced_and_cleaned_up(project, other_disk):
    Path(project.prefix).mkdir()
    for name, target in {"big": other_disk, "loop": project.prefix, "up": project.folder, "self": "self"}.items():
        Path(project.prefix, name).symlink_to(target)
    (other_disk / "back").symlink_to(other_disk)
    project.write("executor_main([step('big/a')])")
    project.run()
    assert project.stepstone("ls").states == {"big/a": "done"}
    assert output(project.run("--force", "a")["big/a"]) == "big/a(0)"
    (aside,) = project.stepstone("gc", "--delete").json["items"]
    assert Path(aside["path"]).resolve().is_relative_to(other_disk)
    project.stepstone("gc", "--name", "a", "--delete")
    assert not list(other_disk.glob("a-*/value"))


def test_a_step_whose_folder_was_moved_to_another_disk_can_be_forced(project, other_disk):
    project.write("executor_main([step('a')])")
    path = Path(project.run()["a"]["output_path"])
    path.symlink_to(shutil.move(path, other_disk))
    project.stepstone("verify")
    assert project.run("--force", "a").states == {"a": "done"}
    (aside,) = project.stepstone("gc").json["items"]
    assert Path(aside["path"], "files/value").read_text() == "a(0)"


def test_gc_does_not_follow_a_link_into_another_prefix(project):
    project.write("executor_main([step('theirs')])")
    theirs = project.run("--prefix", project.folder / "theirs")["theirs"]
    project.write("executor_main([step('ours')])")
    project.run()
    Path(project.prefix, Path(theirs["output_path"]).name).symlink_to(theirs["output_path"])
    project.stepstone("gc", "--name", ".", "--delete")
    assert output(theirs) == "theirs(0)"


def test_an_output_that_is_a_link_keeps_its_target_and_is_reported_when_broken(project):
    project.write("""
        def link(config):
            os.symlink(config["inputs"][0], f"{config['out']}/input")
            os.symlink(".", f"{config['out']}/loop")
        executor_main([step("b", step("a"), fn=link)])
    """)
    run = project.run()
    project.stepstone("verify")
    assert project.stepstone("gc", "--name", "^a", "--delete").json["items"][0]["kept"].endswith("links to its files")
    project.run("--force", "^b")
    assert output(run["a"]) == "a(0)"
    shutil.rmtree(run["a"]["output_path"])
    (loop := Path(run["b"]["output_path"], "loop")).unlink()
    loop.symlink_to("/")
    broken, moved = sorted(project.stepstone("verify", status=1)["b"]["problems"])
    assert (broken.startswith("input is a broken link"), moved) == (True, "loop now leads to /")


def test_loops_of_links_in_an_input_count_each_file_once(tmp_path):
    (tmp_path / "text/inner").mkdir(parents=True)
    (tmp_path / "elsewhere").mkdir()
    for name in ("text/a.txt", "text/inner/b.txt", "elsewhere/c.txt"):
        (tmp_path / name).write_text(name)
    for name, target in {
        "text/here": ".",
        "text/inner/up": "..",
        "text/top": "..",
        "text/more": "../elsewhere",
    }.items():
        (tmp_path / name).symlink_to(target)
    expected = [f"{tmp_path}/text/{name}" for name in ("a.txt", "inner/b.txt", "more/c.txt")]
    assert [file.url for file in list_files(Source([f"{tmp_path}/text"]))] == expected
    assert [file.path for file in as_corpus(f"{tmp_path}/text/**/*.txt").files] == expected


def test_a_prefix_that_is_a_link(project):
    (project.folder / "data/real").mkdir(parents=True)
    Path(project.prefix).symlink_to("data/real")
    project.write("executor_main([step('a')])")
    project.run()
    assert project.plan("--prefix", "data/real").states == project.stepstone("ls").states | {"a": "cached"}
    project.write("executor_main([step('a', plain=local_input('data'))])")
    assert "holds the prefix" in project.plan(status=2).text
    shutil.rmtree(project.folder / "data")
    assert "a link that leads nowhere" in project.plan(status=2).text


def test_a_copy_of_an_input_is_output_and_a_step_placed_inside_is_not(project):
    project.write("""
        import shutil
        def copy(config):
            shutil.copytree(source := config["inputs"][0], f"{config['out']}/{os.path.basename(source)}")
        executor_main([step("c", step("b", step("a"), step("fixed", override_output_path="fixed"), fn=copy), fn=copy)])
    """)
    folder = Path(project.run()["c"]["output_path"])
    project.write(f"executor_main([step('inner', override_output_path={str(folder / 'inner')!r})])", "inner.py")
    project.launch([sys.executable, "inner.py"]).finish()
    assert project.stepstone("ls")["c"]["bytes"] > 0
    project.stepstone("gc", "--name", "^c", "--delete")
    assert [path.parent.name for path in folder.rglob("value")] == ["inner"]


def test_odd_characters_in_a_prefix_and_a_name_stay_text(prefix):
    folder = f"{prefix}/{ODD}/lr::{ODD}"
    for name in ("a.txt", "b[1].txt", "c.md"):
        with open_file(f"{folder}/{name}", "w") as file:
            file.write(name)
    assert store_for(folder).sizes(prefix).keys() == {
        f"{ODD}/lr::{ODD}/{name}" for name in ("a.txt", "b[1].txt", "c.md")
    }
    with open_file(f"{folder}/b[1].txt") as file:
        assert file.read() == "b[1].txt"
    for pattern, count in (("", 3), ("/*.txt", 2), ("/a.txt", 1), ("/**/*.md", 1)):
        assert len(list_files(Source([folder + pattern]))) == count
    store_for(folder).move(f"{folder}/a.txt", f"{folder}/moved/a.txt")
    assert store_for(folder).sizes(f"{folder}/moved") == {"a.txt": 5}


@pytest.mark.slow
def test_training_under_odd_characters(tmp_path, prefix):
    with Project(tmp_path, f"{prefix}/{ODD}") as project:
        project.write(f"""
            from steps import *
            def text(config):
                write(config, "a.txt", "some words to learn " * 200)
            model = ModelConfig(vocab_size=260, hidden_dim=8, intermediate_dim=8, num_layers=1, num_heads=1, max_seq_len=8)
            data = text_mixture(step({ODD!r}, fn=text) / "*.txt", 260)
            executor_main([export_step({ODD + "w"!r}, train_step({ODD + "r"!r}, TrainConfig(model=model, data=data, steps=2, batch_size=2)))])
        """)
        if "://" in prefix:
            assert "checkpoints in a bucket cannot have '['" in project.run(status=2).text
            return
        assert output(project.run()[f"{ODD}w"], "config.json")
        project.stepstone("verify")
        assert not list(tmp_path.glob("we*")) and store_for(prefix).children(prefix) == ([ODD], [])


def test_gc_makes_room_on_a_disk_with_no_free_block(project):
    if not shutil.which("unshare") or subprocess.run(["unshare", "-rm", "true"], capture_output=True).returncode:
        pytest.skip(NO_MOUNT_NAMESPACE)
    project.write("executor_main([step('b', step('a', fn=lambda config: write(config, 'value', 'x' * 99_000)))])")
    script = f"""
        mkdir outputs && mount -t tmpfs -o size=1m tmpfs outputs && {sys.executable} experiment.py >&2 || exit 9
        cat /dev/zero > outputs/filler
        {sys.executable} -m steps.command gc --name ^a --delete >&2 && {sys.executable} experiment.py --dry-run --strict --json
    """
    run = project.launch(["unshare", "-rm", "sh", "-c", script]).finish()
    assert "No space left" in run.text
    assert run.states == {"a": "unneeded", "b": "cached"}


@pytest.mark.skipif(os.geteuid() or not os.path.exists(SYSTEM_PYTHON), reason=NO_ROOT)
def test_two_users_of_one_group_resume_force_and_clean_up_each_others_steps():
    with tempfile.TemporaryDirectory() as folder, Project(folder, f"{folder}/outputs") as project:
        os.chown(folder, 0, 2000)
        os.chmod(folder, 0o2775)
        project.env["PYTHONPATH"] = f"{ROOT}:{sysconfig.get_path('purelib')}"
        project.write("""
            def nested(config):
                os.makedirs(f"{config['out']}/inner", exist_ok=True)
                open(f"{config['out']}/inner/file", "a").write("+")
                assert os.path.getsize(f"{config['out']}/inner/file") > 1 or os.getuid() == 2002
            executor_main([step("group/a", fn=nested)])
        """)

        def run_as(user, *command, status=0):
            identity = {"user": user, "group": 2000, "extra_groups": [], "umask": 0o022, "cwd": folder}
            done = subprocess.run(
                [SYSTEM_PYTHON, "-B", *command], env=project.environment, capture_output=True, text=True, **identity
            )
            assert done.returncode == status, done.stdout + done.stderr

        run_as(2001, "experiment.py", status=1)
        run_as(2002, "experiment.py")
        run_as(2002, "experiment.py", "--force", "a")
        run_as(2001, "-m", "steps.command", "gc", "--delete")
        run_as(2001, "-m", "steps.command", "gc", "--name", "a", "--delete")
        assert not list(Path(project.prefix).rglob("file"))


def test_a_prefix_that_is_not_shared_keeps_the_umask(project):
    project.write("os.umask(0o077)\nexecutor_main([step('a')])")
    assert Path(project.run()["a"]["output_path"], "value").stat().st_mode & 0o777 == 0o600


def test_fields_of_a_later_version_are_ignored_and_written_back(project):
    project.write("executor_main([step('a')])")
    state = Path(state_url(project.run()["a"]["output_path"]))
    record = json.loads(state.read_text())
    for part in (record, record["recipe"], record["result"], record["endings"][0]):
        part["later"] = 1
    state.write_text(json.dumps(record))
    assert project.plan("--strict").states == {"a": "cached"}
    project.stepstone("pin", "a")
    assert json.loads(state.read_text()) == record | {"pinned": True}
