"""Reading a task never changes the state of the user's `convert`."""

import json
import os
import random
from dataclasses import replace

import pytest

from executor import InputError
from executor.step import substitute
from steps.data.tasks import Task, as_stored, check_first_item, read_items

CHANCE = random.Random(0)


def shuffled(record):
    choices = CHANCE.sample(record["options"], 3) + random.sample(["x", "y", "z"], 3)
    return {"query": record.pop("question"), "choices": choices, "gold": record["options"][0]}


@pytest.fixture
def task(tmp_path):
    (file := tmp_path / "quiz.jsonl").write_text(f"{json.dumps({'question': '?', 'options': list('abc')})}\n" * 8)
    return substitute(as_stored(Task(str(file), convert=shuffled)), lambda marker: marker.path)


def test_each_reading_starts_from_the_same_state(task):
    before = CHANCE.getstate(), random.getstate()
    first = read_items(task)
    check_first_item(task, task.source.files[0])
    assert read_items(task) == first
    assert len({item.gold for item in first}) > 1  # The state does advance from one record to the next.
    assert (CHANCE.getstate(), random.getstate()) == before


def test_an_error_names_the_function_and_the_record(task):
    with pytest.raises(KeyError) as caught:
        read_items(replace(task, convert=lambda record: record["missing"]))
    assert "in <lambda>" in (notes := "".join(caught.value.__notes__)) and "quiz.jsonl" in notes
    with pytest.raises(InputError, match="ended its process"):
        read_items(replace(task, convert=lambda record: os._exit(1)))
