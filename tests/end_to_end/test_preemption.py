"""Training on fake TPU slices, each host with two CPU devices, while nodes, the driver and the cluster go away."""

import os
import signal
import subprocess
import sys
from unittest import mock

import pytest

from executor.records.state import read_state
from tests.support.cluster import Cluster
from tests.support.json_api import JsonApi
from tests.support.paced import train_a_while
from tests.support.project import free_port, is_gone, output, wait_until
from tests.support.training import losses

pytestmark = pytest.mark.slow

SLOW_TO_SAVE = """
def saver(config):
    attempt = current_attempt()
    if attempt.checkpoint is None:
        must_stop = attempt.catch_stop()
        note("saver")
        while not must_stop():
            time.sleep(0.05)
        time.sleep(5)
        attempt.commit(7)
        raise Preempted
executor_main([step("saver", fn=saver)])
"""

# On a TPU slice the runtime chooses each host's process index.
REVERSED_INDICES = """
def reversed_training(config, train):
    import jax
    join = jax.distributed.initialize
    jax.distributed.initialize = lambda at, hosts, rank, **options: join(at, hosts, hosts - 1 - rank, **options)
    train(config)
    note(f"rank {current_attempt().rank} is process {jax.process_index()}")

def executor_main(steps, run=executor_main):
    run([replace(each, fn=lambda config, train=each.fn: reversed_training(config, train)) for each in steps])
"""


def test_two_lost_nodes_the_last_after_a_drain(project, alone):
    lost = [1, 0]
    project.write(alone.source)
    with Cluster() as cluster:
        cluster.add_slice("0")
        run = project.start(RAY_ADDRESS=cluster.address, SLICE="v5p-16")
        run.until("start     run")
        for turn, host in enumerate(lost):
            cluster.add_slice(str(turn + 1))
            working = cluster.slices[train_a_while(project, run, [str(turn)])]
            if turn == len(lost) - 1:
                cluster.drain(working[host])
                run.until("being drained")
            cluster.remove(working[host])
            run.until(lambda: run.text.count("start     run") == turn + 2)  # noqa: B023
            cluster.remove(working[1 - host])
        attempts = run.finish()["run"]["attempts"]
    assert [attempt["cause"] for attempt in attempts] == ["preempted"] * len(lost) + ["done"]
    assert attempts[-2]["steps_lost"] == 0
    assert run.text.count("from step") == len(lost)
    assert losses(run["run"]["output_path"]) == pytest.approx(alone.losses, rel=2e-5)


def test_the_driver_and_then_the_cluster_are_killed(project, alone):
    project.write(alone.source)
    with Cluster() as cluster:
        cluster.add_slice("large")
        first = project.start(RAY_ADDRESS=cluster.address, SLICE="v5p-16")
        train_a_while(project, first, ["large"])
        os.kill(project.pids("step large")[-1], signal.SIGTERM)  # One rank is told, and both save.
        first.until("starting again")
        train_a_while(project, first, ["large"])
        first.signal(signal.SIGKILL)
        wait_until(lambda: is_gone(project.pids("step large")[-1]), 30)
        second = project.start(RAY_ADDRESS=cluster.address, SLICE="v5p-16")
        train_a_while(project, second, ["large"])
    second.kill_everything()
    with Cluster() as cluster:
        cluster.add_slice("small", "v5p-8")
        last = project.run(RAY_ADDRESS=cluster.address, SLICE="v5p-8")
    assert "from its checkpoint" in last["run"]["reason"]
    assert project.stepstone("show", "run").json["attempts"][0]["steps_lost"] == 0
    assert losses(last["run"]["output_path"]) == pytest.approx(alone.losses, rel=2e-5)


def test_rank_0_need_not_be_jaxs_first_process(project, alone, bucket, emulator):
    project.write(REVERSED_INDICES + alone.source.replace("steps=60", "steps=8"))
    emulator.latency = 0.03
    with Cluster() as cluster:
        cluster.add_slice("slice")
        run = project.run("--prefix", bucket, RAY_ADDRESS=cluster.address, SLICE="v5p-16")
    assert project.pids("rank 0 is process 1")
    assert [attempt["cause"] for attempt in run["run"]["attempts"]] == ["done"]
    assert losses(run["run"]["output_path"])[0] == pytest.approx(alone.losses[0], rel=2e-5)
    assert "success at step 8" in output(run["run"], "summary.txt")


def test_the_clouds_notice_saves_a_step_and_moves_it_to_another_node(project):
    project.write(SLOW_TO_SAVE)
    with JsonApi({"/preempted": False}) as metadata, Cluster() as cluster:
        cluster.add_node({"STEPSTONE_NOTICE_URL": f"{metadata.url}/preempted"})
        run = project.start(RAY_ADDRESS=cluster.address, STEPSTONE_NOTICE_SECONDS="30")
        run.until(lambda: project.pids("saver"))
        metadata.answers["/preempted"] = True
        run.until("waiting   saver")
        cluster.add_node()
        assert "start     saver: from step 7" in run.finish().text


def test_a_ray_job_keeps_its_commit_and_saves_when_it_is_stopped(project):
    project.write(SLOW_TO_SAVE.replace('note("saver")', f'open("{project.folder}/started", "w")'))
    for command in ("init -q", "add .", "-c user.name=test -c user.email=test@example.com commit -qm test"):
        subprocess.run(["git", *command.split()], cwd=project.folder, check=True)
    commit = subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=project.folder, text=True).strip()
    path, port = project.plan()["saver"]["output_path"], free_port()

    def job(action, *arguments):
        command = [sys.executable, "-m", "ray.scripts.scripts", "job", action, f"--address=http://127.0.0.1:{port}"]
        return project.launch([*command, *arguments], RAY_OVERRIDE_RUNTIME_ENV_DEFAULT_EXCLUDES=".venv").finish()

    driver = ["--working-dir=.", "--", sys.executable, "experiment.py"]
    head = {
        "include_dashboard": True,
        "dashboard_port": port,
        "dashboard_agent_listen_port": free_port(),
        "num_cpus": 1,
    }
    environment = project.env | {"RAY_JOB_STOP_WAIT_TIME_S": "300", "STEPSTONE_NOTICE_SECONDS": "30"}
    with mock.patch.dict(os.environ, environment), Cluster(**head):
        job("submit", "--submission-id=first", "--no-wait", *driver)
        wait_until((project.folder / "started").exists)
        job("stop", "first")
        assert read_state(path).checkpoint.step == 7
        job("submit", *driver)
    assert commit in str(project.stepstone("show", "saver").json)
