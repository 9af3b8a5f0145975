"""A model that is used without a trainer."""

import json
import math
from dataclasses import replace

import jax
import numpy as np
import pytest
from scipy.special import log_softmax

from steps import MeshConfig
from steps.config.precision import Precision
from steps.config.run_length import Windowing
from steps.core.batches.inputs import to_batch
from steps.core.inference.continuations import ContinuationScorer, nats_of_text
from steps.core.inference.finished_model import model_for_scoring, model_on_one_device, with_stored_weights
from steps.core.loop.held_out import HeldOutSets
from steps.core.update.trainer import Trainer
from steps.formats.run_result import require_result, write_result
from steps.training.config import update_rule_of
from tests.support import reference
from tests.support.generation import greedy
from tests.support.own_models import HOOKED
from tests.support.project import output
from tests.support.training import DENSE, Runner, tiny_config

MODEL = replace(DENSE, max_seq_len=80, mask_documents=False)
IDS = np.random.default_rng(0).integers(0, 33, 200)


@pytest.fixture(scope="module")
def run(mixture, tmp_path_factory):
    settings = {"ema_beta": 0.5, "mesh": MeshConfig(tensor=2, vocab_multiple=8)}
    runner = Runner(tiny_config(MODEL, mixture, steps=3, trainer=settings), tmp_path_factory.mktemp("run"))
    assert runner.run() == "success"
    return runner


def test_each_tokens_log_probability_is_the_references(run):
    model, batch = model_on_one_device(run.folder), to_batch([IDS[:65]], 64, [-1])
    expected = reference.log_probabilities(reference.forward(MODEL, model.weights, batch)[0], batch)
    reference.assert_close(model.log_probabilities(batch), expected)
    for length in (2, 30, 65):
        assert nats_of_text(model, IDS[:length]) == pytest.approx(-float(expected[0, : length - 1].sum()), rel=1e-5)


def test_texts_of_many_lengths_and_other_weights_share_two_compilations(run):
    model = model_on_one_device(run.folder)
    averaged = with_stored_weights(model, run.folder, average=True)
    scores = [nats_of_text(each, IDS[:length]) for each in (model, averaged) for length in (5, 40, 70, 81, 200)]
    assert len(set(scores)) == 10
    assert model._log_probabilities._cache_size() == 2


@pytest.mark.parametrize("mesh", [MeshConfig(fsdp=4, tensor=2), MeshConfig(data=3)], ids=["another", "too large"])
def test_on_another_mesh_it_scores_as_the_run_did(run, mixture, mesh):
    result, sets = require_result(run.folder), HeldOutSets(mixture.validation, Windowing(80), None)
    model = model_for_scoring(MODEL, Precision.parse("float32"), mesh)
    for prefix, average in (("eval", False), ("eval_ema", True)):
        found = sets.evaluate(with_stored_weights(model, run.folder, average=average), prefix)
        assert found == pytest.approx({name: result.metrics[name] for name in found}, rel=1e-5)
        assert math.isfinite(found[f"{prefix}/held/bpb"])


def test_a_result_is_written_as_it_was_read(run, tmp_path):
    write_result(replace(require_result(run.folder), folder=str(tmp_path)))
    assert json.loads((tmp_path / "result.json").read_text()) == run.result


@pytest.mark.slow
def test_a_run_from_four_devices_is_evaluated_on_one(project, mixture):
    project.write(f"""
        from steps import *
        from tests.support.training import DENSE, tiny_config
        data = {mixture!r}
        settings = {{"mesh": MeshConfig(data=2, fsdp=2), "micro_batch_size": 2, "ema_beta": 0.5}}
        config = tiny_config(replace(DENSE, num_layers=1), data, steps=2, trainer=settings)
        run = train_step("run", config, env_vars={{"JAX_NUM_CPU_DEVICES": 4}})
        executor_main([evaluate_step("scores", run, data.validation, env_vars={{"JAX_NUM_CPU_DEVICES": 1}})])
    """)
    done = project.run()
    scores, trained = json.loads(output(done["scores"], "evaluation.json")), require_result(done["run"]["output_path"])
    for name in ("eval/loss", "eval_ema/held/bpb"):
        assert scores[name] == pytest.approx(trained.metrics[name], rel=1e-5)


def whole_logits(model, ids):
    """The logits of one text that is alone in its row, from the pass that training uses."""
    batch = to_batch([np.array([*ids, 0])], model.config.max_seq_len, [-1])
    return np.asarray(reference.forward(model.config, model.weights, batch)[0][0, : len(ids)], np.float64)


def random_requests(count, longest):
    random = np.random.default_rng(count)
    contexts = [random.integers(0, 33, random.integers(1, longest)).tolist() for _ in range(count)]
    return [(each, random.integers(0, 33, size).tolist()) for each in contexts for size in (1, 1, 4)]


@pytest.mark.slow
@pytest.mark.parametrize("mesh", [MeshConfig(data=1), MeshConfig(data=2, fsdp=2, tensor=2)], ids=["one", "eight"])
def test_packed_continuations_score_as_each_does_alone(run, mesh):
    plain = model_on_one_device(run.folder)
    model = with_stored_weights(model_for_scoring(MODEL, Precision.parse("float32"), mesh), run.folder)
    requests, scorer = random_requests(8, 110), ContinuationScorer(model)
    requests += [(context, [int(whole_logits(plain, context[-80:])[-1].argmax())]) for context, _ in requests[:1]]
    for (context, ending), found in zip(requests, scorer.score(requests), strict=True):
        scores = log_softmax(whole_logits(plain, [*context, *ending][-81:-1])[-len(ending) :], axis=1)
        assert found.log_probability == pytest.approx(scores[range(len(ending)), ending].sum(), abs=1e-4)
        assert found.is_greedy == (scores.argmax(axis=1).tolist() == ending)
    scorer.score(random_requests(200, 110))
    assert scorer._compiled._cache_size() == 2  # One for each call.


@pytest.mark.slow
@pytest.mark.parametrize("mesh", [MeshConfig(data=1), MeshConfig(data=2, fsdp=2, tensor=2)], ids=["one", "eight"])
def test_sampling_from_a_cache_takes_the_tokens_that_the_whole_text_gives(run, mesh):
    model = with_stored_weights(model_for_scoring(MODEL, Precision.parse("float32"), mesh), run.folder)
    prompt = IDS[:70].tolist()
    drawn = greedy(model, prompt, 99)
    assert len(drawn) == 11  # Then the context is full.
    assert whole_logits(model_on_one_device(run.folder), prompt + drawn[:-1])[69:].argmax(axis=1).tolist() == drawn


@pytest.mark.slow
def test_a_block_of_ones_own_scores_each_text_in_its_own_row(mixture):
    trainer = Trainer(update_rule_of(tiny_config(HOOKED, mixture)), jax.devices()[:1])
    model = trainer.model.with_weights(trainer.initial_state().weights)
    requests = [([1 + each % 32 for each in context], ending) for context, ending in random_requests(3, 12)]
    for (context, ending), found in zip(requests, ContinuationScorer(model).score(requests), strict=True):
        before = nats_of_text(model, context) if len(context) > 1 else 0
        assert found.log_probability == pytest.approx(before - nats_of_text(model, context + ending), abs=1e-4)
