"""A user's own block is counted, trained, resumed, scored, sampled and exported like the stock one."""

from dataclasses import dataclass, fields, make_dataclass, replace

import jax
import numpy as np
import pytest

from infra import InputError
from infra.fields import ADDED
from steps import CheckpointConfig, MeshConfig, ModelConfig, branch_step, export_step, train_step
from steps.core.axes import by_name, param
from steps.core.batches.inputs import to_batch
from steps.core.inference.finished_model import model_on_one_device
from steps.core.layers import Block
from steps.core.update.trainer import Trainer
from steps.planner import Shape
from steps.training.checks.useless_settings import useless_settings
from steps.training.config import update_rule_of
from tests.support.generation import greedy
from tests.support.own_models import HOOKED, LoopingModel
from tests.support.reference import assert_close, random_batch
from tests.support.training import DENSE, MOE, Runner, losses, read_metrics, tiny_config


@pytest.fixture(scope="module")
def whole(mixture, tmp_path_factory):
    settings = {"checkpoints": CheckpointConfig(every_steps=2), "mesh": MeshConfig(data=2, tensor=2)}
    config = tiny_config(replace(HOOKED, dropout=0.1), mixture, steps=6, trainer=settings)
    runner = Runner(config, tmp_path_factory.mktemp("hooked"))
    assert runner.run() == "success"
    return runner


def test_parameters_and_flops_follow_from_the_declared_weights():
    stock = replace(DENSE, num_layers=3)
    assert HOOKED.parameters == Shape.of(HOOKED).parameters == stock.parameters + 2 * (32 * 32 + 32)
    saved_by_the_window = (16 - 4) * 4 * (4 * 8 + 3)
    assert HOOKED.flops_per_token == stock.flops_per_token + 2 * 2 * 32 * 32 - saved_by_the_window
    assert HOOKED.steps_for(1e12, 8) < stock.steps_for(1e12, 8)


@pytest.mark.parametrize("stock", [DENSE, replace(MOE, num_dense_layers=1, sliding_window=4, window_pattern="GL")])
def test_a_block_that_changes_nothing_has_the_stock_figures(stock):
    class Same(ModelConfig):
        def declare_block(self):
            return type("SameBlock", (Block,), {}).declare(self)

    own = Same(**vars(stock))
    assert (own.parameters, own.flops_per_token) == (stock.parameters, stock.flops_per_token)


def test_a_weight_that_is_used_twice_costs_twice():
    class Twice(Block):
        def __call__(self, x, context):
            return super().__call__(x + self.feed_forward(x, context)[0], context)

    class Model(ModelConfig):
        def declare_block(self):
            return Twice.declare(self)

    assert Model(**vars(DENSE)).flops_per_token == DENSE.flops_per_token + 2 * 2 * 3 * 32 * 48


def test_flops_that_cannot_be_counted_must_be_stated():
    with pytest.raises(InputError, match="a loop of unknown length; state them"):
        LoopingModel(**vars(DENSE)).steps_for(1e12, 8)

    @dataclass(frozen=True, kw_only=True)
    class Stated(LoopingModel):
        @property
        def flops_per_token(self):
            return 1000

    assert Shape.of(Stated(**vars(DENSE))).flops_per_token(16) == 1000
    assert Stated(**vars(DENSE)).steps_for(3 * 1000 * 8 * 16 * 50, 8) == 50


class Extended(Block):
    extra: jax.Array


def model_with(declare):
    return type("Model", (ModelConfig,), {"declare_block": declare})(**vars(DENSE))


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (lambda self: Extended.declare(self, extra=param("state", size=3)), "extra.*next_state"),
        (lambda self: Extended.declare(self, extra=np.zeros(3)), "extra is a ndarray; declare a weight with param"),
        (lambda self: Extended.declare(self, extra=param((3, 3))), "by the names of their axes"),
        (lambda self: Extended.declare(self, extra=param("gains", size=3)), "did you mean 'gain'"),
        (lambda self: Extended, r"MyBlock.declare\(self\)"),
    ],
)
def test_a_mistake_in_a_declaration_is_explained(declare, message):
    with pytest.raises(InputError, match=message):
        _ = model_with(declare).parameters


def test_a_weight_that_is_never_used_is_warned_of():
    config = tiny_config(model_with(lambda self: Extended.declare(self, extra=param(size=3))))
    assert "never uses extra," in next(useless_settings(update_rule_of(config)))
    assert not list(useless_settings(update_rule_of(tiny_config(HOOKED))))


def test_a_misspelt_hook_is_warned_of():
    model = type("Model", (ModelConfig,), {"declare_embeddings": lambda self: None})(**vars(DENSE))
    assert "did you mean declare_embedding?" in next(useless_settings(update_rule_of(tiny_config(model))))


def test_a_rule_cannot_change_a_trained_weight():
    class Counting(Extended):
        def next_state(self, observed, config):
            return replace(self, extra=self.extra + 1)

    config = tiny_config(model_with(lambda self: Counting.declare(self, extra=param("bias", size=3))))
    with pytest.raises(InputError, match="next_state changes extra"):
        Trainer(update_rule_of(config), jax.devices()[:1]).traced()


def test_a_branch_cannot_swap_the_block_by_a_field(mixture):
    @dataclass(frozen=True, kw_only=True)
    class Chosen(ModelConfig):
        kind: str = "First"

        def declare_block(self):
            return type(self.kind, (Block,), {}).declare(self)

    parent = train_step("parent", tiny_config(Chosen(**vars(DENSE)), mixture))
    branch_step("longer", parent, {"model.max_seq_len": 32}, at=5)
    with pytest.raises(InputError, match="another class"):
        branch_step("swapped", parent, {"model.kind": "Second"}, at=5)


@pytest.mark.parametrize("name", [each.name for each in fields(ModelConfig) if ADDED in each.metadata])
def test_a_field_with_the_name_of_an_option_is_refused_unless_it_has_the_options_default(name):
    def with_own_field(value):
        cls = make_dataclass("Mine", [(name, object, value)], bases=(ModelConfig,), frozen=True, kw_only=True)
        return cls(**{field: each for field, each in vars(DENSE).items() if field != name})

    with_own_field(getattr(DENSE, name)).check_config()
    with pytest.raises(InputError, match=f"{name} is an option of every model"):
        with_own_field(0.3).check_config()


@pytest.mark.slow
def test_the_state_follows_its_rule_and_the_term_trains_the_gate():
    config = tiny_config(HOOKED)
    trainer, batch = Trainer(update_rule_of(config), jax.devices()[:1]), random_batch(config)
    batch = batch._replace(scored=0 * batch.scored)  # So only the block's own term has a gradient.
    before = jax.device_get((state := trainer.initial_state()).weights)
    found, gradients = jax.jit(trainer.gradients)(state.weights, batch, np.float32(1))
    after = trainer.step(state, trainer.model.place(batch, 8), np.float32(0.01))[0].weights

    x = before.embedding[batch.tokens]
    assert_close(after.blocks[0].mean[0], 0.1 * x.mean(axis=(0, 1)))
    gate = 1 / (1 + np.exp(-x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-5) @ before.blocks[0].gate[0]))
    first = found.reports[0]
    assert_close([first.metrics["gate"][0], first.losses["gate"][0]], [gate.mean(), 0.5 * (gate**2).mean()])
    assert np.any(gradients.blocks[0].gate) and not np.any(gradients.output)


@pytest.mark.slow
def test_metrics_and_state_survive_a_resume(whole, tmp_path):
    stopped = Runner(whole.config, tmp_path)
    assert (stopped.run(stop_after=2), stopped.run()) == ("stopped", "success")
    assert losses(stopped.folder) == losses(whole.folder)
    rows = read_metrics(whole.folder)
    assert {row["block/layer"] for row in rows} == {1}  # The mean of layers 0 and 2.
    assert rows[0]["block/gate"] == pytest.approx(0.5, abs=0.02)
    assert rows[0]["block/loss/gate"] == pytest.approx(2 * 0.5 * 0.25, rel=0.15)


@pytest.mark.slow
def test_the_checkpoint_has_the_counted_weights_and_samples_as_it_scores(whole):
    model = model_on_one_device(whole.folder, config=whole.config.model)
    weights = by_name(model.weights)
    assert sum(weight.size for weight in weights.values()) == HOOKED.parameters
    assert np.all(np.asarray(weights["blocks.0.mean"]) != 0)
    prompt = [3, 4, 5, 6, 7, 8]
    scores = [model.log_probabilities(to_batch([np.array([*prompt, token])], 16, [-1]))[0, 5] for token in range(33)]
    assert greedy(model, prompt, 1) == [np.argmax(scores)]


def test_an_export_to_hugging_face_is_refused_before_training(mixture):
    with pytest.raises(InputError, match="format='npz'"):
        export_step("exported", train_step("run", tiny_config(HOOKED, mixture)))
