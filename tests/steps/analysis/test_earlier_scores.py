"""Task scores of an earlier release have drifted where a token spans a join, and stay cached elsewhere."""

import json

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from executor.graph import Graph
from steps import Task, task_step

QUERIES = ["Why?", "Why?\n", "Say it\n", "Say it", "Warum\N{HORIZONTAL ELLIPSIS}\n"]


@pytest.mark.parametrize("words", [["Why?", " So"], ["?\n", "\N{HORIZONTAL ELLIPSIS}\n"], ["it So"]])
def test_the_doubt_is_where_the_tokenizer_joins(tmp_path, words):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    trainer = trainers.BpeTrainer(initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False)
    tokenizer.train_from_iterator(words, trainer)
    (model := tmp_path / "model").mkdir()
    tokenizer.save(str(model / "tokenizer.json"))
    for number, query in enumerate(QUERIES):
        (file := tmp_path / f"{number}.jsonl").write_text(json.dumps({"context": query, "continuation": "So"}))
        step = task_step("scores", model, {"task": Task(file)})
        before, whole = (tokenizer.encode(text).ids for text in (query.rstrip(), f"{query} So"))
        doubt = Graph([step], "/prefix").by_step[step].hooks.check_earlier_output()
        assert bool(doubt) == (whole[: len(before)] != before), query
