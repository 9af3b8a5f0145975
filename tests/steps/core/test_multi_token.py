"""Multi-token prediction against a plain reference, and what it must leave alone."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from steps import Latent, MeshConfig, MultiToken
from steps.core.inference.finished_model import model_on_one_device
from steps.core.loop.stored_weights import load_stored
from steps.core.model.parts import Parts, Weights
from steps.core.update.trainer import Trainer
from steps.training.config import update_rule_of
from tests.support import reference
from tests.support.reference import assert_close, random_batch
from tests.support.tiny_llama import write_model
from tests.support.training import DENSE, MOE, Runner, read_metrics, tiny_config

MODEL = replace(DENSE, num_layers=1, multi_token=MultiToken(depth=2, loss_weight=0.4))


@jax.numpy_rank_promotion("allow")
def plain_loss(weights, batch):
    """Each stage is the reference model, with a table of its inputs as the embedding and the identity as its output."""
    places = np.arange(batch.tokens.size).reshape(batch.tokens.shape)

    def stage(x, blocks, final_norm):
        own = Weights(x.reshape(-1, 32), None, blocks, final_norm, jnp.eye(32), None)
        return reference.forward(MODEL, own, batch._replace(tokens=places))[0]

    def norm(x, part):
        return part.gain * x / jnp.sqrt(jnp.mean(x**2, axis=-1, keepdims=True) + MODEL.norm_eps)

    def nats(hidden, targets, scored):
        return -jnp.sum(
            reference.log_probabilities(hidden @ weights.output.T, batch._replace(targets=targets)) * scored
        )

    def ahead(values, by, fill=0):
        return np.pad(values[:, by:], [(0, 0), (0, by)], constant_values=fill)

    hidden = stage(weights.embedding[batch.tokens], weights.blocks, weights.final_norm)
    total = nats(hidden, batch.targets, batch.scored)
    for k in (1, 2):
        own = jax.tree.map(lambda stack: stack[k - 1], weights.predictors)  # noqa: B023
        parts = norm(weights.embedding[ahead(batch.tokens, k)], own.embedding_norm), norm(hidden, own.hidden_norm)
        hidden = stage(
            jnp.concatenate(parts, -1) @ own.join, jax.tree.map(lambda w: w[None], own.block), own.final_norm
        )
        in_document = ahead(batch.segments, k + 1, -1) == batch.segments
        total += 0.2 * nats(hidden, ahead(batch.targets, k), ahead(batch.scored, k) * in_document)
    return total / batch.scored.sum()


@pytest.mark.slow
def test_the_gradients_are_the_references_on_a_mesh_where_a_micro_batch_has_no_target():
    layout = {"z_loss_weight": 0, "mesh": MeshConfig(fsdp=2, tensor=2), "micro_batch_size": 1}
    trainer = Trainer(update_rule_of(config := tiny_config(MODEL, trainer=layout)), jax.devices()[:4])
    batch, weights = random_batch(config), trainer.initial_state().weights
    batch.scored[0, 1:] = 0
    found, gradients = jax.jit(trainer.gradients)(weights, trainer.model.place(batch, 8), 1.0)
    weights, gradients = (
        replace(each, embedding=each.embedding[:33], output=each.output[:33])
        for each in jax.device_get((weights, gradients))
    )
    loss, expected = jax.jit(jax.value_and_grad(lambda weights: plain_loss(weights, batch)))(weights)
    assert_close(
        found.main + found.reports[-1].losses["multi_token"].sum() + found.reports[-2].losses["multi_token"].sum(), loss
    )
    assert_close(gradients, expected, 3e-5)


@pytest.mark.parametrize("base", [DENSE, replace(MOE, num_dense_layers=1), replace(MOE, experts_every=2, num_layers=3)])
def test_its_parameters_and_flops(base):
    model = replace(base, multi_token=MultiToken(depth=2))
    assert model.parameters == sum(np.prod(each.shape) for each in jax.tree.leaves(Parts(model).params))
    one_layer = replace(base.at_layer(base.num_layers - 1), num_layers=1)
    assert model.flops_per_token == base.flops_per_token + 2 * (one_layer.flops_per_token + 2 * 64 * 32)


@pytest.mark.slow
def test_it_travels_through_deepseeks_files_and_starts_afresh_where_a_model_has_none(mixture, tmp_path):
    latent = Latent(query_rank=0, key_value_rank=8, rope_size=4, value_size=4)
    plain = replace(MOE, num_layers=1, num_kv_heads=None, latent_attention=latent, shared_expert_intermediate_dim=48)
    plain = replace(plain, router_scores="sigmoid", balance_bias_rate=0.01)
    model = replace(plain, multi_token=MultiToken())
    trainer = Trainer(update_rule_of(tiny_config(model)), jax.devices()[:1])
    assert_close(load_stored(write_model(tmp_path / "with", model), trainer.model), trainer.initial_state().weights, 0)
    run = Runner(
        tiny_config(model, mixture, steps=2, initial_weights=write_model(tmp_path / "without", plain)), tmp_path / "run"
    )
    assert run.run() == "success"
    row = read_metrics(run.folder)[0]
    assert row["block/loss/multi_token"] == pytest.approx(0.3 * row["block/multi_token"])
    assert row["moe/balance_loss"] > 1.9  # Each of the two routers adds at least about 1.
    assert np.any(model_on_one_device(run.folder).weights.predictors.block.feed_forward.balance_bias)
