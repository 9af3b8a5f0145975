"""The tuner: on published sweeps and known functions, as `tune_step`, and as `stepstone tune`."""

import json
import math
from dataclasses import replace

import numpy as np
import pytest

from executor import InputError, ResourceConfig, unwrap_versioned_value, versioned
from executor.graph import Graph
from steps import AdamConfig, BatchRamp, grid, tune_step, with_changes
from steps.command import main
from steps.studies.tuning.settings import Setting
from steps.studies.tuning.tuner import describe_optimum, propose
from tests.support.shared_data import shared_file
from tests.support.study import Study
from tests.support.sweeps import RATE_AND_BATCH, STARTS, read_sweeps, replay
from tests.support.training import counting_mixture, tiny_config

RATE = "optimizer.learning_rate"


def trials_of(loss_of, settings, start):
    return [trial for each in replay(loss_of, settings, start) for trial in each]


def bowl(*best):
    return lambda *values: (
        3 + 0.02 * sum(math.log2(value / each) ** 2 for value, each in zip(values, best, strict=True))
    )


@pytest.mark.slow
def test_on_the_published_sweeps():
    """Run with -s to see the figures."""
    sweeps = read_sweeps(shared_file("tuning/rates-and-batches.csv"))
    replays = [(sweep, replay(sweep, RATE_AND_BATCH, start)) for sweep in sweeps for start in STARTS]
    gap = np.mean([min(trial.loss for each in rounds for trial in each) / sweep.best - 1 for sweep, rounds in replays])
    trials, rounds = (np.mean([count(each) for _, each in replays]) for count in (lambda x: sum(map(len, x)), len))
    print(f"{gap:.3%} above the best, after {trials:.1f} trials in {rounds:.1f} rounds")
    assert (len(sweeps), gap < 0.0008, trials <= 14) == (17, True, True)


@pytest.mark.parametrize("start", [1e-7, 1e-3, 0.03, 50.0])
def test_it_needs_no_range_and_comes_back_from_divergence(start):
    settings = [Setting("learning_rate")]
    trials = trials_of(lambda rate: bowl(0.02)(rate) if rate < 0.05 else None, settings, (start,))
    found = describe_optimum(settings, trials)
    assert [found["best"]["learning_rate"], found["optimum"]["learning_rate"]] == pytest.approx([0.02] * 2, rel=0.25)
    assert len(trials) <= 20


def test_four_settings_that_depend_on_each_other():
    def loss_of(rate, batch, decay, beta2):
        return bowl(1e-4 * batch**0.5, 512, 0.1, 0.01)(rate, batch, decay, 1 - beta2)

    settings = [*RATE_AND_BATCH, Setting("weight_decay"), Setting("beta2", "odds")]
    trials = trials_of(loss_of, settings, (3e-4, 64, 0.03, 0.95))
    assert min(trial.loss for trial in trials) < 3.003 and len(trials) <= 40
    assert all(type(trial.values[1]) is int and trial.values[3] < 1 for trial in trials)


@pytest.mark.parametrize("seed", range(5))
def test_noise_alone_does_not_keep_it_going_and_the_order_of_trials_is_nothing_to_it(seed):
    random = np.random.default_rng(seed)
    trials = trials_of(lambda *_: 3 + random.normal(0, 0.01 * seed), RATE_AND_BATCH, (1e-3, 64))
    assert len(trials) <= 35
    shuffled = [trials[:6][number] for number in random.permutation(len(trials[:6]))]
    assert propose(RATE_AND_BATCH, shuffled) == propose(RATE_AND_BATCH, trials[:6])


@pytest.fixture
def config(tmp_path):
    optimizer = AdamConfig(learning_rate=0.001, warmup=96, decay=0.2)
    return tiny_config(data=counting_mixture(tmp_path), steps=960, optimizer=optimizer)


def study_of(folder, best_rate, best_batch):
    def penalty(step):
        config = unwrap_versioned_value(step.config)
        return bowl(best_rate, best_batch)(config.optimizer.learning_rate, config.batch_size) - 3

    return Study(folder, penalty=penalty)


def test_another_batch_trains_on_the_same_tokens_and_fits_the_devices(config, tmp_path):
    study, tpu = study_of(tmp_path, 0.01, 40), ResourceConfig.with_tpu("v5e-8")
    best = study.decision(tune_step("t", config, [RATE, "batch_size"], resources=tpu)).step.config
    assert [best.optimizer.learning_rate, best.batch_size] == pytest.approx([0.01, 40], rel=0.25)
    for run in study.trained.values():
        assert run.steps * run.batch_size == pytest.approx(960 * 8, rel=0.01)
        assert run.optimizer.warmup == pytest.approx(run.steps / 10, abs=1)
        assert (run.batch_size % 8, run.eval_sequences, run.optimizer.decay) == (0, config.eval_sequences, 0.2)

    study.trained.clear()
    assert study.decision(tune_step("t", config, ["batch_size", RATE], resources=tpu)).step.config == best
    assert not study.trained


def test_it_says_when_the_optimum_is_at_a_limit_or_the_trials_run_out(config, tmp_path):
    study = study_of(tmp_path, 0.001, 0.01)
    (warning,) = study.decision(tune_step("t", config, ["batch_size"])).warnings
    assert "the best batch_size, 1, is at a limit" in warning
    study = study_of(tmp_path / "far", 0.5, 8)
    assert "raise max_trials above 4" in study.decision(tune_step("t", config, [RATE], max_trials=4)).warnings[0]
    first = set(study.trained)
    study.trained.clear()
    assert not study.decision(tune_step("t", config, [RATE])).warnings
    assert len(first) == 4 and first.isdisjoint(study.trained)


def test_a_trial_is_the_run_that_a_grid_would_make_and_a_function_can_be_maximised(config, tmp_path):
    config, study = with_changes(config, {RATE: versioned(0.001)}), study_of(tmp_path, 0.002, 8)
    best = study.decision(tune_step("t", config, [RATE], metric=lambda run: -run["eval/loss"], maximize=True)).step
    ((same,),) = grid("t", config, {RATE: [0.002]}).values()
    assert Graph([best], "/p").by_step[best].key == Graph([same], "/p").by_step[same].key


def test_it_gives_up_when_all_trials_diverge(config, tmp_path):
    with pytest.raises(InputError, match=r"all \d+ trials of t diverged"):
        Study(tmp_path, penalty=lambda _: None).decision(tune_step("t", config, [RATE]))


@pytest.mark.parametrize(
    ("settings", "changes", "message"),
    [
        (RATE, {}, "are a list"),
        (["learning_rate"], {}, "optimizer.learning_rate"),
        (["steps"], {}, "a longer run always wins"),
        (["model.dropout"], {}, "must start as a number above 0, not 0.0"),
        (["model.num_layers"], {}, "changes what a run costs"),
        (["eval.steps_per_eval"], {}, "no bearing"),
        (["batch_size"], {"batch_ramp": BatchRamp(start=4, increment=4, sequences=64)}, "a batch_ramp counts on"),
    ],
)
def test_what_cannot_be_tuned_is_refused_at_once(config, settings, changes, message):
    with pytest.raises(InputError, match=message):
        tune_step("t", replace(config, **changes), settings)


@pytest.fixture
def tune(capsys, tmp_path):
    def tune(text, *flags, status=0):
        (tmp_path / "trials.csv").write_bytes(text.encode())
        found, shown = main(["tune", str(tmp_path / "trials.csv"), *flags, "--json"]), capsys.readouterr()
        assert found == status, shown.err
        return shown.err if status else json.loads(shown.out)

    return tune


def test_the_command_leads_from_one_row_to_the_optimum(tune):
    text, wanted = "run,LR,Batch Size,loss\n", [{"LR": 0.5, "Batch Size": 32}]
    while wanted:
        for rate, batch in (each.values() for each in wanted):
            assert type(batch) is int and batch <= 64
            text += f"{len(text)},{rate},{batch},{bowl(0.01, 256)(rate, batch) if rate < 0.1 else 'NaN'}\n"
        wanted = (found := tune(text, "--limit", "batch size", "1", "64"))["next"]
    assert (found["best"], found["at_limit"]) == (
        {"LR": pytest.approx(0.01, rel=0.25), "Batch Size": 64},
        {"Batch Size": "highest"},
    )


def test_a_spreadsheets_export_gives_what_a_clean_table_gives(tune):
    clean = tune("rate,batch,loss\n0.001,1024,3.5\n0.002,1024,3.25\n0.004,2048,nan\n")
    rows = [
        "sep=;",
        "rate;batch;loss;notes",
        "1,00E-03;1.024;3,5;first",
        "0,002;1.024;3,25;",
        "0,004;2.048;diverged;",
        ";;;",
    ]
    assert clean["next"] and tune("\ufeff" + "\r\n".join(rows)) == clean | {"ignored": ["notes"]}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("rate,loss\n0.1,3\n0.2,\n", "line 3: loss must be a number, or nan"),
        ("rate,loss\n0.1,3\nhigh,3\n", "line 3: rate must be a number"),
        ("rate;batch;loss\n0,001;8;2.6\n0,002;8;2.5\n", "line 2: rate must be a number"),
        ("rate,tokens,loss\n1,10,3\n1,20,2\n", "--where tokens=VALUE"),
        ("name,loss\nfirst,3\n", "columns of settings"),
        ("rate,rate,loss\n1,2,3\n", "several columns called 'rate'"),
    ],
)
def test_a_bad_table_is_refused(tune, text, message):
    assert message in tune(text, status=2)


def test_counts_stay_whole_and_rates_do_not(tune):
    wanted = tune("warmup_steps,decay_steps,lr,loss\n25,25,1,3\n")["next"]
    assert {type(each[name]) for each in wanted for name in ("warmup_steps", "decay_steps")} == {int}
    assert min(each["lr"] for each in wanted) == 0.5


def test_a_micro_batch_changes_no_trial(config, tmp_path):
    study = study_of(tmp_path, 0.001, 12)
    best = study.decision(tune_step("t", config, ["batch_size"])).step
    study.trained.clear()
    other = study.decision(tune_step("t", with_changes(config, {"trainer.micro_batch_size": 8}), ["batch_size"])).step
    assert (best.config.batch_size, other.config.trainer.micro_batch_size, study.trained) == (12, 4, {})


@pytest.mark.parametrize("digits", [4, 12])
def test_a_rate_so_low_that_nothing_is_learnt_is_not_taken_for_the_best(digits):
    def loss_of(rate):
        return round(6.25 - 1.4 * 2 * (rate / 0.02) / (1 + (rate / 0.02) ** 2), digits)

    assert min(trial.loss for trial in trials_of(loss_of, [Setting("rate")], (1e-7,))) < 4.87


def test_results_are_not_tuned_and_one_diverged_seed_rules_a_value_out(tune):
    rows = ["lr,seed,tokens,val_acc,loss", "0.1,0,9,0,nan", "0.1,1,9,0.5,3.0", "0.05,0,9,0.4,3.1", "0.2,0,9,0,1e160"]
    found = tune("\n".join(rows))
    assert (found["best"], found["ignored"]) == ({"lr": 0.05}, ["seed", "tokens", "val_acc"])
    assert max(each["lr"] for each in found["next"]) < 0.1


def test_a_metric_that_no_trial_will_have_is_refused_at_once(config):
    with pytest.raises(InputError, match=r"no metric 'eval/hold/loss'.*eval/held/loss"):
        tune_step("t", config, [RATE], metric="eval/hold/loss")
