"""What a plan says and refuses of objectives, adapters and rounds. Nothing is trained."""

import subprocess
import sys
from dataclasses import replace

import pytest

import steps
from executor import InputError, versioned
from steps import Advantages, Distillation, Dpo, Lora, MultiToken, best_step, branch_step, train_step, with_changes
from tests.support.training import DENSE, MOE, hooks_of, tiny_config

SOURCE = steps.Source("gs://bucket/a.jsonl", revision="v1")
TOKENIZER = steps.hub_tokenizer_step("owner/model", revision="abc")


def data_of(format=None):
    sources = {name: steps.Source(f"gs://bucket/{name}.jsonl", revision="v1") for name in ("train", "held")}
    train, held = (
        steps.tokenize_step(name, each, tokenizer=TOKENIZER, format=format) for name, each in sources.items()
    )
    return steps.Mixture(components={"a": steps.Component(tokens=train)}, validation={"a": held})


TEXT = tiny_config(data=data_of(), trainer={"z_loss_weight": 0})
BASE = train_step("base", TEXT)
PAIRS = {"data": data_of(steps.Preferences()), "objective": Dpo()}
ONE_ROUND = with_changes(TEXT, {"optimizer.lr_schedule": "constant"})


def tuned(name="tuned", **changes):
    return branch_step(name, BASE, PAIRS | changes, weights_only=True)


def test_a_comparison_of_tasks_counts_the_earlier_stages_that_not_all_models_share():
    def flops(**runs):
        task = {"task": steps.Task(SOURCE)}
        scores = {label: steps.task_step(f"scores/{label}", run, task) for label, run in runs.items()}
        spent = steps.compare_step("compare", scores).config.flops
        return [each / TEXT.spent_by(1)[1] for (each,) in spent.values()]

    short, long = (branch_step(f"tuned-{n}", BASE, {"steps": n}, weights_only=True) for n in (4, 6))
    again = branch_step("again", short, {"steps": 2}, weights_only=True)
    assert flops(short=short, long=long) == [4, 6]
    assert flops(base=BASE, short=short) == [10, 14]
    assert flops(short=short, longer=branch_step("longer", again, {"steps": 3}, at=2)) == [4, 7]


def test_the_flops_include_the_teacher_also_within_a_budget():
    teacher = train_step("teacher", replace(TEXT, model=replace(MOE, multi_token=MultiToken())))
    config = replace(TEXT, objective=Distillation(teacher=teacher))
    per_token = 3 * DENSE.flops_per_token + MOE.flops_per_token
    assert hooks_of(train_step("student", config)).describe_work()["training"]["flops"] == per_token * 10 * 8 * 16
    assert steps.scale_config(config, width=32, flops=per_token * 128 * 50).steps == 50


def test_a_branch_keeps_the_base_and_the_reference_of_its_parent():
    parent = tuned(adapter=versioned(Lora(targets=["value", "query"])))
    grandchild = branch_step("c", branch_step("b", parent, {"steps": 20}, at=10), {"steps": 30}, at=20)
    kept = {path.split("/")[-1].split("-")[0]: step for path, step in hooks_of(grandchild).starts_from().items()}
    assert kept == {"base": 10, "b": 20}


def test_a_plan_with_an_adapter_and_rounds_loads_no_jax():
    code = "from tests.steps.test_post_training_plans import *\n"
    code += "assert hooks_of(tuned(adapter=Lora(rank=2))).describe_work()['adapter']['parameters'] == 1856\n"
    code += "hooks_of(steps.reward_rounds('r', BASE, ONE_ROUND, SOURCE, len, rounds=2).curve)\n"
    subprocess.run([sys.executable, "-c", code + "assert 'jax' not in sys.modules"], check=True)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: tuned(objective=None), r"next-token prediction takes .*; set objective=Dpo\(\)"),
        (lambda: tuned(objective=Advantages()), r"Advantages takes tokens of format=Samples\(\)"),
        (lambda: tuned(adapter=Lora(targets="embedding")), "matrices of the blocks, and 'embedding' is none"),
        (lambda: tuned(model=replace(DENSE, multi_token=MultiToken())), "would learn pairs as text"),
        (lambda: train_step("a", replace(TEXT, adapter=Lora())), "this run has none"),
        (lambda: branch_step("a", BASE, PAIRS | {"steps": 20}, at=10), "pass weights_only=True"),
        (lambda: branch_step("a", BASE, {"adapter": Lora(), "steps": 20}, at=10), "has another adapter"),
        (lambda: steps.export_step("a", tuned(), format="peft"), "has no adapter"),
        (
            lambda: steps.export_step("a", tuned(adapter=Lora(), model=replace(DENSE, rope_theta=9)), format="peft"),
            "rope",
        ),
        (lambda: best_step("a", {"a": tuned()}), "is a cross-entropy"),
        (lambda: best_step("a", {"a": tuned(), "b": tuned("b", objective=Dpo(beta=1))}, metric="eval/margin"), "else"),
        (
            lambda: best_step("a", {"a": tuned(), "b": tuned("b", batch_size=4)}, metric="eval/accuracy"),
            "same held-out",
        ),
        (lambda: steps.reward_rounds("a", BASE, TEXT, SOURCE, len, rounds=1), 'lr_schedule="constant"'),
        (lambda: steps.reward_rounds("a", BASE, replace(ONE_ROUND, model=MOE), SOURCE, len, rounds=1), "draws their"),
    ],
)
def test_what_is_refused(make, message):
    with pytest.raises(InputError, match=message):
        hooks_of(make()).check_config()


def test_accuracy_ranks_runs_of_different_beta():
    assert best_step("a", {"a": tuned(), "b": tuned("b", objective=Dpo(beta=1))}, metric="eval/accuracy").name == "a"
