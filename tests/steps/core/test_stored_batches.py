"""`load_batch` gives what a step has trained on: under the weights of the step before, it has that step's loss."""

import pickle
from collections import Counter
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from executor import ExecutorStep
from executor.graph import Graph
from executor.planning.plan import Plan
from executor.planning.selection import Selection
from executor.records.state import Result, State, update_state
from infra import InputError
from steps import BatchRamp, CheckpointConfig, Component, Mixture, Portion, branch_step, load_batch, train_step
from tests.support.conversations import random_conversations, write_conversations
from tests.support.training import DENSE, Runner, hooks_of, losses, tiny_config, write_cache

IDS = np.random.default_rng(0).integers(0, 33, 700)
TALKS = random_conversations([5, 9, 4, 7, 12, 6, 8] * 3)


def recorded(step, prefix, has_key=True):
    """Leave the record that the executor would."""
    plan = Plan.of(Graph([step], str(prefix)), Selection.of((), (), ()))
    node = plan.graph.by_step[step]
    update_state(
        node.path, lambda _: State(node.name, node.digest, spec=plan.spec(node), key=node.key if has_key else None)
    )
    return Runner(node.config, node.path)


@pytest.fixture
def parent(tmp_path):
    components = {
        'a "text" [0]': Component(tokens=Portion(write_cache(tmp_path / "text", IDS), 0.25, 1)),
        "talks": Component(tokens=write_conversations(tmp_path / "talks", TALKS)),
    }
    data, model = Mixture(components=components, changes={4: {"talks": 3.0}}), replace(DENSE, num_layers=1)
    settings = {"checkpoints": CheckpointConfig(keep_every=1)}
    return train_step(
        "parent", tiny_config(model, data, steps=6, overlap=2, batch_ramp=BatchRamp(4, 2, 14), trainer=settings)
    )


@pytest.mark.slow
def test_it_follows_ramps_mixtures_conversations_and_branches(parent, tmp_path):
    child = branch_step("child", parent, {"data.changes": {}, "data.components.talks.weight": 0.5}, at=4)
    first, second = recorded(parent, tmp_path), recorded(child, tmp_path)
    first.run()
    before_it_ran = load_batch(second.folder, 6)
    second.run()
    for runner, step in [(first, 2), (second, 5), (first, 5)]:
        texts = [each for each in load_batch(runner.folder, step, checkpoint=step - 1).texts if each.scored]
        found = [each.loss for each in texts]
        assert found == sorted(found, reverse=True)
        assert np.average(found, weights=[each.scored for each in texts]) == pytest.approx(
            losses(runner.folder)[step - 1], rel=1e-5
        )
    assert before_it_ran.texts == load_batch(second.folder, 6).texts != load_batch(first.folder, 6).texts
    assert load_batch(second.folder, 4).texts == load_batch(first.folder, 4).texts

    final = load_batch(first.folder, 2, checkpoint=1).texts
    (tmp_path / first.folder / "result.json").unlink()
    assert [each.loss for each in load_batch(first.folder, 2, checkpoint=1).texts] == [each.loss for each in final]


def test_the_plan_counts_each_component_as_the_batches_hold_it(parent, tmp_path):
    text = parent.config.data.components['a "text" [0]']
    data = Mixture(components={"early": text, "late": replace(text, weight=0)}, changes={4: {"early": 0, "late": 1}})
    run = train_step("run", replace(parent.config, data=data))
    folder = recorded(run, tmp_path).folder
    rows = Counter(
        name
        for step in range(1, 7)
        for _, name in {(each.row, each.component) for each in load_batch(folder, step).texts}
    )
    assert {name: each["tokens"] for name, each in hooks_of(run).describe_work()["sources"].items()} == {
        name: 14 * count for name, count in rows.items()
    }


def test_each_document_has_its_place_in_its_cache(parent, tmp_path):
    run = recorded(train_step("long", replace(parent.config, steps=10**12)), tmp_path).folder
    streams = {'a "text" [0]': IDS, "talks": np.concatenate(TALKS)}
    for step, rows in [(1, 4), (np.float64(3), 6), (10**12, 8)]:
        batch = load_batch(run, step)
        assert batch.tokens.shape == (rows, 16)
        assert sum(each.scored for each in batch.texts) == batch.scored.sum()
        for each in pickle.loads(pickle.dumps(batch.texts)):
            assert each.tokens == streams[each.component][each.start : each.end].tolist() == [*map(int, each.split())]
            assert each.component == "talks" or 0 not in each.tokens[:-1]


@pytest.mark.parametrize("has_key", [True, False], ids=["format 2", "format 1"])
@pytest.mark.parametrize("path", [None, "old/run-final", "{}/outside"])
def test_neither_a_batch_nor_a_replay_is_made_from_other_inputs_than_the_run_read(tmp_path, path, has_key):
    def cache_has(content):
        result = content and Result(content, "success", 0, 0, {}, {})
        update_state(cache.path, lambda _: State(cache.name, cache.digest, result=result))

    prefix, path = tmp_path / "prefix", path and path.format(tmp_path)
    tokens = ExecutorStep("tokens", print, {})
    cache = Graph([tokens], str(prefix)).by_step[tokens]
    write_cache(cache.path, IDS), cache_has("first")
    run = train_step(
        "run", tiny_config(data=Mixture(components={"text": Component(tokens=tokens)})), override_output_path=path
    )
    folder = recorded(run, prefix, has_key).folder
    load = partial(load_batch, folder, 1, prefix=path and prefix)
    other = Mixture(components={"other": Component(tokens=write_cache(tmp_path / "other", IDS))})
    branch = hooks_of(branch_step("branch", run, {"data": other}, at=5), prefix)
    assert load().texts and branch.check_inputs() is None
    for content, fault in [("second", "made anew"), (None, "is gone")]:
        cache_has(content)
        for attempt in (load, branch.check_inputs):
            with pytest.raises(InputError, match=fault):
                attempt()

    def accept_an_edit(state):
        state.spec.code["Mine"] = "x = 1"
        return replace(state, accepted=[replace(state.spec, code={"Mine": "x = 2"})])

    cache_has("first"), update_state(folder, accept_an_edit)
    with pytest.raises(InputError, match="undo the change to Mine"):
        branch.check_inputs()


@pytest.mark.parametrize(
    ("step", "options", "message"),
    [
        (0, {}, "1 or more"),
        (7, {}, "ends at step 6"),
        (1.5, {}, "whole number"),
        (1, {"checkpoint": 3}, "has kept none"),
    ],
)
def test_a_bad_request_gets_a_remedy(parent, tmp_path, step, options, message):
    recorded(parent, tmp_path)
    with pytest.raises(InputError, match=message):
        load_batch("parent", step, prefix=tmp_path, **options)
