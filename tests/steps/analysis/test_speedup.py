"""The speed-up's interval, in simulated ladders whose truth is known. Run with -s to see the rates."""

import numpy as np
import pytest

from steps.studies.scaling.looks import looks_between
from steps.studies.scaling.speedup import Ladder, estimate_speedups, seeds_to_decide
from steps.studies.tuning.settings import Setting, Trial, moved
from steps.studies.tuning.tuner import describe_optimum, propose
from tests.support.project import THOROUGH

TRIALS = 1000 if THOROUGH else 400
THREE, FIVE = np.geomspace(1e17, 1e19, 3), np.geomspace(1e17, 1e19, 5)


def loss_at(flops):
    return 1.6 + 95.18 * flops**-0.0941  # Marin's law.


def simulated(random, flops, speedup, seeds, noise, shared=0.0):
    """`shared` is the noise that a seed gives both arms alike."""
    both = shared * random.standard_normal((len(flops), seeds))
    arms = [loss_at(flops * factor)[:, None] + both + random.normal(0, noise, both.shape) for factor in (1, speedup)]
    return Ladder(*arms, flops, flops, np.ones_like(both))


def first_seeds(ladder, count):
    return Ladder(*(each[:, :count] if np.ndim(each) == 2 else each for each in vars(ladder).values()))


def test_without_noise_each_figure_is_the_truth():
    ladder = simulated(np.random.default_rng(0), FIVE, np.array([1, 2, 4, 8, 16]) ** 0.25, seeds=2, noise=0)
    found = estimate_speedups(Ladder(**vars(ladder) | {"rate_ratios": ladder.rate_ratios / 2}))
    assert [each.factor for each in found.by_budget] == pytest.approx(2 ** (np.arange(5) / 4), rel=2e-3)
    assert [found.in_flops.factor, found.in_time.factor, found.trend.factor] == pytest.approx(
        [2**0.5, 2**-0.5, 2**0.5], rel=2e-3
    )


def test_an_arm_gains_nothing_from_spending_more():
    ladder = simulated(np.random.default_rng(0), THREE, 1.5, seeds=2, noise=0)
    found = estimate_speedups(Ladder(**vars(ladder) | {"variant_flops": 1.5 * THREE}))
    assert found.in_flops.factor == pytest.approx(1, rel=2e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flops", "speedup", "seeds", "most", "noise", "shared"),
    [
        (THREE, 1.0, 3, 3, 0.01, 0),
        (THREE, 1.0, 2, 16, 0.01, 0),
        (THREE, 1.3, 3, 3, 0.01, 0),
        (FIVE, 2.0, 2, 2, 0.003, 0.01),
        (THREE, 1.04, 2, 16, 0.01, 0),
    ],
    ids=["identical", "identical, adding seeds", "1.3 times", "twice, paired", "1.04 times, adding seeds"],
)
def test_coverage_and_false_verdicts(flops, speedup, seeds, most, noise, shared):
    random, covered, decided = np.random.default_rng(0), 0, 0
    for _ in range(TRIALS):
        ladder = simulated(random, flops, speedup, most, noise, shared)
        for look in looks_between(seeds, most):
            found = estimate_speedups(first_seeds(ladder, look.seeds)).in_flops
            if sign := found.sign(look.risk_to_decide):
                break
        low, high = found.interval(look.risk_left)
        covered, decided = covered + (low <= speedup <= high), decided + bool(sign)
    print(f"covered {covered / TRIALS:.1%}, decided {decided / TRIALS:.1%}")
    assert 0.92 <= covered / TRIALS <= 0.98
    assert decided / TRIALS <= 0.06 if speedup == 1 else decided / TRIALS > 0.8


@pytest.mark.slow
def test_the_advised_seeds_usually_decide():
    random = np.random.default_rng(0)
    ladder = simulated(random, THREE, 1.025, 4, 0.01)
    for arm, factor in ((ladder.baseline, 1), (ladder.variant, 1.025)):  # Make the measured means the true ones.
        arm += (loss_at(THREE * factor) - arm.mean(axis=1))[:, None]
    noise = np.sqrt((ladder.baseline - ladder.variant).var(axis=1, ddof=1).mean() / 2)
    total = 4 + seeds_to_decide(ladder)
    signs = [estimate_speedups(simulated(random, THREE, 1.025, total, noise)).in_flops.sign() for _ in range(100)]
    assert 65 <= signs.count(1) <= 92


def tuned(random, rise, noise, *, only_check):
    """Tune a rate whose best value is 1. Return the loss that its choice truly misses, and the tuner's guess at that."""
    settings, trials = [Setting("rate")], []
    start = (2 ** random.normal(0, 0.5 if only_check else 2),)
    wanted = [start, *(moved(settings, start, {0: stride}) for stride in (-1, 1))]
    while wanted:
        trials += [Trial(each, 3 + rise * np.log2(each[0]) ** 2 + random.normal(0, noise)) for each in wanted]
        wanted = propose(settings, trials, only_check=only_check)[: 20 - len(trials)]
    found = describe_optimum(settings, trials)
    return rise * np.log2(found["optimum"]["rate"]) ** 2, found["regret"] * found["loss"]


@pytest.mark.slow
@pytest.mark.parametrize(("rise", "seeds"), [(0.03, 12), *[(0.01, 3), (0.1, 3), (0.003, 12), (0.3, 3)] * THOROUGH])
def test_false_verdicts_with_tuning_and_three_variants(rise, seeds):
    """Each arm takes its tunings from a pool, which spares the time for thousands of them."""
    random, noise, ladders, false = np.random.default_rng(0), 0.01, TRIALS if THOROUGH else 240, 0
    pools = [
        np.array([tuned(random, rise, noise, only_check=check) for _ in range(ladders // 6)]) for check in (False, True)
    ]
    (look,) = looks_between(seeds, seeds)
    for _ in range(ladders):
        # By arm and budget, the true and the guessed regret.
        regrets = np.array([[random.choice(pools[budget == 2]) for budget in range(3)] for _ in range(4)])
        losses = (loss_at(THREE) + regrets[..., 0])[..., None] + random.normal(0, noise, (4, 3, seeds))
        pairs = (
            Ladder(*losses[[0, arm]], THREE, THREE, np.ones((3, seeds)), regrets[[0, arm], :, 1]) for arm in (1, 2, 3)
        )
        false += any(estimate_speedups(each).in_flops.sign(look.shared_by(3).risk_to_decide) for each in pairs)
    print(f"false verdicts {false / ladders:.1%}")
    assert false / ladders <= 0.06
