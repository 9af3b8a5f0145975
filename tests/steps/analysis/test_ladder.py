"""What IsoFLOP sweeps and ladders train and conclude, given results that follow a known law."""

import json
import zlib
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest

from executor import ExecutorStep, Finished, InputError
from executor.graph import Graph
from executor.search import DeferredStep, Search, SearchStep
from executor.step import substitute
from steps import (
    ModelConfig,
    ScalingRules,
    TrainConfig,
    fit_step,
    isoflop_step,
    ladder_step,
    scale_config,
    with_changes,
)
from steps.training.config import update_rule_of
from tests.support.training import DENSE, MOE, counting_mixture, tiny_config

BUDGETS = [1e12, 1e13, 1e14]


def law(parameters, tokens):
    return 1.5 + 40 / parameters**0.3 + 60 / tokens**0.3


class Study:
    """Stands where the executor would. It runs every step but training, whose results it writes from `law`."""

    def __init__(self, folder, *, speedup=1.0, noise=0.0, changes=lambda name: {}):
        self.folder, self.speedup, self.noise, self.changes, self.trained = folder, speedup, noise, changes, {}

    def finish(self, step):
        if isinstance(step, SearchStep):
            search = Search(step)
            while not search.decision:
                search.resume((lambda each: self.finish(each).step) if isinstance(step, DeferredStep) else self.finish)
            return self.finish(search.decision.step)
        folder = self.folder / Graph([step], "/prefix").by_step[step].key
        if not folder.exists():
            folder.mkdir(parents=True)
            if isinstance(step.config, TrainConfig):
                self._train(step, folder)
            else:
                step.fn(substitute(step.config, lambda marker: self._path_of(marker, folder)))
        return Finished(step, str(folder), "success")

    def findings(self, step, name="verdict.json"):
        folder = Path(self.finish(step).path)
        return json.loads((folder / name).read_text()) | {"summary": (folder / "summary.txt").read_text()}

    def _path_of(self, marker, own_folder):
        return self.finish(marker).path if isinstance(marker, ExecutorStep) else str(own_folder)

    def _train(self, step, folder):
        self.trained[step.name] = config = step.config
        is_variant = "/variant/" in step.name
        size, factor = vars(update_rule_of(config).size), self.speedup**0.5 if is_variant else 1
        loss = law(size["parameters"] * factor, size["tokens"] * factor)
        loss += np.random.default_rng(zlib.crc32(step.name.encode())).normal(0, self.noise)
        result = {"format": 1, "outcome": "success", "checkpoint": None, "seed": config.seed, "training": size}
        result |= {"held_out": {"sequences": 4, "seq_len": 16, "overlap": 0}, "held_out_sets": {}}
        result |= {"eval/loss": loss, "eval/bpb": loss / 2} | self.changes(step.name)
        (folder / "result.json").write_text(json.dumps(result))
        (folder / "metrics.jsonl").write_text(json.dumps({"throughput/flops_per_second": 1e9 if is_variant else 4e9}))


@pytest.fixture
def config(tmp_path):
    return tiny_config(data=counting_mixture(tmp_path))


@pytest.fixture
def arms(config):
    return {"variant": with_changes(config, {"optimizer.weight_decay": 0.3}), "baseline": config}


@pytest.mark.parametrize("model", [DENSE, MOE])
@pytest.mark.parametrize("flops", [1e11, 1e14, 1e17])
def test_a_scaled_config_spends_its_budget_near_the_wanted_ratio(config, model, flops):
    scaled = scale_config(replace(config, model=model), flops=flops)
    scaled.model.check_config()
    assert update_rule_of(scaled).size.flops == pytest.approx(flops, rel=0.01)
    assert 20 / 2.5 < update_rule_of(scaled).size.tokens / (scaled.model.flops_per_token / 2) < 20 * 2.5
    assert scaled.model.head_size == model.head_size


def test_the_rules_for_a_width_and_their_replacement(config):
    wide = scale_config(config, width=128)
    shape = wide.model.num_heads, wide.model.kv_heads, wide.model.num_layers, wide.model.intermediate_dim
    assert (shape, wide.optimizer.learning_rate, wide.steps) == ((16, 8, 8, 192), 0.005, config.steps)

    class Shallow(ScalingRules):
        def model_at(self, model, width):
            return replace(super().model_at(model, width), num_layers=1)

    own = scale_config(config, width=128, rules=Shallow(batch_exponent=1))
    assert (own.model.num_layers, own.batch_size, own.eval.eval_batch_size) == (1, 32, 8)
    with pytest.raises(InputError, match="multiple of 8; use 96, not 100"):
        scale_config(config, width=100)


def test_sizes_are_added_until_the_optimum_is_inside_and_a_fit_takes_them_all(config, tmp_path):
    study, rules = Study(tmp_path), ScalingRules(tokens_per_parameter=100)
    sweep = isoflop_step("iso", config, BUDGETS, rules=rules, max_added_sizes=6)
    found = study.findings(sweep, "isoflop.json")
    assert [each["at_edge"] for each in found["budgets"]] == [None] * 3
    assert all(len(each["sizes"]) > 3 for each in found["budgets"])
    assert found["exponent"] == pytest.approx(0.5, abs=0.04)

    count, large = len(study.trained), scale_config(config, flops=1e17)
    fit = study.findings(fit_step("fit", sweep, predict={"large": large}, same_exponent=True), "fit.json")
    assert fit["runs"] == count == len(study.trained)
    expected = law(update_rule_of(large).size.parameters, update_rule_of(large).size.tokens)
    assert fit["predictions"]["large"]["loss"] == pytest.approx(expected, rel=1e-3)

    stuck = study.findings(isoflop_step("iso", config, BUDGETS, rules=rules, max_added_sizes=0), "isoflop.json")
    assert "the best size is the largest tried" in stuck["summary"]


@pytest.mark.parametrize(("speedup", "conclusion"), [(1.5, "better"), (0.7, "worse")])
def test_a_known_speedup(arms, tmp_path, speedup, conclusion):
    found = Study(tmp_path, speedup=speedup, noise=0.002).findings(ladder_step("l", arms, BUDGETS))
    assert (found["conclusion"], found["baseline"], found["warnings"]) == (conclusion, "baseline", [])
    assert found["interval"][0] < found["speedup"] < found["interval"][1]
    assert found["speedup"] == pytest.approx(speedup, rel=0.03)
    assert found["time_speedup"] == pytest.approx(found["speedup"] / 4)
    assert f"Verdict: variant is {conclusion} than baseline" in found["summary"]


def test_seeds_are_added_only_while_it_is_undecided(arms, tmp_path):
    def seeds_and_conclusion(speedup, **options):
        study = Study(tmp_path / f"{speedup}{options}", speedup=speedup, noise=0.01)
        found = study.findings(ladder_step("l", arms, BUDGETS, seeds=2, **options))
        assert len(study.trained) == 6 * found["seeds"]
        return found["seeds"], found["conclusion"]

    assert seeds_and_conclusion(2, max_seeds=12) == (2, "better")
    assert seeds_and_conclusion(1, max_seeds=12) == (12, "undecided")
    assert seeds_and_conclusion(1.03) == (2, "undecided")
    seeds, conclusion = seeds_and_conclusion(1.03, max_seeds=32)
    assert (seeds > 2, conclusion) == (True, "better")


@pytest.mark.parametrize("sizes", [1, 3])
def test_a_further_budget_or_seed_trains_only_its_own_runs(arms, tmp_path, sizes):
    study = Study(tmp_path, noise=0.001)
    study.finish(ladder_step("l", arms, BUDGETS, sizes=sizes))
    for budgets, seeds, mark in (([3e11, *BUDGETS], 3, "/3e11-"), (BUDGETS[::-1], 4, "-seed4")):
        study.trained.clear()
        study.finish(ladder_step("l", arms, budgets, seeds=seeds, sizes=sizes))
        assert study.trained
        assert all(mark in name for name in study.trained)


def test_a_run_that_diverged_leaves_the_verdict_open(arms, tmp_path):
    study = Study(tmp_path, speedup=2, changes=lambda name: {"outcome": "diverged"} if "variant" in name else {})
    found = study.findings(ladder_step("l", arms, BUDGETS, seeds=2, max_seeds=8))
    assert (found["conclusion"], found["speedup"], found["seeds"]) == ("undecided", None, 2)
    assert "diverged" in found["summary"]


@pytest.mark.parametrize("change", [{"tokenizer_digest": "other"}, {"held_out_sets": {"other": "text"}}])
def test_stored_scores_of_different_text_give_no_verdict(arms, tmp_path, change):
    study = Study(tmp_path, changes=lambda name: change if "variant" in name else {})
    with pytest.raises(InputError, match="stored scores of different text"):
        study.finish(ladder_step("l", arms, BUDGETS))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"budgets": [1e12]}, "2 or more budgets"),
        ({"budgets": np.array([10**12, 1001 * 10**9])}, r"10% apart, not \[1e12, 1.001e12\]"),
        ({"budgets": 1e12}, "budgets are a list"),
        ({"budgets": [1, 2]}, "buy only"),
        ({"seeds": 3, "max_seeds": 2}, "max_seeds"),
        ({"sizes": 2}, "sizes, unless it is 1"),
        ({"arms": {"one": None}}, "takes two configs"),
    ],
)
def test_a_ladder_that_cannot_work_is_refused_at_once(arms, options, message):
    with pytest.raises(InputError, match=message):
        ladder_step("l", **{"arms": arms, "budgets": BUDGETS} | options)


def test_the_arms_take_turns(arms):
    names = [node.name for node in Graph([ladder_step("l", arms, BUDGETS)], "/prefix").nodes if "-seed" in node.name]
    assert [name.split("/")[1] for name in names] == ["baseline", "variant"] * 9


def test_a_difference_that_scaling_erases_is_not_passed_off_as_none(config, tmp_path):
    def ladder(changes):
        return ladder_step("l", {"baseline": deep, "variant": with_changes(deep, changes)}, [1e10, 1e15])

    deep = with_changes(config, {"model.hidden_dim": 256, "model.num_heads": 16, "model.num_layers": 4})
    with pytest.raises(InputError, match=r"at 1.00e\+10 FLOPs both arms scale to the same model.num_layers"):
        ladder({"model.num_layers": 5})
    partly = Study(tmp_path, noise=0.001).findings(ladder({"model.num_layers": 5, "optimizer.weight_decay": 0.3}))
    assert partly["warnings"] == ["at 1.00e+10 FLOPs both arms scale to the same model.num_layers"]
    assert Study(tmp_path, noise=0.001).findings(ladder({}))["warnings"] == []


@pytest.mark.slow
@pytest.mark.parametrize("sizes", [1, 3])
def test_a_layer_of_ones_own_that_scaling_erases_is_refused(config, sizes):
    @dataclass(frozen=True, kw_only=True)
    class EachNth(ModelConfig):
        every: int

        def declare_layer(self, layer):
            from steps.core.layers import Block, Mlp

            return Block.declare(self, feed_forward=Mlp.declare(self, 8)) if (layer + 1) % self.every == 0 else None

    deep = with_changes(config, {"model.hidden_dim": 256, "model.num_heads": 16, "model.num_layers": 4})
    third, fourth = (replace(deep, model=EachNth(**vars(deep.model), every=every)) for every in (3, 4))
    for baseline, difference in ((deep, "model.block"), (third, "model.every")):
        with pytest.raises(InputError, match=f"both arms scale to the same {difference}, so nothing is left"):
            ladder_step("l", {"baseline": baseline, "variant": fourth}, [1e10, 1e15], sizes=sizes)
