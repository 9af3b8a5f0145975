"""`python -m experiments.unit_scaling`, as it is shipped."""

import json
from pathlib import Path

import numpy as np
import pytest

from experiments.unit_scaling import ARMS, experiment
from steps.training.config import update_rule_of
from tests.support.corpus import documents
from tests.support.project import THOROUGH, output
from tests.support.training import losses

# The regular arms take most of the experiment's time, and nothing is claimed of them.
THE_UNIT_ARMS = """
    from experiments.unit_scaling import LOCAL, SCALES, experiment
    from steps import compare_step, with_changes
    SCALES["local"] = with_changes(LOCAL, CHANGES), SCALES["local"][1]
    scales, comparison, *exports = experiment("local", export=True)
    arms = {label: comparison.config.runs[label] for label in ("unit-fp16", "unit-fp32")}
    exports = [each for each in exports if "unit-fp" in each.name]
    executor_main([scales, compare_step("unit-scaling/compare", arms), *exports])
"""
SHORTER = {"steps": 2**8, "optimizer.halve_every": 2**6, "eval.max_eval_batches": 16}


@pytest.fixture
def project(project):
    project.target = ["-m", "experiments.unit_scaling"]
    return project


def test_the_full_scale_is_the_papers(project):
    plan = project.plan("--scale", "full")
    assert {plan[f"unit-scaling/{arm}"]["training"]["tokens"] for arm in ARMS} == {2**20 * 8 * 256}
    assert {f"unit-scaling/{arm}-test" for arm in ARMS} < plan.states.keys()
    config = experiment("full")[1].config.runs["unit-fp16"][0].config
    assert (config.model.head_size, update_rule_of(config).precision.params, config.trainer.loss_scale) == (
        64,
        "float16",
        None,
    )
    assert [config.optimizer.learning_rate_at(step, 2**20) for step in (2**16, 2**20)] == [2**-7, 2**-22]


def test_a_sweep_is_planned_as_far_as_it_is_known(project):
    plan = project.plan("--sweep")
    trials = [step["name"].partition("/")[2] for step in plan.json["steps"] if "training" in step]
    assert trials == [f"regular-sweep/learning_rate={2**-12}", f"unit-sweep/learning_rate={2**-9}"]
    assert plan["unit-scaling/unit-fp16"]["output_path"] is None


@pytest.mark.slow
def test_a_profile_of_two_steps_on_ones_own_text(project):
    (project.folder / "text.txt").write_text(" ".join(documents(300)))
    folder = Path(project.run("--profile", "--data", "text.txt")["unit-scaling/profile"]["output_path"])
    assert len(losses(folder)) == 1 and list(folder.glob("profile/**/*.xplane.pb"))


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_in_float16_it_ends_close_to_float32(project):
    project.write(THE_UNIT_ARMS.replace("CHANGES", repr({} if THOROUGH else SHORTER)))
    project.target = ["experiment.py"]
    run = project.start(XLA_FLAGS="").finish(seconds=1700)
    comparison = json.loads(output(run["unit-scaling/compare"], "comparison.json"))
    narrow, wide = (comparison["runs"][arm]["bits_per_byte"] for arm in ("unit-fp16", "unit-fp32"))
    assert abs(narrow - wide) < 0.05
    assert max(narrow, wide) < (0.6 if THOROUGH else 0.8) * comparison["unigram"]["bits_per_byte"]
    weights = np.load(f"{run['unit-scaling/unit-fp16-npz']['output_path']}/weights.npz")["output"]
    assert np.array_equal(weights, weights.astype(np.float16))
    assert [*json.loads(output(run["unit-scaling/scales"], "scales.json"))["scales"]] == ["regular", "unit"]
