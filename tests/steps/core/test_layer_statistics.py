"""The statistics of each layer, against the plain model and across layouts."""

import functools
from dataclasses import replace

import jax
import numpy as np
import pytest

from executor.graph import Graph
from steps import MeshConfig, MultiToken, train_step, with_changes
from steps.core.axes import by_name
from steps.core.batches.inputs import FIRST_CONVERSATION, PADDING
from steps.core.kernels.largest_score import largest_score
from steps.core.loop.layer_figures import LayerFigures
from steps.core.update.trainer import Trainer
from steps.training.config import update_rule_of
from tests.support import reference
from tests.support.own_models import HOOKED
from tests.support.training import MOE, tiny_config


def first_step(config, batches, devices=1, **options):
    """Return the figures for each batch, the weights before the step, and those after it."""
    trainer = Trainer(update_rule_of(config), jax.devices("cpu")[:devices], **options)
    figures, layers = [], LayerFigures(trainer.model.transformer)
    for batch in batches:
        before = jax.tree.map(np.array, (state := trainer.initial_state()).weights)
        state, metrics = trainer.dispatch(state, trainer.model.place(batch, 8), range(1, 2), [1])
        found = layers.of(jax.device_get(metrics), is_measured=True)
        figures.append({(layer, name): value for layer, own in found.items() for name, value in own.items()})
    return figures, before, jax.device_get(state.weights)


def test_every_figure_equals_that_of_the_plain_model():
    config = tiny_config(MOE, trainer={"layer_statistics": True})
    (found,), weights, after = first_step(config, [batch := reference.random_batch(config)])

    @jax.jit
    def plainly(weights):
        reference.forward(MOE, weights, batch, seen := {})
        return seen, jax.grad(functools.partial(reference.objective, config, batch=batch), has_aux=True)(weights)[0]

    def rms(x):
        return np.sqrt(np.mean(np.square(x)))

    seen, gradients = jax.device_get(plainly(weights))
    expected = {("embedding", "output_rms"): rms(weights.embedding[batch.tokens])}
    for layer, own in seen.items():
        load = np.bincount(own["chosen"].ravel()) / own["chosen"].size
        figures = {f"{name}_rms": rms(own[name]) for name in ("attention", "feed_forward", "output")}
        figures |= {
            "router_max_load": load.max(),
            "router_min_load": load.min(),
            "router_entropy": -load @ np.log(load),
        }
        expected |= {(str(layer), name): value for name, value in figures.items()}
        expected[str(layer), "max_attention_score"] = own["scores"].max()
    for name, tree in {
        "grad": gradients,
        "weight": weights,
        "update": jax.tree.map(np.subtract, after, weights),
    }.items():
        parts = {str(layer): [each[layer] for each in by_name(tree.blocks).values()] for layer in seen}
        parts |= {"embedding": [tree.embedding], "head": [tree.final_norm.gain, tree.output]}
        for layer, arrays in parts.items():
            expected[layer, f"{name}_norm"] = np.linalg.norm(np.concatenate([each.ravel() for each in arrays]))
    assert found == pytest.approx(expected, rel=1e-4)


@pytest.mark.slow
def test_neither_the_mesh_nor_padding_changes_a_figure_of_a_users_block():
    model = replace(HOOKED, num_layers=1, num_experts=4, multi_token=MultiToken())
    config = tiny_config(model, trainer={"layer_statistics": True})
    batch = reference.random_batch(config)
    is_padding = np.arange(16)[None] >= np.arange(8, 16)[:, None]
    segments = np.where(is_padding, PADDING, FIRST_CONVERSATION + batch.segments).astype(np.int32)
    batch = batch._replace(segments=segments, scored=(~is_padding).astype(np.float32))
    other_padding = batch._replace(tokens=np.where(is_padding, 7, batch.tokens))
    layout = {"mesh": MeshConfig(fsdp=2, expert=2, tensor=2, vocab_multiple=16), "micro_batch_size": 1, "remat": True}
    split = with_changes(config, {f"trainer.{name}": value for name, value in layout.items()})

    one, padded_otherwise = first_step(config, [batch, other_padding], has_conversations=True)[0]
    (many,) = first_step(split, [batch], 8, has_conversations=True)[0]
    assert padded_otherwise == pytest.approx(one, rel=1e-5)
    assert many == pytest.approx(one, rel=1e-3)
    for layer in ("0", "predictor_0"):
        assert {
            (layer, name) for name in ("output_rms", "max_attention_score", "router_entropy", "update_norm")
        } <= one.keys()


@pytest.mark.parametrize(("seq", "window", "cap"), [(11, None, None), (12, 3, 1.5), (13, 6, None), (3, 1, None)])
def test_the_largest_score_of_each_query(seq, window, cap, monkeypatch):
    monkeypatch.setattr("steps.core.kernels.largest_score._SMALLEST_BLOCK", 4)
    rng = np.random.default_rng(seq)
    query, key = (rng.normal(size=(2, seq, heads, 8)).astype(np.float32) for heads in (4, 2))
    segments = np.cumsum(rng.random((2, seq)) < 0.1, axis=1)
    expected = jax.jit(lambda: reference.scores(query, key, segments, window, cap).max(axis=(1, 3)))()
    largest = jax.jit(functools.partial(largest_score, query, key, segments, window=window, cap=cap))
    found = [largest(only) for only in np.eye(2 * seq, dtype=bool).reshape(-1, 2, seq)]
    np.testing.assert_allclose(found, np.ravel(expected), atol=1e-5)
    assert largest(np.zeros((2, seq), bool)) == -np.inf


def test_the_cadence_moves_no_path(mixture):
    configs = [tiny_config(data=mixture, trainer={"layer_statistics": each}) for each in (True, False, 7)]
    steps = [train_step("run", config) for config in configs]
    assert len({Graph([step], "/prefix").by_step[step].path for step in steps}) == 1
