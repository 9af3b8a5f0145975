"""Tasks and ladders, on models that are really trained or really published."""

import json
import re
import sys

import numpy as np
import pytest

from tests.support.hub import skipping_without_hub
from tests.support.project import output
from tests.support.shared_data import shared_file

pytestmark = pytest.mark.slow

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STUDY = """
    from steps import *
    model = ModelConfig(vocab_size=300, hidden_dim=16, intermediate_dim=32, num_layers=1, num_heads=2, max_seq_len=64)
    config = TrainConfig(
        model=model,
        data=text_mixture("corpus.txt", vocab_size=300),
        optimizer=AdamConfig(learning_rate=0.02, warmup=2),
        trainer=TrainerConfig(checkpoints=CheckpointConfig(every_steps=20, keep_every=20)),
        steps=120,
        batch_size=8,
    )
"""
PAIRS = [("red", "rose"), ("blue", "sky"), ("green", "leaf"), ("black", "coal"), ("white", "snow"), ("grey", "mist")]
HARNESS_TASKS = {
    "mine_choice": "output_type: multiple_choice\ndoc_to_text: query\ndoc_to_choice: choices\ndoc_to_target: gold",
    "mine_rolling": "output_type: loglikelihood_rolling\ndoc_to_text: ''\ndoc_to_target: '{{query}} {{choices[0]}}'",
    "mine_writing": "output_type: generate_until\ndoc_to_text: query\ndoc_to_target: ' {{choices[0]}}'\n"
    "generation_kwargs: {until: ['.'], max_gen_toks: 8}",
}

HIDE_TORCH = """
from importlib.machinery import PathFinder
find_spec = PathFinder.find_spec
PathFinder.find_spec = lambda name, *rest: None if name == "torch" else find_spec(name, *rest)
"""


@pytest.fixture
def study(project):
    random = np.random.default_rng(0)
    lines = (f"{PAIRS[number][0]} as {PAIRS[number][1]}." for number in random.integers(0, len(PAIRS), 4000))
    (project.folder / "corpus.txt").write_text(" ".join(lines))
    items = [
        {"query": f"{PAIRS[n - 2][1]}. {colour} as", "choices": [thing, PAIRS[n - 1][1]], "gold": 0}
        for n, (colour, thing) in enumerate(PAIRS)
    ]
    (project.folder / "items.jsonl").write_text("\n".join(map(json.dumps, items)))
    return project


def scores_of(step):
    return json.loads(output(step, "tasks.json"))["tasks"]


def test_runs_are_scored_compared_and_chosen_by_a_task(study):
    study.write(f"""{STUDY}
    rates = {{"slow": 1e-5, "quick": 0.02, "wild": 1e30}}
    runs = {{name: train_step(name, with_changes(config, {{"optimizer.learning_rate": rate}})) for name, rate in rates.items()}}
    tasks = {{"pairs": Task("items.jsonl")}}
    scores = {{name: task_step(f"scores/{{name}}", run, tasks) for name, run in runs.items()}}
    best = best_step("best", scores, metric="pairs/acc")
    split = {{"mesh": MeshConfig(fsdp=2, tensor=2), "env_vars": {{"JAX_NUM_CPU_DEVICES": 4}}}}
    early, again = task_step("early", runs["quick"], tasks, at=20), task_step("again", best, tasks, **split)
    stages = compare_step("stages", {{"early": early, "late": scores["quick"]}})
    executor_main([compare_step("compare", scores), stages, again])
    """)
    done = study.run(status=None)
    slow, quick, early, again = (
        scores_of(done[name])["pairs"] for name in ("scores/slow", "scores/quick", "early", "again")
    )
    assert done["best"]["output_path"] == done["quick"]["output_path"]
    assert (quick["acc"], quick["count"], scores_of(done["scores/wild"])) == (1, 6, {})
    assert slow["bits_per_byte"] > early["bits_per_byte"] > quick["bits_per_byte"]
    assert again["bits_per_byte"] == pytest.approx(quick["bits_per_byte"], abs=1e-5)

    from scipy.stats import ttest_rel

    by_item = [
        [json.loads(line)["bits_per_byte"] for line in output(done[name], "items.jsonl").splitlines()]
        for name in ("scores/slow", "scores/quick")
    ]
    comparison = json.loads(output(done["compare"], "comparison.json"))
    lead = comparison["tasks"]["pairs"]["bits_per_byte"]["lead"]
    expected = ttest_rel(*by_item).confidence_interval()
    assert (lead["by"] - lead["margin"], lead["by"] + lead["margin"]) == pytest.approx(tuple(expected))
    assert comparison["warnings"] == ["wild has diverged, so it has no scores"]
    (warning,) = json.loads(output(done["stages"], "comparison.json"))["warnings"]
    assert re.fullmatch("the runs were trained with unequal FLOPs, from .* for early to .* for late", warning)

    found = study.stepstone("eval", "quick", "--task", "items.jsonl", "--items").json
    assert [item["bits_per_byte"] for item in found["items"]] == pytest.approx(by_item[1], abs=1e-5)


def test_each_kind_of_harness_task_runs_without_torch(study):
    pytest.importorskip("lm_eval")
    (study.folder / "mine").mkdir()
    for name, text in HARNESS_TASKS.items():
        data = f"dataset_path: json\ndataset_kwargs: {{data_files: {study.folder}/items.jsonl}}\ntest_split: train"
        (study.folder / f"mine/{name}.yaml").write_text(f"task: {name}\n{data}\n{text}\n")
    (study.folder / "absent").mkdir()
    (study.folder / "absent/sitecustomize.py").write_text(HIDE_TORCH)
    study.write(f"""{STUDY}
    tasks = {{name: HarnessTask(name, folder="mine") for name in {list(HARNESS_TASKS)}}}
    executor_main([task_step("scores", train_step("run", config), tasks | {{"own": Task("items.jsonl")}})])
    """)
    places = {"PYTHONPATH": f"{study.folder}/absent:{study.env['PYTHONPATH']}", "HF_HOME": str(study.folder / "hf")}
    study.edit("HarnessTask(name,", "HarnessTask(name[:-1],")
    assert "did you mean 'mine_choice'" in study.run(status=2, HF_HUB_OFFLINE="1", **places).text
    assert not list(study.folder.glob("outputs/run-*"))
    study.edit("name[:-1],", "name,")
    done = study.run(HF_HUB_OFFLINE="1", **places)["scores"]
    items = [json.loads(line) for line in output(done, "items.jsonl").splitlines()]
    theirs = [[each[0][0] for each in item["responses"]] for item in items if item["task"] == "mine_choice"]
    np.testing.assert_allclose(theirs, [item["logprobs"] for item in items if item["task"] == "own"], atol=1e-4)
    assert scores_of(done)["mine_writing"]["exact_match"] == 1
    assert 0 < scores_of(done)["mine_rolling"]["bits_per_byte"] < 4


@pytest.mark.parametrize("name", ["lambada", "piqa", "winogrande"])
def test_a_published_model_scores_as_in_the_harness(project, name):
    pytest.importorskip("lm_eval")
    pytest.importorskip("torch")
    from huggingface_hub import snapshot_download

    with skipping_without_hub(SMOL):
        model = snapshot_download(SMOL, allow_patterns=["*.json", "model.safetensors"])
    lines = shared_file(f"tasks/{name}.jsonl").read_text().splitlines(keepends=True)
    (project.folder / "task.jsonl").write_text("".join(lines[:4]))
    project.env |= {"HF_HUB_OFFLINE": "1", "HF_DATASETS_CACHE": str(project.folder), "XLA_FLAGS": ""}
    peer = project.launch([sys.executable, "-m", "tests.support.harness_peer", model, "task.jsonl"])
    ours, theirs = project.stepstone("eval", model, "--task", "task.jsonl", "--items").json, peer.finish().json
    np.testing.assert_allclose([item["logprobs"] for item in ours["items"]], theirs["logprobs"], atol=1e-3)
    for metric in ours.keys() & theirs.keys():
        assert ours[metric] == pytest.approx(theirs[metric])
