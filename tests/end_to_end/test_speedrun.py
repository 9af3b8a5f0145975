"""The speedrun experiment trains, resumes exactly after a kill, and samples from its stored code."""

import pytest

from executor.records.state import read_state
from tests.support.corpus import documents
from tests.support.project import ROOT
from tests.support.training import losses

RUN = "speedrun/speedrun"
SHORTER = "steps=20, trainer=replace(base.trainer, checkpoints=replace(base.trainer.checkpoints, every_steps=5))"


@pytest.mark.slow
def test_it_trains_resumes_exactly_and_samples(project):
    source = (ROOT / "experiments/speedrun.py").read_text()
    (project.folder / "experiment.py").write_text(source.replace("steps=steps", SHORTER))
    (project.folder / "text.txt").write_text(" ".join(documents(500)))
    project.target += ["--data", "text.txt", "--run-only", RUN]
    whole = project.run()[RUN]
    expected = losses(path := whole["output_path"])
    assert expected[-1] < expected[0] - 0.5
    assert "own_embedding.values.rows" in whole["group tables"]["weights"]

    again = project.start("--force", RUN)
    again.until(lambda: (state := read_state(path)).checkpoint and not state.result)
    again.kill_everything()
    assert f"start     {RUN}: from step" in project.run().text
    assert losses(path) == expected

    (project.folder / "experiment.py").unlink()
    sampled = project.stepstone("sample", RUN, "def main(", "--tokens", 5)
    assert sampled.json["completion"] and "warning" not in sampled.text
