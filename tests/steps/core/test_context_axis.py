"""Splitting rows between devices changes nothing, or is refused. test_meshes.py has the stock models' gradients."""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from infra import InputError
from steps import MeshConfig, ModelConfig
from steps.config.precision import Precision
from steps.core.batches.inputs import FIRST_CONVERSATION, PADDING
from steps.core.layers import Block
from steps.core.model.checks.stretches import check_stretches
from steps.core.update.trainer import Trainer
from steps.planner import find_hardware
from steps.planner.run_layout import mesh_of, scoring_layout
from steps.training.config import update_rule_of
from tests.support.project import slow
from tests.support.reference import assert_close, random_batch
from tests.support.training import DENSE, MOE, tiny_config


def trainer_on(context, model, **options):
    config = tiny_config(model, batch_size=2, trainer={"mesh": MeshConfig(context=context), "layer_statistics": True})
    return Trainer(update_rule_of(config), jax.devices("cpu")[:context], **options), random_batch(config)


@pytest.mark.slow
def test_each_token_of_conversations_has_its_score_and_each_layer_its_figures():
    def results(context):
        model = replace(MOE, num_layers=1, balance_loss_weight=0.5, balance_bias_rate=0.01)
        trainer, batch = trainer_on(context, model, has_conversations=True)
        is_real = np.arange(16)[None] < np.array([[15], [6]])  # Two stretches of the second row are all padding.
        talks = FIRST_CONVERSATION + np.searchsorted([3, 9], np.arange(16), side="right")[None]
        batch = batch._replace(segments=np.where(is_real, talks, PADDING), scored=is_real.astype(np.float32))
        weights = trainer.initial_state().weights
        found = jax.jit(trainer.gradients)(weights, batch, np.float32(1), has_scores=np.True_)
        return found, trainer.model.with_weights(weights).log_probabilities(batch)

    assert_close(results(4), results(1))


class Mixing(Block):
    def __call__(self, x, context):
        how = context.config.how
        if how == "whole rows":
            x += context.own_tokens(jnp.cumsum(context.whole_rows(x), axis=1)) + context.shift(x, 5)
        elif how == "sum":
            x += jnp.cumsum(x, axis=1)
        elif how == "observed":
            context.log("largest", jnp.max(x, axis=1))
        elif how == "fixed length":
            x += jnp.einsum("st,btd->bsd", jnp.tri(16), x)
        return x, None


@dataclass(frozen=True, kw_only=True)
class MixingModel(ModelConfig):
    how: str

    def declare_block(self):
        return Mixing.declare(self)


@pytest.mark.parametrize(
    ("how", "problem"),
    [
        slow("whole rows", None),
        ("sum", "other results"),
        slow("observed", "other results"),
        slow("fixed length", "fail"),
    ],
)
def test_a_block_that_mixes_tokens_must_ask_for_whole_rows(how, problem):
    trainer, _ = trainer_on(4, MixingModel(**vars(replace(DENSE, num_layers=1)), how=how))
    if problem is None:
        return check_stretches(trainer.model, 1)
    with pytest.raises(InputError, match=f"{problem} on mesh.context=4.*context.whole_rows"):
        check_stretches(trainer.model, 1)
    return None


@pytest.mark.parametrize(
    ("changes", "mesh", "message"),
    [
        ({"max_seq_len": 18}, MeshConfig(context=4), "max_seq_len 18 does not divide over mesh.context=4; use 3"),
        ({}, MeshConfig(context=4, tensor=2), "num_heads 4 does not divide over mesh.context=4 × mesh.tensor=2"),
        ({}, MeshConfig(context=4, fsdp=16), "hidden_dim 32 does not divide over mesh.fsdp=16 × mesh.context=4"),
    ],
)
def test_sizes_that_do_not_divide_are_refused(changes, mesh, message):
    with pytest.raises(InputError, match=message):
        mesh.check_model(replace(DENSE, **changes))


def test_a_stored_run_is_scored_on_whole_rows_with_its_weights_as_finely_sharded():
    preferred = MeshConfig(fsdp=2, context=4)
    mesh = mesh_of(scoring_layout(DENSE, Precision.parse("float32"), find_hardware("h100"), 8, preferred))
    assert (mesh.fsdp, mesh.context) == (8, 1)
