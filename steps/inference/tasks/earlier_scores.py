"""Find task scores in which an earlier release may have cut a token that spans the join of question and answer.

A plan does this, so no text is tokenized. The vocabulary shows which two characters can share a token.
"""

import contextlib
import os
import re
import string
from collections.abc import Mapping
from dataclasses import replace

from infra import InputError
from steps.data.sources.source import format_of
from steps.data.tasks import Task, read_items
from steps.formats.tokens.tokenizer_files import TokenizerFiles, read_tokenizer

_AS_WHITE_SPACE = str.maketrans("▁ĠĊčĉ", "  \n\r\t")  # How SentencePiece and byte-level vocabularies spell it.
_USUAL_JOINS = {f"{last} " for last in string.ascii_letters + ":"}


def why_outdated(model: str, tasks: Mapping[str, Task]) -> str | None:
    with contextlib.suppress(InputError):  # The scores stay usable if their inputs have gone.
        if (tokenizer := read_tokenizer(model)) and (spanned := _joins_in_tokens(tokenizer)):
            for label, task in tasks.items():
                if not spanned.isdisjoint(_joins_in_items(task)):
                    return f"in {label}, a token can span the join of a question and its answer"
    return None


def _joins_in_tokens(tokenizer: TokenizerFiles) -> set[str]:
    """Return each character that white space follows inside a token, with the first character of that white space."""
    tokens = (token.translate(_AS_WHITE_SPACE) for token in tokenizer.ids.keys() - tokenizer.special_tokens)
    return {_simplified(join) for token in tokens for join in re.findall(r"\S\s", token)}


def _joins_in_items(task: Task) -> set[str]:
    """Only local JSON is read, since a plan uses no network, loads no PyArrow and calls no function of the user's."""
    source = task.source
    if task.convert or not all(
        os.path.isfile(path) and format_of(path, source.format).kind != "parquet" for path in source.files
    ):
        return _USUAL_JOINS
    options = (option for item in read_items(replace(task, shots=0, examples=None)) for option in item.options)
    return {
        _simplified((context + ending)[end - 1 : end + 1])
        for context, ending in options
        if (end := len(context.rstrip()))
    }


def _simplified(join: str) -> str:
    """Vocabularies spell characters beyond ASCII in several ways, so all of those count as one."""
    return re.sub(r"[^\0-\x7f]", "\x80", join)
