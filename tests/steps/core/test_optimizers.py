"""Groups of weights, ramps, and a user's own rule, each against plain optax on one weight."""

from dataclasses import dataclass, replace

import jax
import numpy as np
import optax
import optax.contrib
import pytest

from infra import InputError
from steps import AdamConfig, MeshConfig, MuonConfig, OptimizerConfig, Ramp, WeightGroup, branch_step, train_step
from steps.core.axes import by_name
from steps.core.model.parts import Parts
from steps.core.update.by_layer import depends_on_stacking
from steps.core.update.optimizers import settings_at, transformation_at
from steps.training.config import length_of
from tests.support.reference import assert_close
from tests.support.training import DENSE, MOE, Runner, hooks_of, losses, tiny_config

PARAMS = Parts(DENSE).params
GROUPED = AdamConfig(
    learning_rate=0.01,
    groups={
        "matrices": WeightGroup(roles="matrix", rule=MuonConfig(ramps={"momentum": Ramp(start=0.5, over=2)})),
        "outputs": WeightGroup(names=["output", "*.out"], rate_factor=3),
        "frozen": WeightGroup(roles=["embedding"], rate_factor=0),
    },
)


@dataclass(frozen=True, kw_only=True)
class PlainMuon(OptimizerConfig):
    def build(self, learning_rate, params):
        return optax.contrib.muon(learning_rate)


@dataclass(frozen=True, kw_only=True)
class Lion(OptimizerConfig):
    def build(self, learning_rate, params):
        decays = jax.tree.map(lambda param: param.decays, params)
        return optax.lion(learning_rate, weight_decay=self.weight_decay, mask=lambda _: decays)


def random_trees():
    rng = np.random.default_rng(0)
    return [jax.tree.map(lambda each: rng.standard_normal(each.shape, np.float32), PARAMS) for _ in range(3)]


def second_update(at_step, weights, *gradients):
    @jax.jit
    def run(weights, gradients):
        state = at_step(1).update(gradients[0], at_step(1).init(weights), weights)[1]
        return at_step(2).update(gradients[1], state, weights)

    with jax.numpy_rank_promotion("allow"):
        return run(weights, gradients)


def updated_by(optimizer, trees):
    length = length_of(tiny_config())
    return second_update(lambda step: transformation_at(step, 0.01, optimizer, length, PARAMS), *trees)


@pytest.mark.slow
def test_each_group_has_its_rule_its_rate_and_its_ramp():
    trees = random_trees()
    found = by_name(updated_by(GROUPED, trees)[0])

    def alone(name, at_step, row=...):
        assert_close(found[name][row], second_update(at_step, *(by_name(tree)[name][row] for tree in trees))[0], 1e-4)

    alone("blocks.attention.out", lambda _: optax.adamw(0.03, 0.9, 0.95, weight_decay=0.1))
    alone("final_norm.gain", lambda _: optax.adam(0.01, 0.9, 0.95))
    momentum = {1: 0.5, 2: 0.725}
    alone(
        "blocks.attention.key",
        lambda n: optax.contrib.muon(0.01, beta=momentum[n], weight_decay=0.1, consistent_rms=0.2),
        1,
    )
    assert not np.any(found["embedding"])


@pytest.mark.slow
def test_a_users_rule_sees_each_layers_own_weights():
    trees = random_trees()
    found = by_name(updated_by(PlainMuon(), trees)[0])
    for name in ("blocks.attention.key", "blocks.attention_norm.gain"):
        expected, _ = second_update(lambda _: optax.contrib.muon(0.01), *(by_name(tree)[name][1] for tree in trees))
        assert_close(found[name][1], expected, 1e-4)
    with jax.numpy_rank_promotion("allow"):
        assert depends_on_stacking(lambda params: PlainMuon().build(1.0, params), PARAMS)


def test_an_elementwise_rule_keeps_its_result_and_the_keys_of_its_checkpoints():
    trees = random_trees()
    found, whole = updated_by(Lion(), trees), second_update(lambda _: Lion().build(0.01, PARAMS), *trees)
    assert list(by_name(found)) == list(by_name(whole))
    assert_close(found, whole, 1e-6)
    assert not depends_on_stacking(lambda params: Lion().build(1.0, params), PARAMS)


@pytest.mark.parametrize(
    ("ramp", "expected"),
    [
        (Ramp(start=0.5, over=4), [0.5, 0.6, 0.7, 0.8, 0.9, 0.9, 0.9, 0.9, 0.9, 0.9]),
        (Ramp(end=0.0), [0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3, 0.2, 0.1, 0]),
        (Ramp(end=0.5, after=0.5, over=3, curve="cosine"), [0.9] * 6 + [0.8, 0.6, 0.5, 0.5]),
    ],
)
def test_a_ramp(ramp, expected):
    rule, length = AdamConfig(ramps={"beta1": ramp}), length_of(tiny_config())
    assert settings_at(np.arange(1, 11), rule, length).beta1.tolist() == pytest.approx(expected, abs=1e-6)


def test_the_plan_shows_each_groups_weights(mixture):
    work = hooks_of(train_step("run", tiny_config(MOE, mixture, optimizer=GROUPED))).describe_work()
    groups = {topic: figures for topic, figures in work.items() if topic.startswith("group ")}
    assert groups["group outputs"]["summary"] == "AdamConfig at 0.03 for 3,104 weights in blocks.attention.out, output"
    assert "blocks.feed_forward.router" in groups["group others"]["weights"]
    assert sum(each["parameters"] for each in groups.values()) == MOE.parameters


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"groups": {"a": WeightGroup(names="blocks.atention.*")}}, "no weight has the name.*blocks.attention."),
        ({"groups": {"a": WeightGroup(roles="router")}}, "no weight is left for the group 'a'"),
        ({"groups": {"a": WeightGroup(names="*.up"), "b": WeightGroup(names="blocks.*")}}, "in both the groups"),
        ({"groups": {"a": WeightGroup(roles="matrices")}}, "did you mean 'matrix'"),
        ({"groups": {"a": WeightGroup(roles="gain", rule=MuonConfig(learning_rate=0.02))}}, "a rate_factor"),
        ({"groups": {"a": WeightGroup(roles="gain", rule=AdamConfig(warmup=3))}}, "warmup is for the whole run"),
        ({"ramps": {"momentum": Ramp(start=0.5)}}, "the setting of a ramp"),
        ({"ramps": {"beta1": Ramp(end=1.5)}}, "beta1"),
        ({"ramps": {"beta1": Ramp(over=3)}}, "needs a start"),
    ],
)
def test_a_mistake_is_explained(changes, message, mixture):
    with pytest.raises(InputError, match=message):
        hooks_of(train_step("run", tiny_config(DENSE, mixture, optimizer=AdamConfig(**changes)))).describe_work()


def test_a_branch_keeps_the_groups_of_its_parent(mixture):
    parent = train_step("parent", tiny_config(DENSE, mixture, optimizer=GROUPED))
    branch_step("slower", parent, {"optimizer.learning_rate": 0.001}, at=5)
    ramped = train_step("ramped", tiny_config(DENSE, mixture, optimizer=AdamConfig(ramps={"beta1": Ramp(end=0.5)})))
    assert "beta1 may jump at step 5" in " ".join(
        branch_step("longer", ramped, {"steps": 20}, at=5).config.branch.warnings
    )
    with pytest.raises(InputError, match="cannot take over the state"):
        branch_step("ungrouped", parent, {"optimizer.groups": {}}, at=5)


@pytest.mark.slow
def test_groups_with_a_users_rule_resume_on_another_mesh(mixture, tmp_path):
    groups = GROUPED.groups | {"matrices": WeightGroup(roles=["matrix", "gain"], rule=PlainMuon())}
    config = tiny_config(DENSE, mixture, steps=4, optimizer=replace(GROUPED, groups=groups))
    whole, stopped = Runner(config, tmp_path / "whole"), Runner(config, tmp_path / "stopped")
    with jax.numpy_rank_promotion("allow"):
        assert (whole.run(), stopped.run(stop_after=1)) == ("success", "stopped")
        assert stopped.run(mesh=MeshConfig(fsdp=2, tensor=2)) == "success"
    assert_close(losses(stopped.folder), losses(whole.folder))
