"""FP8 matmuls round as the formats say, and no token's result depends on another's."""

from dataclasses import replace

import jax
import ml_dtypes
import numpy as np
import pytest

from executor.graph import Graph
from infra import InputError
from steps import Lora, MeshConfig, train_step
from steps.core.kernels.float8 import float8_matmul
from steps.core.update.trainer import Trainer
from steps.training.config import update_rule_of
from tests.support.reference import assert_close, random_batch
from tests.support.training import DENSE, UNIT, tiny_config

RNG = np.random.default_rng(0)
X, WEIGHT, D_Y = (RNG.standard_normal(shape, np.float32) for shape in [(24, 32), (32, 16), (24, 16)])


@jax.jit
def scaled(x, weight, d_y):
    y, pull = jax.vjp(lambda *inputs: float8_matmul(*inputs, True), x, weight)
    return y, *pull(d_y)


def with_bits(values, bits):
    """Round to so many bits after the leading one, with no limit on the exponent."""
    fraction, exponent = np.frexp(values.astype(np.float64))
    return np.ldexp(np.round(fraction * 2 ** (bits + 1)) / 2 ** (bits + 1), exponent)


@pytest.mark.parametrize("size", [1e-12, 1, 1e9])
def test_tensors_of_any_size_keep_the_formats_bits(size):
    x, weight, d_y = X * np.float32(size), WEIGHT / 50, D_Y * np.float32(1e-7)
    x8, weight8, d_y8 = with_bits(x, 3), with_bits(weight, 3), with_bits(d_y, 2)
    assert_close(scaled(x, weight, d_y), (x8 @ weight8, d_y8 @ weight8.T, x8.T @ d_y8), 1e-4)


def test_an_outlier_changes_no_other_token_and_micro_batches_add_up():
    x, d_y = X.copy(), D_Y.copy()
    x[0, 3], d_y[1, 2], x[2] = 3e4, 2e3, 0
    whole, first, rest = (scaled(x[rows], WEIGHT, d_y[rows]) for rows in (slice(24), slice(12), slice(12, 24)))
    for found, plain in zip(whole[:2], scaled(X, WEIGHT, D_Y), strict=False):
        np.testing.assert_array_equal(found[3:], plain[3:])
    assert_close(np.delete(whole[2], 3, axis=0), np.delete(first[2] + rest[2], 3, axis=0), 1e-6)


@pytest.mark.parametrize("fault", [np.inf, np.nan])
def test_an_overflow_reaches_the_gradients_so_that_a_loss_scale_can_see_it(fault):
    d_y = D_Y.copy()
    d_y[0, 0] = fault
    unscaled = jax.vjp(lambda weight: float8_matmul(X, weight, False), WEIGHT / 5)[1](d_y)[0]
    assert not np.isfinite(scaled(X, WEIGHT, d_y)[2]).all() and not np.isfinite(unscaled).all()


def test_unit_scaling_casts_without_measuring():
    weight = WEIGHT * np.float32(WEIGHT.size**-0.25)
    expected = X.astype(ml_dtypes.float8_e4m3fn).astype(np.float64) @ with_bits(weight, 3)
    assert_close(float8_matmul(X, weight, False), expected, 1e-3)
    program = jax.make_jaxpr(jax.grad(lambda *inputs: float8_matmul(*inputs, False).sum(), (0, 1)))(X, weight)
    assert "reduce_max" not in str(program)


@pytest.mark.slow
@pytest.mark.parametrize("model", [DENSE, UNIT], ids=["scaled", "unit"])
def test_a_model_has_nearly_its_usual_gradients_and_the_same_on_a_mesh(model):
    def gradients(mp, devices=1, **settings):
        config = tiny_config(replace(model, num_layers=1), mp=mp, trainer=settings)
        trainer = Trainer(update_rule_of(config), jax.devices("cpu")[:devices])
        found = jax.jit(trainer.gradients)(trainer.initial_state().weights, random_batch(config), np.float32(1))[1]
        return np.concatenate([np.ravel(each) for each in jax.tree.leaves(found.blocks)])

    def distance(one, other):
        return np.linalg.norm(one - other) / np.linalg.norm(other)

    alone = gradients("matmul=float8")
    assert 0.02 < distance(alone, gradients("float32")) < 0.3
    split = gradients("matmul=float8", 8, mesh=MeshConfig(fsdp=2, context=2, tensor=2), micro_batch_size=1, remat=True)
    assert distance(split, alone) < 0.01


def test_fp8_is_identity_however_it_is_spelled(mixture):
    def path(mp):
        step = train_step("run", tiny_config(data=mixture, mp=mp))
        return Graph([step], "/prefix").by_step[step].path

    assert path("c=bf16,matmul=fp8") == path("matmul=float8, compute=bfloat16") != path("c=bf16")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"mp": "compute=float8"}, "only matmul can be FP8"),
        ({"mp": "matmul=bfloat16"}, "the type of matmul"),
        ({"mp": "matmul=float8", "adapter": Lora()}, "adapter's small change"),
    ],
)
def test_what_cannot_be_in_fp8_is_refused(mixture, changes, message):
    with pytest.raises(InputError, match=message):
        tiny_config(data=mixture, **changes).check_config()
