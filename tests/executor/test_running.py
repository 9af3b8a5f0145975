"""One driver at work: scheduling, failures, retries, signals and the processes that it leaves."""

import os
import pty
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.project import is_gone, output, slow_in_buckets, wait_until

HALF = "resources=ResourceConfig.with_cpu(cpu=0.5)"


@slow_in_buckets
def test_a_step_gets_its_paths_and_a_process_of_its_own(anywhere):
    anywhere.write("executor_main([step('b', step('a', value=1), value=2)])")
    run = anywhere.run()
    assert (run.states, output(run["b"])) == ({"a": "done", "b": "done"}, "b(2,a(1))")
    assert len({run.process.pid, *anywhere.pids("a"), *anywhere.pids("b")}) == 3
    assert anywhere.run().states == {"a": "cached", "b": "cached"}


def test_a_step_exits_as_a_python_program_does_and_leaves_nothing_to_the_next(project):
    project.write("""
        import atexit, sys, threading
        def unclosed(config):
            sys.kept = open(f"{config['out']}/value", "w")
            sys.kept.write("flushed")
        def handler(config):
            atexit.register(write, config, "value", "called")
        def thread(config):
            threading.Timer(0.2, write, (config, "value", "joined")).start()
        def next_one(config):
            write(config, "value", str(hasattr(sys, "kept")))
        executor_main([step(fn.__name__, fn=fn) for fn in (unclosed, handler, thread, next_one)])
    """)
    run = project.run("--max-concurrent", 1)
    assert [output(step) for step in run.json["steps"]] == ["flushed", "called", "joined", "False"]


def test_independent_steps_run_side_by_side(project):
    project.write(f"executor_main([step('a', {HALF}), step('b', {HALF})])")
    (project.folder / "hold-b").touch()
    run = project.start_held("a")
    run.until(lambda: project.pids("b"))
    project.let_go("a")
    project.let_go("b")
    run.finish()


@pytest.mark.parametrize(("cpu", "flags"), [("len(os.sched_getaffinity(0))", []), (0.1, ["--max-concurrent", 1])])
def test_steps_take_turns_where_there_is_no_room(project, cpu, flags):
    project.write(f"""
        def alone(config):
            os.mkdir("busy")
            time.sleep(0.1)
            os.rmdir("busy")
        executor_main([step(name, fn=alone, resources=ResourceConfig(cpu={cpu})) for name in "abcd"])
    """)
    assert set(project.run(*flags).states.values()) == {"done"}


def test_steps_that_share_a_machine_get_separate_gpus(project):
    listing = project.folder / "nvidia-smi"
    listing.write_text('#!/bin/sh\nfor i in 0 1 2; do echo "$i, GPU-$i, NVIDIA H100 80GB HBM3"; done\n')
    listing.chmod(0o755)
    project.write("""
        def show(config):
            begin(config)
            write(config, "value", os.environ["CUDA_VISIBLE_DEVICES"])
        def on(name, count):
            return step(name, fn=show, resources=ResourceConfig.with_gpu("H100", count, cpu=0.1))
        executor_main([on("a", 2), on("b", 1), step("none", fn=show, resources=ResourceConfig(cpu=0.1))])
    """)
    project.env["PATH"] = f"{project.folder}:{os.environ['PATH']}"
    run = project.start_held("a", CUDA_VISIBLE_DEVICES="0,1,2")
    run.until(lambda: project.pids("b"))
    project.let_go("a")
    run.finish()
    assert [output(run[name]) or "" for name in ("a", "b", "none")] == ["0,1", "2", ""]
    project.edit('"H100", count', '"B200", count')
    assert "this machine has NVIDIA H100" in project.run("--force", ".", status=2).text


@slow_in_buckets
def test_a_failure_blocks_what_follows_and_nothing_else(anywhere):
    anywhere.write("executor_main([step('c', step('b', step('a'))), step('z', step('y'))])")
    (anywhere.folder / "fail-a").touch()
    run = anywhere.run(status=1)
    assert run.states == {"a": "failed", "b": "blocked", "c": "blocked", "y": "done", "z": "done"}
    assert anywhere.ran() == ["a", "y", "z"]
    for text in (run.text, anywhere.stepstone("logs", "a").json["logs"][0]["text"]):
        assert 'kit.py", line' in text
        assert "RuntimeError: a was told to fail" in text
        assert "worker.py" not in text
    (anywhere.folder / "fail-a").unlink()
    anywhere.run("--force_run_failed", "false", status=1)
    anywhere.run()
    assert anywhere.ran() == ["a", "b", "c"]


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("os._exit(0)", "before the function returned"),
        ("os.abort()", "SIGABRT"),
        ("os.kill(os.getpid(), 9)", "SIGKILL"),
        ("__import__('sys').exit(3)", "sys.exit(3)"),
        ("__import__('shutil').rmtree(config['out'])", "its folder was deleted"),
    ],
)
def test_a_step_that_does_not_end_well_is_no_hit(project, body, reason):
    project.write(f"executor_main([step('a', fn=lambda config: {body})])")
    assert reason in project.run(status=1)["a"]["reason"]
    assert project.plan()["a"]["state"] != "cached"


@pytest.mark.parametrize(
    ("script", "budgets", "causes"),
    [
        ("ppd", "", ["preempted", "preempted", "done"]),
        ("pe", "", ["preempted", "error"]),
        ("epd", "max_retries=1, max_preemptions=1", ["error", "preempted", "done"]),
        ("pp", "max_retries=5, max_preemptions=1", ["preempted", "preempted"]),
    ],
)
def test_preemptions_and_errors_have_separate_budgets(project, script, budgets, causes):
    project.write(f"""
        def act(config):
            attempt = current_attempt()
            attempt.commit(10 * attempt.epoch)
            attempt.progress(10 * attempt.epoch + 3)
            if (deed := {script!r}[attempt.epoch - 1]) == "p":
                os.kill(os.getpid(), 15)
                time.sleep(60)
            assert deed == "d"
        executor_main([step("a", fn=act, {budgets})])
    """)
    run = project.run(status=int(causes[-1] != "done"))
    assert [attempt["cause"] for attempt in run["a"]["attempts"]] == causes
    assert f"attempt 1: {causes[0]}" in run.text
    assert "3 steps lost" in run.text


def test_a_grandchild_that_holds_a_lock_is_gone_before_the_next_attempt(project):
    project.write("""
        import fcntl, subprocess
        def act(config):
            lock = open("device.lock", "w")
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            subprocess.run("sleep 600 &", shell=True, pass_fds=[lock.fileno()], start_new_session=True)
            assert current_attempt().epoch == 2
        executor_main([step("a", fn=act, max_retries=1)])
    """)
    assert [attempt["cause"] for attempt in project.run()["a"]["attempts"]] == ["error", "done"]


def test_ctrl_c_stops_cleanly_and_the_same_command_carries_on(project):
    project.write("executor_main([step('c', step('b', step('a')))])")
    run = project.start_held("b")
    os.killpg(run.process.pid, signal.SIGINT)
    assert run.finish(130).states == {"a": "done", "b": "resume", "c": "todo"}
    assert "Traceback" not in run.text
    assert is_gone(*project.pids("b"))
    project.let_go("b")
    assert project.run().states == {"a": "cached", "b": "done", "c": "done"}


def test_a_function_that_returns_early_on_sigterm_is_not_trusted(project):
    project.write("""
        def patient(config):
            stopped = current_attempt().catch_stop()
            note("a")
            while not stopped():
                time.sleep(0.01)
        executor_main([step("a", fn=patient)])
    """)
    run = project.start_held("a")
    run.signal(signal.SIGTERM)
    assert run.finish(130).states == {"a": "resume"}


def test_workers_do_not_outlive_a_killed_driver(project):
    project.write("executor_main([step('a')])")
    project.start_held("a").signal(signal.SIGKILL)
    wait_until(lambda: is_gone(*project.pids("a")), 30)


@slow_in_buckets
def test_force_redoes_dependents_and_sets_the_old_outputs_aside(anywhere):
    anywhere.write("executor_main([step('c', step('b', step('a')))])")
    anywhere.run()
    anywhere.ran()
    anywhere.edit("step('a'))", "step('a'), fn=lambda config: (work(config), write(config, 'more', '')))")
    assert anywhere.run("--force", "^b").states == {"a": "cached", "b": "done", "c": "done"}
    aside = anywhere.stepstone("gc").json["items"]
    assert sorted(output({"output_path": item["path"]}, "files/value") for item in aside) == [
        "b(0,a(0))",
        "c(0,b(0,a(0)))",
    ]
    anywhere.run("--strict")
    assert anywhere.ran() == ["b", "c"]


@pytest.mark.slow
def test_a_force_that_is_cut_short_is_carried_on_without_the_flag(project):
    project.write("executor_main([step('b', step('a', fn=commit_then_work))])")
    project.write("executor_main([step('theirs', step('a', fn=commit_then_work))])", "theirs.py")
    project.run(), project.launch([sys.executable, "theirs.py"]).finish()
    run = project.start_held("a", "--force", "^a")
    run.signal(signal.SIGINT)
    assert "without --force" in run.finish(130).text
    assert "is being redone" in project.launch([sys.executable, "theirs.py", "--strict", "--json"]).finish(1).text
    project.let_go("a")
    assert project.plan().states == {"a": "resume", "b": "todo"}
    project.run()
    assert project.run("--strict").states == {"a": "cached", "b": "cached"}


def test_spread_runs_each_call_in_a_process_of_its_own(project):
    project.write("""
        def square(number):
            note("task")
            assert number != int(os.environ.get("BAD", -1)), "a bad number"
            return number**2
        def gather(config):
            write(config, "value", str(spread(square, range(6))))
        executor_main([step("a", fn=gather)])
    """)
    assert output(project.run("--max-concurrent", 1)["a"]) == "[0, 1, 4, 9, 16, 25]"
    assert len(set(project.pids("task"))) == 6
    assert "task 3 failed: AssertionError: a bad number" in project.run("--force", "a", status=1, BAD="3").text


def test_secrets_reach_the_step_but_no_record_or_log(project):
    project.write("""
        def leak(config):
            print(os.environ["MY_LOGIN"], config["plain"])
            raise ValueError(os.environ["MY_LOGIN"])
        executor_main([step("a", fn=leak, plain=os.environ["HF_TOKEN"], env_vars=["MY_LOGIN"])])
    """)
    run = project.run(status=1, MY_LOGIN="hunter2-first", HF_TOKEN="hunter2-second")
    stored = b"".join(path.read_bytes() for path in Path(project.prefix).rglob("*") if path.is_file())
    assert "${MY_LOGIN} ${HF_TOKEN}" in run.text
    assert "hunter2" not in run.text + str(run.json) + stored.decode()


def test_a_terminal_gets_live_progress_and_text_stays_text(project):
    project.write(r"""
        def count(config):
            print("[bold]markup[/bold] \x1b[2J")
            current_attempt().progress(3, 7, "things")
            time.sleep(1)
        executor_main([step("[red]a", fn=count)])
    """)
    reader, writer = pty.openpty()
    env = os.environ | project.env | {"TERM": "xterm", "COLUMNS": "120"}
    with subprocess.Popen([sys.executable, "experiment.py"], cwd=project.folder, env=env, stdout=writer) as process:
        os.close(writer)
        shown = b""
        with pytest.raises(OSError, match="Input/output"):
            while True:
                shown += os.read(reader, 4096)
    os.close(reader)
    assert process.returncode == 0
    assert b"3/7 things" in shown
    assert rb"[[red]a] [bold]markup[/bold] \x1b[2J" in shown
    assert "\x1b" not in project.run("--force", "a").text
