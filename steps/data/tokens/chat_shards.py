"""One task's share of tokenizing conversations."""

import itertools
import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from executor import InputError, current_attempt
from infra.checksums import checksum
from infra.storage import store_for
from steps.data.sources.files import File
from steps.data.sources.records import RecordFile
from steps.data.tokens import shards
from steps.data.tokens.chat import Chat, conversation_in, template_for
from steps.formats.cache_description import MARKS, Stretch, dtype_for
from steps.formats.chat_template import ChatTemplate, Rendered
from steps.formats.conversations import pack_marks
from steps.formats.tokenizer_files import require_tokenizer

_CONVERSATIONS_AT_ONCE = 256
_ROLES = {"system", "developer", "user", "assistant", "tool", "function", "ipython"}


@dataclass(frozen=True)
class ChatTask:
    name: str
    files: list[File]
    chat: Chat
    folder: str  # The token cache's folder, which already contains the tokenizer and the template.
    threads: int


def fill(task: ChatTask) -> dict[str, Any]:
    """Return the shard's parts, its counts, and the ETags of its files."""
    os.environ.setdefault("RAYON_NUM_THREADS", str(task.threads))
    tokenizer = require_tokenizer(task.folder)
    template, dtype = template_for(task.chat, tokenizer), dtype_for(len(tokenizer.token_bytes))
    counts, etags = Counter[str](), list[tuple[str, str]]()
    parts, buffer, buffered = list[Stretch](), list[tuple[np.ndarray, np.ndarray]](), 0
    texts = _rendered(task, template, counts, etags)
    while batch := list(itertools.islice(texts, _CONVERSATIONS_AT_ONCE)):
        for rendered, encoding in zip(batch, template.encode([each.text for each in batch]), strict=True):
            if (is_scored := _scored_tokens(encoding.offsets, rendered.replies)).any():
                buffer.append((np.array(encoding.ids, dtype), is_scored))
                buffered += len(is_scored)
                counts.update(kept=1, scored_tokens=int(is_scored.sum()))
        current_attempt().progress(counts["read"], note="conversations")
        if buffered >= shards.PART_TOKENS:
            parts.append(_write(task, len(parts), buffer))
            buffer, buffered = [], 0
    if buffer:
        parts.append(_write(task, len(parts), buffer))
    return {"parts": parts, "counts": counts, "etags": etags}


def _rendered(
    task: ChatTask, template: ChatTemplate, counts: Counter[str], etags: list[tuple[str, str]]
) -> Iterator[Rendered]:
    for listed in task.files:
        with RecordFile(listed) as file:
            etags.append((listed.name, file.etag))
            for record in file.records():
                try:
                    messages, first_scored, tools = conversation_in(record, task.chat)
                    rendered = template.render(messages, tools=tools, first_scored=first_scored) if messages else None
                except InputError as error:
                    raise file.error(str(error)) from None
                counts.update(read=1, with_special_tokens=int(template.spells_special_token(messages)))
                counts.update(with_unknown_roles=int(any(message["role"] not in _ROLES for message in messages)))
                if rendered:
                    counts.update(with_empty_replies=int(template.has_empty_reply(rendered)))
                    yield rendered


def _scored_tokens(offsets: list[tuple[int, int]], replies: list[tuple[int, int]]) -> np.ndarray:
    """A token is scored if any of its characters is in a reply. The first token is never, as nothing predicts it."""
    starts, ends = np.array(offsets).reshape(-1, 2).T
    is_scored = np.zeros(len(offsets), bool)
    for start, end in replies:
        is_scored |= (starts < end) & (ends > start)
    is_scored[:1] = False
    return is_scored


def _write(task: ChatTask, number: int, buffer: list[tuple[np.ndarray, np.ndarray]]) -> Stretch:
    ids, is_scored = map(np.concatenate, zip(*buffer, strict=True))
    part = shards.write_part(task.folder, f"{task.name}-{number:04d}", ids.tobytes(), len(ids))
    marks = pack_marks(list(itertools.accumulate(len(each) for each, _ in buffer)), is_scored)
    store_for(task.folder).write(f"{task.folder}/{part.file}{MARKS}", marks)
    part.marks = checksum(marks)
    return part
