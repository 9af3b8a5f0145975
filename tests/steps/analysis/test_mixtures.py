"""The search for a mixture, on runs that follow a known law, and `stepstone fit --mixture` on published runs."""

import json
import math
from dataclasses import replace

import numpy as np
import pytest
import scipy.stats

from executor import InputError
from steps import (
    Component,
    Mixture,
    branch_step,
    compare_step,
    ladder_step,
    mixture_step,
    scale_config,
    train_step,
    tune_step,
    with_changes,
)
from steps.command import main
from tests.support.shared_data import shared_file
from tests.support.study import Study
from tests.support.training import hooks_of, tiny_config, write_cache

BEST = {"code": 0.2, "web": 0.3, "wiki": 0.5}


def cross_entropy(step):
    """It is least at the weights `BEST`."""
    shares = step.config.data.shares(1)
    return -0.3 * sum(best * math.log(shares[name] + 0.01) for name, best in BEST.items())


@pytest.fixture
def config(tmp_path):
    sizes = {"code": 40_000, "web": 40_000, "wiki": 2_000, "held": 100}
    caches = {name: write_cache(tmp_path / name, np.arange(size) % 33) for name, size in sizes.items()}
    components = {name: Component(tokens=caches[name], weight=8 if name == "web" else 1) for name in BEST}
    return tiny_config(data=Mixture(components=components, validation={"held": caches["held"]}))


@pytest.fixture
def study(tmp_path):
    return Study(tmp_path / "outputs", noise=0.001, penalty=cross_entropy)


def test_the_best_mixture_is_found_within_the_epochs_and_holds_a_larger_run_to_them(config, study):
    assert study.decision(mixture_step("m", config)).step.config.data.shares(1) == pytest.approx(BEST, abs=0.04)
    found = study.last_file("mixture.json")
    assert found["is_confirmed"] and found["proposed"]["score"] == pytest.approx(
        found["proposed"]["predicted"], abs=0.01
    )
    assert study.trained["m/proposed"].seed == study.trained["m/given"].seed != study.trained["m/proxy1"].seed

    study.trained.clear()
    limited = mixture_step("m", config, tokens=40_000)  # Four epochs of wiki are a fifth of that.
    large = study.decision(train_step("large", replace(config, data=limited, steps=312))).step
    assert list(study.trained) == ["m/proposed"]
    assert large.config.data.shares(1) == pytest.approx({"code": 0.32, "web": 0.48, "wiki": 0.2}, abs=0.03)
    assert study.last_file("mixture.json")["at_limit"] == ["wiki"]
    hooks_of(large).check_inputs()
    longer = study.decision(train_step("large", replace(config, data=limited, steps=400))).step
    with pytest.raises(InputError, match=r"wiki may be read 4 times.*5\.12 times.*tokens=51200"):
        hooks_of(longer).check_inputs()
    assert "wiki may be read 4 times" in hooks_of(longer).describe_work()["warnings"][-1]


def test_too_little_text_is_refused_before_any_run(config, study):
    with pytest.raises(InputError, match="within their max_epochs the sources give 82"):
        study.decision(mixture_step("m", config, tokens=1e6, max_epochs=1))
    assert not study.trained


def test_a_proposal_that_fails_its_confirmation_is_not_used(config, tmp_path):
    study = Study(
        tmp_path,
        penalty=lambda step: None if step.name == "m/proxy3" else cross_entropy(step) + (step.name == "m/proposed"),
    )
    decision = study.decision(mixture_step("m", config))
    assert decision.step.config.data.shares(1) == config.data.shares(1)
    assert "not confirmed" in decision.summary and "1 of the 20 proxy runs diverged" in decision.warnings[0]


def test_more_runs_keep_the_earlier_ones_and_the_target_can_be_a_function(config, study):
    study.decision(mixture_step("m", config, runs=8))
    study.trained.clear()
    worst = study.decision(mixture_step("m", config, runs=9, metric=lambda run: run["eval/loss"], maximize=True))
    assert [name for name in study.trained if "proxy" in name] == ["m/proxy9"]
    assert cross_entropy(worst.step) > cross_entropy(train_step("given", config))


def test_studies_wait_for_the_mixture(config, study):
    searched = replace(config, data=mixture_step("m", config, max_epochs={}))
    wanted = study.decision(searched.data).step.config.data
    arms = {"baseline": config, "variant": searched}
    assert study.findings(ladder_step("l", arms, [1e10, 1e11], seeds=2))["conclusion"] == "better"
    assert study.finish(tune_step("t", searched, ["optimizer.learning_rate"])).step.config.data == wanted
    assert study.finish(train_step("wide", scale_config(searched, flops=1e11))).step.config.data == wanted
    runs = {label: train_step(label, each) for label, each in arms.items()}
    assert study.decision(compare_step("c", runs)).step.config.runs["variant"][0].config.data == wanted


@pytest.fixture
def fit(capsys):
    def fit(*arguments, status=0):
        found, shown = main(["fit", *map(str, arguments), "--mixture", "--json"]), capsys.readouterr()
        assert found == status, shown.err
        return shown.err if status else json.loads(shown.out)

    return fit


@pytest.mark.slow
def test_the_law_ranks_the_published_runs(fit):
    """The runs are those of the RegMix authors (arXiv 2407.01492)."""
    train, test = (shared_file(f"tuning/mixtures-{part}.csv") for part in ("train", "test"))
    found = fit(train, "--candidates", test)
    correlation = scipy.stats.spearmanr(found["predictions"], np.loadtxt(test, delimiter=",", skiprows=1)[:, -1])[0]
    assert correlation >= 0.99 and max(found["best"], key=found["best"].get) == "pile_cc", correlation


def test_candidates_go_by_the_names_of_columns_and_by_shares(fit, tmp_path):
    rows = [f"{n},{n / 10},{1 - n / 10},{3 - math.log(n / 10 + 0.1) - math.log(1.1 - n / 10) / 3}" for n in range(11)]
    (runs := tmp_path / "runs.csv").write_text("\n".join(["run,Web,code,loss", *rows]))
    (tmp_path / "shares.csv").write_text("web,code\n0.25,0.75\n1,0\n")
    (tmp_path / "percent.csv").write_text("code,Web\n75%,25%\n0,100\n")
    found = fit(runs, "--candidates", tmp_path / "shares.csv")
    assert found["predictions"] == pytest.approx([4.104, 3.672], abs=0.05)
    assert found["best"] == pytest.approx({"Web": 0.8, "code": 0.2}, abs=0.05)
    assert fit(runs, "--candidates", tmp_path / "percent.csv") == found
    for text, message in (("web,code,books\n1,1,1", "no run"), ("web\n1", "'code'"), ("web,code\n-1,2", "0 or more")):
        (tmp_path / "bad.csv").write_text(text)
        assert message in fit(runs, "--candidates", tmp_path / "bad.csv", status=2)


def test_a_column_is_a_source_if_it_completes_the_weights(fit, tmp_path):
    rows = [f"{n / 10},{n % 3 / 100},{1 - n / 10 - n % 3 / 100},{3 + n % 4}" for n in range(9)]
    (runs := tmp_path / "runs.csv").write_text("\n".join(["web,code,comments,loss", *rows]))
    assert fit(runs)["best"].keys() == {"web", "code", "comments"}
    for name, cell in (("quality", lambda n: n), ("tokens", lambda n: 10**9)):
        runs.write_text("\n".join([f"web,code,wiki,loss,{name}", *(f"{row},{cell(n)}" for n, row in enumerate(rows))]))
        assert f"{name!r} seems to be no source's weight" in fit(runs, status=2)


def test_the_mixtures_own_limits_hold_and_a_branch_counts_what_its_parent_has_read(config, study):
    limited = with_changes(config, {"data.max_epochs": {"wiki": 1}})
    for options in ({}, {"max_epochs": 3}):
        run = study.decision(mixture_step("m", limited, tokens=40_000, runs=8, **options)).step
        assert run.config.data.shares(1)["wiki"] == pytest.approx(0.05, rel=0.01)

    parent = train_step("parent", with_changes(limited, {"steps": 100, "optimizer.decay": 20}))
    cooldown = study.decision(mixture_step("cool", branch_step("b", parent).config, runs=8)).step
    assert cooldown.config.read_by(100)["wiki"] == pytest.approx(2000, rel=0.01)


def test_weights_that_do_not_matter_are_not_confirmed(config, tmp_path):
    study = Study(tmp_path, noise=0.01)
    assert not any("is confirmed" in study.decision(mixture_step(name, config, runs=10)).summary for name in "abcd")
