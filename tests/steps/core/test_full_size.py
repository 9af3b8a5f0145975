"""Full-size steps lower for TPUs, which does not take their compiler."""

import math
import re

import jax
import pytest

from benchmarks.compiled import planned
from steps.core.kernels.kernel_set import KernelSet
from steps.core.update.trainer import Trainer

KERNELS = "splash_mha_fwd", "splash_mha_dkv", "@gmm", "@tgmm"


@pytest.fixture(autouse=True)
def strict_ranks():
    """Splash's own code promotes ranks."""


def lowered(case, hardware):
    rule, estimate = planned(case, hardware)
    devices = jax.devices("cpu")[: estimate.layout.devices]
    trainer = Trainer(rule, devices, estimate=estimate, kernels=KernelSet.all_for("tpu"))
    text = trainer.traced().lower(lowering_platforms=("tpu",)).as_text()
    assert [name for name in KERNELS if name not in text] == []
    return text


@pytest.mark.slow
def test_the_main_job_has_no_buffer_of_tokens_by_vocabulary_or_sequence_squared():
    sizes = re.findall(r"tensor<(\d+(?:x\d+)*)x[a-z]", lowered("exp4021", "v5p"))
    shapes, seq, vocab = {tuple(map(int, dims.split("x"))) for dims in sizes}, 4096, 128256
    assert max(math.prod(shape) // vocab for shape in shapes if vocab in shape) < seq
    assert not [shape for shape in shapes if shape.count(seq) > 1]


@pytest.mark.slow
def test_latent_attention_and_many_experts_lower_for_a_tpu():
    assert "ragged_dot" not in lowered("deepseek-context", "v6e")
