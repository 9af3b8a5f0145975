"""One task's share of tokenizing conversations."""

import functools
import itertools
import json
import os
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from executor import InputError, current_attempt
from infra.checksums import checksum
from infra.storage import store_for
from steps.data.sources.files import File
from steps.data.sources.records import RecordFile
from steps.data.tokens import shards
from steps.data.tokens.chat import Chat, Conversation, conversation_in, templates_for
from steps.data.tokens.chat_replies import Rendered, ReplyFinder
from steps.formats.tokens.cache_description import MARKS, Stretch, dtype_for
from steps.formats.tokens.chat_template import ChatTemplate
from steps.formats.tokens.conversations import pack_marks
from steps.formats.tokens.tokenizer_files import require_tokenizer

_CONVERSATIONS_AT_ONCE = 256
_CHARACTERS_AT_ONCE = 2**22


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
    sources, dtype = templates_for(task.chat, tokenizer), dtype_for(len(tokenizer.token_bytes))
    template = ChatTemplate(tokenizer, sources["default"])

    @functools.cache
    def tool_template() -> ChatTemplate:
        return ChatTemplate(tokenizer, sources["tool_use"])

    @functools.lru_cache
    def finder(has_tools: bool, options_json: str) -> ReplyFinder:
        needs_tools = has_tools and "tool_use" in sources
        chosen = tool_template() if needs_tools else template
        return ReplyFinder(chosen.with_options(json.loads(options_json)), needs_tools=needs_tools)

    counts, etags = Counter[str](), list[tuple[str, str]]()
    parts, buffer, buffered = list[Stretch](), list[tuple[np.ndarray, np.ndarray]](), 0
    texts = _rendered(task, template, finder, counts, etags)
    while batch := _next_batch(texts):
        for rendered, encoding in zip(batch, template.encode([each.text for each in batch]), strict=True):
            if (is_scored := _scored_tokens(encoding.offsets, rendered.replies)).any():
                buffer.append((np.array(encoding.ids, dtype), is_scored))
                buffered += len(is_scored)
                counts.update(texts=1, scored_tokens=int(is_scored.sum()))
        current_attempt().progress(counts["read"], note="conversations")
        if buffered >= shards.PART_TOKENS:
            parts.append(_write(task, len(parts), buffer))
            buffer, buffered = [], 0
    if buffer:
        parts.append(_write(task, len(parts), buffer))
    return {"parts": parts, "counts": counts, "etags": etags}


def _next_batch(texts: Iterator[Rendered]) -> list[Rendered]:
    batch, characters = [], 0
    for rendered in itertools.islice(texts, _CONVERSATIONS_AT_ONCE):
        batch.append(rendered)
        if (characters := characters + len(rendered.text)) >= _CHARACTERS_AT_ONCE:
            break
    return batch


def _rendered(
    task: ChatTask,
    template: ChatTemplate,
    finder: Callable[[bool, str], ReplyFinder],
    counts: Counter[str],
    etags: list[tuple[str, str]],
) -> Iterator[Rendered]:
    for listed in task.files:
        with RecordFile(listed) as file:
            etags.append((listed.name, file.etag))
            for record in file.records():
                try:
                    conversation = conversation_in(record, task.chat, is_parquet=file.format.kind == "parquet")
                    options_json = json.dumps(conversation.options, default=str)
                    texts = finder(conversation.tools is not None, options_json).texts(conversation)
                except InputError as error:
                    raise file.error(str(error)) from None
                counts.update(read=1, kept=int(bool(texts)), split=int(len(texts) > 1))
                counts.update(_oddities(conversation, template))
                yield from texts


def _oddities(conversation: Conversation, template: ChatTemplate) -> Iterator[str]:
    if any(template.special.search(message["content"]) for message in conversation.messages):
        yield "with_special_tokens"
    replies = (conversation.messages[turn] for turn in conversation.scored)
    if any(not reply["content"].strip() and "tool_calls" not in reply for reply in replies):
        yield "with_empty_replies"


def _scored_tokens(offsets: list[tuple[int, int]], replies: list[tuple[int, int]]) -> np.ndarray:
    """A token is scored if any of its characters is in a reply. The first token is never, as nothing predicts it."""
    starts, ends = np.array(offsets).reshape(-1, 2).T
    reply_starts, reply_ends = np.sort(np.array(replies), axis=0).T
    # More replies begin before such a token ends than have ended where it begins.
    is_scored = np.asarray(np.searchsorted(reply_starts, ends) > np.searchsorted(reply_ends, starts, "right"))
    is_scored[:1] = False
    return is_scored


def _write(task: ChatTask, number: int, buffer: list[tuple[np.ndarray, np.ndarray]]) -> Stretch:
    ids, is_scored = map(np.concatenate, zip(*buffer, strict=True))
    part = shards.write_part(task.folder, f"{task.name}-{number:04d}", ids.tobytes(), len(ids))
    marks = pack_marks(list(itertools.accumulate(len(each) for each, _ in buffer)), is_scored)
    store_for(task.folder).write(f"{task.folder}/{part.file}{MARKS}", marks)
    part.marks = checksum(marks)
    return part
