import random
from collections import Counter

import numpy as np
import pytest

from infra import InputError
from steps import BatchRamp, Component, Mixture
from steps.config.run_length import Windowing
from steps.core.batches.inputs import to_batch
from steps.core.batches.reading import held_out_windows, read_batch
from steps.core.batches.sequence_order import Interleaving, shuffled
from steps.formats.tokens.token_reader import TokenCache, check_caches
from tests.support.training import training_data, write_cache


def test_the_shuffle_is_a_bijection_at_any_size():
    for size in (*range(1, 70), 255, 256, 257, 1000):
        assert sorted(shuffled(index, size, b"key") for index in range(size)) == list(range(size))


def test_the_shuffle_mixes_sorted_input():
    order = np.array([shuffled(index, 10_000, b"key") for index in range(10_000)])
    assert abs(np.corrcoef(order, np.arange(10_000))[0, 1]) < 0.04
    assert abs(np.corrcoef(order[1:], order[:-1])[0, 1]) < 0.04
    assert len(set(np.diff(order) % 10_000)) > 6000
    assert all(len(set(batch // 1000)) == 10 for batch in order.reshape(-1, 200))


def test_counts_track_weights_however_small():
    rng = random.Random(0)
    for _ in range(10):
        weights = [10 ** rng.uniform(-3.5, 0) for _ in range(rng.randint(1, 9))]
        order, counts = Interleaving(weights), Counter()
        for position in range(10_000):
            source, drawn = order[position]
            assert drawn == counts[source]
            counts[source] += 1
        assert all(abs(counts[at] - 10_000 * weight / sum(weights)) < 3 for at, weight in enumerate(weights))


def test_a_batch_is_a_function_of_seed_data_and_step(tmp_path):
    mixture = Mixture(components={"a": Component(tokens=write_cache(tmp_path, np.arange(1, 402), 500, shards=7))})
    data = training_data(mixture, Windowing(4), 10, seed=0)
    epochs = np.array([data.batch([step], range(10)).tokens for step in range(1, 21)]).reshape(2, -1)
    assert all(sorted(epoch) == list(range(1, 401)) for epoch in epochs)
    assert list(epochs[0]) != list(epochs[1])
    whole, share = (
        data.batch([10**9], range(10)),
        training_data(mixture, Windowing(4), 10, seed=0).batch([10**9], [5, 6]),
    )
    assert (share.tokens == whole.tokens[5:7]).all()
    assert (whole.targets == whole.tokens + 1).all()
    assert (training_data(mixture, Windowing(4), 10, seed=1).batch([10**9], range(10)).tokens != whole.tokens).any()


def test_weights_change_at_their_step_and_no_sequence_is_repeated_for_it(tmp_path):
    parts = {
        name: write_cache(tmp_path / name, range(start, start + 2001), 9000) for name, start in (("a", 1), ("b", 5000))
    }
    components = {"a": Component(tokens=parts["a"]), "b": Component(tokens=parts["b"], weight=0)}
    data = training_data(Mixture(components=components, changes={11: {"b": 3}, 21: {"a": 0}}), Windowing(4), 8, seed=0)
    firsts = np.array([data.batch([step], range(8)).tokens[:, 0] for step in range(1, 31)])
    assert (firsts >= 5000).sum(axis=1).tolist() == [0] * 10 + [6] * 10 + [8] * 10
    assert len(set(firsts.ravel())) == firsts.size


def test_each_source_carries_on_from_a_place_that_another_mixture_reached(tmp_path):
    parts = {name: write_cache(tmp_path / name, range(at, at + 801), 9000) for name, at in (("a", 1), ("b", 5000))}

    def data(batch_size, **weights):
        components = {name: Component(tokens=parts[name], weight=weight) for name, weight in weights.items()}
        return training_data(Mixture(components=components), Windowing(4), batch_size, seed=0)

    parent, branch, twig = data(8, a=3, b=1), data(5, b=1), data(10, a=1, b=2)
    branch.carry_on(10, parent.drawn(10))
    twig.carry_on(14, branch.drawn(14))
    spans = (parent, range(1, 11), 8), (branch, range(11, 15), 5), (twig, range(15, 21), 10)
    firsts = np.concatenate([each.batch(steps, range(size)).tokens[:, 0] for each, steps, size in spans])
    assert twig.drawn(20) == {"a": 80, "b": 80}
    assert sorted(firsts) == sorted(data(160, a=1, b=1).batch([1], range(160)).tokens[:, 0])


@pytest.mark.parametrize("length", [2, 3, 9, 10, 11, 57])
def test_overlapping_windows_score_each_token_once_and_after_its_context(tmp_path, length):
    cache, cut = TokenCache(write_cache(tmp_path, range(1, length + 1), 99)), Windowing(8, overlap=3)
    batch = read_batch(held_out_windows(cache, cut, None), cut)
    assert sorted(batch.targets[batch.scored > 0]) == list(range(2, length + 1))
    assert not batch.scored[batch.tokens[:, 0] > 1, :3].any()


def test_a_separator_ends_its_document_and_padding_is_not_scored():
    batch = to_batch([np.array([5, 0, 6, 0, 7]), np.array([8, 9])], 4, [0, 0])
    assert batch.segments[0].tolist() == [0, 0, 1, 1]
    assert batch.scored.tolist() == [[1, 1, 1, 1], [1, 0, 0, 0]]


def test_a_cache_is_read_by_range_across_shards(prefix):
    cache = TokenCache(write_cache(prefix, range(30), shards=4))
    assert cache.read(5, 99).tolist() == list(range(5, 30))


def test_a_cache_that_does_not_fit_or_is_cut_short_is_refused(tmp_path):
    cache = TokenCache(write_cache(tmp_path, range(30)))
    with pytest.raises(InputError, match="raise vocab_size"):
        check_caches([cache], 32, "test")
    (tmp_path / "1.bin").write_bytes(b"12")
    with pytest.raises(InputError, match="shorter than"):
        cache.read(0, 30)


def test_a_growing_batch_reads_each_sequence_once_and_scores_no_repeat(tmp_path):
    mixture = Mixture(components={"a": Component(tokens=write_cache(tmp_path, np.arange(1, 999), 999))})
    ramped, plain = (training_data(mixture, Windowing(4), 6, 0, ramp) for ramp in (BatchRamp(2, 2, 7), None))
    batch = ramped.batch(range(1, 6), range(6))
    assert batch.scored[:, 0].reshape(5, 6).sum(axis=1).tolist() == [2, 2, 4, 6, 6]
    assert (batch.tokens[batch.scored[:, 0] > 0] == plain.batch(range(1, 5), range(6)).tokens[:20]).all()
    assert ramped.drawn(5) == {"a": 20}


@pytest.mark.parametrize("seed", range(20))
def test_the_places_of_each_source_are_those_that_it_is_drawn_at(seed):
    random = np.random.default_rng(seed)
    order = Interleaving([*(random.integers(0, 3, 3) * random.random(3)).tolist(), 0.3, seed % 2])
    start = int(random.integers(10**9))
    sources = [order[position][0] for position in range(start, start + 50)]
    assert order.places(start, start + 50) == [[row for row in range(50) if sources[row] == each] for each in range(5)]
