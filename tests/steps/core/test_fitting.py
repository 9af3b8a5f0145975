"""What the backward pass keeps, and what a run does when that is more than the planner thought."""

import math
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import io_callback

from steps import MeshConfig, ModelConfig
from steps.core.layers import Block
from steps.core.update.fitting import memory_of, trainer_that_fits
from steps.core.update.trainer import Trainer
from steps.planner import find_hardware
from steps.planner.memory import jax_saved
from steps.training.config import update_rule_of
from tests.support.reference import random_batch
from tests.support.training import DENSE, MOE, tiny_config


def saved_by_the_loop(jaxpr, layers):
    """Return the arrays that the first loop over the layers stacks for the backward pass."""
    for equation in jaxpr.eqns:
        if equation.primitive.name == "scan" and equation.params["length"] == layers:
            return [each.aval for each in equation.outvars if each.aval.shape[:1] == (layers,)]
        for inner in jax.extend.core.jaxprs_in_params(equation.params):
            if found := saved_by_the_loop(inner, layers):
                return found
    return []


@pytest.mark.parametrize("remat", [False, "selective", True])
def test_a_layer_saves_what_the_planner_counts_and_no_gathered_weight(remat):
    model = replace(DENSE, num_layers=7, hidden_dim=256, intermediate_dim=768, max_seq_len=128)
    settings = {"remat": remat, "mesh": MeshConfig(fsdp=8)}
    trainer = Trainer(
        update_rule_of(tiny_config(model, mp="params=float32,compute=bfloat16", trainer=settings)), jax.devices("cpu")
    )
    saved = saved_by_the_loop(trainer.traced().jaxpr, 7)
    counted = 7 * jax_saved(trainer.estimate.job, trainer.estimate.layout, False, 2)
    assert sum(math.prod(each.shape) * each.dtype.itemsize for each in saved) == pytest.approx(counted, rel=0.01)


def test_the_experts_save_only_the_inputs_of_their_activation():
    model = replace(MOE, num_layers=7, intermediate_dim=72)
    saved = saved_by_the_loop(
        Trainer(update_rule_of(tiny_config(model, trainer={"remat": False})), jax.devices("cpu")[:1]).traced().jaxpr, 7
    )
    assert [each.ndim for each in saved if {72, 2 * 72} & {*each.shape}] == [3]  # They lie side by side.


def test_a_block_that_calls_the_host_does_so_once_for_each_layer():
    calls = []

    class Calling(Block):
        def __call__(self, x, context):
            x += io_callback(lambda layer: calls.append(int(layer)) or np.float32(0), np.float32(0), context.layer)
            return x + self.feed_forward(x, context)[0], None

    model = type("Model", (ModelConfig,), {"declare_block": lambda self: Calling.declare(self)})
    config = tiny_config(model(**vars(replace(DENSE, num_layers=5))), trainer={"remat": False})
    trainer = Trainer(update_rule_of(config), jax.devices("cpu")[:1])
    jax.block_until_ready(trainer.step(trainer.initial_state(), random_batch(config), np.float32(0)))
    assert sorted(calls) == [0, 1, 2, 3, 4]


class HungryBlock(Block):
    """It needs an array that the planner knows nothing of."""

    def __call__(self, x, context):
        spread = jnp.sort(x[..., None] * jnp.cos(jnp.arange(512.0))[None, None, None], axis=-1)
        return super().__call__(x + spread.mean(axis=-1), context)


class HungryModel(ModelConfig):
    def declare_block(self):
        return HungryBlock.declare(self)


@pytest.mark.slow
def test_a_run_whose_layout_does_not_fit_takes_the_next_before_its_first_step(capsys):
    config, devices = tiny_config(HungryModel(**vars(replace(DENSE, num_layers=1)))), jax.devices("cpu")[:1]
    hardware = replace(find_hardware("cpu"), memory_bytes=16 * 2**20)
    planned = Trainer(update_rule_of(config), devices, hardware=hardware)
    trainer = trainer_that_fits(update_rule_of(config), devices, hardware)
    assert memory_of(planned.compiled) > hardware.memory_bytes >= memory_of(trainer.compiled)
    assert f"with micro-batch {planned.model.micro_batch_size}, the step needs" in capsys.readouterr().out

    def first_loss(each):
        return each.dispatch(each.initial_state(), each.model.place(random_batch(config), 8), range(1, 2))[1].losses[0]

    np.testing.assert_allclose(first_loss(trainer), first_loss(planned), rtol=1e-6)


def test_a_layout_that_the_user_fixed_is_kept_with_a_warning(capsys):
    config = tiny_config(replace(DENSE, num_layers=1), trainer={"micro_batch_size": 8, "remat": False})
    trainer = trainer_that_fits(
        update_rule_of(config), jax.devices("cpu")[:1], replace(find_hardware("cpu"), memory_bytes=2**16)
    )
    assert trainer.model.micro_batch_size == 8
    assert "allow no leaner layout" in capsys.readouterr().out
