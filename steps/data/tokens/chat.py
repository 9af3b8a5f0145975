"""How records are read as conversations."""

import json
from dataclasses import dataclass
from typing import Any, NamedTuple

from executor import IdentityConfig, InputError
from infra.errors import require_choice, require_type
from steps.data.sources.records import Record, without_surrogates
from steps.formats.chat_template import TEMPLATE_FILE, ChatTemplate, Message, compile_template, find_template
from steps.formats.tokenizer_files import TokenizerFiles


class Unstated(str):
    """A default that equals its text, and that can be told from the same text written by a user."""


@dataclass(frozen=True, kw_only=True)
class Chat(IdentityConfig):
    """The `format` of a `tokenize_step` whose records are conversations. Only the assistant's replies are scored.

    Attributes:
        messages: The field with a list of messages, each with a `role` and a `content`.
        prompt, completion: The fields of a record that has no messages. Each holds a text, or a list of messages.
        template: A Jinja template, as transformers takes them. By default it is the tokenizer's.
        too_long: What a run does with a conversation that exceeds its sequences: "cut" off its end, or "drop" it.
            Unless this is stated, a run cuts up to 1% of the conversations, and refuses more.
    """

    messages: str = "messages"
    prompt: str = "prompt"
    completion: str = "completion"
    template: str | None = None
    too_long: str = Unstated("cut")

    def check_config(self) -> None:
        for name in ("messages", "prompt", "completion"):
            require_type(name, getattr(self, name), str)
        require_choice("too_long", self.too_long, ["cut", "drop"])
        if self.template is not None:
            if not isinstance(self.template, str) or "messages" not in self.template:
                raise InputError(f"template is the text of a Jinja template over messages, not {self.template!r:.80}")
            compile_template(self.template)


class Conversation(NamedTuple):
    messages: list[Message]
    first_scored: int  # The replies within a prompt are not scored.
    tools: Any


def template_text(chat: Chat, tokenizer: TokenizerFiles) -> str:
    if not (template := chat.template or find_template(tokenizer)):
        raise InputError(
            f"the tokenizer in {tokenizer.folder} has neither a chat_template nor a {TEMPLATE_FILE}; "
            "pass one, as in Chat(template=...)"
        )
    return template


def template_for(chat: Chat, tokenizer: TokenizerFiles) -> ChatTemplate:
    return ChatTemplate(tokenizer, template_text(chat, tokenizer))


def conversation_in(record: Record, chat: Chat) -> Conversation:
    names_a_pair = (chat.prompt, chat.completion) != (Chat.prompt, Chat.completion) and chat.messages == Chat.messages
    if record.get(chat.messages) is not None and not (names_a_pair and record.get(chat.completion) is not None):
        return Conversation(_messages(record, chat.messages, None), 0, _tools(record))
    if chat.prompt not in record or chat.completion not in record:
        raise InputError(
            f"a conversation has the field {chat.messages!r}, or {chat.prompt!r} and {chat.completion!r}, and this has "
            f"{', '.join(record)}; name yours, as in Chat(prompt='question', completion='answer')"
        )
    prompt, completion = _messages(record, chat.prompt, "user"), _messages(record, chat.completion, "assistant")
    return Conversation(prompt + completion, len(prompt), _tools(record))


def _tools(record: Record) -> Any:
    if isinstance(tools := record.get("tools"), str):
        try:
            tools = json.loads(tools or "null")
        except ValueError:
            raise InputError(f"'tools' must be a list, or its JSON, not {tools!r:.80}; fix the record") from None
    return _cleaned(tools)


def _messages(record: Record, field: str, role_of_text: str | None) -> list[Message]:
    given = record[field]
    if role_of_text and isinstance(given, str):
        given = [{"role": role_of_text, "content": given}]
    for message in given if isinstance(given, list) else [None]:
        if not (
            isinstance(message, dict)
            and isinstance(message.get("role"), str)
            and (isinstance(message.get("content"), str) or (message.get("tool_calls") and not message.get("content")))
        ):
            raise InputError(
                f'{field!r} must be a list of messages such as {{"role": "user", "content": "Hi"}}, '
                f"not {message or given!r:.80}; convert the records with map_step"
            )
    return [_cleaned(message | {"content": message.get("content") or ""}) for message in given]


def _cleaned(value: Any) -> Any:
    """Drop the keys that are null. Parquet gives each object the keys of all others, and templates print them."""
    if isinstance(value, dict):
        return {key: _cleaned(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_cleaned(item) for item in value]
    return without_surrogates(value) if isinstance(value, str) else value
