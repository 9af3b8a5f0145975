"""Downstream tasks: where their items are, and how each becomes contexts and continuations.

Texts are joined as lm-evaluation-harness joins them, and examples are drawn as it draws them.
"""

import contextlib
import random
import string
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from decimal import Decimal
from typing import Any, Literal, NamedTuple

from executor import IdentityConfig, InputError, added_field, recorded_field
from executor.identity.functions import module_of
from executor.identity.modules import is_own
from infra.errors import require_choice, require_int, require_type, suggest
from steps.data.answers import Answers
from steps.data.forked_function import in_a_fork
from steps.data.sources.files import list_files
from steps.data.sources.records import Record, RecordFile, without_surrogates
from steps.data.sources.source import Source, as_corpus

_FIELDS = ("query", "choices", "gold", "context_options", "context", "continuation", "question", "answer")
_EXAMPLES_SEED = 1234  # The harness's default.

_Converter = Callable[[Record], tuple[Record, Record]]


@dataclass(frozen=True)
class Task(IdentityConfig):
    """Items in JSON Lines or Parquet. The fields of a record decide its kind:

    - multiple choice has `query`, `choices` and `gold`;
    - a choice of contexts has `context_options`, `continuation` and `gold`;
    - a completion has `context` and `continuation`;
    - an open question has `question` and `answer`, and the model writes its own answer.

    `gold` is the right option's index, counted from 0, or its text.

    Attributes:
        source: A `Source`, or just its files.
        fields: Your name for each of those fields that differs, as in `{"choices": "options.text"}`.
        convert: A function that turns one of your records into one with those fields. A change to it is drift.
        shots: How many solved examples stand before each item.
        examples: The source of those examples. By default they are the task's other items.
        example_order: "random" draws new examples for each item, and "first" always takes the first ones.
            "random_with_spare" draws one more than it uses, as the harness does for tasks that have no test split.
        topic: A field in which an item's examples must equal the item.
        description: Text before the examples. `$name` stands for that field of the item.
        max_items: Score only this many items, from the start.
        chat: Ask through the model's chat template. The description is the system prompt, each example is a turn,
            and the answer is the beginning of the reply.
        answers: How the answers to open questions are written, and how they are judged.
    """

    source: Any
    fields: Mapping[str, str] = field(default_factory=dict)
    convert: Callable[[Record], Record] | None = recorded_field(default=None)
    shots: int = 0
    examples: Any = None
    example_order: str = "random"
    topic: str | None = None
    description: str = ""
    max_items: int | None = None
    chat: bool = added_field(False)
    answers: Answers = added_field(Answers())


class Item(NamedTuple):
    kind: Literal["multiple choice", "choice of contexts", "completion", "open question"]
    options: list[tuple[str, str]]  # The context and the continuation of each option.
    gold: int
    # In a chat, the description and the examples. They are then no part of the contexts.
    earlier_messages: list[dict[str, str]] | None = None

    @property
    def solved(self) -> str:
        return "".join(self.options[self.gold])


def as_stored(task: Task) -> Task:
    """Check a task, and return it as a step's config holds it."""
    require_type("fields", task.fields, Mapping)
    for ours, theirs in task.fields.items():
        require_choice("a key of fields", ours, _FIELDS)
        require_type(f"fields[{ours!r}]", theirs, str)
    require_int("shots", task.shots, minimum=0)
    require_choice("example_order", task.example_order, ["random", "random_with_spare", "first"])
    require_type("description", task.description, str)
    require_type("chat", task.chat, bool)
    if task.max_items is not None:
        require_int("max_items", task.max_items)
    if task.convert is not None and not callable(task.convert):
        raise InputError(f"convert must be a function of a record, not {task.convert!r:.80}")
    examples = as_corpus(task.examples) if task.shots and task.examples is not None else None
    require_type("answers", task.answers, Answers)
    return replace(task, source=as_corpus(task.source), examples=examples, answers=task.answers.checked())


def read_items(task: Task) -> list[Item]:
    """Read a task whose paths are resolved. Each item's contexts begin with the description and the examples."""
    pools = defaultdict(list)
    with _converter_of(task) as convert:
        entries = list(_entries(task, task.source, convert))
        for record, item in _entries(task, task.examples, convert) if task.examples else entries:
            pools[_topic_of(record, task)].append(item)
    if len({item.kind == "open question" for _, item in entries}) > 1:
        raise InputError("a task has either open questions or items with given answers; make a task of each kind")
    if entries[0][1].kind != "open question" and task.answers != Answers().checked():
        raise InputError(f"answers= is for open questions, and this task's items are {entries[0][1].kind}; drop it")
    chance, items = random.Random(_EXAMPLES_SEED), []
    for record, item in entries[: task.max_items]:
        examples = _examples_for(item, pools[_topic_of(record, task)], task, chance)
        description = _description_of(record, task)
        if task.chat:
            items.append(item._replace(earlier_messages=_as_messages(description, examples)))
            continue
        opening = description + "".join(f"{example.solved}\n\n" for example in examples)
        items.append(item._replace(options=[(opening + context, ending) for context, ending in item.options]))
    return items


def check_first_item(task: Task, url: str) -> None:
    with _converter_of(task) as convert:
        next(_entries(task, replace(task.source, files=(url,)), convert))


def _as_messages(description: str, examples: list[Item]) -> list[dict[str, str]]:
    messages = [{"role": "system", "content": description}] if description else []
    for example in examples:
        question, answer = example.options[example.gold]
        messages += [{"role": "user", "content": question}, {"role": "assistant", "content": answer.removeprefix(" ")}]
    return messages


def _converter_of(task: Task) -> contextlib.AbstractContextManager[_Converter]:
    """A user's `convert` runs in a fork. If it has a state, such as a random generator, each reading starts alike."""

    def convert(record: Record) -> tuple[Record, Record]:
        return record, task.convert(record) if task.convert else record  # It may change the record in place too.

    is_ours = task.convert is None or is_own(module_of(task.convert))
    return contextlib.nullcontext(convert) if is_ours else in_a_fork(convert)


def _entries(task: Task, source: Source, convert: _Converter) -> Iterator[tuple[Record, Item]]:
    files, count = list_files(source), 0
    for listed in files:
        with RecordFile(listed) as file:
            for record in file.records():
                try:
                    record, converted = convert(record)
                    item, record = _item_of(_Fields(converted, task.fields)), record | converted
                    _topic_of(record, task)
                    _description_of(record, task)
                except InputError as error:
                    raise file.error(str(error)) from None
                except Exception as error:
                    error.add_note(f"The record is in {file.place()}.")
                    raise
                count += 1
                yield record, item
    if not count:
        raise InputError(f"{files[0].url} holds no item; give it one JSON object on each line")


def _topic_of(record: Record, task: Task) -> str | None:
    if task.topic and task.topic not in record:
        raise InputError(f"there is no field {task.topic!r}; as topic, {suggest(task.topic, record)}")
    return repr(record[task.topic]) if task.topic else None


def _description_of(record: Record, task: Task) -> str:
    template = string.Template(task.description)
    if unknown := [name for name in template.get_identifiers() if name not in record]:
        raise InputError(
            f"there is no field {unknown[0]!r} for the description, in which a dollar sign is written $$; "
            f"{suggest(unknown[0], record)}"
        )
    return template.safe_substitute(record)


def _examples_for(item: Item, pool: list[Item], task: Task, chance: random.Random) -> list[Item]:
    """An item is never its own example."""
    has_spare = task.examples is None or task.example_order == "random_with_spare"
    needed = min(task.shots + has_spare, len(pool)) if task.shots else 0
    drawn = pool[:needed] if task.example_order == "first" else chance.sample(pool, needed)
    for candidates in (drawn, pool):  # The item may be among them more than once.
        if len(others := [each for each in candidates if each != item]) >= task.shots:
            return others[: task.shots]
    raise InputError(f"an item has only {len(others)} examples for {task.shots} shots; lower shots")


class _Fields:
    """A record, by Stepstone's names for its fields."""

    def __init__(self, record: Record, names: Mapping[str, str]) -> None:
        require_type("the result of convert", record, dict)
        self._record, self._names = record, names

    def has(self, name: str) -> bool:
        return name in self._names or self._record.get(name) is not None

    def value(self, name: str) -> Any:
        found: Any = self._record
        path = self._names.get(name, name)
        for part in [path] if path in found else path.split("."):
            if not isinstance(found, dict) or part not in found:
                raise InputError(
                    f"there is no field {path!r} among {', '.join(self._record)}; "
                    f"name the field that holds it, as in Task(..., fields={{{name!r}: 'yours'}})"
                )
            found = found[part]
        return found

    def text(self, name: str) -> str:
        require_type(self._names.get(name, name), value := self.value(name), str)
        return without_surrogates(value)

    def options_and_gold(self, name: str) -> tuple[list[str], int]:
        options, gold = self.value(name), self.value("gold")
        if not isinstance(options, list) or len(options) < 2 or not all(isinstance(each, str) for each in options):
            raise InputError(f"{name} must be a list of two or more strings, not {options!r:.80}")
        if gold in options:
            gold = options.index(gold)
        if isinstance(gold, bool) or gold not in range(len(options)):
            raise InputError(
                f"gold must be an option's text, or a number without quotes from 0 to {len(options) - 1}, not {gold!r}"
            )
        return [without_surrogates(each) for each in options], int(gold)


def _item_of(fields: _Fields) -> Item:
    if fields.has("context_options"):
        contexts, gold = fields.options_and_gold("context_options")
        return Item("choice of contexts", [(each, f" {fields.text('continuation')}") for each in contexts], gold)
    if fields.has("continuation") and not fields.has("choices"):
        return Item("completion", [(fields.text("context"), f" {fields.text('continuation')}")], 0)
    if fields.has("question") and not any(map(fields.has, ("choices", "query", "gold"))):
        is_number = type(answer := fields.value("answer")) in (int, float)
        if not (text := f"{Decimal(str(answer)):f}" if is_number else fields.text("answer")).strip():
            raise InputError("the answer to an open question is empty; fix that item")
        return Item("open question", [(fields.text("question"), f" {text}")], 0)
    choices, gold = fields.options_and_gold("choices")
    return Item("multiple choice", [(fields.text("query"), f" {each}") for each in choices], gold)
