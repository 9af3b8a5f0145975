"""A fused kernel is used only if it gives the portable path's results on the device at hand."""

import re
from dataclasses import replace

import jax
import numpy as np
import pytest

from steps import MeshConfig, RelativePositions
from steps.core.blocks.unit_scaling import scaled
from steps.core.kernels import attention
from steps.core.kernels.checks import AttentionUse, checked_kernels
from steps.core.kernels.kernel_set import KernelSet
from steps.core.model.parts import kernel_uses
from steps.core.update.trainer import Trainer
from steps.training.config import update_rule_of
from tests.support.own_models import HOOKED
from tests.support.reference import assert_close, random_batch
from tests.support.training import DENSE, MOE, tiny_config

WINDOWED = replace(MOE, max_seq_len=128, sliding_window=40, window_pattern="LG")


@pytest.fixture(autouse=True)
def strict_ranks():
    """Splash's own code promotes ranks."""


def test_kernels_that_cannot_run_are_left_out_and_a_warning_says_what_is_lost(capsys):
    assert checked_kernels(kernel_uses(MOE), "bfloat16", jax.devices("cpu"), KernelSet.all_for("gpu")).fused == set()
    warnings = capsys.readouterr().out
    assert re.search("the kernel flash (cannot run here|needs the extra cuda on Python 3.12).*block by block", warnings)
    assert re.search("the kernel grouped needs a Hopper GPU.*one after another", warnings)


def test_the_checks_are_of_what_the_blocks_really_ask_for():
    def kernels(model):
        uses = kernel_uses(replace(model, mask_documents=False))
        return {use.kernel(KernelSet.all_for("gpu"), "bfloat16") for use in uses}

    assert (kernels(DENSE), kernels(HOOKED)) == ({"cudnn"}, {"cudnn", "flash"})
    assert kernels(replace(DENSE, relative_positions=RelativePositions())) == {"flash"}
    assert list(kernel_uses(MOE, tensor=2))[-1].width == MOE.expert_size // 2


@pytest.mark.parametrize("fault", [1.1, np.nan])
def test_a_kernel_with_a_wrong_gradient_is_left_out(monkeypatch, capsys, fault):
    def faulty(query, key, value, segments, **_):
        return attention.blockwise_attention(scaled(query, 1.0, fault), key, value, segments, 128)

    monkeypatch.setattr(attention, "splash_attention", faulty)
    uses = [AttentionUse(128, 1, 8, 8, has_documents=True, window=None)]
    assert checked_kernels(uses, "float32", jax.devices("cpu"), KernelSet.all_for("tpu")).fused == set()
    assert "the kernel splash differs from the portable path" in capsys.readouterr().out


@pytest.mark.slow
def test_a_tpus_kernels_pass_in_bfloat16_and_train_as_the_portable_ones():
    interpreted = KernelSet.all_for("tpu")._replace(interpret=True)
    kernels = checked_kernels(kernel_uses(WINDOWED), "bfloat16", jax.devices("cpu"), interpreted)
    assert kernels.fused == {"splash", "megablox"}

    def gradients(kernels, devices, **settings):
        config = tiny_config(WINDOWED, batch_size=4, trainer=settings)
        trainer = Trainer(update_rule_of(config), jax.devices("cpu")[:devices], kernels=kernels)
        return jax.jit(trainer.gradients)(trainer.initial_state().weights, random_batch(config), np.float32(1))

    fused = gradients(kernels, 4, mesh=MeshConfig(fsdp=2, expert=2), remat="selective")
    assert_close(fused, gradients(KernelSet("cpu"), 1), 1e-4)
