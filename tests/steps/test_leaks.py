"""Held-out text that is also trained on is refused, however the two are declared."""

from dataclasses import replace

import pytest

from executor import InputError
from executor.graph import Graph
from steps import (
    Component,
    Mixture,
    Portion,
    Source,
    Task,
    branch_step,
    characters_step,
    compare_step,
    decontaminate_step,
    dedup_step,
    evaluate_step,
    filter_step,
    map_step,
    tokenize_step,
    train_step,
)
from steps.training.checks.leaks import find_leak
from tests.support.training import tiny_config

TOKENIZER = characters_step("tokenizer", Source("gs://bucket/all.txt", revision="v1"), vocab_size=300)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    texts = {"texts/a.txt": "one", "texts/b.txt": "two", "copy.txt": "one", "c.txt": "three", "test/d.txt": "six"}
    texts |= {"texts/LICENSE": "free", "test/LICENSE": "free", "task.jsonl": '{"context": "a", "continuation": "b"}'}
    for name, text in texts.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)


def tokens(source, name="tokens", **options):
    source = Source(source, revision="v1") if str(source).startswith("gs:") else source
    return tokenize_step(name, source, tokenizer=TOKENIZER, **options)


def mixture(trained, held):
    return Mixture(components={"text": Component(tokens=trained)}, validation={"held": held})


def is_refused(step):
    try:
        Graph([step], "/prefix").by_step[step].hooks.check_inputs()
    except InputError as error:
        assert "held-out text must not be trained on" in str(error)
        return True
    return False


def listed(listing):
    return tokens(Source("https://example.org/pages/*.jsonl", revision="v1", listing=f"https://example.org/{listing}"))


def kept(source, name):
    return tokens(filter_step(name, source, keep=len), f"{name}-tokens")


@pytest.mark.parametrize(
    ("declare", "leaks"),
    [
        (lambda: (tokens("c.txt"), tokens("c.txt")), True),
        (lambda: (Portion(tokens("c.txt"), end=0.91), Portion(tokens("c.txt"), start=0.9)), True),
        (lambda: (Portion(tokens("c.txt"), end=0.9), Portion(tokens("c.txt", "again"), start=0.9)), False),
        (lambda: (tokens("c.txt", max_tokens=2), tokens("c.txt", "again")), True),
        (lambda: (tokens("texts/a.txt"), tokens("copy.txt", "held")), True),
        (lambda: (tokens("texts"), tokens("texts/b.txt", "held")), True),
        (lambda: (tokens("texts/*.txt"), tokens(["c.txt", "texts/b.txt"], "held")), True),
        (lambda: (tokens("texts"), tokens("c.txt", "held")), False),
        (lambda: (tokens("gs://bucket/*.jsonl"), tokens("gs://bucket/9.jsonl", "held")), True),
        (lambda: (tokens("gs://bucket/*.jsonl"), tokens("gs://bucket/test/9.jsonl", "held")), False),
        (lambda: (tokens(dedup_step("unique", "c.txt")), tokens("c.txt", "held")), True),
        (lambda: (kept("c.txt", "some"), kept("c.txt", "others")), False),
        (lambda: (tokens("texts"), tokens("copy.txt", "held")), True),
        (lambda: (tokens("copy.txt"), tokens("texts", "held")), True),
        (lambda: (tokens("texts"), tokens("test", "held")), False),
        (lambda: (tokens(dedup_step("exact", "c.txt")), tokens(dedup_step("near", "c.txt", "minhash"), "held")), True),
        (lambda: (tokens(dedup_step("unique", "c.txt")), kept("c.txt", "some")), True),
        (lambda: (kept(dedup_step("unique", "c.txt"), "some"), kept("c.txt", "others")), False),
        (lambda: (tokens(map_step("mapped", "c.txt", dict)), Portion(tokens("c.txt", "held"), start=0.9)), True),
        (lambda: (tokens(decontaminate_step("clean", "c.txt", Task("task.jsonl"))), tokens("c.txt", "held")), True),
        (
            lambda: (tokens(decontaminate_step("clean", "*.jsonl", Task("task.jsonl"))), tokens("task.jsonl", "held")),
            False,
        ),
    ],
)
def test_a_validation_set(declare, leaks):
    assert is_refused(train_step("run", tiny_config(data=mixture(*declare())))) == leaks


def test_a_listing_says_which_files_a_source_has_and_the_place_of_a_revision_does_not():
    def finds_leak(trained, held):
        return bool(find_leak(tiny_config(data=mixture(trained, held)), {"held": held}))

    assert finds_leak(listed("train.txt"), listed("train.txt"))
    assert not finds_leak(listed("train.txt"), listed("test.txt"))
    assert finds_leak(
        tokens("hf://datasets/a/b@abc/data"), tokens(Source("hf://datasets/a/b/data/1.jsonl", revision="abc"))
    )


def test_a_component_counts_only_if_it_is_read():
    data = mixture(tokens("texts"), held := tokens("c.txt", "held"))
    data = replace(data, components={**data.components, "late": Component(tokens=held, weight=0)})
    for step, leaks in ((10, True), (11, False)):
        assert is_refused(train_step("run", tiny_config(data=replace(data, changes={step: {"late": 1}})))) == leaks


def test_ancestors_evaluations_and_comparisons():
    first, second, third = (tokens(name, f"of/{name}") for name in ("texts/a.txt", "texts/b.txt", "c.txt"))
    parent = train_step("parent", tiny_config(data=mixture(first, third)))
    child = branch_step("child", parent, {"data": mixture(second, third)}, weights_only=True)
    grandchild = branch_step("grandchild", child, {"data": mixture(second, first)}, weights_only=True)
    assert not is_refused(child)
    assert is_refused(grandchild)
    assert is_refused(compare_step("compare", {"only": grandchild}))
    for run in (child, grandchild):  # An earlier release may have stored such a comparison.
        compare = compare_step("compare", {"only": run})
        assert bool(Graph([compare], "/prefix").by_step[compare].hooks.check_earlier_output()) == (run is grandchild)
    assert is_refused(scores := evaluate_step("scores", child, {"test": first}))
    assert Graph([scores], "/prefix").by_step[scores].hooks.describe_work()["warnings"]
    assert not is_refused(evaluate_step("scores", parent, {"test": second}))
