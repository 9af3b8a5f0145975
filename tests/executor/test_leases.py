"""Several drivers on one prefix."""

import contextlib
import fcntl
import json
import signal
import time
from pathlib import Path

import psutil
import pytest

from executor.records.layout import state_url
from executor.records.lease import Lease, LeaseLost, LeaseWatch, fenced_update
from executor.records.state import State, read_state, update_state
from tests.support.gcs import HANG
from tests.support.project import is_gone, output, slow_in_buckets, wait_until


def move_holder_to_another_machine(path, clock_error):
    def change(state):
        state.holder.pid_space, state.holder.who = "elsewhere", "ada@elsewhere"
        state.holder.since += clock_error
        state.updated += clock_error
        return state

    update_state(path, change)


@slow_in_buckets
def test_a_second_driver_waits_and_says_for_whom(anywhere):
    anywhere.write("executor_main([step('a')])")
    first = anywhere.start_held("a")
    assert anywhere.plan()["a"]["state"] == "running"
    assert str(first.process.pid) in anywhere.stepstone("ls")["a"]["holder"]
    second = anywhere.start()
    second.until(f"pid {first.process.pid}, who is running it")
    anywhere.let_go("a")
    assert (first.finish().states, second.finish().states) == ({"a": "done"}, {"a": "cached"})
    assert anywhere.ran() == ["a"]


def test_a_dead_holder_on_this_machine_is_replaced_at_once(project):
    project.write("executor_main([step('a')])")
    project.start_held("a", STEPSTONE_LEASE_SECONDS="100000").kill_everything()
    project.let_go("a")
    assert project.plan()["a"]["state"] == "resume"
    assert output(project.run()["a"]) == "a(0)"


@pytest.mark.slow
@pytest.mark.parametrize("clock_error", [-1e6, 1e6])
def test_a_holder_elsewhere_is_replaced_when_its_lease_runs_out_whatever_its_clock_says(project, clock_error):
    project.write("executor_main([step('a')])")
    project.start_held("a", STEPSTONE_LEASE_SECONDS="2").kill_everything()
    project.let_go("a")
    move_holder_to_another_machine(project.plan()["a"]["output_path"], clock_error)
    began = time.monotonic()
    run = project.run()
    assert time.monotonic() - began > 2
    assert "waiting   a: for ada@elsewhere" in run.text
    assert run.states == {"a": "done"}


@pytest.mark.slow
def test_a_living_holder_keeps_its_lease_for_many_terms(project):
    project.write("executor_main([step('a')])")
    first = project.start_held("a", STEPSTONE_LEASE_SECONDS="2")
    second = project.start()
    second.until("who is running it")
    time.sleep(5)
    project.let_go("a")
    first.finish(), second.finish()
    assert project.ran() == ["a"]


@slow_in_buckets
def test_a_paused_holder_loses_the_step_and_its_work_is_stopped(anywhere):
    anywhere.write("executor_main([step('a')])")
    paused = anywhere.start_held("a", STEPSTONE_LEASE_SECONDS="2")
    with contextlib.ExitStack() as locks:  # On disk, it must not be paused with its state's lock in hand.
        for lock in anywhere.folder.rglob("state.lock"):
            fcntl.flock(locks.enter_context(lock.open()), fcntl.LOCK_EX)
        paused.signal(signal.SIGSTOP)
        wait_until(lambda: psutil.Process(paused.process.pid).status() == psutil.STATUS_STOPPED)
    successor = anywhere.start_held("a")
    wait_until(lambda: is_gone(anywhere.pids("a")[0]))
    anywhere.let_go("a")
    path = successor.finish()["a"]["output_path"]
    result = read_state(path).result
    paused.signal(signal.SIGCONT)
    assert paused.finish().states == {"a": "cached"}
    assert read_state(path).result == result
    assert anywhere.ran() == ["a", "a"]


def test_a_worker_is_frozen_before_its_lease_can_be_taken_and_goes_on_with_its_driver(project):
    project.write("executor_main([step('a')])")
    run = project.start_held("a", STEPSTONE_LEASE_SECONDS="2")
    worker, (state,) = psutil.Process(project.pids("a")[0]), project.folder.rglob("state")
    with state.with_suffix(".lock").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        run.signal(signal.SIGSTOP)
        wait_until(lambda: psutil.Process(run.process.pid).status() == psutil.STATUS_STOPPED)
    wait_until(lambda: worker.status() == psutil.STATUS_STOPPED)
    run.signal(signal.SIGCONT)
    project.let_go("a")
    assert (run.finish().states, project.ran()) == ({"a": "done"}, ["a"])


def test_a_worker_that_lost_the_lease_can_commit_no_checkpoint(project):
    project.write("""
        def late(config):
            begin(config)
            current_attempt().commit(7)
            note("committed")
        executor_main([step("a", fn=late)])
    """)
    run = project.start_held("a")
    path = project.plan()["a"]["output_path"]
    fenced_update(path, read_state(path).holder.token, lambda state: setattr(state.holder, "token", "another's"))
    project.let_go("a")
    run.until("took it over")
    state = read_state(path)
    assert (state.checkpoint, state.result, project.ran()) == (None, None, ["a"])


def test_a_lost_lease_cannot_be_released_with_a_result(prefix):
    class Impatient(LeaseWatch):
        def is_free(self, holder):
            return True

    path = f"{prefix}/a"
    first, second = (Lease.take(path, Impatient(), lambda state: state or State("a", "")) for _ in range(2))
    with pytest.raises(LeaseLost):
        first.release(lambda state: setattr(state, "pinned", True))
    first.close()
    assert (read_state(path).holder.token, read_state(path).attempt_number) == (second.token, 2)
    second.close()
    assert not read_state(path).pinned


@pytest.mark.slow
def test_hundreds_of_short_steps_on_a_fast_heartbeat(project):
    project.write("""
        def nap(config):
            note(config["name"])
            time.sleep(0.2 + config["value"] % 20 / 200)
        executor_main([step(f"s{n}", value=n, fn=nap, resources=ResourceConfig(cpu=0.1)) for n in range(300)])
    """)
    run = project.run(STEPSTONE_LEASE_SECONDS="1")
    assert project.ran() == sorted(f"s{n}" for n in range(300))
    assert "lost" not in run.text


def test_force_waits_for_a_running_dependent(project):
    project.write("executor_main([step('b', step('a'))])")
    reader = project.start_held("b")
    project.ran()
    forcer = project.start("--run-only", "^a", "--force", "^a")
    forcer.until("which is reading its present output")
    assert project.ran() == []
    project.let_go("b")
    assert output(reader.finish(None)["b"]) == "b(0,a(0))"
    # The reader looks at its inputs once more before it exits, and the redo may have begun by then.
    drift = ["input " + Path(reader["a"]["output_path"]).name + " is being redone"]
    assert (reader.process.returncode, reader.drift("b")) in [(0, []), (1, drift)]
    assert forcer.finish()["a"]["state"] == "done"


def test_a_failure_is_not_paid_for_again_by_those_who_waited(project):
    project.write("executor_main([step('a')])")
    first, second = project.start_held("a"), project.start()
    second.until("who is running it")
    (project.folder / "fail-a").touch()
    project.let_go("a")
    first.finish(1)
    assert "somebody else" in second.finish(1)["a"]["reason"]
    assert project.ran() == ["a"]


def test_the_record_tells_how_the_result_was_made(project):
    project.write("executor_main([step('b', step('a'), value=3, plain='x')])")
    run = project.run()
    with open(state_url(run["b"]["output_path"])) as file:
        record = json.load(file)
    assert (record["format"], record["holder"], record["result"]["outputs"]) == (2, None, {"value": 9})
    assert list(record["recipe"]["inputs"].values()) == [read_state(run["a"]["output_path"]).result.content_id]
    assert "def work" in record["recipe"]["code"]["work"]
    assert {"git_commit", "python", "packages", "who"} <= record["result"]["provenance"].keys()


@pytest.mark.slow
def test_one_unanswered_request_costs_no_lease(project, emulator, bucket):
    project.write("executor_main([step('a')])")
    run, faults = project.start_held("a", "--prefix", bucket, STEPSTONE_LEASE_SECONDS="4"), [HANG]
    time.sleep(3)  # By then the packages that the step uses are stored, so the request that hangs is a heartbeat.
    emulator.fault = lambda method, path: faults.pop() if faults and method == "POST" else None
    run.until(lambda: not faults)
    time.sleep(6)
    project.let_go("a")
    assert [attempt["cause"] for attempt in run.finish(seconds=120)["a"]["attempts"]] == ["done"]
