"""What the second release stored opens whole: values, snapshots, cleaned text, chat, task scores and a verdict."""

import json
import shutil
import sys
import tarfile

import pytest

from steps import load_runs
from steps.formats.task_scores import read_task_scores
from tests.support.project import ROOT, copy_packages, output

FIXTURES = ROOT / "tests/fixtures"


@pytest.fixture
def project(project):
    project.env["PYTHONPATH"] = copy_packages(project.folder / "stepstone")
    shutil.copy(FIXTURES / "release_2.py", project.folder / "experiment.py")
    with tarfile.open(FIXTURES / "prefix-2.tar.gz") as archive:
        archive.extractall(project.folder, filter="data")
    return project


def test_its_steps_are_cached_and_its_records_open(project):
    plan = project.plan("--strict")
    assert set(plan.states.values()) == {"cached"}
    project.stepstone("verify")
    assert project.stepstone("show", "raw").json["value"] == {"rows": 21, "sign": "×"}
    assert json.loads(output(plan["unique"], "counts.json"))["dropped"] == {"near duplicate": 1}
    assert len(read_task_scores(plan["scores"]["output_path"], with_items=True)["doubles"].items) == 4
    assert len(load_runs(project.prefix)) == 10
    with open(project.stepstone("report").json["report"]) as page:
        assert json.loads(output(plan["ladder"], "verdict.json"))["conclusion"] in page.read()


@pytest.mark.slow
def test_its_token_cache_is_made_again_with_no_drift_in_its_runs(project):
    tokens = next(name for name in project.plan().states if name.startswith("tokens"))
    project.stepstone("gc", "--name", f"^{tokens}$", "--delete")
    assert project.run("--run-only", f"^{tokens}$").states[tokens] == "done"
    assert set(project.plan("--strict").states.values()) == {"cached"}


@pytest.mark.slow
def test_its_chat_cache_and_its_weights_train_to_the_same_losses(project):
    (before,) = load_runs(project.prefix, "^tuned")
    project.run("--run-only", "^tuned", "--force", "^tuned")
    assert load_runs(project.prefix, "^tuned")[0].result["train/loss"] == pytest.approx(
        before.result["train/loss"], rel=1e-2
    )


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="its code was stored by Python 3.11")
def test_its_own_block_scores_as_it_did(project):
    """The block refers to modules that have moved, and its model has fields with the names of options."""
    with tarfile.open(FIXTURES / "block-2.tar.gz") as archive:
        archive.extractall(project.folder, filter="data")
    (project.folder / "text.txt").write_text("3 times 4 is 12 3 times 5 is 15")
    scores = project.stepstone("eval", "./mine", "text.txt", "--trust-code").json
    assert scores["loss"] == pytest.approx(1.5489435, rel=1e-5)  # This is what that release's `stepstone eval` gave.
