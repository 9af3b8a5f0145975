"""`--compile`, with the real compilers. A test skips unless its compiler is installed."""

import importlib.util
import json
import re
import shutil
import sys
from dataclasses import replace

import pytest

from experiments.exp4021 import FULL
from infra import ResourceConfig
from steps import Component, Mixture, train_step
from steps.training import plan_hooks
from tests.support.project import ROOT
from tests.support.skips import NO_LIBTPU, needs_mosaic
from tests.support.training import hooks_of

HAS_CUDA = bool(any(importlib.util.find_spec(f"jax_cuda{n}_plugin") for n in (12, 13)) and shutil.which("ptxas"))
HAS_TOKAMAX = bool(importlib.util.find_spec("tokamax"))
HAS_TPU = bool(importlib.util.find_spec("libtpu"))
needs_cuda = pytest.mark.skipif(not HAS_CUDA, reason="the CUDA compiler is not installed")
needs_tpu = pytest.mark.skipif(not HAS_TPU, reason=NO_LIBTPU)
PLAN = ["plan", "--model", "experiments.exp4021:FULL", "--compile"]
EXPERIMENT = """
    from steps import *
    from experiments.exp4021 import LOCAL

    class Broken(ModelConfig):
        def declare_block(self):
            from steps.core.layers import Block

            class BrokenBlock(Block):
                def __call__(self, x, context):
                    return x @ x, None

            return BrokenBlock.declare(self)

    small = replace(LOCAL.model, num_layers=1, num_experts=0, shared_expert_intermediate_dim=0)
    model = Broken(**vars(small)) if "BROKEN" in os.environ else small
    executor_main([train_step("run", replace(LOCAL, model=model, steps=100))])
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("hardware", "kernels"),
    [
        pytest.param("h100", ["flash", "grouped", "float8"], marks=[needs_cuda, *needs_mosaic]),
        pytest.param("v5p", ["splash", "megablox"], marks=needs_tpu),
    ],
)
def test_the_main_job_compiles_with_fused_kernels_in_the_planned_memory(project, hardware, kernels):
    (project.folder / "sitecustomize.py").write_text("import sys; sys.modules['jax.experimental.pallas.triton'] = None")
    flags = f"--hardware {hardware} --devices 4 --micro-batch 16 --recompute none --layers 2 --precision float8"
    first, *others = project.stepstone(*PLAN, *flags.split()).json["plans"]
    assert (first["kernels"], first["missing_kernels"]) == (kernels, [])
    assert first["peak_memory_gib"] == pytest.approx(first["compiled_memory_gib"], rel=0.15)
    assert not any("kernels" in each for each in others)


@pytest.mark.slow
@needs_cuda
@pytest.mark.skipif(HAS_TOKAMAX, reason="tokamax is installed")
def test_without_tokamax_a_step_compiles_and_says_what_it_loses(project):
    flags = "--hardware h100 --devices 1 --micro-batch 1 --recompute full --layers 1 --seq-len 128 --global-batch 1"
    first = project.stepstone(*PLAN, *flags.split()).json["plans"][0]
    assert first["kernels"] == []
    assert [re.findall(r"kernel (\w+) needs the extra cuda", each) for each in first["missing_kernels"]] == [
        ["flash"],
        ["grouped"],
    ]


@pytest.mark.slow
@pytest.mark.parametrize("case", [pytest.param("qwen3-experts", marks=[needs_cuda, *needs_mosaic])])
def test_on_several_hosts_of_h100s_experts_have_small_buffers_and_collectives_overlap(project, case):
    script = (
        "from benchmarks.compiled import planned; from steps.core.update.cross_compile import compile_step;"
        f"open('step.txt', 'w').write(compile_step(*planned('{case}', 'h100')).program.as_text())"
    )
    project.launch([sys.executable, "-c", script], PYTHONPATH=str(ROOT), XLA_FLAGS="").finish()
    program = (project.folder / "step.txt").read_text()
    assignments = 4 * 4096 * 8
    assert assignments < max(map(int, re.findall(r"bf16\[(\d+),768\]", program))) < 1.6 * assignments
    # A GPU waits for the host in any other loop. Only the experts' further rounds, in each pass, need that.
    open_loops = [line for line in program.splitlines() if " while(" in line and "known_trip_count" not in line]
    assert len({re.search('op_name="(.*?)"', line)[1] for line in open_loops}) == 2
    spans = re.findall(r"%(all-gather-start[.\d]*) = .*?\n(.*?)-done\(%\1\)", program, re.DOTALL)
    assert any(re.search("cublas|mosaic|dynamic_slice_fusion", between) for _, between in spans)


@pytest.mark.slow
def test_an_experiment_compiles_its_runs_and_writes_nothing(project):
    project.write(EXPERIMENT)
    run = project.plan("--compile")
    found, planned = run["run"]["compiled"], run["run"]["estimate"]
    assert found["compiled_memory_gib"] == pytest.approx(planned["peak_memory_gib"], rel=0.5)
    assert re.search(r"compiled: micro-batch \d+: [\d.]+ GiB a device on cpu, with no fused kernels", run.text)
    assert not list(project.folder.rglob("*.json"))
    broken = project.plan("--compile", status=1, BROKEN="1")
    assert "dot_general" in broken["run"]["compiled"]["error"]


def test_a_dry_run_takes_the_layout_that_the_run_would_and_fails_if_none_fits(monkeypatch):
    def needing(gib_per_sequence):
        def compiled(config, estimate, has_conversations):
            return {
                "compiled_memory_gib": gib_per_sequence * estimate.layout.micro_batch,
                "kernels": [],
                "missing_kernels": [],
            }

        monkeypatch.setattr(plan_hooks, "compile_elsewhere", compiled)
        data = Mixture(components={"text": Component(tokens="tokens")})
        return hooks_of(train_step("run", replace(FULL, steps=1, data=data))).compile_work()["compiled"]

    assert (needing(30)["compiled_memory_gib"], "error" in needing(30)) == (60, False)
    assert "does not fit" in needing(100)["error"]


def test_a_gpu_of_no_stated_type_gets_no_estimate_and_cannot_be_compiled_for():
    data = Mixture(components={"text": Component(tokens="tokens")})
    hooks = hooks_of(train_step("run", replace(FULL, steps=1, data=data, resources=ResourceConfig.with_gpu())))
    assert "estimate" not in hooks.describe_work()
    assert "name one of A100, H100" in hooks.compile_work()["compiled"]["error"]


def test_compile_goes_with_a_dry_run(project):
    project.write("executor_main([])")
    assert "add --dry-run" in project.run("--compile", status=2).json["error"]


def test_only_the_core_can_be_compiled(project):
    assert (
        "own core" in project.stepstone(*PLAN, "--hardware", "h100", "--devices", 2, "--pp", 2, status=2).json["error"]
    )


@pytest.mark.skipif(HAS_TPU, reason="the TPU compiler is installed")
def test_a_missing_compiler_is_named_with_its_extra(project):
    (project.folder / "m.json").write_text(
        json.dumps({"model_type": "gpt2", "n_embd": 64, "n_layer": 1, "n_head": 4, "vocab_size": 99})
    )
    flags = ["--model", "m.json", "--hardware", "v6e", "--devices", 4, "--seq-len", 128, "--global-batch", 4]
    assert ".[tpu]" in project.stepstone(*PLAN, *flags, status=2).json["error"]
