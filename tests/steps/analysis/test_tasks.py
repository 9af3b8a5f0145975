"""Task files, and how their items become the texts that are scored."""

import json
from dataclasses import replace
from types import SimpleNamespace

import pytest

from executor import InputError
from steps import Source, Task, best_step, standard_task, task_step, train_step
from steps.data.tasks import read_items
from steps.inference.tasks.scoring import score_items
from tests.support.training import counting_mixture, tiny_config


def source_of(folder, records, name="items.jsonl"):
    (folder / name).write_text("".join(json.dumps(record) + "\n" for record in records))
    return Source((str(folder / name),))


def test_each_kind_of_item_with_fields_of_ones_own(tmp_path):
    def options(record, **fields):
        (item,) = read_items(Task(source_of(tmp_path, [record]), fields=fields))
        return item.options, item.gold

    mine = {"q": "2+2=", "answers": {"text": ["3", "4"]}, "gold": "4"}
    assert options(mine, query="q", choices="answers.text") == ([("2+2=", " 3"), ("2+2=", " 4")], 1)
    contexts = {"context_options": ["A", "B"], "continuation": "won", "gold": 0}
    assert options(contexts) == ([("A", " won"), ("B", " won")], 0)
    assert options({"context": "To be or", "continuation": "not"}) == ([("To be or", " not")], 0)


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"question": "?", "choices": ["a", "b"], "gold": 0}, "line 2: there is no field 'query' among question"),
        ({"query": "?", "choices": ["a", "b"], "gold": 2}, "line 2: gold must be .* from 0 to 1, not 2"),
        ({"query": "?", "choices": ["a", "b"], "gold": -1}, "not -1"),
        ({"query": "?", "choices": "ab", "gold": 0}, "a list of two or more strings"),
    ],
)
def test_a_bad_item_is_named_by_its_line(tmp_path, record, message):
    with pytest.raises(InputError, match=message):
        read_items(Task(source_of(tmp_path, [{"context": "a", "continuation": "b"}, record])))


def test_an_item_is_never_its_own_example(tmp_path):
    source = source_of(tmp_path, [{"context": f"<{number}>", "continuation": "x"} for number in range(4)])
    for item in read_items(Task(source, shots=3)):
        assert sorted(item.solved.split("\n\n")) == [f"<{number}> x" for number in range(4)]
    with pytest.raises(InputError, match="only 3 examples for 4 shots"):
        read_items(Task(source, shots=4))


def test_a_description_takes_fields_from_before_and_after_converting(tmp_path):
    source = source_of(tmp_path, [{"text": "a b", "subject": "law"}])
    task = Task(
        source, convert=lambda record: dict(zip(["context", "continuation"], record["text"].split(), strict=True))
    )
    (item,) = read_items(replace(task, description="$subject, $context, $5 and $$x: "))
    assert item.solved == "law, a, $5 and $x: a b"
    with pytest.raises(InputError, match=r"line 1: there is no field 'subjet'.*did you mean 'subject'"):
        read_items(replace(task, description="$subjet"))
    with pytest.raises(KeyError, match=r"items.jsonl, line 1"):
        read_items(replace(task, convert=lambda record: record["missing"]))


@pytest.mark.parametrize(
    ("continuation", "message"),
    [("", "item 2 of quiz has an empty continuation"), ("x" * 8, "item 2 of quiz has an answer of 9 tokens")],
)
def test_an_answer_that_cannot_be_scored_is_named(tmp_path, continuation, message):
    source = source_of(tmp_path, [{"context": "a", "continuation": each} for each in ("x" * 7, continuation)])
    by_byte = SimpleNamespace(
        begin=[], encode_pieces=lambda texts: [SimpleNamespace(ids=list(text.encode())) for text in texts]
    )
    with pytest.raises(InputError, match=message):
        score_items({"quiz": read_items(Task(source))}, by_byte, score=None, longest=8)


def test_choosing_the_worst_is_refused(tmp_path):
    run = train_step("run", tiny_config(data=counting_mixture(tmp_path)))
    source_of(tmp_path, [{"context": "a", "continuation": "b"}])
    scores = {"run": task_step("scores", run, {"quiz": Task(tmp_path / "items.jsonl")})}
    with pytest.raises(InputError, match="quiz/bits_per_byte is the worst"):
        best_step("best", scores, metric="quiz/bits_per_byte", maximize=True)


def arc(n):
    choices = {"text": [f"ice {n}", "steam", "rock"], "label": list("123" if n % 2 else "ABC")}
    return {"question": f"What is {n}?", "choices": choices, "answerKey": choices["label"][n % 3]}


def hellaswag(n):
    texts = {"activity_label": f"Baking {n}", "ctx_a": "[header] How to bake [title] Mix.", "ctx_b": "then SHE"}
    return texts | {"endings": [" [step] stirs  it.", "waits. [title] Bake", "runs ", "sits"], "label": str(n % 4)}


RECORDS = {  # With the fields that the data sets have on the hub.
    "arc/arc_easy": arc,
    "arc/arc_challenge": arc,
    "hellaswag/hellaswag": hellaswag,
    "lambada/lambada_openai": lambda n: {"text": f"He had  {n}\n\nand then he left"},
    "mmlu/default/mmlu_college_biology": lambda n: {
        "question": f" Why {n}? ",
        "subject": "college_biology",
        "choices": ["p", "q", "r", "s"],
        "answer": n % 4,
    },
    "piqa/piqa": lambda n: {"goal": f"Open jar {n}", "sol1": "twist", "sol2": "shake", "label": n % 2},
    "winogrande/default": lambda n: {
        "sentence": f"Ann beat Sue {n} times, so _ was glad.",
        "option1": "Ann",
        "option2": "Sue",
        "answer": str(1 + n % 2),
    },
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("file", "shots"), [(file, shots) for file in RECORDS for shots in (0, 2) if not (shots and "lambada" in file)]
)
def test_a_standard_task_asks_what_the_harness_asks(tmp_path, monkeypatch, file, shots):
    tasks = pytest.importorskip("lm_eval.tasks")
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    from lm_eval.api.task import ConfigurableTask
    from lm_eval.tasks._yaml_loader import load_yaml

    scored = source_of(tmp_path, map(RECORDS[file], range(5)))
    examples = source_of(tmp_path, map(RECORDS[file], range(10, 19)), "examples.jsonl")
    config = load_yaml(f"{tasks.__path__[0]}/{file}.yaml")
    ours = standard_task("mmlu" if "mmlu" in file else config["task"], shots=shots)
    ours = replace(ours, source=scored, examples=ours.examples and examples)

    files = dict.fromkeys(["test", "validation"], scored.files[0])
    files |= dict.fromkeys(["train", "dev"], examples.files[0])
    loading = {"data_files": files, "cache_dir": str(tmp_path)}
    config |= {"dataset_path": "json", "dataset_name": None, "dataset_kwargs": loading, "num_fewshot": shots}
    theirs = ConfigurableTask(config=config)
    theirs.set_fewshot_seed(1234)
    theirs.build_all_requests()
    items = read_items(ours)
    assert [option for item in items for option in item.options] == [each.args for each in theirs.instances]
    if len(items[0].options) > 1:
        for item, doc in zip(items, theirs.eval_docs, strict=True):
            answers = [(-float(number != item.gold), False) for number in range(len(item.options))]
            assert theirs.process_results(doc, answers)["acc"] == 1
