"""A fused kernel is used only if it gives the portable path's results on the device at hand."""

from dataclasses import replace

import jax
import numpy as np
import pytest

from steps import MeshConfig, RelativePositions
from steps.core.kernels import flash
from steps.core.kernels.checks import checked_kernels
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


def interpreted(platform):
    return KernelSet.all_for(platform)._replace(interpret=True)


def test_kernels_that_cannot_run_are_left_out_with_a_warning(capsys):
    assert checked_kernels(kernel_uses(MOE), "bfloat16", jax.devices("cpu"), KernelSet.all_for("gpu")).fused == set()
    warnings = capsys.readouterr().out
    assert "the kernel flash cannot run here" in warnings and "the kernel grouped cannot run here" in warnings


def test_the_checks_are_of_what_the_blocks_really_ask_for():
    def kernels(model):
        uses = kernel_uses(replace(model, mask_documents=False))
        return {use.kernel(KernelSet.all_for("gpu"), "bfloat16") for use in uses}

    assert (kernels(DENSE), kernels(HOOKED)) == ({"cudnn"}, {"cudnn", "flash"})
    assert kernels(replace(DENSE, relative_positions=RelativePositions())) == {"flash"}
    assert list(kernel_uses(MOE, tensor=2))[-1].width == MOE.expert_size // 2


@pytest.mark.parametrize("fault", [1.1, np.nan])
def test_a_kernel_with_a_wrong_gradient_is_left_out(monkeypatch, capsys, fault):
    def wrong_gradient(settings, *refs):
        right(settings, *refs)
        refs[-1][...] = refs[-1][...] * fault

    right = flash.flash_query_gradient
    monkeypatch.setattr(flash, "flash_query_gradient", wrong_gradient)
    assert checked_kernels(kernel_uses(DENSE), "float32", jax.devices("cpu"), interpreted("gpu")).fused == set()
    assert "the kernel flash differs from the portable path" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize(("platform", "names"), [("gpu", {"flash", "grouped"}), ("tpu", {"splash", "megablox"})])
def test_sound_kernels_pass_in_bfloat16_and_train_as_the_portable_ones(platform, names):
    kernels = checked_kernels(kernel_uses(WINDOWED), "bfloat16", jax.devices("cpu"), interpreted(platform))
    assert kernels.fused == names

    def gradients(kernels, devices, **settings):
        config = tiny_config(WINDOWED, batch_size=4, trainer=settings)
        trainer = Trainer(update_rule_of(config), jax.devices("cpu")[:devices], kernels=kernels)
        return jax.jit(trainer.gradients)(trainer.initial_state().weights, random_batch(config), np.float32(1))

    fused = gradients(kernels, 4, mesh=MeshConfig(fsdp=2, expert=2), remat="selective")
    assert_close(fused, gradients(KernelSet("cpu"), 1), 1e-4)
