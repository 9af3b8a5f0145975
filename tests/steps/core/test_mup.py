"""μP, and its coordinate check."""

import json
from dataclasses import dataclass, replace
from pathlib import Path

import jax
import numpy as np
import pytest

from executor import InputError
from executor.graph import Graph
from steps import AdamConfig, MuonConfig, Mup, WeightGroup, coordinate_check_step, scale_config
from steps.core import axes
from steps.core.model.parts import Parts
from steps.core.update.optimizers import transformation_at
from steps.training.config import length_of
from tests.support.project import slow
from tests.support.training import DENSE, MOE, tiny_config

QUARTER = Mup(width=8, head_size=8)  # The models of these tests are four times as wide.


def first_weights(model):
    return axes.initialise(Parts(model).params, jax.random.key(0), model, 33, "float32")


@pytest.mark.parametrize(
    ("model", "optimizer", "matrix"),
    [
        (MOE, AdamConfig(groups={"out": WeightGroup(roles="output", rate_factor=3)}), 1 / 4),
        slow(replace(DENSE, tie_embeddings=True, zero_centered_gains=True), MuonConfig(), 1 / 2),
    ],
)
def test_each_weight_starts_and_moves_as_the_table_says_and_decays_as_before(model, optimizer, matrix):
    models = model, replace(model, mup=QUARTER)
    weights, params = first_weights(model), Parts(model).params

    def update(model, weight_decay):
        rule = transformation_at(
            1, 0.01, replace(optimizer, weight_decay=weight_decay), length_of(tiny_config()), params, model
        )
        return axes.by_name(jax.jit(lambda: rule.update(weights, rule.init(weights), weights)[0])())

    starts = axes.by_name(weights), axes.by_name(first_weights(models[1]))
    moves, decayed = ([update(each, decay) for each in models] for decay in (0.0, 0.5))
    for name, declared in axes.by_name(params).items():
        makes_logits = name in ("output", "blocks.feed_forward.router") or (
            name == "final_norm.gain" and model.tie_embeddings
        )
        start, move = (1 / 2, matrix) if declared.is_matrix else (1 / 4, 1 / 4) if makes_logits else (1, 1)
        one = declared.role == "gain" and model.zero_centered_gains
        np.testing.assert_allclose(starts[1][name] + one, start * (starts[0][name] + one), rtol=1e-6)
        np.testing.assert_allclose(moves[1][name], move * moves[0][name], rtol=1e-5, atol=1e-9)
        np.testing.assert_allclose(decayed[1][name] - moves[1][name], decayed[0][name] - moves[0][name], atol=1e-8)


@pytest.mark.slow
@pytest.mark.parametrize("mup", [None, Mup(width=16, head_size=8)])
def test_the_coordinate_check_passes_only_under_it(mixture, tmp_path, mup):
    model = replace(DENSE, num_layers=1, initializer_std=0.02, mup=mup)
    step = coordinate_check_step(
        "check", tiny_config(model, mixture, optimizer=AdamConfig(learning_rate=0.003)), [32, 256]
    )
    step.fn((node := Graph([step], str(tmp_path)).by_step[step]).config)
    found = json.loads(Path(node.path, "coordinates.json").read_text())
    assert found["passed"] == bool(mup)
    assert list(found["exponents"]) == ["embedding", "0.attention", "0.feed_forward", "logits"]


def test_scaling_keeps_the_rate_and_an_optimizer_must_say_how_it_scales(mixture):
    @dataclass(frozen=True, kw_only=True)
    class Own(AdamConfig):
        def build(self, learning_rate, params): ...

    config = tiny_config(replace(DENSE, mup=QUARTER), mixture)
    assert scale_config(config, width=128).optimizer == config.optimizer
    with pytest.raises(InputError, match="Own does not say"):
        replace(config, optimizer=Own()).check_config()
