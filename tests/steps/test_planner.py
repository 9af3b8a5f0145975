"""The planner against measured runs, and against rules that hold for every layout."""

import csv
import json
import random
import re
import statistics
from dataclasses import replace

import pytest

from benchmarks.compiled import LLAMA_70B, QWEN3_30B
from experiments.exp4021 import FULL, MODEL
from experiments.plan_llama3_8b import CARD, JOB, LLAMA_3_8B
from infra import InputError
from steps.planner import Job, Layout, Shape, estimate, find_hardware, largest_micro_batch, rank_layouts
from steps.planner.communication import collective
from steps.planner.hardware import GIB, in_slices_of
from steps.planner.run_layout import training_layout
from steps.training.config import update_rule_of
from tests.support.project import output
from tests.support.shared_data import shared_file
from tests.support.training import DENSE, MOE

B200 = find_hardware("b200")
LLAMA = {"vocab_size": 128256, "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
LLAMA |= {"num_attention_heads": 32, "num_key_value_heads": 8}
PLAN = "plan --model model.json --hardware a100-pcie --devices 8 --seq-len 4096 --global-batch 32"


def measured(name):
    return shared_file(f"planner/{name}").read_text()


@pytest.fixture
def plan(project):
    (project.folder / "model.json").write_text(json.dumps(LLAMA))
    return lambda flags, status=0: project.stepstone(*f"{PLAN} {flags}".split(), status=status)


def test_22_runs_on_b200s_within_4_percent_in_time_and_1_in_memory():
    errors = []
    for row in csv.DictReader(measured("b200-runs.csv").splitlines()):
        shape = replace(Shape.from_huggingface(json.loads(measured(f"{row['model']}.json"))), layers=int(row["layers"]))
        job = Job(shape=shape, seq_len=int(row["seq_len"]), global_batch=int(row["global_batch"]), runtime="megatron")
        found = estimate(job, Layout(8, *(int(row[axis]) for axis in ("tp", "pp", "cp", "ep"))), B200)
        errors.append(
            (1000 * found.step_seconds / float(row["step_ms"]) - 1, found.peak_bytes / GIB / float(row["peak_gib"]) - 1)
        )
    time, memory = ([abs(error) for error in column] for column in zip(*errors, strict=True))
    print(
        f"time {statistics.mean(time):.2%}, worst {max(time):.2%}; memory {statistics.mean(memory):.2%}, worst {max(memory):.2%}"
    )
    assert (len(errors), statistics.mean(time) <= 0.04, statistics.mean(memory) <= 0.01) == (22, True, True)


def test_published_runs_on_pods_within_10_percent():
    errors = {"tpu": [], "gpu": []}
    for row in csv.DictReader(measured("pod-runs.csv").splitlines()):
        n = {name: int(value) for name, value in row.items() if value.isdigit()}
        sizes = {name: n[name] for name in ("hidden", "layers", "heads", "kv_heads", "head_size", "mlp")}
        shape = Shape(vocab_size=n["vocab"], gated=row["gated"] == "True", tied=row["tied"] == "True", **sizes)
        job, hardware = (
            Job(shape=shape, seq_len=n["seq_len"], global_batch=n["global_batch"]),
            find_hardware(row["hardware"]),
        )
        layout = Layout(n["devices"], tp=n["tp"], micro_batch=n["micro_batch"], recompute=row["recompute"])
        if hardware.kind == "tpu":
            found = estimate(job, layout._replace(fsdp=n["fsdp"]), in_slices_of(hardware, n["devices"] // n["slices"]))
        else:
            found = estimate(replace(job, runtime="megatron"), layout._replace(sharding="fsdp"), hardware)
        errors[hardware.kind].append(abs(found.step_seconds / float(row["step_seconds"]) - 1))
    for kind, count in (("tpu", 11), ("gpu", 16)):
        print(f"{kind}: {statistics.mean(errors[kind]):.1%}, worst {max(errors[kind]):.1%}")
        assert (len(errors[kind]), statistics.mean(errors[kind]) <= 0.1) == (count, True)


def test_a_torus_carries_more_when_it_is_closed_and_when_a_group_spans_more_axes():
    def seconds(name, members):
        return collective(find_hardware(name), 1e10, members, 1) * members / (members - 1)

    ring = seconds("v5p-128", 4)
    assert [seconds("v5p-128", 64), seconds("v5p-64", 2)] == pytest.approx([ring / 3, 2 * ring], rel=0.01)


def test_parameters_and_flops():
    assert Shape.from_huggingface(LLAMA) == LLAMA_3_8B
    assert LLAMA_3_8B.parameters == 8_030_261_248
    for model in (MODEL, MOE, replace(DENSE, qkv_bias=True, qk_norm=True, tie_embeddings=True, head_dim=6)):
        shape = Shape.of(model)
        assert (shape.parameters, shape.flops_per_token(model.max_seq_len)) == (model.parameters, model.flops_per_token)


def test_deepseek_v2_has_its_published_size():
    assert round(Shape.from_huggingface(json.loads(measured("deepseekv2.json"))).parameters / 1e9) == 236


def test_the_llama_experiment_agrees_with_simumax_and_is_cached(project):
    project.target = ["-m", "experiments.plan_llama3_8b"]
    run = project.run()
    for name in ("micro-batch", "two-stages"):
        best = json.loads(output(run[f"plans/llama3-8b-{name}"], "plans.json"))["plans"][0]
        assert (best["tp"], best["pp"], best["micro_batch"], best["micro_batches"]) == (1, 2, 1, 8)
        assert best["step_seconds"] == pytest.approx(5.55, rel=0.05)
        assert [stage["allocated_gib"] for stage in best["stages"]] == pytest.approx([50.9, 45.2], rel=0.02)
    assert set(project.run().states.values()) == {"cached"}


def test_rules_that_hold_for_any_layout():
    moe = Shape.of(replace(MODEL, num_layers=8))
    for shape in (LLAMA_3_8B, moe):
        job = replace(JOB, shape=shape, global_batch=128)
        found = rank_layouts(job, replace(B200, memory_bytes=10**15), 32, recompute=["none"], micro_batch=[1])
        assert [each.step_seconds for each in found] == sorted(each.step_seconds for each in found)
        for base in random.Random(0).sample(found, 20):

            def changed(**fields):
                return estimate(job, base.layout._replace(**fields), B200)  # noqa: B023

            assert 0 < base.as_json()["mfu"] < 0.6
            assert (
                changed(recompute="full").step_seconds > changed(recompute="selective").step_seconds > base.step_seconds
            )
            assert (
                changed(recompute="full").stages[0].allocated_bytes < base.stages[0].allocated_bytes
                or base.layout.pp >= shape.layers / 2
            )
            assert changed(micro_batch=2).peak_bytes > base.peak_bytes
            assert changed(sharding="none").peak_bytes >= base.peak_bytes
            assert (
                changed(sharding="fsdp").stages[0].bytes_by_cause["weights"] <= base.stages[0].bytes_by_cause["weights"]
            )
            assert changed(sequence_parallel=False).peak_bytes >= base.peak_bytes


def test_a_70b_gets_a_fast_layout_that_fits_also_at_128k_tokens():
    def chosen(model, batch_size, devices):
        rule = update_rule_of(replace(FULL, model=model, steps=1, batch_size=batch_size))
        found = training_layout(rule, find_hardware("h100"), devices)
        assert found.tightest.free_bytes > 0
        return found

    short, long = chosen(LLAMA_70B, 256, 32), chosen(replace(LLAMA_70B, max_seq_len=2**17), 8, 32)
    assert (short.layout.fsdp, short.layout.tp, short.layout.cp) == (32, 1, 1)
    assert long.layout.cp >= 8 and long.seconds_by_cause["context parallel"] > 0


def test_fp8_is_planned_as_a_gain_only_where_it_has_units():
    job, layout = Job(shape=LLAMA_3_8B, seq_len=4096, global_batch=32), Layout(8, fsdp=8, micro_batch=2)

    def gain(name):
        usual, fp8 = (estimate(replace(job, has_float8=on), layout, find_hardware(name)) for on in (False, True))
        return usual.step_seconds / fp8.step_seconds

    assert gain("a100") < 1 < 1.15 < gain("h100") < 1.5


def test_a_wider_expert_axis_takes_no_larger_buffers():
    job = Job(shape=Shape.of(QWEN3_30B), seq_len=4096, global_batch=256)
    narrow, wide = (estimate(job, Layout(64, ep=ep, micro_batch=4), B200).stages[0].bytes_by_cause for ep in (8, 64))
    assert wide["activations"] <= narrow["activations"]


def test_the_largest_micro_batch_is_the_last_that_fits():
    layout = Layout(8, tp=2, pp=2)
    for margin in (0, 20 * GIB, 40 * GIB):
        found = largest_micro_batch(JOB, CARD, layout, margin_bytes=margin)
        larger = estimate(JOB, layout._replace(micro_batch=2 * found.layout.micro_batch), CARD)
        assert larger.tightest.reserved_bytes > 80 * GIB - margin >= found.tightest.reserved_bytes


def test_an_uneven_pipeline_suits_two_kinds_of_device():
    even, uneven = (estimate(JOB, Layout(8, pp=2, stage_layers=split), [B200, CARD]) for split in (None, (27, 5)))
    assert uneven.step_seconds < 0.6 * even.step_seconds
    assert [(stage.layers, stage.hardware.name) for stage in uneven.stages] == [(27, "b200"), (5, "a100-pcie")]
    with pytest.raises(InputError, match="add up to 32"):
        estimate(JOB, Layout(8, pp=2, stage_layers=(20, 5)), [B200, CARD])


def test_the_command_fixes_what_is_given_and_loads_no_jax(project, plan):
    project.env["PYTHONPROFILEIMPORTTIME"] = "1"
    run = plan("--runtime megatron --tp 1,2 --pp 2 --recompute none --margin-gib 10 --steps 3600")
    plans = run.json["plans"]
    assert {(each["tp"], each["pp"], each["recompute"]) for each in plans} == {(1, 2, "none"), (2, 2, "none")}
    assert {each["cp"] for each in plans} > {1}
    assert plans[0]["device_hours"] == pytest.approx(8 * plans[0]["step_seconds"])
    assert sum(plans[0]["stages"][0]["gib_by_cause"].values()) == pytest.approx(plans[0]["peak_memory_gib"])
    assert not re.search(r"\| +(jax|numpy)$", run.text, re.MULTILINE)


def test_models_of_ours_recipes_and_a_users_hardware(project, plan):
    assert plan("--model experiments.exp4021:FULL").json["parameters"] == MODEL.parameters
    (project.folder / "r.yaml").write_text(
        "model: {num_layers: 32, hidden_size: 4096, ffn_hidden_size: 14336, num_attention_heads: 32, seq_length: 4096,"
        " normalization: RMSNorm, position_embedding_type: rope, swiglu: true, bf16: true, disable_bias_linear: true, untie_embeddings_and_output_weights: true, vocab_size: 128256}"
    )
    assert (
        plan("--model r.yaml group_query_attention=true num_query_groups=8").json["parameters"] == LLAMA_3_8B.parameters
    )
    (project.folder / "mine.json").write_text('{"like": "a100-pcie", "matmul_efficiency": 0.375}', "utf-16")
    slow, usual = (
        plan(f"--hardware {name} --pp 2").json["plans"][0]["seconds_by_cause"] for name in ("mine.json", "a100-pcie")
    )
    assert slow["matmuls"] == pytest.approx(2 * usual["matmuls"], rel=0.02)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--tp 1 --pp 1 --cp 1 --recompute none", r"nothing fits.* GiB over.*Most is .*what would help"),
        ("--tp 3", r"devices \(8\) must be a multiple of tp"),
        ("--micro-batch 5", r"global batch \(32\) must be a multiple"),
        ("--pp 2 --runtime jax", "has no pipeline"),
        ("--ep 2", "has no experts"),
        ("--model experiments.exp4021:FULL num_layers=2", "would override a key of a recipe"),
        ("--tp 0", "1 or more"),
        ("--recompute ful", "did you mean 'full'"),
        ("--hardware a100-pci", "did you mean 'a100-pcie'"),
        ("--hardware model.json", "a key cannot be 'vocab_size'"),
        ("--model kit.py", "cannot be read as JSON"),
        ("--seq-len 0", "1 or more"),
    ],
)
def test_bad_input(plan, flags, message):
    assert re.search(message, plan(flags, status=2).json["error"])


def test_a_dry_run_shows_estimates_and_warns_of_what_will_not_fit(project):
    project.write("""
        from experiments.exp4021 import FULL
        from steps import *
        base = replace(FULL, steps=2000)
        huge = replace(base, model=replace(FULL.model, hidden_dim=8192, intermediate_dim=28672, num_heads=64))
        chosen = replace(base, trainer=replace(FULL.trainer, mesh=MeshConfig(tensor=2), micro_batch_size=2, remat=True))
        executor_main([train_step("run", chosen if "CHOSEN" in os.environ else base), train_step("huge", huge)])
    """)
    left_open, chosen = project.plan(), project.plan(CHOSEN="1")
    expected = left_open["run"]["estimate"]
    assert expected["device_hours"] == pytest.approx(4 * 2000 * expected["step_seconds"] / 3600)
    assert re.search(r"estimate: [\d.]+ GiB a device, .* device-hours", left_open.text)
    assert (left_open["run"]["warnings"], "not expected to fit on v5p" in left_open["huge"]["warnings"][0]) == (
        [],
        True,
    )
    assert "tensor 2, micro-batch 2, remat" in chosen.text
    assert chosen["run"]["estimate"]["step_seconds"] > expected["step_seconds"]
    assert chosen["run"]["output_path"] == left_open["run"]["output_path"]


@pytest.mark.slow
def test_calibrate_writes_hardware_that_plan_takes(project, plan):
    project.stepstone("calibrate")
    assert find_hardware(str(project.folder / "hardware.json")).kind == "cpu"
    assert plan("--hardware hardware.json --devices 1 --model experiments.exp4021:LOCAL --seq-len 128").json["plans"]
    project.stepstone("calibrate", "--output", "model.json", status=2)
    assert json.loads((project.folder / "model.json").read_text()) == LLAMA
