"""Find the question and the right answer in a task's item, without the prompt that is built around them."""

import contextlib
import itertools
import os
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from executor import InputError
from executor.step import LocalInput
from steps.data.curation.scripts import UNSPACED
from steps.data.sources.earlier_readings import is_at_hand
from steps.data.sources.files import File, files_at
from steps.data.sources.records import RecordFile
from steps.data.sources.source import format_of
from steps.data.standard_tasks import STANDARD_TASKS
from steps.data.tasks import Item, Task

_PLAIN_LABELS = re.compile(r"\AQuestion:|\nAnswer:\Z")
# A prompt has these, and a page that leaks the item need not.
_LABELS = re.compile(r"\A(?:question|q|问题|問題)\s?[:：]|(?:(?<!\w)answer|\na|答案)\s?[:：]\s*\Z", re.IGNORECASE)
_LETTER = re.compile(r"\(?([A-Za-z]|\d{1,2})[.)]?")
_FIRST_OPTION = re.compile(r"\s\(?[Aa1][.):]\s.*?\s\(?[Bb2][.):]\s", re.DOTALL)
_RECORDS_LOOKED_AT = 1000


class Question(NamedTuple):
    text: str
    answer: str
    options: str = ""  # The list of options, if the prompt has one.


def question_of(item: Item) -> Question:
    context, answer = item.options[item.gold]
    text = _LABELS.sub("", context)
    letters = [_LETTER.fullmatch(each.strip()) for _, each in item.options]
    if item.kind != "multiple choice" or not all(letters):
        return Question(text, answer)
    # The options are the last such list, since a question may have a list of its own.
    marks, end = list[re.Match[str]](), len(text)
    for letter in reversed([each[1] for each in letters if each]):
        if not (found := list(re.finditer(rf"\s\(?{letter}[.):]\s", text[:end]))):
            return Question(text, answer)
        marks.insert(0, ([each for each in found if each[0].startswith("\n")] or found)[-1])
        end = marks[0].start()
    ends = [*(each.start() for each in marks[1:]), len(text)]
    return Question(text[:end], f" {text[marks[item.gold].end() : ends[item.gold]]}", text[end:])


def needs_version_2(task: Task) -> bool:
    """Whether a plan can see that version 1 misread a task: its options, its labels or its script.

    Only the first records of local JSON files are looked at, since a plan must be quick and loads no PyArrow.
    """
    if task.convert is STANDARD_TASKS["mmlu"].convert:
        return True
    paths = [each.path for each in task.source.files if isinstance(each, LocalInput) and os.path.isfile(each.path)]
    return _was_misread(paths, task.source.format)


def was_misread_by_version_1(task: Task) -> bool:
    """Tell the same of a task in a folder or in another step, whose files were not known when its path was made."""
    places = [place for place in task.source.files if is_at_hand(place, task.source)]
    return _was_misread((file.url for place in places for file in files_at(place, task.source)), task.source.format)


def _was_misread(paths: Iterable[str], stated_format: str | None) -> bool:
    unspaced = re.compile(f"[{UNSPACED}]")
    with contextlib.suppress(InputError, OSError):  # The step reports a bad file.
        for record in itertools.islice(_json_records(paths, stated_format), _RECORDS_LOOKED_AT):
            texts = list(_strings_in(record))
            if any(unspaced.search(text) or _LABELS.search(_PLAIN_LABELS.sub("", text)) for text in texts):
                return True
            if sum(bool(_LETTER.fullmatch(text.strip())) for text in texts) > 1 and any(
                map(_FIRST_OPTION.search, texts)
            ):
                return True
    return False


def _json_records(paths: Iterable[str], stated_format: str | None) -> Iterator[Any]:
    for path in paths:
        if format_of(path, stated_format).kind != "parquet":
            with RecordFile(File(path, stated_format=stated_format)) as file:
                yield from file.records()


def _strings_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _strings_in(each)
