"""Unit scaling against a plain forward function, and float16 for what it is."""

import math
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from steps import AdamConfig
from steps.core.axes import by_name
from steps.core.blocks.unit_scaling import scaled
from steps.core.inference.finished_model import model_on_one_device
from steps.core.probe import measure_magnitudes
from steps.core.update.rounding import round_at_random
from steps.core.update.trainer import Trainer
from steps.training.config import resolve, update_rule_of
from tests.support.generation import greedy
from tests.support.reference import assert_close, random_batch, transformer_xl_loss
from tests.support.training import UNIT, Runner, losses, read_metrics, tiny_config

REGULAR = replace(UNIT, unit_scale=False)
ADAM = AdamConfig(learning_rate=2**-4, warmup=0, lr_schedule="constant", weight_decay=0, max_grad_norm=None)


def on_one_device(model, **changes):
    return Trainer(
        update_rule_of(tiny_config(model, optimizer=ADAM, trainer={"z_loss_weight": 0}, **changes)), jax.devices()[:1]
    )


def test_the_primitive_scales_the_two_passes_apart():
    assert jax.value_and_grad(lambda x: scaled(x, 2.0, 7.0) ** 2)(jnp.float32(3)) == (36, 84)


@pytest.mark.parametrize(
    "model",
    [UNIT, replace(UNIT, norm_placement="post", residual_alpha=0.3), replace(REGULAR, num_layers=5)],
    ids=["pre-norm", "post-norm", "regular"],
)
@pytest.mark.slow
def test_each_gradient_is_the_true_one_times_the_constant_that_the_rules_give(model):
    trainer, rng = on_one_device(model), np.random.default_rng(0)
    weights = jax.tree.map(
        lambda w: w + 0.1 * rng.standard_normal(w.shape, np.float32), jax.device_get(trainer.initial_state().weights)
    )
    batch, tokens, vocab = random_batch(tiny_config(trainer.rule.model)), 8 * 16, model.vocab_size
    (loss, _), true = jax.jit(jax.value_and_grad(lambda w: transformer_xl_loss(model, w, batch), has_aux=True))(weights)
    found_losses, found = jax.jit(trainer.gradients)(weights, trainer.model.place(batch, 8), np.float32(1))

    def constant(name, weight):
        at_logits = tokens * vocab / math.sqrt(vocab - 1)
        if name.startswith("output"):
            return at_logits / tokens * (model.hidden_dim**0.5 if name == "output" else 1)
        factor = at_logits * math.sqrt(model.hidden_dim / vocab) * (vocab if name == "embedding" else 1) / tokens
        if not name.startswith("blocks") or ("norm" in name and model.norm_placement == "post"):
            return factor
        n = 2 * np.arange(model.num_layers) + ("feed_forward" in name)
        factor /= np.sqrt(1 / (1 + n) if model.residual_alpha == "mean" else model.residual_alpha + 0 * n)
        if weight.ndim == 2:
            return factor[:, None]
        size = weight[0].size * (3 if name.endswith(("query", "key", "value")) else 1)
        return factor[:, None, None] * (weight.shape[1] ** 0.5 if name.endswith("positions") else size**0.25)

    expected = {
        name: np.array(each) * (constant(name, each) if model.unit_scale else 1) for name, each in by_name(true).items()
    }
    assert_close(found_losses.main, loss)
    assert_close(by_name(found), expected, 3e-5)
    assert sum(each.size for each in expected.values()) == model.parameters


def test_weights_start_at_unit_variance_and_vectors_learn_more_slowly():
    trainer = on_one_device(UNIT)
    before = by_name(jax.device_get((state := trainer.initial_state()).weights))
    after = by_name(
        trainer.step(state, trainer.model.place(random_batch(tiny_config(trainer.rule.model)), 8), np.float32(0.25))[
            0
        ].weights
    )
    for name, weight in before.items():
        vector = name.endswith(("gain", "bias"))
        assert vector or weight.std() == pytest.approx(1, abs=0.1)
        # Adam's first step is the rate itself.
        assert np.abs(after[name] - weight).max() == pytest.approx(
            0.25 / (weight.shape[-1] ** 0.5 if vector else 1), rel=1e-3
        )


@pytest.mark.slow
def test_small_gradients_underflow_in_float16_and_unit_scaled_ones_do_not():
    """Scaling the loss by 2^-20 does to a small model what a batch a million times as large would."""

    def lost(model, loss_scale):
        narrow, wide = on_one_device(model, mp="float16"), on_one_device(model)
        weights, batch = narrow.initial_state().weights, narrow.model.place(random_batch(tiny_config(model)), 8)
        assert {weight.dtype for weight in jax.tree.leaves(weights)} == {np.dtype("float16")}
        found = narrow.model.jit(narrow.gradients)(weights, batch, np.float32(loss_scale))[1]
        exact = jax.jit(wide.gradients)(jax.tree.map(np.float32, weights), batch, np.float32(loss_scale))[1]
        found, exact = (np.concatenate([np.ravel(each) for each in jax.tree.leaves(tree)]) for tree in (found, exact))
        assert np.array_equal(found, found.astype(np.float16))
        real = np.abs(exact) > 1e-5 * exact.std()  # Not those that are zero but for rounding.
        return np.mean(found[real] == 0), np.linalg.norm(found - exact) / np.linalg.norm(exact)

    share, error = lost(REGULAR, 2**-18)
    assert share > 0.9
    assert error > 0.3
    share, error = lost(UNIT, 1)
    assert share < 0.001
    assert 1e-4 < error < 0.05


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_stochastic_rounding_takes_a_neighbour_and_keeps_the_mean(dtype):
    values = np.float32([0, 1, -2, 1 + 2**-13, 1 - 2**-14, -0.3, 3e-6, 1234.567])
    drawn = np.float64(round_at_random(jnp.tile(values[:, None], (1, 40_000)), dtype, jax.random.key(0)))
    for value, row in zip(values, drawn, strict=True):
        nearest = np.array(value).astype(dtype)
        spacing = float(np.nextafter(abs(nearest), np.array(np.inf, dtype))) - float(abs(nearest))
        assert len(set(row)) == (1 if nearest == value else 2)
        assert np.ptp(row) <= spacing
        assert row.mean() == pytest.approx(value, abs=spacing / 100)


@pytest.fixture(scope="module")
def half(mixture, tmp_path_factory):
    config = tiny_config(
        UNIT, mixture, mp="float16", optimizer=ADAM, steps=40, overlap=4, trainer={"steps_per_dispatch": 7}
    )
    runner = Runner(replace(config, eval=replace(config.eval, steps_per_eval=20)), tmp_path_factory.mktemp("half"))
    assert runner.run() == "success"
    return runner


@pytest.mark.slow
def test_in_float16_it_learns_as_in_float32_one_step_to_a_dispatch(half, tmp_path):
    Runner(replace(half.config, mp="float32"), tmp_path).run(steps_per_dispatch=1)
    assert half.result["eval/loss"] < 0.5 * math.log(33)
    assert [row["step"] for row in read_metrics(half.folder) if "eval/loss" in row] == [20, 40]
    assert_close(losses(half.folder)[:10], losses(tmp_path)[:10], 1e-2)
    assert half.result["eval/loss"] == pytest.approx(read_metrics(tmp_path)[-1]["eval/loss"], abs=0.05)


@pytest.mark.slow
def test_stopped_between_dispatches_it_resumes_bit_for_bit_with_its_rounding(half, tmp_path):
    runner = Runner(half.config, tmp_path, held=[3])
    assert runner.run(stop_after=4) == "stopped"
    assert runner.run() == "success"
    assert (runner.seen[0], losses(tmp_path)) == (18, losses(half.folder))


@pytest.mark.slow
def test_sampling_with_a_cache_gives_the_plain_models_likeliest_tokens(half):
    model = model_on_one_device(half.folder)
    ids = np.array([3, 9, 4, *greedy(model, [3, 9, 4], 6)])[None]
    batch = random_batch(half.config)._replace(tokens=ids, targets=ids, segments=0 * ids, scored=1 + 0 * ids)
    logits = jax.jit(lambda weights: transformer_xl_loss(UNIT, weights, batch)[1])(model.weights)
    assert logits[0, 2:-1].argmax(axis=-1).tolist() == ids[0, 3:].tolist()


@pytest.mark.slow
def test_the_scales_at_the_start_are_near_one_with_unit_scaling_and_not_without(mixture):
    unit, regular = (
        measure_magnitudes(run.update, run.data, run.start)
        for run in (resolve(tiny_config(model, mixture, trainer={"micro_batch_size": 4})) for model in (UNIT, REGULAR))
    )
    places = ["embedding", "0.attention", "0.feed_forward", "1.attention", "1.feed_forward", "final"]
    assert list(unit["activations"]) == list(regular["activation gradients"]) == places
    assert unit["activations"]["final"]["rms"] == pytest.approx(1, abs=1e-3)
    assert all(
        0.2 < each["rms"] < 5 for kind in ("activations", "activation gradients") for each in unit[kind].values()
    )
    assert all(each["rms"] < 0.02 for each in regular["activation gradients"].values())
