"""Runs that start from another's checkpoint, in this process."""

import json
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import jax
import pytest

from executor.graph import Graph
from infra import InputError
from steps import (
    AdamConfig,
    CheckpointConfig,
    Component,
    Lora,
    MegatronSchedule,
    Mixture,
    ModelConfig,
    branch_step,
    train_step,
)
from steps.core.inference.finished_model import model_on_one_device
from steps.core.layers import Block
from steps.core.loop.checkpoints import load
from steps.core.update.trainer import Trainer
from steps.training.config import update_rule_of
from tests.support.reference import assert_close
from tests.support.training import DENSE, Runner, hooks_of, losses, read_metrics, tiny_config, write_cache

COOLING = AdamConfig(learning_rate=1e-2, warmup=2, decay=3)


@pytest.fixture(scope="module")
def family(mixture, tmp_path_factory):
    """A finished parent, and a function that trains a step below it."""
    prefix = str(tmp_path_factory.mktemp("family"))

    def train(step, **options):
        node = Graph([step], prefix).by_step[step]
        (runner := Runner(node.config, node.path, **options)).run()
        return runner

    settings = {"checkpoints": CheckpointConfig(every_steps=3, keep_last=1)}
    parent = train_step("parent", tiny_config(data=mixture, optimizer=COOLING, trainer=settings))
    return parent, train(parent, held=[4]), train


def assert_same_end(one, other):
    assert losses(one.folder) == losses(other.folder)
    assert one.result["eval/loss"] == other.result["eval/loss"]
    assert_close(model_on_one_device(one.folder).weights, jax.device_get(model_on_one_device(other.folder).weights), 0)


def test_the_start_of_decay_and_a_held_step_are_saved_and_outlive_pruning(family):
    assert family[1].kept == ["step-0000004-epoch-1", "step-0000007-epoch-1-kept", "step-0000010-epoch-1"]


def test_a_branch_that_changes_nothing_is_its_parent_bit_for_bit(family):
    parent, trained, train = family
    same = train(branch_step("same", parent, at=4))
    assert same.seen == [5, 6, 7, 8, 9, 10]
    assert_same_end(same, trained)


@pytest.mark.slow
def test_a_run_extended_from_where_its_decay_began_is_the_longer_run(family):
    parent, trained, train = family
    extended, scratch = (
        train(branch_step("longer", parent, {"steps": 14})),
        train(train_step("scratch", replace(parent.config, steps=14))),
    )
    assert (extended.seen[0], scratch.seen[0]) == (8, 1)
    assert_same_end(extended, scratch)

    def advice(steps, *also_changed):
        return hooks_of(train_step("other", replace(parent.config, steps=steps))).advise(
            {"steps", *also_changed}, trained.folder
        )

    assert 'EARLIER_RUN, {"steps": 14}, at=7)' in advice(14)[0]
    assert "at=4" in advice(8)[0]
    assert "kept no checkpoint" in advice(5)[0]
    assert advice(14, "seed") == []


def test_with_weights_alone_the_steps_the_data_and_the_optimizer_start_again(family):
    parent, trained, train = family
    still = train(branch_step("still", parent, {"steps": 1, "optimizer.learning_rate": 0.0}, weights_only=True))
    (row,) = read_metrics(still.folder)
    assert (row["step"], row["eval/loss"]) == (1, trained.result["eval/loss"])


def test_the_plan_counts_the_parents_steps_as_they_were_and_warns_of_seams(mixture):
    parent = train_step("parent", tiny_config(data=mixture, optimizer=COOLING))

    def work(changes, **options):
        return hooks_of(branch_step("branch", parent, changes, **options)).describe_work()

    wider = work({"batch_size": 32, "model.rope_theta": 5e5})
    assert (wider["training"]["tokens"], wider["warnings"]) == ((7 * 8 + 3 * 32) * 16, [])
    assert "jumps from 0.00325 to 0.01 at step 9" in work({"steps": 20}, at=9)["warnings"][0]
    assert "may repeat text" in work({"seed": 1})["warnings"][0]


def test_a_blocks_weights_are_never_cut_to_fit(family):
    folder = f"{family[1].folder}/{family[1].result['checkpoint']}"
    narrower = Trainer(
        update_rule_of(tiny_config(replace(DENSE, intermediate_dim=8))), jax.devices()[:1]
    ).abstract_state.weights
    with pytest.raises(ValueError, match="shape"):
        load(folder, {"weights": narrower})


def test_a_branch_that_is_declared_while_its_parent_trains_is_noticed(mixture, tmp_path, monkeypatch):
    monkeypatch.setattr("steps.core.loop.cadence._KEEP_REQUEST_SECONDS", 0)
    runner = Runner(tiny_config(data=mixture, optimizer=COOLING), tmp_path)
    runner.held = SimpleNamespace(copy=lambda: {6} if runner.seen else set())
    runner.run(checkpoints=CheckpointConfig(keep_last=1))
    assert runner.kept[0] == "step-0000006-epoch-1"


def test_the_plan_shows_the_cost_of_a_replay(family):
    parent, trained, _ = family

    def work(at, *changes, **options):
        return hooks_of(
            branch_step("late", parent, *changes, at=at, **options), trained.folder.rpartition("/")[0]
        ).describe_work()

    late, a_step = work(6), parent.config.spent_by(1)[1]
    assert (late["replay"]["steps"], late["replay"]["flops"], late["warnings"]) == (2, 2 * a_step, [])
    assert late["estimate"]["device_hours"] == pytest.approx(work(4)["estimate"]["device_hours"])
    assert (work(3)["replay"]["steps"], "replay" in work(7)) == (3, False)
    assert "replay" not in hooks_of(branch_step("early", parent, at=6)).describe_work()
    assert "use at=4 or 7 or 10" in work(6, {"adapter": Lora(rank=2)}, weights_only=True)["warnings"][0]


def test_a_replay_has_the_parents_settings_and_resumes(family):
    parent, trained, train = family
    changes = {"optimizer.learning_rate": 3e-3, "seed": 1}
    direct = train(branch_step("direct", parent, changes, at=4))
    elsewhere = train_step("forgetful", parent.config)
    node = Graph(
        [step := branch_step("replayed", elsewhere.nonblocking(), changes, at=4)], trained.folder.rpartition("/")[0]
    ).by_step[step]
    assert (
        Runner(node.config.branch.parent, node.config.branch.run).run(stop_after=1, checkpoints=CheckpointConfig())
        == "stopped"
    )
    replayed = Runner(node.config, node.path)
    assert (replayed.run(stop_after=-1), replayed.kept) == ("stopped", ["replay/step-0000003-epoch-1"])
    assert (replayed.run(), replayed.seen) == ("success", [4, 5, 6, 7, 8, 9, 10])
    assert_same_end(replayed, direct)


@pytest.mark.slow
def test_a_skipped_step_trains_nothing_and_moves_no_other_batch(family):
    parent, trained, train = family
    still = {"optimizer.learning_rate": 0.0, "trainer.steps_per_dispatch": 3}
    frozen = train(branch_step("frozen", parent, still, at=2))
    skipping = train(step := branch_step("skipping", parent, still, at=2, skip=[10, 5, 4]))
    rows, every = ({row["step"]: row for row in read_metrics(each.folder)} for each in (skipping, frozen))
    assert skipping.seen == [1, 2, 3, 6, 7, 8, 9]
    assert [rows[step]["train/loss"] for step in skipping.seen] == [every[step]["train/loss"] for step in skipping.seen]
    assert 4 not in rows and "train/loss" not in rows[5] and rows[5]["eval/loss"] == every[5]["eval/loss"]
    assert (skipping.result["step"], skipping.result["training"]["tokens"]) == (10, 7 * 8 * 16)
    assert losses(trained.folder)[:2] == [rows[step]["train/loss"] for step in (1, 2)]

    further = train(branch_step("further", step, skip=[7]))  # This replays a branch that has replayed its own parent.
    assert further.seen == [3, 6, 8, 9]
    assert further.result["training"]["tokens"] == 6 * 8 * 16


def test_an_inherited_step_is_taken_from_the_ancestor(mixture):
    parent = train_step("parent", tiny_config(data=mixture, optimizer=COOLING))
    first = branch_step("first", parent, skip=[6])
    again = branch_step("again", first, skip=[3]).config.branch
    assert (again.run, again.step, again.skip) == (parent, 2, (3, 6))
    assert not branch_step("again", branch_step("first", parent.nonblocking(), skip=[6]), skip=[3]).config.branch.waits
    assert hooks_of(branch_step("again", first, skip=[6, 7])).describe_work()["training"]["tokens"] == 8 * 8 * 16
    assert branch_step("shorter", first, {"steps": 5}, at=2).config.branch.skip == ()
    with pytest.raises(InputError, match="use at=7, or branch from parent"):
        branch_step("again", branch_step("longer", parent, {"steps": 20}), skip=[3])
    paths = {
        Graph([step], "/prefix").by_step[step].path
        for step in (first, branch_step("first", parent.nonblocking(), at=5, skip=(6, 6)))
    }
    assert len(paths) == 1


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"model.hidden_dim": 64}, {"weights_only": True}, "set hidden_dim=32"),
        ({"steps": 7}, {}, "must exceed 7"),
        ({"optimizer.learning_rat": 1}, {}, "did you mean 'learning_rate'"),
        ({"optimizer.lr_schedule": "constant"}, {}, "decay=3 would do nothing"),
        ({}, {"at": 11}, "ends at step 10"),
        ({}, {"at": -1}, "0 or more"),
        ({}, {"at": 5, "skip": [5]}, "use at=4"),
        ({}, {"at": 5, "skip": [11]}, "cannot skip 11"),
        ({}, {"skip": [11]}, "no step 11 to skip"),
        ({}, {"skip": 5}, "a list of steps"),
        ({}, {"skip": ["5"]}, "a whole number"),
        ({}, {"skip": range(1, 10**12)}, "at most 100,000"),
        ({}, {"skip": [5], "weights_only": True}, "drop one"),
    ],
)
def test_a_bad_branch_gets_a_remedy(mixture, changes, options, message):
    parent = train_step("parent", tiny_config(data=mixture, optimizer=COOLING))
    with pytest.raises(InputError, match=message):
        Graph([branch_step("branch", parent, changes, **options)], "/prefix")


@pytest.mark.parametrize(
    "optimizer",
    [
        COOLING,
        AdamConfig(warmup=5),
        AdamConfig(warmup=0.1, decay=0.25, lr_schedule="linear"),
        AdamConfig(schedule=MegatronSchedule(batch_size=8, style="cosine", warmup_samples=24, decay_samples=320)),
        AdamConfig(
            schedule=MegatronSchedule(batch_size=8, style="WSD", warmup_samples=20, decay_samples=320, wsd_samples=84)
        ),
    ],
)
def test_decay_starts_after_the_last_step_at_the_peak(optimizer):
    rates = {step: optimizer.learning_rate_at(step, 40) for step in range(1, 41)}
    assert optimizer.decay_start(40) == max(
        step for step, rate in rates.items() if rate == pytest.approx(max(rates.values()))
    )


def test_a_branch_on_new_data_starts_at_its_beginning_and_is_charged_its_own_tokens(family, tmp_path):
    parent, _, train = family
    new = Mixture(components={"counting": Component(tokens=write_cache(tmp_path, [*range(33)] * 20))})
    branch = train(step := branch_step("new", parent, {"data": new, "steps": 9}))
    position = json.loads(Path(branch.folder, branch.result["checkpoint"], "files.json").read_text())["drawn"]
    assert position == {"counting": 2 * 8}

    def charged(step):
        return hooks_of(step).describe_work()["sources"]["counting"]["tokens"]

    assert charged(step) == 2 * 8 * 16
    assert charged(branch_step("on", step, {"steps": 12, "batch_size": 16}, at=9)) == (2 * 8 + 3 * 16) * 16
    again = replace(parent.config.data, components={"counting": replace(parent.config.data.components["counting"])})
    assert charged(branch_step("same", parent, {"data": again})) == 10 * 8 * 16


def test_a_branch_cannot_swap_the_block(mixture):
    class Other(ModelConfig):
        def declare_block(self):
            return Block.declare(self)

    parent = train_step("parent", tiny_config(data=mixture, optimizer=COOLING))
    with pytest.raises(InputError, match="the block of its parent"):
        branch_step("branch", parent, {"model": Other(**vars(DENSE))})


def test_an_average_of_mostly_initial_weights_is_warned_of(mixture):
    def warnings(step):
        return hooks_of(step).describe_work()["warnings"]

    def run(beta):
        return train_step("run", tiny_config(data=mixture, steps=100, optimizer=COOLING, trainer={"ema_beta": beta}))

    assert "still 90% the weights that it started from; lower ema_beta to 0.95" in warnings(run(0.999))[0]
    assert warnings(run(0.95)) == warnings(branch_step("keeps", run(0.95))) == []
    assert "after 3 steps" in warnings(branch_step("begins", run(None), {"trainer.ema_beta": 0.95}))[0]
