"""What IsoFLOP sweeps and ladders train and conclude, given results that follow a known law."""

import json
import math
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest

from executor import InputError
from executor.graph import Graph
from steps import (
    ModelConfig,
    ScalingRules,
    fit_step,
    isoflop_step,
    ladder_step,
    scale_config,
    with_changes,
)
from steps.training.config import update_rule_of
from tests.support.study import Study, law
from tests.support.training import DENSE, MOE, counting_mixture, tiny_config

BUDGETS = [1e12, 1e13, 1e14]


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
    assert (found["conclusion"], found["baseline"], found["warnings"][:-1]) == (conclusion, "baseline", [])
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
    assert partly["warnings"][:-1] == ["at 1.00e+10 FLOPs both arms scale to the same model.num_layers"]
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


RATE = "optimizer.learning_rate"


def mistuned(step, best_rates):
    """The best rate falls with the budget, and a rate of ten times that diverges."""
    best = best_rates[step.name.split("/")[1]] * (update_rule_of(step.config).size.flops / 1e12) ** -0.2
    doublings = math.log2(step.config.optimizer.learning_rate / best)
    return 0.02 * doublings**2 if doublings < 3.3 else None


def test_an_untuned_verdict_says_so_unless_the_rate_is_the_question(arms, config, tmp_path):
    study = Study(tmp_path, speedup=1.5, noise=0.002)
    found = study.findings(step := ladder_step("l", arms, BUDGETS))
    assert "better than baseline at equal FLOPs, but that holds only at these settings" in found["summary"]
    assert "not tuned" in found["caveat"]
    of_rates = ladder_step(
        "l", {"baseline": config, "variant": with_changes(config, {RATE: 0.1, "trainer.micro_batch_size": 2})}, BUDGETS
    )
    assert study.findings(of_rates)["caveat"] is None

    # An earlier release wrote no caveat, so the plan has to warn.
    node = Graph([step], str(tmp_path)).by_step[step]
    assert node.hooks.describe_work() == {}
    Path(node.path, "verdict.json").write_text(json.dumps({"format": 1, "conclusion": "better"}))
    assert "holds only at these settings" in node.hooks.describe_work()["warnings"][0]


def test_tuning_unmasks_a_disguise_and_keeps_a_real_gain(config, tmp_path):
    arms = {"baseline": config, "disguised": with_changes(config, {"optimizer.beta1": 0.8}), "variant": config}
    best_rates = {"baseline": 0.05, "disguised": 0.01, "variant": 0.0005}
    study = Study(tmp_path, speedup=1.5, noise=0.001, penalty=lambda step: mistuned(step, best_rates))
    untuned = study.findings(ladder_step("untuned", {name: arms[name] for name in ("baseline", "disguised")}, BUDGETS))
    assert untuned["conclusion"] == "better"

    study.trained.clear()
    found = study.findings(ladder_step("l", arms, BUDGETS, tune=[RATE]))
    disguised, variant = (found["variants"][label] for label in ("disguised", "variant"))
    assert (disguised["conclusion"], variant["conclusion"], found["variant"]) == ("undecided", "better", "variant")
    assert [disguised["speedup"], variant["speedup"]] == pytest.approx([1, 1.5], rel=0.03)
    assert (found["caveat"], found["warnings"]) == (None, [])
    for label, arm in found["tuning"]["arms"].items():
        wanted = [best_rates[label] * (budget / 1e12) ** -0.2 for budget in BUDGETS]
        assert [each["chosen"][RATE] for each in arm["budgets"]] == pytest.approx(wanted, rel=0.2)
        assert arm["budgets"][-1]["carried"][RATE] == pytest.approx(wanted[-1], rel=0.4)
        assert [each["sensitivity"][RATE] * each["score"] for each in arm["budgets"]] == pytest.approx(
            [0.02] * 3, rel=0.5
        )
        trials = {name: run for name, run in study.trained.items() if f"/{label}/" in name and "-tuning/" in name}
        assert len(trials) == arm["trial_count"] == found["tuning"]["arms"]["baseline"]["trial_count"]
        assert arm["budgets"][-1]["trial_count"] < arm["budgets"][0]["trial_count"]
        judged = [run for name, run in study.trained.items() if f"/{label}/" in name and "-seed" in name]
        assert {run.optimizer.learning_rate for run in judged} == {each["chosen"][RATE] for each in arm["budgets"]}
        assert not {run.seed for run in judged} & {run.seed for run in trials.values()}


def test_a_tuning_that_is_cut_short_is_no_fair_one(arms, tmp_path):
    study = Study(tmp_path, noise=0.001, penalty=lambda step: mistuned(step, {"baseline": 0.5, "variant": 0.01}))
    found = study.findings(ladder_step("l", arms, BUDGETS[:2], tune=[RATE], max_trials=3))
    assert "the tuning of baseline did not end within max_trials" in found["caveat"]


def test_an_arm_is_judged_at_a_width_where_it_was_tuned(arms, tmp_path):
    study = Study(tmp_path, penalty=lambda step: mistuned(step, {"baseline": 0.02, "variant": 0.01}))
    rules = ScalingRules(tokens_per_parameter=100)
    found = study.findings(ladder_step("l", arms, BUDGETS[:2], tune=[RATE], sizes=3, seeds=1, rules=rules))
    for label, arm in found["tuning"]["arms"].items():
        for each, budget in zip(arm["budgets"], ("1e12", "1e13"), strict=True):
            assert each["width"] != rules.width_for(arms[label], each["flops"])
            judged = study.trained[f"l/{label}/{budget}-width{each['width']}-seed1"]
            assert judged.optimizer.learning_rate == each["chosen"][RATE]


def test_variants_share_the_risk_and_the_baseline(arms, config, tmp_path):
    study = Study(
        tmp_path, speedup=1.2, noise=0.005, changes=lambda name: {"outcome": "diverged"} if "/bad/" in name else {}
    )
    alone = study.findings(ladder_step("l", arms, BUDGETS))
    study.trained.clear()
    among = study.findings(ladder_step("l", arms | {"same": config, "bad": config}, BUDGETS))["variants"]
    assert {name.split("/")[1] for name in study.trained} == {"same", "bad"}
    (low, high), (wider_low, wider_high) = alone["interval"], among["variant"]["interval"]
    assert among["variant"]["speedup"] == alone["speedup"]
    assert 1.15 < math.log(wider_high / wider_low) / math.log(high / low) < 1.5
    assert (among["bad"]["speedup"], among["same"]["conclusion"]) == (None, "undecided")


@pytest.mark.parametrize("hardware", [["a GPU"], ["a CPU", "a GPU"], []])
def test_times_on_unlike_hardware_give_no_speedup(arms, tmp_path, hardware):
    study = Study(tmp_path, noise=0.001, changes=lambda name: {"hardware": hardware} if "variant/1e13" in name else {})
    found = study.findings(ladder_step("l", arms, BUDGETS))
    assert (found["time_speedup"], found["time_interval"]) == (None, None)
    assert "there is no speed-up in time" in found["summary"]


def test_a_variant_that_always_diverges_costs_the_others_neither_trials_nor_their_verdict(arms, config, tmp_path):
    def penalty(step):
        return None if "/bad/" in step.name else mistuned(step, {"baseline": 0.01, "variant": 0.01})

    study = Study(tmp_path, speedup=2, noise=0.001, penalty=penalty)
    study.finish(ladder_step("l", arms, BUDGETS[:2], tune=[RATE]))
    study.trained.clear()
    found = study.findings(ladder_step("l", arms | {"bad": config}, BUDGETS[:2], tune=[RATE]))["variants"]
    assert (found["variant"]["conclusion"], found["bad"]["conclusion"]) == ("better", "undecided")
    assert all("/bad/" in name for name in study.trained)
