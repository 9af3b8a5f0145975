"""`python -m experiments.exp4021`, as it is shipped."""

import json
import re
import shutil
import signal
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from executor.records.state import read_state
from experiments.exp4021 import FULL
from infra.folder_names import META
from infra.storage import store_for
from tests.support.corpus import documents, ids_in
from tests.support.project import ROOT, Project, output
from tests.support.training import losses, read_metrics

MAIN_JOB = ["-m", "experiments.exp4021"]
SHARED, NO_SHARED, COMPARE = (f"grug/exp4021-{name}" for name in ("shared", "no-shared", "compare"))
AS_FOR_USERS = {"XLA_FLAGS": "", "JAX_COMPILATION_CACHE_DIR": "", "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "1"}
HEAVY = {"jax", "ray", "numpy", "tokenizers", "gcsfs"}


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    with Project(tmp_path_factory.mktemp("main")) as project:
        project.target = MAIN_JOB
        project.env |= AS_FOR_USERS
        yield project, project.run()


@pytest.fixture
def project(project):
    project.target = MAIN_JOB
    project.env |= AS_FOR_USERS
    return project


def imported(run):
    return set(re.findall(r"^import time:.*\| +(\w+)", run.text, re.MULTILINE))


def losses_until_stopped(run, path, after):
    """Ctrl-C, once a step beyond `after` is trained."""
    run.until(lambda: re.search(rf"progress  {SHARED}: \d+/", run.text), 300)
    run.signal(signal.SIGINT)
    run.finish(130)
    assert len(losses(path)) == read_state(path).checkpoint.step > after
    return losses(path)


def copy_inputs(finished, prefix):
    """Give a prefix all that the finished job has but its runs, so that only the training is repeated."""
    for file in Path(finished[0].prefix).rglob("*"):
        name = file.relative_to(finished[0].prefix)
        if file.is_file() and not {"grug", "compiled"} & {*name.parts}:
            store_for(prefix).write(f"{prefix}/{name}", file.read_bytes())
    return {"JAX_COMPILATION_CACHE_DIR": f"{finished[0].prefix}/{META}/compiled"}


def install(source, folder):
    """An environment with our dependencies, in which Stepstone comes from `source` alone."""
    venv.create(folder)
    python = folder / "bin/python"
    (next(folder.glob("lib/*/site-packages")) / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    options = ["--quiet", "--no-index", "--no-deps", "--no-build-isolation", "--ignore-installed"]
    subprocess.run([python, "-m", "pip", "install", *options, source], check=True)
    return python


@pytest.fixture
def repository(tmp_path):
    folder = tmp_path / "repository"
    for name in ("executor", "experiments", "infra", "steps"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, folder)
    for command in ("init -q", "add .", "-c user.name=test -c user.email=test@example.com commit -qm test"):
        subprocess.run(["git", *command.split()], cwd=folder, check=True)
    return folder


@pytest.mark.slow
def test_both_arms_beat_a_unigram_model_at_equal_compute(finished):
    _, run = finished
    comparison = json.loads(output(run[COMPARE], "comparison.json"))
    for arm in comparison["runs"].values():
        assert arm["loss"] < 0.8 * comparison["unigram"]["loss"]
        assert arm["flops"] == pytest.approx(1.5e12, rel=0.005)
        assert f"{arm['bits_per_byte']:.4f}" in run.text
    assert "One seed at this size settles nothing" in run.text
    assert "--scale full" in run.text
    assert len(read_metrics(run[SHARED]["output_path"])) == run[SHARED]["training"]["steps"]


@pytest.mark.slow
def test_a_second_run_is_cached_and_light(finished):
    again = finished[0].run("--strict", PYTHONPROFILEIMPORTTIME="1")
    assert set(again.states.values()) == {"cached"}
    assert "unigram model" in again.text
    assert imported(again) & {"executor", *HEAVY} == {"executor"}


@pytest.mark.slow
def test_its_report_draws_both_arms_and_their_experts(finished, browser):
    browser.open(finished[1].json["report"])
    last = {
        arm: read_metrics(finished[1][f"grug/{arm}"]["output_path"])[-1]
        for arm in ("exp4021-shared", "exp4021-no-shared")
    }
    assert {trace["name"]: trace["y"][-1] for trace in browser.plotted("held-out")} == pytest.approx(
        {arm: row["eval/loss"] for arm, row in last.items()}, rel=1e-4
    )
    assert len(browser.lines_drawn("load")) == 8
    assert browser.texts("#differences th") == ["run", "model.shared_expert_intermediate_dim", "steps"]
    browser.assert_quiet()


@pytest.mark.slow
def test_more_seeds_reuse_the_arms(finished):
    states = finished[0].plan("--seeds", 3).states
    added = [f"{arm}-seed{seed}" for arm in (SHARED, NO_SHARED) for seed in (1, 2)]
    assert {name for name, state in states.items() if state != "cached"} == {*added, COMPARE}
    assert "seeds must be" in finished[0].plan("--seeds", 0, status=2).text


@pytest.mark.slow
def test_a_finished_arm_can_be_scored_and_sampled(finished):
    project, _ = finished
    assert 1 < project.stepstone("eval", SHARED, "kit.py").json["bits_per_byte"] < 4
    assert project.stepstone("sample", SHARED, "def main(", "--tokens", 8, "--temperature", 0).json["completion"]


@pytest.mark.slow
def test_killed_in_mid_training_it_resumes_bit_for_bit(finished, project, prefix):
    project.env |= copy_inputs(finished, prefix)
    flags = "--prefix", prefix, "--run-only", SHARED
    path, run = project.plan(*flags)[SHARED]["output_path"], project.start(*flags)
    run.until(f"start     {SHARED}", 240)
    run.until(lambda: read_state(path).checkpoint, 240)
    run.kill_everything()
    saved = read_state(path).checkpoint.step
    found = losses_until_stopped(again := project.start(*flags), path, saved)
    assert f"start     {SHARED}: from step {saved}" in again.text
    assert found == losses(finished[1][SHARED]["output_path"])[: len(found)]


@pytest.mark.slow
def test_installed_from_a_wheel_and_on_ray_it_gives_the_same_losses(finished, project, repository):
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--no-isolation"], cwd=repository, check=True)
    python = install(*repository.glob("dist/*.whl"), project.folder / "env")
    project.env |= copy_inputs(finished, project.prefix)
    run = project.launch([python, *MAIN_JOB, "--backend", "ray", "--run-only", SHARED, "--json"], PYTHONPATH="")
    found = losses_until_stopped(run, project.plan()[SHARED]["output_path"], 0)
    assert found == losses(finished[1][SHARED]["output_path"])[: len(found)]


@pytest.mark.slow
def test_installed_from_git_it_runs_beside_a_users_own_experiments(finished, project, repository):
    python = install(f"git+file://{repository}", project.folder / "env")
    shutil.copytree(finished[0].prefix, project.prefix)
    run = project.launch([python, *MAIN_JOB, "--force", COMPARE, "--strict", "--json"], PYTHONPATH="").finish()
    assert (run[SHARED]["state"], run[COMPARE]["state"]) == ("cached", "done")
    assert "Plotly.react" in Path(run.json["report"]).read_text()
    project.write(
        """
        import executor
        from experiments.exp4021 import experiment
        assert "site-packages" in executor.__file__
        executor_main([step("mine", *experiment("local"))])
        """,
        "experiments/mine.py",
    )
    project.launch([python, "-m", "experiments.mine"], PYTHONPATH="").finish()
    assert project.ran() == ["mine"]
    assert COMPARE in subprocess.check_output([python.with_name("stepstone"), "ls"], cwd=project.folder, text=True)


def test_own_text_takes_the_place_of_the_built_in_text(project):
    (project.folder / "My Notes.TXT").write_text(" ".join(documents(500)), "utf-16")
    flags = "--data", "My Notes.TXT"
    project.run(*flags, "--run-only", "tokens")
    plan = project.plan(*flags)
    assert plan.states == {"tokenizer/text": "cached", "tokens/text": "cached"} | dict.fromkeys(
        [SHARED, NO_SHARED, COMPARE], "todo"
    )
    epochs = plan[SHARED]["training"]["tokens"] / (0.95 * len(ids_in(plan["tokens/text"])))
    assert plan[SHARED]["sources"]["text"]["epochs"] == pytest.approx(epochs, rel=1e-3)
    assert "there is no file or folder" in project.run("--data", "missing.txt", status=2).text


def test_the_full_scale_plans_without_heavy_imports_and_writes_nothing(project):
    plan = project.plan("--scale", "full", PYTHONPROFILEIMPORTTIME="1")
    figures = [
        (plan[arm]["training"]["flops_per_token"], plan[arm]["training"]["steps"]) for arm in (SHARED, NO_SHARED)
    ]
    assert figures == [(293_978_112, 5_407), (260_947_968, 6_091)]
    assert imported(plan) & {"executor", *HEAVY} == {"executor"}
    assert "needs TPU v5p-8, but this machine has no TPU" in project.run("--scale", "full", status=2).text
    assert not Path(project.prefix).exists()


def test_the_full_scales_learning_rates():
    rates = [FULL.optimizer.learning_rate_at(step, 5407) for step in (500, 4326, 4596, 5407)]
    assert rates == pytest.approx([1.5e-3, 3e-3, 2.60529e-3, 3e-4], rel=2e-6)
