"""`python -m experiments.data_ablation`, as it is shipped."""

import json

import pytest

from tests.support.project import output


@pytest.fixture
def project(project):
    project.target = ["-m", "experiments.data_ablation"]
    return project


def test_each_arm_is_planned_with_three_seeds_and_only_at_the_local_scale(project):
    runs = [name for name in project.plan().states if name.startswith("ablation/runs/")]
    assert (len(runs), sum("cleaned" in name for name in runs)) == (6, 3)
    assert "only a local scale" in project.plan("--scale", "full", status=2).text


@pytest.mark.slow
def test_at_equal_compute_the_cleaned_text_gives_the_lower_loss(project):
    comparison = json.loads(output(project.run("--seeds", 1, XLA_FLAGS="")["ablation/compare"], "comparison.json"))
    raw, cleaned = (comparison["runs"][arm] for arm in ("raw", "cleaned"))
    assert cleaned["flops"] == raw["flops"]
    assert cleaned["loss"] < raw["loss"] < comparison["unigram"]["loss"]
