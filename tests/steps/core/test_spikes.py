"""What counts as a spike, and what the optimizer skips as an outlier."""

import json
import math
import random
import statistics
from dataclasses import asdict, replace

import jax
import numpy as np
import pytest

from steps import AdamConfig, SkipOutliers
from steps.core.batches.reading import TrainingData
from steps.core.loop.checkpoints import load
from steps.core.loop.layer_figures import LayerFigures
from steps.core.loop.spike_watch import SpikeWatch
from steps.core.update.outliers import empty_window, is_outlier, with_step
from steps.core.update.trainer import Trainer
from steps.formats.spikes_file import Spike, branch_around, describe_spikes, read_spikes
from steps.training.config import resolve
from tests.support.own_models import FaultyModel
from tests.support.reference import assert_close
from tests.support.training import DENSE, Runner, read_metrics, tiny_config


def watched(losses, norms=None, resumed_at=None, tokens=10**6, outputs=None):
    watch = SpikeWatch()
    for step, loss in enumerate(losses, 1):
        if step == resumed_at:
            watch = SpikeWatch.from_json(json.loads(json.dumps(asdict(watch))))
        watch.add_step(
            step,
            loss,
            norms[step - 1] if norms else 1.0,
            {"0": {"output_rms": outputs[step - 1]}} if outputs else {},
            tokens=tokens,
            is_skipped=False,
        )
    return [(spike.step, spike.until) for spike in watch.spikes]


@pytest.mark.parametrize("seed", range(10))
def test_a_jump_is_found_once_on_a_falling_noisy_curve_wherever_the_run_resumes(seed):
    rng = random.Random(seed)
    losses = [2 + 5 * step**-0.5 + rng.gauss(0, 0.05) for step in range(1, 400)]
    norms = [rng.lognormvariate(0, 0.2) for _ in losses]
    assert watched(losses, norms) == []
    first, second = rng.randrange(70, 200), rng.randrange(210, 390)
    for step in range(first, first + 3):
        losses[step - 1] += 1
    norms[second - 1] *= 20
    assert watched(losses, norms, rng.randrange(1, 400)) == [(first, first + 2), (second, second)]


def test_a_lasting_rise_is_one_spike_that_hides_no_later_one():
    assert watched([2.0] * 50 + [5.0] * 150 + [9.0] + [5.0] * 9) == [(51, None), (201, 201)]


def test_the_branch_to_paste_has_the_worst_step_and_the_divergence():
    watch = SpikeWatch()
    for step, loss in enumerate([3.0] * 99 + [3.5, 3.4, 3.5, 12, 8], 1):
        watch.add_step(step, loss, 1, {}, tokens=10**6, is_skipped=False)
    (line,) = describe_spikes(watch.spikes)
    assert line.endswith("from 3 to 3.5; the loss peaked at 12 in step 103; the run has not come back from it")
    assert branch_around("a", watch.spikes, is_finished=True) == 'branch_step("a-skip", run, at=99, skip=[100, 103])'
    watch.add_step(105, 3.0, 1, {}, tokens=10**6, is_skipped=False)
    assert branch_around("a", watch.spikes, is_finished=True).endswith("skip=[*range(100, 105)])")
    many = [*(Spike(step, "jump", "") for step in range(20, 60)), Spike(200, "non-finite", "")]
    assert "run.nonblocking(), at=19" in (line := branch_around("a", many, is_finished=False))
    assert "48, 200])  # stop the run first" in line and "11 more spikes" in line


def test_a_small_rise_of_the_heads_gradient_is_not_blamed_for_a_large_one_below():
    watch = SpikeWatch()
    for step, norms in enumerate([(1, 1, 1, 1)] * 20 + [(50, 40, 5, 4)], 1):
        figures = {layer: {"grad_norm": norm} for layer, norm in zip(["0", "1", "2", "head"], norms, strict=True)}
        watch.add_step(step, 3, math.hypot(*norms), figures, tokens=10**6, is_skipped=False)
    assert [(spike.step, spike.layer) for spike in watch.spikes] == [(21, "1")]


def test_a_small_batch_may_have_an_odd_gradient_and_an_output_may_jump_alone():
    norms = [1.0] * 30 + [10.0, 1.0]
    assert [watched([2.0] * 32, norms, tokens=tokens) for tokens in (512, 10**5)] == [[], [(31, 31)]]
    assert [watched([2.0] * 30 + [2.7], tokens=tokens) for tokens in (64, 512)] == [[], [(31, None)]]
    assert watched([2.0] * 34, outputs=[*norms, 0.0, 1.0]) == [(31, 31), (33, 33)]
    assert watched([2.0] * 60, outputs=[1.6**step for step in range(60)]) == []


@pytest.mark.slow
def test_twenty_healthy_runs_report_no_spike(mixture):
    """They are judged as runs with large batches are, which is the stricter rule."""
    config = tiny_config(replace(DENSE, num_layers=1), mixture, steps=100, trainer={"layer_statistics": True})
    trainer = Trainer(resolve(config).update, jax.devices()[:1])
    layers = LayerFigures(trainer.model.transformer)
    for seed in range(20):
        trainer._seed = np.uint32(seed)
        data, state, watch = (
            TrainingData(resolve(replace(config, seed=seed)).data),
            trainer.initial_state(),
            SpikeWatch(),
        )
        for step in range(1, 101):
            state, metrics = trainer.dispatch(
                state, trainer.model.place(data.batch([step], range(8)), 8), range(step, step + 1)
            )
            figures = layers.of(metrics := jax.device_get(metrics), is_measured=False)
            watch.add_step(
                step, float(metrics.losses.main), float(metrics.grad_norm), figures, tokens=10**6, is_skipped=False
            )
        assert metrics.losses.main < 2 and watch.spikes == []


def test_outliers_follow_the_rule_of_olmo_core():
    rng, settings = random.Random(0), SkipOutliers(window=16, sigmas=3)
    figures = [[rng.choice([math.nan, 9] + [rng.gauss(3, 0.1)] * 40) for _ in range(2)] for _ in range(300)]

    def is_high(step, column):
        earlier = [each[column] for each in figures[max(step - 16, 0) : step] if math.isfinite(each[column])]
        if not math.isfinite(value := figures[step][column]):
            return True
        return len(earlier) + 1 >= 8 and value - statistics.fmean(earlier) > 3 * statistics.stdev(earlier)

    _, found = jax.lax.scan(
        lambda recent, now: (with_step(recent, now), is_outlier(recent, now, settings)),
        empty_window(settings),
        np.float32(figures),
    )
    assert found.tolist() == [is_high(step, 0) or is_high(step, 1) for step in range(300)]
    assert 10 < found.sum() < 60


@pytest.mark.slow
def test_the_optimizer_leaves_all_state_alone_in_a_step_that_it_skips(mixture, tmp_path):
    model = FaultyModel(**vars(DENSE), layer=1, loud_at=0, steep_at=20, nan_at=22, nan_gradient_at=24)
    optimizer = AdamConfig(learning_rate=1e-3, warmup=0, skip_outliers=SkipOutliers(window=16))
    config = tiny_config(
        model, mixture, steps=30, optimizer=optimizer, trainer={"ema_beta": 0.9, "layer_statistics": 9}
    )
    runner = Runner(config, tmp_path, held=[19, 20, 21, 22])
    assert (runner.run(stop_after=17), runner.run()) == ("stopped", "success")
    assert [row["optim/skipped_steps"] for row in read_metrics(tmp_path)] == [0] * 19 + [1, 1, 2, 2] + [3] * 7
    found = [(spike.step, spike.layer, spike.figure, spike.is_skipped) for spike in read_spikes(str(tmp_path))]
    assert found == [(20, "1", "grad_norm", True), (22, "1", "output_rms", True), (24, "1", "grad_norm", True)]

    like = Trainer(resolve(config).update, jax.devices()[:1]).abstract_state._replace(recent=None)
    states = {name[5:12]: load(f"{tmp_path}/checkpoints/{name}", like) for name in runner.kept}
    assert_close(states["0000020"], states["0000019"], 0)
    assert_close(states["0000022"], states["0000021"], 0)
    assert states["0000030"].optimizer[0].count == 27
