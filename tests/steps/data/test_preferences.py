"""Pairs, samples and answers, as records hold them."""

import gzip
import json
import math
from pathlib import Path

import pytest

from infra import InputError
from steps import Answers, Preferences, Samples, reward_step, standard_task, tokenize_step
from steps.formats.text_encoding import TextEncoder
from steps.formats.tokens.token_reader import TokenCache
from steps.studies.rewards.reward_step import advantages_of
from tests.support.corpus import write_tokenizer
from tests.support.shared_data import shared_file
from tests.support.tiny_llama import TEMPLATE, write_records

ASKED, GOOD, BAD = ({"role": r, "content": c} for r, c in (("user", "q"), ("assistant", "yes"), ("assistant", "")))


@pytest.fixture
def tokenize(make, tmp_path):
    write_tokenizer(tmp_path / "tokenizer")

    def run(records, format):
        source = write_records(tmp_path / "records.jsonl", records) if isinstance(records, list) else records
        return TokenCache(make(tokenize_step("tokens", source, tokenizer="tokenizer", format=format)))

    return run


def test_each_usual_form_of_a_pair_gives_the_same_tokens(tokenize, capsys):
    forms = [
        {"prompt": "q", "chosen": "yes", "rejected": ""},
        {"prompt": [ASKED], "chosen": [GOOD], "rejected": [BAD]},
        {"chosen": [ASKED, GOOD], "rejected": [ASKED, BAD]},
        {"prompt": "q", "chosen": [ASKED, GOOD], "rejected": [ASKED, BAD], "messages": [ASKED, GOOD]},
    ]
    cache = tokenize([*forms, {"prompt": "q", "chosen": "a", "rejected": "a"}], Preferences(template=TEMPLATE))
    ids, encoder = cache.read(0, len(cache)), TextEncoder.of_model(cache.path)
    assert encoder.decode(ids.tolist(), with_special=True) == "q\n>yes<end>q\n><end>" * 4
    assert (
        encoder.decode(ids[cache.conversations.is_scored(0, len(cache))].tolist(), with_special=True)
        == "yes<end><end>" * 4
    )
    assert "dropped 1 pair whose two replies are the same" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("record", "format", "message"),
    [
        ({"prompt": "q", "chosen": "a"}, Preferences, "has the fields 'chosen' and 'rejected'"),
        ({"chosen": "a", "rejected": "b"}, Preferences, "needs a prompt"),
        ({"prompt": "q", "chosen": [ASKED, GOOD], "rejected": [BAD]}, Preferences, "first differ in a reply"),
        ({"prompt": "Q", "chosen": [ASKED, GOOD], "rejected": [ASKED, BAD]}, Preferences, "another message"),
        ({"prompt": "q", "completion": "a", "advantage": None}, Samples, "has a number in the field 'advantage'"),
        ({"advantage": 1, "drawn": {"ids": [1]}}, Samples, "not as generate_step wrote it"),
    ],
)
def test_a_bad_record_is_named(tokenize, record, format, message):
    with pytest.raises(InputError, match=f"records.jsonl.*{message}"):
        tokenize([record], format(template=TEMPLATE))


def test_a_sample_keeps_the_ids_that_were_drawn_and_its_reward_lands_on_them(tokenize, tmp_path):
    encoder = TextEncoder.of_model(f"{tmp_path}/tokenizer")
    spelled = [encoder.files.ids[letter] for letter in "the"]  # The tokenizer would make one token of these.
    drawn = {"tokenizer": encoder.files.digest, "temperature": 0.7, "prompt_ids": [5, 6]}
    records = [
        {"group": 0, "completion": "the", "drawn": drawn | {"ids": spelled, "logprobs": [-1, -2, -3]}},
        {"group": 0, "completion": "", "drawn": drawn | {"ids": [0], "logprobs": [-4]}},
    ]
    rewards = reward_step(
        "rewards", write_records(tmp_path / "drawn.jsonl", records), lambda each: len(each["completion"])
    )
    cache = tokenize(rewards, Samples())
    assert cache.read(0, 8).tolist() == [5, 6, *spelled, 5, 6, 0]
    half = math.sqrt(0.5)
    expected = [half, -1, 0.7, half, -2, 0.7, half, -3, 0.7, -half, -4, 0.7]
    assert cache.read_values(0, 8)[cache.conversations.is_scored(0, 8)].ravel().tolist() == pytest.approx(expected)
    with pytest.raises(InputError, match="no longer the text of the ids"):
        tokenize([records[0] | {"advantage": 1, "completion": "edited"}], Samples())
    with pytest.raises(InputError, match="a reward is a finite number"):
        tokenize(reward_step("nan", "drawn.jsonl", lambda each: math.nan), Samples())


def test_a_group_may_span_files(make, tmp_path):
    files = [write_records(tmp_path / f"{n}.jsonl", [{"group": 0, "n": n}, {"group": n + 1, "n": n}]) for n in range(3)]
    parts = sorted(Path(make(reward_step("rewards", files, lambda each: each["n"]))).glob("part-*"))
    found = [
        json.loads(line)["advantage"] for part in parts for line in gzip.decompress(part.read_bytes()).splitlines()
    ]
    assert found == [-1, 0, 0, 0, 1, 0]


def test_equal_rewards_have_no_advantage_even_if_rounding_differs():
    assert advantages_of([0.1 + 0.2, 0.3, 0.3]) == advantages_of([0.0] * 3) == [0, 0, 0]


@pytest.mark.parametrize(
    ("text", "solution", "found", "is_right"),
    [
        ("3 + 4 = 7, so $1,200.50.", "a\n#### 1200.5", "$1,200.50", True),
        ("#### 18\nQuestion: 5", "18", "18", True),
        ("#### 1. Add\n9 + 9\nSo 18 eggs.", "18", "18", True),
        ("It is 10-3", "-3", "3", False),
        ("It is -3.", "-3", "-3", True),
        ("1,2,34", "34", "34", True),
        ("It is 3/4", "4", "3/4", False),
        ("It is 3/4", "0.75", "3/4", True),
        ("180", "18", "180", False),
        ("no idea", "0", None, False),
        (" paris.\nLyon", "Paris", "paris.", True),
    ],
)
def test_the_answer_in_a_text(text, solution, found, is_right):
    assert Answers().judge(text, solution) == (found, is_right)


def test_each_solution_of_gsm8k_is_right_for_itself_alone():
    task = standard_task("gsm8k")
    solutions = [json.loads(line)["answer"] for line in shared_file("tasks/gsm8k.jsonl").read_text().splitlines()]
    for text, solution in ((a, b) for a in solutions for b in solutions):
        assert task.answers.judge(text, solution)[1] == (text.split("####")[1] == solution.split("####")[1])
