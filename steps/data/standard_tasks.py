"""The usual tasks, from the data sets and with the prompts that lm-evaluation-harness (EleutherAI) uses."""

import re
from dataclasses import fields, replace
from typing import Any

from infra.errors import require_choice
from steps.data.answers import Answers
from steps.data.sources.records import Record
from steps.data.sources.source import Source
from steps.data.tasks import Task

_REVISIONS = {
    "allenai/ai2_arc": "210d026faf9955653af8916fad021475a3f00453",
    "allenai/winogrande": "01e74176c63542e6b0bcb004dcdea22d94fb67b5",
    "baber/piqa": "142f6d7367fd9877f0fb3b5734ea6a545f54cdd1",
    "cais/mmlu": "c30699e8356da336a370243923dbaf21066bb9fe",
    "EleutherAI/lambada_openai": "900124bf3b8235c6daf21033af9948b3f07346c4",
    "openai/gsm8k": "e53f048856ff4f594e959d75785d2c2d37b678ee",
    "Rowan/hellaswag": "218ec52e09a7e7462a5400043bb9a69a41d06b76",
}


def standard_task(name: str, **changes: Any) -> Task:
    """Return a task by its name in lm-evaluation-harness, with `changes` such as `shots=5` or `max_items=1000`."""
    require_choice("a standard task", name, STANDARD_TASKS)
    for option in changes:
        require_choice("a task's field", option, [field.name for field in fields(Task)])
    return replace(STANDARD_TASKS[name], **changes)


def _arc(record: Record) -> Record:
    options = record["choices"]
    gold = options["label"].index(record["answerKey"])
    return {"query": f"Question: {record['question']}\nAnswer:", "choices": options["text"], "gold": gold}


def _gsm8k(record: Record) -> Record:
    return {"question": f"Question: {record['question']}\nAnswer:", "answer": record["answer"]}


def _hellaswag(record: Record) -> Record:
    def without_markup(text: str) -> str:
        """The items from wikiHow have tags in square brackets."""
        return re.sub(r"\[.*?\]", "", text.strip().replace(" [title]", ". ")).replace("  ", " ")

    query = f"{record['activity_label']}: {record['ctx_a']} {record['ctx_b'].capitalize()}"
    choices = [without_markup(ending) for ending in record["endings"]]
    return {"query": without_markup(query), "choices": choices, "gold": int(record["label"])}


def _lambada(record: Record) -> Record:
    context, _, last_word = record["text"].rpartition(" ")
    return {"context": context, "continuation": last_word}


def _mmlu(record: Record) -> Record:
    lines = [f"{letter}. {choice}" for letter, choice in zip("ABCD", record["choices"], strict=True)]
    query, subject = "\n".join([record["question"].strip(), *lines, "Answer:"]), record["subject"].replace("_", " ")
    return {"query": query, "choices": list("ABCD"), "gold": record["answer"], "subject": subject}


def _piqa(record: Record) -> Record:
    choices = [record["sol1"], record["sol2"]]
    return {"query": f"Question: {record['goal']}\nAnswer:", "choices": choices, "gold": record["label"]}


def _winogrande(record: Record) -> Record:
    before, _, after = record["sentence"].partition("_")
    contexts = [before + record["option1"], before + record["option2"]]
    return {"context_options": contexts, "continuation": after.strip(), "gold": int(record["answer"]) - 1}


def _on_hub(repository: str, path: str, scored: str, examples: str | None, **settings: Any) -> Task:
    """`path` has a `{}` for the name of a split."""

    def source(split: str) -> Source:
        return Source(f"hf://datasets/{repository}/{path.format(split)}", revision=_REVISIONS[repository])

    if scored == "validation":
        settings["example_order"] = "random_with_spare"
    return Task(source(scored), examples=source(examples) if examples else None, **settings)


_PARQUET = "{}-00000-of-00001.parquet"

STANDARD_TASKS = {
    "arc_challenge": _on_hub("allenai/ai2_arc", f"ARC-Challenge/{_PARQUET}", "test", "train", convert=_arc),
    "arc_easy": _on_hub("allenai/ai2_arc", f"ARC-Easy/{_PARQUET}", "test", "train", convert=_arc),
    "gsm8k": _on_hub(
        "openai/gsm8k",
        f"main/{_PARQUET}",
        "test",
        "train",
        convert=_gsm8k,
        answers=Answers(stop=("Question:",)),
    ),
    "hellaswag": _on_hub("Rowan/hellaswag", f"data/{_PARQUET}", "validation", "train", convert=_hellaswag),
    "lambada_openai": _on_hub("EleutherAI/lambada_openai", "data/lambada_{}.jsonl", "test", None, convert=_lambada),
    "mmlu": _on_hub(
        "cais/mmlu",
        f"all/{_PARQUET}",
        "test",
        "dev",
        convert=_mmlu,
        topic="subject",
        example_order="first",
        description="The following are multiple choice questions (with answers) about $subject.\n\n",
    ),
    "piqa": _on_hub("baber/piqa", "piqa_{}.parquet", "validation", "train", convert=_piqa),
    "winogrande": _on_hub(
        "allenai/winogrande", f"winogrande_xl/{_PARQUET}", "validation", "train", convert=_winogrande
    ),
}
