"""The options that no family of transformers checks for us."""

import random
from dataclasses import replace

import jax
import numpy as np
import pytest

from infra import InputError
from steps import AdamConfig, DeltaNet, Latent, MuonConfig, train_step
from steps.core.axes import by_name
from steps.core.blocks.context import dropout
from steps.core.blocks.positions import rope, rotation_at
from steps.core.kernels.activations import ACTIVATIONS
from steps.core.kernels.kernel_set import KernelSet
from steps.core.model.stacks import Stacks, declare_layers
from steps.core.model.transformer import Transformer
from steps.core.update.trainer import Trainer
from steps.training.checks.useless_settings import useless_settings
from steps.training.config import update_rule_of
from tests.support.reference import assert_close, random_batch
from tests.support.training import DENSE, MOE, hooks_of, tiny_config

CHOICES = {
    "num_layers": [1, 3, 8],
    "activation": [*ACTIVATIONS],
    "norm": ["rms", "layer"],
    "norm_placement": ["pre", "post", "branch", "sandwich"],
    "num_kv_heads": [2, 4],
    "learned_positions": [20],
    "latent_attention": [Latent(query_rank=rank, key_value_rank=6, rope_size=4, value_size=5) for rank in (0, 7)],
    "num_experts": [4],
    "num_dense_layers": [1, 2],
    "experts_every": [2, 3],
    "expert_intermediate_dim": [12],
    "shared_expert_intermediate_dim": [20],
    "balance_bias_rate": [0.01],
    "sliding_window": [4],
    "window_pattern": ["LG", "LLG"],
    **{name: [True] for name in ("qk_norm", "qk_norm_across_heads", "qkv_bias", "bias", "tie_embeddings")},
    "output_bias": [False],
    **{name: [True] for name in ("attention_gate", "shared_expert_gate", "parallel_residual")},
    "rope_pattern": ["RN"],
    "delta_net": [DeltaNet(key_heads=2, value_heads=4, key_size=6, value_size=5)],
    "delta_pattern": ["DA", "ADD"],
}


def random_model(seed):
    rng, model = random.Random(seed), DENSE
    for name, values in CHOICES.items():
        changed = replace(model, **{name: rng.choice(values)})
        try:
            changed.check_config()
        except InputError:
            continue
        model = changed if rng.random() < 0.6 else model
    return model


def first_step(model, **changes):
    config = tiny_config(model, **changes)
    trainer = Trainer(update_rule_of(config), jax.devices()[:1])
    before = jax.device_get((state := trainer.initial_state()).weights)
    state, metrics = trainer.step(state, trainer.model.place(random_batch(config), 8), np.float32(0.01))
    return before, state, jax.device_get(metrics.losses)


def test_the_parameter_count_is_that_of_the_declared_weights():
    for model in map(random_model, range(150)):
        declared = jax.tree.leaves(Transformer(model, None, KernelSet("cpu")).params)
        assert sum(np.prod(each.shape) for each in declared) == model.parameters, model


def test_every_layer_runs_once_and_in_order_with_its_own_weights():
    for model in map(random_model, range(150)):
        stacks = Stacks(declare_layers(model))
        places = [(number, group.first, row) for group in stacks.groups for number, row in zip(*group[1:], strict=True)]
        assert sorted(number for number, _, _ in places) == list(range(model.num_layers))
        for number, first, row in places:
            assert (first.config, stacks.numbers_in(first.stack)[row]) == (model.at_layer(number), number)


def test_a_deep_model_is_compiled_as_its_pattern():
    deep = replace(MOE, num_layers=63, num_dense_layers=3, sliding_window=4, window_pattern="LLG")
    assert [len(group.numbers) for group in Stacks(declare_layers(deep)).groups] == [2, 1, 20, 20, 20]


def test_partial_rope_leaves_the_rest_of_a_head():
    x, positions = np.random.default_rng(0).standard_normal((1, 5, 2, 8), np.float32), np.arange(5)[None]
    found = rope(x, rotation_at(positions, replace(DENSE, rope_fraction=0.5)))
    turned = (x[..., :2] + 1j * x[..., 2:4]) * np.exp(1j * positions[..., None, None] * np.array([1, 0.01]))
    assert_close(found, np.concatenate([turned.real, turned.imag, x[..., 4:]], axis=-1))


def test_dropout_keeps_the_mean_and_differs_by_place():
    x, keys = np.ones((4, 100, 100), np.float32), jax.random.split(jax.random.key(0), 4)
    places = ("a", 0), ("a", 1), ("b", 0)
    first, *others = (np.asarray(dropout(x, keys, 0.25, *place, is_stretch=False)) for place in places)
    assert (first.mean(), np.mean(first == 0)) == pytest.approx((1, 0.25), abs=0.01)
    for other in (*others, first[::-1]):
        assert np.mean((first == 0) & (other == 0)) == pytest.approx(0.25**2, abs=0.01)


def test_dropout_changes_with_the_step_and_is_off_in_scoring():
    config = tiny_config(replace(DENSE, num_layers=1, dropout=0.3))
    trainer, batch = Trainer(update_rule_of(config), jax.devices()[:1]), random_batch(config)
    weights, gradients = trainer.initial_state().weights, jax.jit(trainer.gradients)
    found = [float(gradients(weights, batch, np.float32(1), step)[0].main) for step in (1, 2, 1)]
    assert found[0] == found[2] != found[1]
    plain = Trainer(update_rule_of(replace(config, model=replace(config.model, dropout=0.0))), jax.devices()[:1])
    assert_close(*(each.model.with_weights(weights).log_probabilities(batch) for each in (trainer, plain)), 0)


def test_the_balancing_bias_moves_against_the_load():
    model = replace(MOE, num_layers=1, router_scores="sigmoid", balance_bias_rate=0.125)
    _, state, losses = first_step(model, optimizer=AdamConfig(weight_decay=0.5))
    np.testing.assert_array_equal(
        state.weights.blocks.feed_forward.balance_bias, np.sign(0.25 - losses.routing.load) / 8
    )


@pytest.mark.slow
def test_top_1_routing_trains_its_router_or_is_refused(mixture):
    model = replace(MOE, num_layers=1, num_experts_per_token=1, balance_loss_weight=0, router_z_loss_weight=0)
    assert "renormalize_routing=False" in next(useless_settings(update_rule_of(tiny_config(model))))
    with pytest.raises(InputError, match="cannot train the router"):
        hooks_of(train_step("run", tiny_config(model, mixture))).check_inputs()
    _, state, _ = first_step(replace(model, renormalize_routing=False))
    assert np.abs(state.optimizer[0].mu.blocks.feed_forward.router).min() > 1e-8


def test_muon_makes_each_experts_update_orthogonal():
    before, state, _ = first_step(replace(MOE, num_layers=1), optimizer=MuonConfig(weight_decay=0))
    updates = {name: (weight - by_name(before)[name]) / 0.01 for name, weight in by_name(state.weights).items()}
    for update in (updates["blocks.attention.out"][0], *updates["blocks.feed_forward.experts.up"][0]):
        singular = np.linalg.svd(update, compute_uv=False) / (0.2 * max(update.shape) ** 0.5)
        assert 0.6 < np.median(singular) <= singular.max() < 1.25
    for name in (
        "output",
        "blocks.feed_forward.router",
        "final_norm.gain",
    ):  # Adam's first step is the gradient's sign.
        assert np.std(np.abs(updates[name])) < 0.05 < np.mean(np.abs(updates[name]))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"router_scores": "sigmoid"}, "would do nothing; set num_experts"),
        ({"window_pattern": "LG"}, "would do nothing; set sliding_window"),
        ({"sliding_window": 4, "window_pattern": "GGL"}, "gives no layer the window"),
        ({"sliding_window": 4, "window_pattern": "local"}, "L or G for each layer"),
        ({"num_experts": 4, "num_dense_layers": 2}, "no layer is left for experts"),
        ({"num_experts": 4, "num_expert_groups": 3}, "a multiple of num_expert_groups"),
        ({"num_experts": 4, "num_expert_groups": 4}, "num_experts_per_token"),
        ({"learned_positions": 8}, "too few"),
        ({"learned_positions": 16, "rope_fraction": 0.5}, "does not go with"),
        ({"rope_fraction": 0.4}, "set rope_fraction"),
        ({"dropout": 1}, "dropout"),
    ],
)
def test_a_bad_or_idle_option_is_refused(changes, message):
    with pytest.raises(InputError, match=message):
        replace(DENSE, **changes).check_config()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"sliding_window": 16}, "hides nothing"),
        ({"sliding_window": 4, "local_rope_theta": 50.0}, "rope_scaling do nothing"),
        ({"rope_fraction": 0.01}, "rotates no part"),
        ({"num_expert_groups": 2, "num_groups_per_token": 2}, "the groups do nothing"),
    ],
)
def test_an_idle_option_that_a_published_model_may_have_is_warned_of(changes, message):
    (warning,) = useless_settings(update_rule_of(tiny_config(replace(MOE, **changes))))
    assert message in warning
