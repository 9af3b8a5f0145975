"""A change to a run's evaluation is scored again from its final weights. Nothing is trained or exported again."""

import json

import numpy as np
import pytest

from steps import load_runs
from steps.formats.outdated_scores import without_outdated_scores
from tests.support.project import output, snapshot
from tests.support.training import counting_mixture, read_metrics, write_cache

EXPERIMENT = """
from steps import *
from tests.support.training import tiny_config
data = Mixture(components={"counting": Component(tokens=local_input("train"))}, validation={"held": local_input("held")})
run = train_step("run", tiny_config(data=data))
steps = [compare_step("table", {"run": run}), export_step("export", run, format="npz")]
if __name__ == "__main__":
    executor_main(steps)
"""


@pytest.mark.slow
def test_a_new_held_out_set_is_scored_as_a_new_run_would_score_it(project):
    counting_mixture(project.folder), write_cache(project.folder / "more", np.arange(300) * 7 % 33)
    project.write(EXPERIMENT)
    path = project.run()["run"]["output_path"]
    weights, curve = snapshot(f"{path}/checkpoints"), read_metrics(path)
    project.edit('local_input("held")', 'local_input("held"), "more": local_input("more")')
    assert project.run(status=1).states == {"run": "cached", "table": "blocked", "export": "blocked"}
    assert "more" in load_runs(project.prefix)[0].drift[0]
    project.write(
        "import experiment, steps\ntry: steps.load_model(experiment.run)\nexcept InputError as e: exit(str(e))",
        "load.py",
    )
    project.target = ["load.py"]
    assert "--force" in project.run(status=1).text
    project.target = ["experiment.py"]

    again = project.run("--force-drifted")
    assert again.states == {"run": "done", "table": "done", "export": "cached"}
    assert (snapshot(f"{path}/checkpoints"), load_runs(project.prefix)[0].drift) == (weights, [])
    project.plan("--strict")
    rows = read_metrics(path)
    assert (len(rows), rows[4]["eval/held/loss"], "eval/loss" in rows[4]) == (10, curve[4]["eval/held/loss"], False)
    fresh = project.run("--run-only", "table", "--prefix", "fresh")
    ours, theirs = (json.loads(output(each["run"], "result.json")) for each in (again, fresh))
    scores = [name for name in theirs if name.startswith(("eval", "held_out"))]
    assert "eval/more/bpb" in scores
    assert [ours[name] for name in scores] == [theirs[name] for name in scores]


@pytest.mark.parametrize(
    ("field", "kept"),
    [
        ('data.validation["a"]', ["eval/a/b/loss"]),
        ('data.validation["a/b"].start', ["eval_ema/a/loss"]),
        ("eval.max_eval_batches", []),
        ("eval.steps_per_eval", ["eval/loss", "eval_ema/a/loss", "eval/a/b/loss"]),
    ],
)
def test_only_the_scores_on_text_that_has_changed_are_dropped(field, kept):
    scores = dict.fromkeys(["train/loss", "eval/loss", "eval_ema/a/loss", "eval/a/b/loss"], 1)
    metrics = "".join(json.dumps({"step": step} | scores) + "\n" for step in (1, 2)).encode()
    before, after = map(json.loads, without_outdated_scores(metrics, {field: 1}).splitlines())
    assert (list(before)[2:], after) == (kept, {"step": 2} | scores)
