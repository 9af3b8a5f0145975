"""One device gives what the plain reference gives, and every layout gives what one device gives."""

import functools
import math
from dataclasses import replace

import jax
import numpy as np
import pytest

from steps import AdamConfig, DeltaNet, Latent, MeshConfig, MultiToken, YarnScaling
from steps.core.axes import by_name
from steps.core.update.trainer import Trainer
from steps.training.config import update_rule_of
from tests.support import reference
from tests.support.own_models import HOOKED
from tests.support.project import slow
from tests.support.reference import assert_close, random_batch
from tests.support.training import DENSE, MOE, UNIT, tiny_config

ROUTED = replace(
    MOE,
    num_layers=5,
    num_dense_layers=1,
    experts_every=2,
    num_experts=8,
    expert_intermediate_dim=12,
    router_scores="sigmoid",
    balance_bias_rate=0.01,
    num_expert_groups=4,
    num_groups_per_token=2,
    routed_scale=2.5,
    sliding_window=5,
    window_pattern="GL",
    local_rope_theta=100.0,
    dropout=0.1,
)
EVERY_AXIS = {"mesh": MeshConfig(fsdp=2, expert=2, tensor=2, vocab_multiple=128), "micro_batch_size": 1, "remat": True}
SPLIT_ROWS = {"mesh": MeshConfig(context=2, tensor=2, expert=2), "micro_batch_size": 2, "remat": "selective"}
MODELS = {
    "dense": DENSE,
    "moe": replace(MOE, balance_loss_weight=0.3, router_z_loss_weight=0.1),
    "trimmings": replace(
        DENSE, num_kv_heads=4, head_dim=6, qkv_bias=True, qk_norm=True, tie_embeddings=True, num_layers=5
    ),
    "unit": replace(UNIT, num_kv_heads=2),
    "latent": replace(
        ROUTED,
        num_kv_heads=None,
        latent_attention=Latent(query_rank=12, key_value_rank=10, rope_size=4, value_size=6),
        rope_scaling=YarnScaling(factor=4.0, original_max_seq_len=8),
        norm_placement="sandwich",
        activation="geglu",
    ),
    "partial": replace(
        ROUTED,
        qk_norm=True,
        qk_norm_across_heads=True,
        rope_fraction=0.5,
        attention_scale=0.2,
        norm_placement="branch",
        activation="squared_relu",
        renormalize_routing=False,
    ),
    "windowed": replace(
        MOE, sliding_window=6, window_pattern="LG", dropout=0.1, attention_dropout=0.1, balance_loss_weight=0.3
    ),
    "recurrent": replace(
        DENSE,
        num_layers=1,
        delta_net=DeltaNet(key_heads=1, value_heads=4, key_size=6, value_size=5, conv_size=6),
        multi_token=MultiToken(depth=2),
    ),
    "own": replace(HOOKED, num_experts=4, learned_positions=16, dropout=0.1),
}
# Adam turns the rounding error of a gradient near zero into a step of full size, unless epsilon is well above it.
OPTIMIZER = AdamConfig(max_grad_norm=None, epsilon=1e-5)


def unpadded(weights):
    return {
        name: np.array(w[:33] if name in ("embedding", "output", "output_bias") else w)
        for name, w in by_name(weights).items()
    }


@functools.cache
def ten_steps(model, devices=1, **settings):
    config = tiny_config(MODELS[model], optimizer=OPTIMIZER, trainer=settings)
    trainer = Trainer(update_rule_of(config), jax.devices("cpu")[:devices])
    state, losses = trainer.initial_state(), []
    found = {"config": config, "first weights": jax.device_get(state.weights)}
    for step in range(10):
        state, metrics = trainer.step(state, trainer.model.place(random_batch(config, step), 8), np.float32(1e-3))
        losses.append(jax.device_get((metrics.losses, metrics.grad_norm)))
        if step == 0:  # Adam's first moment is now a tenth of the gradient.
            found["gradients"] = jax.tree.map(lambda moment: 10 * np.array(moment), state.optimizer[0].mu)
    return found | {"losses": losses, "state": state}


@pytest.mark.parametrize("model", ["dense", "moe"])
def test_one_device_matches_the_reference(model):
    run = ten_steps(model)
    objective = functools.partial(reference.objective, run["config"], batch=random_batch(run["config"]))
    gradients, (loss, balance, router_z) = jax.jit(jax.grad(objective, has_aux=True))(run["first weights"])
    losses, norm = run["losses"][0]
    assert_close(run["gradients"], gradients)
    assert_close([losses.main, norm], [loss, math.sqrt(sum(np.sum(g**2) for g in jax.tree.leaves(gradients)))])
    if routing := losses.routing:
        assert_close(
            [routing.balance_loss.sum(), routing.z_loss.sum(), routing.load.sum(1)], [balance, router_z, np.ones(2)]
        )


@pytest.mark.parametrize(
    ("model", "devices", "settings"),
    [
        ("dense", 8, {"mesh": MeshConfig(fsdp=8, vocab_multiple=128)}),
        ("dense", 8, {"mesh": MeshConfig(data=2, context=2, tensor=2, vocab_multiple=128)}),
        ("dense", 1, {"micro_batch_size": 2}),
        slow("trimmings", 8, {"mesh": MeshConfig(fsdp=2, tensor=4), "micro_batch_size": 2, "remat": True}),
        slow(
            "unit",
            8,
            {"mesh": MeshConfig(data=2, fsdp=2, tensor=2, vocab_multiple=128), "micro_batch_size": 1, "remat": True},
        ),
        slow("moe", 8, {"mesh": MeshConfig(fsdp=8)}),
        slow("moe", 8, {"mesh": MeshConfig(data=2, expert=4)}),
        slow("moe", 8, {"mesh": MeshConfig(data=4, tensor=2, vocab_multiple=64)}),
        slow("moe", 8, EVERY_AXIS),
        slow("windowed", 4, {"mesh": MeshConfig(context=4)}),
        slow("windowed", 8, SPLIT_ROWS),
        slow("recurrent", 8, {"mesh": MeshConfig(fsdp=2, context=4)}),
        slow("latent", 8, SPLIT_ROWS),
        slow("partial", 8, EVERY_AXIS),
        slow("own", 8, SPLIT_ROWS),
    ],
    ids=lambda value: " ".join(f"{k}={v}" for k, v in value.items()) if isinstance(value, dict) else None,
)
def test_every_layout_agrees_with_one_device(model, devices, settings):
    one, many = ten_steps(model), ten_steps(model, devices, **settings)
    assert_close(unpadded(many["first weights"]), unpadded(one["first weights"]))
    assert_close(many["losses"], one["losses"])
    assert_close(unpadded(many["gradients"]), unpadded(one["gradients"]))
    found, expected = unpadded(many["state"].weights), unpadded(one["state"].weights)
    assert max(np.abs(found[name] - expected[name]).max() for name in found) < 1e-5
    for table in (many["gradients"].embedding, many["gradients"].output, many["state"].weights.output):
        assert table is None or not np.any(np.asarray(table)[33:])


@pytest.mark.slow
def test_fsdp_shards_weights_and_optimizer_state():
    state = ten_steps("moe", 8, mesh=MeshConfig(fsdp=8))["state"]
    on_one_device = sum(leaf.addressable_shards[0].data.size for leaf in jax.tree.leaves(state))
    assert on_one_device == pytest.approx(3 * MOE.parameters / 8, rel=0.05)


@pytest.mark.parametrize("model", ["dense", "moe", "trimmings", "unit"])
@pytest.mark.slow
def test_the_parameter_count_is_the_real_models(model):
    assert sum(w.size for w in jax.tree.leaves(ten_steps(model)["first weights"])) == MODELS[model].parameters
