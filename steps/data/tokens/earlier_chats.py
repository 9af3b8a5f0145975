"""Tell whether an earlier release may have got a cache of conversations wrong.

It was right for plain messages under a template that prints each of them, and always alike.
"""

import re
from typing import Any

from infra import InputError
from infra.storage.schemes import is_in_bucket, is_remote
from steps.data.sources.files import list_files
from steps.data.sources.records import RecordFile
from steps.data.sources.source import Corpus
from steps.data.tokens.chat import OPTIONS_FIELD, Chat, system_fields
from steps.formats.tokens.chat_template import REASONING_KEYS, find_template, read_chat_format
from steps.formats.tokens.tokenizer_files import read_tokenizer

_PLAIN_ROLES = ("system", "user", "assistant")
_READ_DIFFERENTLY = ("weight", "tool_calls", "tool_responses", "function_call", *REASONING_KEYS)
_REWRITES_REPLIES = re.compile(
    r"think>|THINK\]|thinking|reasoning_|\Wreasoning['\"]|\.reasoning\b|<\|return\|>|{%[-+]?\s*generation\b"
)
_TESTS_ROLE = re.compile(r"""role['"\]\s]*(?:==|!=|in\b)""")
# Mistral's templates print the system prompt with the last message, and only if that is the user's.
_MOVES_SYSTEM = re.compile(r"loop\.last[^%}]{0,80}system|system[^%}]{0,80}loop\.last")


def why_outdated(source: Corpus, chat: Chat, folder: str, tokenizer: str) -> str | None:
    if any(is_remote(place) and not is_in_bucket(place) for place in source.files):
        return "its conversations are not at hand, to see whether they have weights, tools or reasoning"
    try:
        stored = read_chat_format(folder)
        template = stored.template if stored else chat.template or _template_in(tokenizer)
        if _REWRITES_REPLIES.search(template):
            return "its template handles reasoning or marks replies, and the scored tokens may have been others"
        drops_system = _MOVES_SYSTEM.search(template) or (_TESTS_ROLE.search(template) and "system" not in template)
        roles = _PLAIN_ROLES[1:] if drops_system else _PLAIN_ROLES
        for file in list_files(source):
            with RecordFile(file) as records:
                for record in records.records():
                    if oddity := _oddity_of(record, chat, roles):
                        return f"{records.place()} has {oddity}, which was not trained on as it is written"
    except (InputError, OSError) as error:
        return f"its conversations cannot be checked ({error})"
    return None


def _template_in(tokenizer: str) -> str:
    files = read_tokenizer(tokenizer)
    if not files or not (template := find_template(files)):
        raise InputError("their template is gone")
    return template


def _oddity_of(record: dict[str, Any], chat: Chat, roles: tuple[str, ...]) -> str | None:
    if record.get("tools"):
        return "tools"
    if fields := system_fields(record, chat):
        return f"the field {fields[0]!r}"
    if record.get(OPTIONS_FIELD):
        return f"the field {OPTIONS_FIELD!r}"
    parts = [record.get(name) for name in (chat.messages, chat.prompt, chat.completion)]
    for message in (each for part in parts if isinstance(part, list) for each in part if isinstance(each, dict)):
        if message.get("role") not in roles:
            return f"the role {message.get('role')!r:.40}"
        for name in _READ_DIFFERENTLY:
            if message.get(name) not in (None, "", [], 1):
                return f"a message with {name!r}"
    return None
