"""One task's share of tokenizing conversations."""

import functools
import itertools
import json
import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from executor import InputError, current_attempt
from infra.checksums import checksum
from infra.storage import store_for
from steps.data.sources.files import File
from steps.data.sources.records import Record, RecordFile
from steps.data.tokens import shards
from steps.data.tokens.chat import Chat, ChatOptions, Conversation, conversation_in, templates_for
from steps.data.tokens.chat_replies import Rendered, ReplyFinder
from steps.data.tokens.preferences import Preferences, pair_in
from steps.data.tokens.samples import DRAWN_FIELD, Drawn, Samples, advantage_in, drawn_in
from steps.formats.text_encoding import TextEncoder
from steps.formats.tokens.cache_description import MARKS, VALUES, Stretch, dtype_for
from steps.formats.tokens.chat_template import ChatTemplate
from steps.formats.tokens.conversations import pack_marks
from steps.formats.tokens.tokenizer_files import require_tokenizer

_CONVERSATIONS_AT_ONCE = 256
_CHARACTERS_AT_ONCE = 2**22


@dataclass(frozen=True)
class ChatTask:
    name: str
    files: list[File]
    chat: ChatOptions
    folder: str  # The token cache's folder, which already contains the tokenizer and the template.
    threads: int


class _Entry(NamedTuple):
    """What one record adds to the cache: texts that have yet to be tokenized, or the ids that a model drew."""

    texts: list[Rendered]
    advantage: float = 0.0
    drawn: Drawn | None = None


class _Tokens(NamedTuple):
    ids: Any
    is_scored: np.ndarray
    values: np.ndarray | None  # In a cache of samples.


def fill(task: ChatTask) -> dict[str, Any]:
    """Return the shard's parts, its counts, and the ETags of its files."""
    os.environ.setdefault("RAYON_NUM_THREADS", str(task.threads))
    reader, parts, buffer, buffered = _Reader(task), list[Stretch](), list[_Tokens](), 0
    entries, dtype = reader.entries(), dtype_for(len(reader.tokenizer.token_bytes))
    while batch := _next_batch(entries):
        for tokens in reader.tokenized(batch):
            buffer.append(tokens._replace(ids=np.array(tokens.ids, dtype)))
            buffered += len(tokens.ids)
            reader.counts.update(texts=1, scored_tokens=int(tokens.is_scored.sum()))
        current_attempt().progress(reader.counts["read"], note="conversations")
        if buffered >= shards.PART_TOKENS:
            parts.append(_write(task, len(parts), buffer))
            buffer, buffered = [], 0
    if buffer:
        parts.append(_write(task, len(parts), buffer))
    return {"parts": parts, "counts": reader.counts, "etags": reader.etags}


def _next_batch(entries: Iterator[_Entry]) -> list[_Entry]:
    batch, characters = [], 0
    for entry in itertools.islice(entries, _CONVERSATIONS_AT_ONCE):
        batch.append(entry)
        if (characters := characters + sum(len(each.text) for each in entry.texts)) >= _CHARACTERS_AT_ONCE:
            break
    return batch


class _Reader:
    """Reads the records of one shard, and counts what becomes of them."""

    def __init__(self, task: ChatTask) -> None:
        self._task, self.tokenizer = task, require_tokenizer(task.folder)
        self.counts, self.etags = Counter[str](), list[tuple[str, str]]()
        self._finder = functools.lru_cache(self._new_finder)
        self._template = functools.cache(self._new_template)

    def entries(self) -> Iterator[_Entry]:
        for listed in self._task.files:
            with RecordFile(listed) as file:
                self.etags.append((listed.name, file.etag))
                for record in file.records():
                    try:
                        entry = self._entry_of(record, is_parquet=file.format.kind == "parquet")
                    except InputError as error:
                        raise file.error(str(error)) from None
                    self.counts.update(read=1, kept=int(bool(entry.texts or entry.drawn)))
                    yield entry

    def tokenized(self, entries: list[_Entry]) -> Iterator[_Tokens]:
        texts = [each.text for entry in entries for each in entry.texts]
        encodings, holds = iter(self._template("default").encode(texts) if texts else ()), self._task.chat.holds
        for entry in entries:
            found = [
                (encoding.ids, _scored_tokens(encoding.offsets, text.replies))
                for text, encoding in zip(entry.texts, encodings, strict=False)
            ]
            if drawn := entry.drawn:
                found = [(ids := drawn.prompt_ids + drawn.ids, np.arange(len(ids)) >= len(drawn.prompt_ids))]
            scored = [(ids, is_scored) for ids, is_scored in found if is_scored.any()]
            for ids, is_scored in scored if holds != "pairs" or len(scored) == 2 else ():
                yield _Tokens(ids, is_scored, _values_of(entry, len(ids)) if holds == "samples" else None)

    def _entry_of(self, record: Record, *, is_parquet: bool) -> _Entry:
        chat, advantage = self._task.chat, 0.0
        if isinstance(chat, Preferences):
            sides = [self._texts_of(each) for each in pair_in(record, chat, is_parquet=is_parquet)]
            if any(len(texts) > 1 for texts in sides):
                raise InputError(
                    "a side of a pair must be one text, and the template rewrites its earlier replies; "
                    "move all but its last reply into the prompt"
                )
            self.counts.update(equal=int(sides[0] == sides[1]))
            return _Entry([*sides[0], *sides[1]] if all(sides) and sides[0] != sides[1] else [])
        if isinstance(chat, Samples):
            advantage = advantage_in(record, chat)
            if record.get(DRAWN_FIELD) is not None:
                return _Entry([], advantage, drawn_in(record, self._encoder))
        assert isinstance(chat, Chat)
        texts = self._texts_of(conversation_in(record, chat, is_parquet=is_parquet))
        self.counts.update(split=int(len(texts) > 1))
        return _Entry(texts, advantage)

    def _texts_of(self, conversation: Conversation) -> list[Rendered]:
        options_json = json.dumps(conversation.options, default=str)
        texts = self._finder(conversation.tools is not None, options_json).texts(conversation)
        self.counts.update(_oddities(conversation, self._template("default")))
        return texts

    @functools.cached_property
    def _encoder(self) -> TextEncoder:
        return TextEncoder(self.tokenizer)

    def _new_template(self, name: str) -> ChatTemplate:
        return ChatTemplate(self.tokenizer, templates_for(self._task.chat, self.tokenizer)[name])

    def _new_finder(self, has_tools: bool, options_json: str) -> ReplyFinder:
        needs_tools = has_tools and "tool_use" in templates_for(self._task.chat, self.tokenizer)
        chosen = self._template("tool_use" if needs_tools else "default")
        return ReplyFinder(chosen.with_options(json.loads(options_json)), needs_tools=needs_tools)


def _values_of(entry: _Entry, length: int) -> np.ndarray:
    """Return the `SAMPLE_VALUES` of each token. A log-probability that is not known is NaN."""
    values = np.tile(np.array([entry.advantage, np.nan, 1], "<f4"), (length, 1))
    if drawn := entry.drawn:
        values[len(drawn.prompt_ids) :, 1], values[:, 2] = drawn.logprobs, drawn.temperature or 1
    return values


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


def _write(task: ChatTask, number: int, buffer: list[_Tokens]) -> Stretch:
    store, name = store_for(task.folder), f"{task.name}-{number:04d}"
    ids = np.concatenate([each.ids for each in buffer])
    values = b"".join(each.values.tobytes() for each in buffer if each.values is not None)
    part = shards.write_part(task.folder, f"{name}-{checksum(values)}" if values else name, ids.tobytes(), len(ids))
    ends = list(itertools.accumulate(len(each.ids) for each in buffer))
    marks = pack_marks(ends, np.concatenate([each.is_scored for each in buffer]))
    store.write(f"{task.folder}/{part.file}{MARKS}", marks)
    part.marks = checksum(marks)
    if values:
        shards.write_blocks(f"{task.folder}/{part.file}{VALUES}", values)
    return part
