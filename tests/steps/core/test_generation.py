"""Generation in batches: a text follows from its own prompt, and ends where it should."""

import json
from dataclasses import replace

import jax
import numpy as np
import pytest

from infra import InputError
from steps import Answers, MeshConfig, Sampling, Task, load_model
from steps.core.batches.inputs import to_batch
from steps.core.inference.sampling import Request, Sampler
from steps.core.update.trainer import Trainer
from steps.training.config import update_rule_of
from tests.support.reference import assert_close
from tests.support.tiny_llama import write_chat_model, write_records
from tests.support.training import MOE, tiny_config

PROMPTS = ["the river", "stone " * 9, "猫", "dry walker crosses the"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return load_model(write_chat_model(tmp_path_factory.mktemp("generation") / "model"))


@pytest.mark.slow
def test_ragged_rows_in_reused_slots_and_on_a_mesh_get_what_the_whole_pass_gives(monkeypatch):
    # RoPE would hide a wrong position that all tokens of a row share.
    settings = replace(MOE, learned_positions=32, max_seq_len=32, sliding_window=5, window_pattern="LG")
    rng = np.random.default_rng(0)
    requests = [
        Request(rng.integers(1, 33, length).tolist(), key) for key, length in enumerate([1, 30, 2, 19, 7, 32, 17] * 2)
    ]
    sampling, found = Sampling(tokens=9, temperature=0.7, stop_tokens=[3, 4]), []
    for mesh, devices, slots in ((MeshConfig(fsdp=2, expert=2, tensor=2), 8, 1), (MeshConfig(), 1, 256)):
        monkeypatch.setattr("steps.core.inference.sampling._MOST_SLOTS", slots)
        trainer = Trainer(update_rule_of(tiny_config(settings, trainer={"mesh": mesh})), jax.devices()[:devices])
        model = trainer.model.with_weights(trainer.initial_state().weights)
        found.append(Sampler(model).sample(requests, sampling))
    assert [each.ids for each in found[0]] == [each.ids for each in found[1]]
    assert {each.has_stopped for each in found[0]} == {True, False}
    assert len(found[0][5].ids) == 1  # Then the context is full.
    samples = Sampler(model).sample(requests, replace(sampling, temperature=1.0))
    whole = model.log_probabilities(to_batch([np.array(each.prompt + each.ids) for each in samples], 32, [-1] * 14))
    for sample, row in zip(samples, np.asarray(whole), strict=True):
        assert_close(np.array(sample.log_probabilities), row[len(sample.prompt) - 1 :][: len(sample.ids)])


def test_a_text_follows_from_its_prompt_and_the_seed_and_repeats_differ(model):
    texts = model.generate(PROMPTS, tokens=8)
    assert model.generate(PROMPTS[::-1], tokens=8)[::-1] == texts != model.generate(PROMPTS, tokens=8, seed=1)
    repeated = model.generate([PROMPTS[2]] * 4, tokens=8)
    assert (repeated[0], len(set(repeated))) == (texts[2], 4)
    assert model.generate([]) == []


def test_a_stop_text_may_span_tokens_and_counts_only_in_the_new_text(model):
    texts = model.generate(PROMPTS, tokens=8)
    stop = next(text[at : at + 4] for text in texts for at in range(1, len(text) - 4) if text[at : at + 4].isascii())
    assert model.generate(PROMPTS, tokens=8, stop=[stop, "the river"]) == [text.partition(stop)[0] for text in texts]
    assert model.generate(PROMPTS, tokens=8, stop_tokens=list(range(320))) == [""] * 4


def test_open_questions_are_scored_by_the_samples_that_generate_gives(model, tmp_path):
    file = write_records(tmp_path / "task.jsonl", [{"question": PROMPTS[0], "answer": "odd"}])
    answers = Answers(
        tokens=8, temperature=0.8, samples=4, pass_at=[2, 4], extract=lambda text: ["even", "odd"][len(text) % 2]
    )
    scores, texts = model.score_task(Task(file, answers=answers)), model.generate([PROMPTS[0]] * 4, tokens=8)
    wrong = sum(len(text) % 2 == 0 for text in texts)
    assert 0 < wrong < 4
    assert scores["items"][0]["responses"] == texts
    assert [scores[name] for name in ("acc", "pass@2", "pass@4")] == pytest.approx(
        [1 - wrong / 4, 1 - wrong * (wrong - 1) / 12, 1]
    )
    json.dumps(scores)


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        (["a", ""], {}, "the prompt is empty"),
        (["a", 3], {}, "a prompt is a text"),
        (["a" * 99], {}, "the context 64"),
        ("a", {"top_p": 2}, "top_p"),
        ("a", {"stop": ""}, "none of them empty"),
        ("a", {"stop_tokens": [3, 50256]}, "stop_tokens has 50,256"),
        ("a", {"topk": 2}, "did you mean 'top_k'"),
    ],
)
def test_bad_input(model, prompts, options, message):
    with pytest.raises(InputError, match=message):
        model.generate(prompts, **options)
