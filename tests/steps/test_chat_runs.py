"""Runs on conversations in a plan: their counts, their paths, and the word that cutting needs."""

import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from executor import InputError, versioned
from executor.graph import Graph
from steps import Chat, Component, Mixture, Portion, branch_step, evaluate_step, tokenize_step, train_step
from steps.formats.tokens.cache_description import read_description
from steps.formats.tokens.conversation_counts import count_conversations
from steps.formats.tokens.token_reader import TokenCache
from steps.inference import evaluate
from steps.training import plan_hooks
from tests.support.conversations import random_conversations, write_conversations
from tests.support.corpus import write_tokenizer
from tests.support.training import DENSE, MOE, tiny_config

OPEN = replace(DENSE, mask_documents=False)


@pytest.fixture(autouse=True)
def sources(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data.jsonl").write_text('{"prompt": "a", "completion": "b", "text": "c"}\n')
    write_tokenizer(tmp_path / "tokenizer")


def tokens(format=None):
    return tokenize_step("tokens", "data.jsonl", tokenizer="tokenizer", format=format)


def run_on(trained, model=DENSE, held_out=None, **changes):
    data = Mixture(components={"a": Component(tokens=trained)}, validation={"b": held_out} if held_out else {})
    return train_step("run", tiny_config(model, data, **changes))


def node_of(step):
    return Graph([step], "outputs").by_step[step]


@pytest.mark.parametrize("too_long", ["cut", "drop"])
def test_the_plans_counts_are_those_of_the_packed_rows(too_long):
    rng = np.random.default_rng(0)
    folder = write_conversations("chat", random_conversations(rng.integers(2, 50, 400)), too_long, files=3)
    for seq_len in (8, 17, 48, 100, 1000):
        for part in (folder, Portion(folder, *sorted(rng.random(2))), Portion(folder, 0.5, 0.5)):
            cache, counts = TokenCache(part), count_conversations(part, read_description(folder), seq_len)
            rows = cache.packed(seq_len)
            assert counts.conversations == len(cache.conversations.bounds) - 1
            assert counts.conversations - counts.dropped == sum(map(len, rows))
            assert counts.sequences == len(rows)
            assert counts.tokens == sum(min(sum(end - start for start, end in row), seq_len) for row in rows)


def test_the_plan_counts_no_padding_and_loads_no_numpy():
    folder = write_conversations("chat", random_conversations([9] * 20))
    work = node_of(run_on(folder, overlap=4)).hooks.describe_work()
    assert (work["sources"]["a"]["epochs"], work["sources"]["a"]["tokens"], work["training"]["tokens"]) == (4, 720, 720)
    check = "import sys, steps.formats.tokens.run_conversations; sys.exit('numpy' in sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True)


def test_cutting_more_than_a_hundredth_needs_a_word_that_moves_no_path():
    silent, stated = tokens(Chat()), tokens(Chat(too_long="cut"))
    assert node_of(run_on(silent)).key == node_of(run_on(stated)).key
    folder = write_conversations(node_of(silent).path, random_conversations([20] + [8] * 99))
    node_of(run_on(silent)).hooks.check_inputs()

    write_conversations(folder, random_conversations([20, 40] + [8] * 98))
    unstated = {"data": Mixture(components={"a": Component(tokens=silent)})}
    for run in (
        run_on(silent),
        run_on(tokens(versioned(Chat()))),
        run_on(Portion(silent, end=0.5)),
        run_on(folder),
        run_on(tokens(), held_out=silent),
    ):
        with pytest.raises(InputError, match=r"1 are cut and 1 dropped.*too_long"):
            node_of(run).hooks.check_inputs()
    assert branch_step("branch", run_on(stated), unstated, weights_only=True).config.may_cut == ()
    for run in (run_on(stated), run_on(Portion(stated, end=0.5)), run_on(folder, may_cut=[folder])):
        node_of(run).hooks.check_inputs()
        assert "1 are cut and 1 dropped" in "".join(node_of(run).hooks.describe_work()["warnings"])


def test_an_evaluation_needs_that_word_too(monkeypatch):
    class Scored(Exception):
        pass

    def score_run(*_):
        raise Scored

    monkeypatch.setattr(evaluate, "score_run", score_run)
    monkeypatch.setattr(evaluate, "require_result", lambda _: SimpleNamespace(held_out=SimpleNamespace(seq_len=16)))
    silent, stated, run = tokens(Chat()), tokens(Chat(too_long="cut")), run_on(tokens())
    folder = write_conversations(node_of(silent).path, random_conversations([20, 40] + [8] * 98))
    steps = [
        evaluate_step("scores", run, {"chat": held_out}, may_cut=may_cut)
        for held_out, may_cut in [(silent, []), (stated, []), (folder, []), (folder, [folder])]
    ]
    assert node_of(steps[0]).key == node_of(steps[1]).key
    for step, outcome in zip(steps, [InputError, Scored] * 2, strict=True):
        with pytest.raises(outcome, match="1 are cut and 1 dropped" if outcome is InputError else None):
            step.fn(node_of(step).config)


def test_a_dry_run_compiles_the_step_for_conversations_before_they_are_tokenized(monkeypatch):
    asked = []

    def compiled(config, estimate, *, has_conversations):
        asked.append(has_conversations)
        return {"compiled_memory_gib": 0, "kernels": [], "missing_kernels": []}

    monkeypatch.setattr(plan_hooks, "compile_elsewhere", compiled)
    for trained in (tokens(), tokens(Chat()), write_conversations("chat", random_conversations([9] * 20))):
        node_of(run_on(trained, MOE)).hooks.compile_work()
    assert asked == [False, True, True]


def test_only_the_corrected_results_have_a_new_version():
    chat, text = tokens(Chat()), tokens()
    assert [run_on(chat, model).version for model in (DENSE, MOE, OPEN, versioned(MOE))] == [1, 2, 2, 2]
    assert run_on(Portion(chat, end=0.5), MOE).version == 2
    unused = Mixture(components={"text": Component(tokens=text), "chat": Component(tokens=chat, weight=0)})
    assert train_step("run", tiny_config(MOE, unused)).version == 1
    assert train_step("run", tiny_config(MOE, replace(unused, changes={5: {"chat": 1}}))).version == 2
    for model, held_out, is_corrected in [(OPEN, chat, True), (OPEN, text, False), (MOE, chat, False)]:
        run = run_on(text, model, held_out)
        assert node_of(run).key == node_of(run_on(text, model)).key
        assert ("eval.conversations_apart" in node_of(run).values.by_kind["recorded"]) == is_corrected
        assert evaluate_step("scores", run, {"b": held_out}).version == 1 + is_corrected


def test_an_earlier_run_on_conversations_by_their_path_is_in_doubt_where_they_were_mishandled():
    folder = write_conversations("chat", random_conversations([9] * 20))
    doubts = [node_of(run_on(folder, model)).hooks.check_earlier_output() for model in (DENSE, MOE, OPEN)]
    assert list(map(bool, doubts)) == [False, True, True]
    assert node_of(run_on(tokens(), MOE)).hooks.check_earlier_output() is None
