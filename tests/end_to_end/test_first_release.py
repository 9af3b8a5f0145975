"""What the first release stored, and a program written against it, work as they did."""

import json
import shutil
import tarfile

import pytest

from steps.formats.text_encoding import TextEncoder
from steps.formats.tokens.token_reader import TokenCache
from steps.formats.tokens.tokenizer_files import require_tokenizer
from tests.support.project import ROOT, copy_packages, output
from tests.support.training import losses

FIXTURES = ROOT / "tests/fixtures"


@pytest.fixture
def project(project):
    project.env["PYTHONPATH"] = copy_packages(project.folder / "stepstone")
    shutil.copy(FIXTURES / "release_1.py", project.folder / "experiment.py")
    with tarfile.open(FIXTURES / "prefix-1.tar.gz") as archive:
        archive.extractall(project.folder, filter="data")
    return project


def test_its_steps_are_cached_and_its_records_tokens_and_models_open(project):
    plan = project.plan("--strict")
    assert {name: state for name, state in plan.states.items() if state != "cached"} == {"stopped": "resume"}
    assert not any(step.get("untracked") for step in plan.json["steps"])
    assert plan["best"]["output_path"] == plan["longer"]["output_path"]
    cache = TokenCache(folder := plan["tokens/text"]["output_path"])
    assert (
        TextEncoder(require_tokenizer(folder)).decode(cache.read(0, len(cache)).tolist())
        == output(plan["table"], "table.txt").strip()
    )
    project.stepstone("verify")
    assert project.stepstone("show", "longer").json["attempts"][0]["cause"] == "done"
    assert project.stepstone("report").json["report"].endswith(".html")
    (project.folder / "sums.txt").write_text("3 times 4 is 12\n19 times 7 is 133")
    assert project.stepstone("eval", "finished", "sums.txt").json["bits_per_byte"] == pytest.approx(1.40443, rel=1e-4)


@pytest.mark.slow
def test_its_unfinished_run_resumes_to_the_losses_of_its_finished_one(project):
    run = project.run()
    assert "start     stopped: from step" in run.text
    assert losses(run["stopped"]["output_path"]) == pytest.approx(losses(run["finished"]["output_path"]), rel=1e-3)
    ours, theirs = (json.loads(output(run[name], "result.json")) for name in ("stopped", "finished"))
    assert ours["eval_ema/loss"] == pytest.approx(theirs["eval_ema/loss"], rel=1e-3)
