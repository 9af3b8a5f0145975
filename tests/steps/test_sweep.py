"""What a sweep asks for and decides, given results that are written by hand."""

import json
from dataclasses import replace

import pytest
import scipy.stats

from executor import Finished, unversioned, versioned
from executor.graph import Graph
from executor.search import Search
from infra import InputError
from steps import (
    AdamConfig,
    best_step,
    branch_step,
    compare_step,
    grid,
    learning_rate_search,
    seeded_steps,
    train_step,
    with_changes,
)
from steps.training.config import update_rule_of
from tests.support.training import counting_mixture, tiny_config


@pytest.fixture
def config(tmp_path):
    return tiny_config(data=counting_mixture(tmp_path), optimizer=AdamConfig(learning_rate=0.001, warmup=2))


def leave_result(folder, config, loss):
    folder.mkdir(parents=True, exist_ok=True)
    result = {"format": 1, "outcome": "success" if loss else "diverged", "checkpoint": None, "seed": config.seed}
    held_out = {"held_out": {"sequences": 4, "seq_len": 16, "overlap": 0}, "held_out_sets": {}}
    (folder / "result.json").write_text(
        json.dumps(result | held_out | {"eval/loss": loss, "training": vars(update_rule_of(config).size)})
    )
    return result["outcome"]


@pytest.fixture
def decide(tmp_path):
    def decide(step, loss_of):
        def finish(run):
            return Finished(
                run, str(tmp_path / run.name), leave_result(tmp_path / run.name, run.config, loss_of(run.config))
            )

        search = Search(step)
        while not search.decision:
            search.resume(finish)
        return search

    return decide


def key(step):
    return Graph([step], "/prefix").by_step[step].key


@pytest.mark.parametrize(
    ("losses", "options", "tried", "best", "warning"),
    [
        ([3.0, 2.0, 2.04, 2.06, 1.0], {}, 4, 1, ""),
        ([3.0, 2.0, 2.04, 2.06, 1.0, 2.0], {"threshold": 0.1}, 6, 4, ""),
        ([3.0, 2.0, None, 1.0], {}, 3, 1, ""),
        ([2.0, 3.0], {}, 2, 0, "the best rate is the lowest tried; start below 0.001"),
        ([4.0, 3.0, 2.0, 1.0], {"max_trials": 3}, 3, 2, "the best rate is the highest tried; raise max_trials above 3"),
    ],
)
def test_where_the_search_for_a_learning_rate_stops(config, decide, losses, options, tried, best, warning):
    rates = [0.001, 0.003, 0.009, 0.027, 0.081, 0.243]
    search = decide(
        learning_rate_search("lr", config, step=3, **options),
        lambda run: losses[rates.index(run.optimizer.learning_rate)],
    )
    by_hand = [
        train_step(f"lr/learning_rate={rate}", replace(config, optimizer=replace(config.optimizer, learning_rate=rate)))
        for rate in rates
    ]
    assert [*map(key, search.trials)] == [*map(key, by_hand[:tried])]
    assert (key(search.decision.step), "".join(search.decision.warnings)) == (key(by_hand[best]), warning)


def test_repetitions_count_by_their_median_and_the_first_that_held_up_is_taken(config, decide):
    losses = {0.001: [3.0, 0.1, 3.1], 0.002: [None, 2.2, 2.0], 0.004: [None, 0.1, None]}
    search = decide(
        learning_rate_search("lr", config, reps=3), lambda run: losses[run.optimizer.learning_rate][run.seed]
    )
    assert (len(search.trials), search.decision.step.name) == (9, "lr/learning_rate=0.002-seed1")
    with pytest.raises(InputError, match="diverged; lower the learning rate"):
        decide(learning_rate_search("lr", config), lambda run: None)


def test_a_grid_has_readable_names_and_later_steps_take_its_best(config, decide):
    optimizers = {"slow": AdamConfig(learning_rate=1e-4, warmup=2), "fast": AdamConfig(learning_rate=1e-2, warmup=3)}
    runs = grid("grid", config, {"model.num_layers": [1, 3], "optimizer": optimizers}, seeds=2)
    assert [run.name for run in runs["num_layers=3,optimizer=fast"]] == [
        f"grid/num_layers=3,optimizer=fast{end}" for end in ("", "-seed1")
    ]
    assert len({key(run) for group in runs.values() for run in group}) == 8
    best = best_step("best", runs)
    winner = decide(best, lambda run: 9 - run.model.num_layers - run.optimizer.learning_rate + run.seed).decision.step
    assert winner is runs["num_layers=3,optimizer=fast"][0]
    later = Search(branch_step("longer", best, {"steps": 20}))
    later.resume(lambda _: winner)
    assert key(later.decision.step) == key(branch_step("longer", winner, {"steps": 20}))


def test_a_grids_paths_follow_from_its_meaning_and_its_runs_are_scored_alike(config):
    one = grid("grid", config, {"batch_size": [8, 16], "optimizer.weight_decay": [0]})
    other = grid("grid", config, {"optimizer.weight_decay": [0.0], "batch_size": [16, 8]})
    assert {label: key(run) for label, (run,) in one.items()} == {label: key(run) for label, (run,) in other.items()}
    assert len({run.config.eval_sequences for (run,) in one.values()}) == 1


def test_a_grid_can_be_run_as_it_is(config):
    assert len(Graph([grid("grid", config, {"steps": [5, 6]}, seeds=2)], "/prefix").nodes) == 4


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda search: branch_step("b", search, {"stepz": 80}), "did you mean 'steps'"),
        (lambda search: branch_step("c", branch_step("b", search, {"steps": 20}), at=21), "ends at step 20"),
        (lambda search: branch_step("b", search, steps=80), "takes no option steps="),
        (lambda search: with_changes(search, {"steps": 80}), "change a config"),
    ],
)
def test_a_mistake_in_what_follows_a_search_shows_before_it_runs(config, mistake, message):
    with pytest.raises(InputError, match=message):
        mistake(learning_rate_search("lr", config))


def test_a_changed_value_keeps_its_marker():
    changed = with_changes({"a": versioned(1), "b": versioned(1)}, {"a": 2, "b": unversioned(2)})
    assert changed == {"a": versioned(2), "b": unversioned(2)}


def test_a_step_that_waits_for_a_search_keeps_the_arguments_that_it_was_given(config):
    changes, run = {"steps": 20}, train_step("run", config)
    later = Search(branch_step("longer", parent=best_step("best", {"only": run}), changes=changes))
    changes["steps"] = 30
    later.resume(lambda _: run)
    assert later.decision.step.config.steps == 20


@pytest.mark.parametrize(
    ("axes", "message"),
    [
        ({"model.layers": [1]}, "did you mean 'num_layers'"),
        ({"learning_rate": [1]}, "did you mean 'optimizer.learning_rate'"),
        ({"steps": 3}, "must be a list"),
        ({"steps": [3, 3]}, "all different"),
        ({"optimizer": [AdamConfig()]}, "a dict by label"),
        ({"mp": ["../up"]}, "has no spelling"),
        ({"steps.more": [1]}, "has no fields"),
    ],
)
def test_a_bad_grid_gets_a_remedy(config, axes, message):
    with pytest.raises(InputError, match=message):
        grid("grid", config, axes)


@pytest.mark.parametrize(
    ("other", "verdict"), [([2.05, 2.2], "within noise"), ([2.5, 2.6, 2.4, 2.45], "beyond seed noise")]
)
def test_a_comparison_over_seeds_gives_welchs_interval(config, tmp_path, other, verdict):
    losses = {"one": [2.0, 2.1, 1.95], "other": other}
    runs = {label: seeded_steps(label, config, len(each)) for label, each in losses.items()}
    assert key(runs["one"][0]) == key(train_step("one", config))
    graph = Graph([compare := compare_step("compare", runs)], str(tmp_path))
    for label, group in runs.items():
        for run, loss in zip(group, losses[label], strict=True):
            leave_result(tmp_path / graph.by_step[run].key, run.config, loss)
    compare.fn((node := graph.by_step[compare]).config)
    lead = json.loads((tmp_path / node.key / "comparison.json").read_text())["lead"]
    interval = scipy.stats.ttest_ind(other, losses["one"], equal_var=False).confidence_interval()
    assert (lead["of"], lead["by"] - lead["margin"], lead["by"] + lead["margin"]) == (
        "one",
        *map(pytest.approx, interval),
    )
    assert verdict in (tmp_path / node.key / "summary.txt").read_text()


def test_a_comparison_pairs_its_seeds_and_shares_the_risk_among_all_pairs(config, tmp_path):
    losses = {"one": [2.0, 2.3, 1.7], "near": [2.05, 2.36, 1.74], "far": [2.5, 2.2, 2.4]}
    runs = {label: seeded_steps(label, config, 3) for label in losses}
    graph = Graph([compare := compare_step("compare", runs | {"near": runs["near"][::-1]})], str(tmp_path))
    for label, group in runs.items():
        for run, loss in zip(group, losses[label], strict=True):
            leave_result(tmp_path / graph.by_step[run].key, run.config, loss)
    compare.fn((node := graph.by_step[compare]).config)
    leads = json.loads((tmp_path / node.key / "comparison.json").read_text())["leads"]
    for lead, label in zip(leads, ("near", "far"), strict=True):
        interval = scipy.stats.ttest_rel(losses[label], losses["one"]).confidence_interval(1 - 0.05 / 3)
        assert (lead["over"], lead["by"] - lead["margin"], lead["by"] + lead["margin"]) == (
            label,
            *map(pytest.approx, interval),
        )
