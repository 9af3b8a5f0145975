"""Full-size steps lower for TPUs, which does not take their compiler."""

import math
import re
from dataclasses import replace

import jax
import pytest

from benchmarks.compiled import LLAMA_8B, planned
from experiments.exp4021 import FULL
from steps import MeshConfig
from steps.core.kernels.kernel_set import KernelSet
from steps.core.update.trainer import Trainer
from steps.planner import find_hardware
from steps.training.config import update_rule_of

KERNELS = "splash_mha_fwd", "splash_mha_dkv", "@gmm", "@tgmm"


@pytest.fixture(autouse=True)
def strict_ranks():
    """Splash's own code promotes ranks."""


def shapes_in(program):
    return {tuple(map(int, dims.split("x"))) for dims in re.findall(r"tensor<(\d+(?:x\d+)*)x[a-z]", program)}


def lowered(case, hardware):
    rule, estimate = planned(case, hardware)
    devices = jax.devices("cpu")[: estimate.layout.devices]
    trainer = Trainer(rule, devices, estimate=estimate, kernels=KernelSet.all_for("tpu"))
    text = trainer.traced().lower(lowering_platforms=("tpu",)).as_text()
    assert [name for name in KERNELS if name not in text] == []
    return text


@pytest.mark.slow
def test_the_main_job_has_no_buffer_of_tokens_by_vocabulary_or_sequence_squared():
    shapes, seq, vocab = shapes_in(lowered("exp4021", "v5p")), 4096, 128256
    assert max(math.prod(shape) // vocab for shape in shapes if vocab in shape) < seq
    assert not [shape for shape in shapes if shape.count(seq) > 1]


@pytest.mark.slow
def test_at_128k_tokens_nothing_grows_with_the_square_of_the_sequence():
    model = replace(LLAMA_8B, max_seq_len=2**17, vocab_size=1024)
    settings = replace(FULL.trainer, mesh=MeshConfig(context=8), remat=True)
    rule = update_rule_of(replace(FULL, model=model, steps=1, batch_size=1, trainer=settings))
    trainer = Trainer(rule, jax.devices("cpu"), hardware=find_hardware("h100"), kernels=KernelSet("gpu"))
    assert max(map(math.prod, shapes_in(trainer.traced().lower().as_text()))) <= 32 * 2**17 // 8 * 4096


@pytest.mark.slow
def test_latent_attention_and_many_experts_lower_for_a_tpu():
    assert "ragged_dot" not in lowered("deepseek-context", "v6e")
