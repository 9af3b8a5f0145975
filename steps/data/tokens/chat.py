"""How records are read as conversations."""

from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any, ClassVar, NamedTuple

from executor import IdentityConfig, InputError
from infra.errors import require_choice, require_type
from steps.data.sources.json_records import wrapping_of
from steps.data.sources.records import Record
from steps.data.tokens.tool_calls import cleaned, function_of, parsed, with_arguments
from steps.formats.tokens.chat_template import TEMPLATE_FILE, TEMPLATE_FILES, Message, check_template, find_templates
from steps.formats.tokens.tokenizer_files import TokenizerFiles

_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")
# Other formats' names for a role. A model is never served with these, and a reply under one would not be scored.
_OTHER_NAMES = {role: role for role in _ROLES} | {"human": "user", "prompter": "user"}
_OTHER_NAMES |= dict.fromkeys(("gpt", "chatgpt", "model", "bot", "chatbot", "ai", "asst", "function_call"), "assistant")
OPTIONS_FIELD = "chat_template_kwargs"


class Unstated(str):
    """A default that equals its text, and that can be told from the same text written by a user."""


@dataclass(frozen=True, kw_only=True)
class ChatOptions(IdentityConfig):
    """What all formats have whose records pass through a chat template."""

    prompt: str = "prompt"
    template: str | None = None
    too_long: str = Unstated("cut")

    holds: ClassVar[str | None] = None  # See `CacheDescription.holds`.

    @property
    def record_fields(self) -> tuple[str, ...]:
        """The fields of a record that hold its text."""
        raise NotImplementedError

    def check_config(self) -> None:
        for name, value in vars(self).items():
            if name != "template":
                require_type(name, value, str)
        require_choice("too_long", self.too_long, ["cut", "drop"])
        if self.template is not None:
            if not isinstance(self.template, str) or "messages" not in self.template:
                raise InputError(f"template is the text of a Jinja template over messages, not {self.template!r:.80}")
            check_template(self.template)


@dataclass(frozen=True, kw_only=True)
class Chat(ChatOptions):
    """The `format` of a `tokenize_step` whose records are conversations. Only the assistant's replies are scored.

    Attributes:
        messages: The field with a list of messages, each with a `role` and a `content`.
        prompt, completion: The fields of a record that has no messages. Each holds a text, or a list of messages.
        template: A Jinja template, as transformers takes them. By default it is the tokenizer's.
        too_long: What a run does with a conversation that exceeds its sequences: "cut" off its end, or "drop" it.
            Unless this is stated, a run cuts up to 1% of the conversations, and refuses more.
    """

    messages: str = "messages"
    completion: str = "completion"

    @property
    def record_fields(self) -> tuple[str, ...]:
        return self.messages, self.prompt, self.completion


class Conversation(NamedTuple):
    messages: list[Message]
    scored: list[int]  # The positions of the replies to train on: not those in a prompt, nor those of weight 0.
    tools: list[dict[str, Any]] | None
    options: dict[str, Any]  # The template's variables, such as `enable_thinking`.


def templates_for(chat: ChatOptions, tokenizer: TokenizerFiles) -> dict[str, str]:
    """Return the template named "default", and the one named "tool_use" if there is one."""
    templates = {"default": chat.template} if chat.template else find_templates(tokenizer)
    if templates and "default" not in templates:
        raise InputError(
            f"the tokenizer in {tokenizer.folder} has chat templates named {', '.join(map(repr, templates))}, and "
            "none named 'default'; pass one, as in Chat(template=...)"
        )
    if not templates:
        raise InputError(
            f"the tokenizer in {tokenizer.folder} has neither a chat_template nor a {TEMPLATE_FILE}; "
            "pass one, as in Chat(template=...)"
        )
    used = {name: text for name, text in templates.items() if name in TEMPLATE_FILES}
    for text in used.values():
        check_template(text)
    return used


def conversation_in(record: Record, chat: Chat, *, is_parquet: bool) -> Conversation:
    names_a_pair = (chat.prompt, chat.completion) != (Chat.prompt, Chat.completion) and chat.messages == Chat.messages
    if record.get(chat.messages) is not None and not (names_a_pair and record.get(chat.completion) is not None):
        fields = [chat.messages]
        prompt, completion = [], messages_in(record, chat.messages, None)
    elif chat.prompt in record and chat.completion in record:
        fields = [chat.prompt, chat.completion]
        prompt, completion = messages_in(record, chat.prompt, "user"), messages_in(record, chat.completion, "assistant")
    else:
        raise InputError(
            wrapping_of(record, chat.messages, chat.prompt)
            or f"a conversation has the field {chat.messages!r}, or {chat.prompt!r} and {chat.completion!r}, and "
            f"this has {', '.join(record)}; name yours, as in Chat(prompt='question', completion='answer')"
        )
    for field in system_fields(record, chat):
        prompt = _system_message(record, field, prompt + completion) + prompt
    messages, tools = prompt + completion, _tools(record)
    _check_roles([message["role"] for message in messages])
    if is_parquet or _has_been_parquet([record[name] for name in fields], tools or []):
        if not isinstance(record.get("tools"), str):
            tools = cleaned(tools, drops_nulls=True)
        messages = [_without_added_nulls(message, tools or []) for message in messages]
    scored = [turn for turn in range(len(prompt), len(messages)) if _is_scored(messages[turn])]
    return Conversation(messages, scored, tools, _options(record))


def prompt_in(record: Record, text_field: str, *, chat: bool) -> str | list[Message]:
    """Return the text that a model is to continue, or the messages to which it is to reply.

    A reply at the end of the messages is left out. With `chat`, a text is a user's message.
    """
    names = ("prompt", "messages", "text") if text_field == "text" else (text_field,)
    if not (field := next((name for name in names if record.get(name) is not None), None)):
        raise InputError(
            f"a prompt is in the field {' or '.join(map(repr, names))}, and this record has {', '.join(record)}; "
            "name yours, as in Source(files, text_field='question')"
        )
    if isinstance(record[field], str) and not chat:
        return str(record[field])
    if needed := next((name for name in ("tools", OPTIONS_FIELD) if record.get(name)), None):
        raise InputError(f"a prompt cannot have {needed!r}; put what the model must see into its messages")
    messages = conversation_in(
        record | {"messages": messages_in(record, field, "user")}, Chat(), is_parquet=False
    ).messages
    while messages and messages[-1]["role"] == "assistant":
        messages.pop()
    return messages


def system_fields(record: Record, chat: Chat) -> list[str]:
    """Return the fields in which a record has a system prompt beside its messages."""
    return [name for name in ("system", "system_prompt") if record.get(name) and name not in chat.record_fields]


def _system_message(record: Record, field: str, messages: list[Message]) -> list[Message]:
    """Return the field as a message, unless the messages have it already."""
    if not isinstance(text := cleaned(record[field]), str):
        raise InputError(f"{field!r} must be a text, not {text!r:.80}; convert the records with map_step")
    present = [each["content"].strip() for each in messages if each["role"] in ("system", "developer")]
    if present and text.strip() not in present:
        raise InputError(
            f"a conversation has one system prompt, and this record's {field!r} ({text!r:.40}) differs from its system "
            f"message ({present[0]!r:.40}); keep one, with map_step"
        )
    return [] if present else [{"role": "system", "content": text}]


def _options(record: Record) -> dict[str, Any]:
    given = record.get(OPTIONS_FIELD)
    options = parsed(given or "null", repr(OPTIONS_FIELD), dict) if isinstance(given, str) else given
    if not isinstance(options, dict | None):
        raise InputError(f"{OPTIONS_FIELD!r} must be an object, or its JSON, not {options!r:.80}; fix the record")
    return dict(cleaned(options or {}, drops_nulls=True))


def _tools(record: Record) -> list[dict[str, Any]] | None:
    given = record.get("tools")
    tools = parsed(given or "null", "'tools'", list) if isinstance(given, str) else cleaned(given)
    if tools is not None and not _is_list_of_objects(tools):
        raise InputError(f"'tools' must be a list of objects, or its JSON, not {tools!r:.80}; fix the record")
    return tools


def messages_in(record: Record, field: str, role_of_text: str | None) -> list[Message]:
    given = cleaned(record[field])
    if role_of_text and isinstance(given, str):
        given = [{"role": role_of_text, "content": given}]
    for message in given if isinstance(given, list) else [None]:
        if isinstance(message, dict) and isinstance(message.get("content"), list):
            message["content"] = _text_of_parts(message["content"])
        if not (
            isinstance(message, dict)
            and isinstance(message.get("role"), str)
            and (isinstance(message.get("content"), str) or (message.get("tool_calls") and not message.get("content")))
        ):
            raise InputError(
                f"{field!r} must be {'a text or ' * bool(role_of_text)}a list of messages "
                f'such as {{"role": "user", "content": "Hi"}}, '
                f"not {message or given!r:.80}; convert the records with map_step"
            )
        _check_calls(message)
    # Some templates take a message for a tool call if it merely has that key.
    return [
        {key: value for key, value in message.items() if value or (value is not None and key != "tool_calls")}
        | {"content": message.get("content") or ""}
        for message in given
    ]


def _text_of_parts(parts: list[Any]) -> str:
    for part in parts:
        if not (isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)):
            raise InputError(
                f'a message\'s content can hold only text, such as {{"type": "text", "text": "Hi"}}, not {part!r:.80}; '
                "convert the records with map_step"
            )
    if len(parts) > 1:
        raise InputError(
            f"a message's content must be one text, since servers join parts in different ways, and this has "
            f"{len(parts)} parts; join them with map_step"
        )
    return str(parts[0]["text"]) if parts else ""


def _check_calls(message: Message) -> None:
    calls = message.get("tool_calls") or []
    if (
        message.get("function_call")
        or not _is_list_of_objects(calls)
        or not all(isinstance(function_of(call).get("arguments"), dict | str | None) for call in calls)
    ):
        raise InputError(
            "'tool_calls' must list a message's calls, each with an object or its JSON as the arguments, not "
            f"{message.get('function_call') or calls!r:.80}; convert the records with map_step"
        )
    if message.get("tool_responses"):
        raise InputError(
            "a result under 'tool_responses' would be scored as part of the reply; "
            "make it a message with the role 'tool', with map_step"
        )


def _is_list_of_objects(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(each, dict) for each in value)


def _check_roles(roles: list[str]) -> None:
    for role in dict.fromkeys(roles):
        name = role.strip().lower()
        usual = _OTHER_NAMES.get(name) or next(iter(get_close_matches(name, _ROLES, cutoff=0.75)), role)
        if usual != role:
            raise InputError(
                f"a message has the role {role!r}, which models know as {usual!r}; rename it with map_step"
            )
        if role not in _ROLES and "assistant" not in roles:
            raise InputError(
                f"a message has the role {role!r}, and none has the role 'assistant', so nothing would be trained on; "
                "rename it with map_step"
            )


def _is_scored(message: Message) -> bool:
    if message["role"] != "assistant":
        return False
    if (weight := message.get("weight", 1)) not in (0, 1):
        raise InputError(f"a reply's weight is 0, to leave it unscored, or 1, not {weight!r:.40}; fix the record")
    return weight == 1


def _parameters(tool: dict[str, Any], key: str, kind: type) -> Any:
    parameters = function_of(tool).get("parameters")
    return parameters[key] if isinstance(parameters, dict) and isinstance(parameters.get(key), kind) else kind()


def _has_been_parquet(columns: list[Any], tools: list[dict[str, Any]]) -> bool:
    """Whether a record of JSON came from Parquet, through a cleaning step or an export.

    No schema has a property that is null. And Parquet gives all messages the same keys, so that even a user's has
    `tool_calls`, and gives all calls the same arguments.
    """
    if any(None in _parameters(tool, "properties", dict).values() for tool in tools):
        return True
    for messages in (column for column in columns if isinstance(column, list)):
        calls = [function_of(call) for message in messages for call in message.get("tool_calls") or []]
        shapes = {tuple(call["arguments"]) for call in calls if isinstance(call.get("arguments"), dict)}
        if len(shapes) == len(set(map(tuple, messages))) == 1 and any(each["role"] != "assistant" for each in messages):
            return True
    return False


def _without_added_nulls(message: Message, tools: list[dict[str, Any]]) -> Message:
    """Parquet gives each object the keys of all others, as nulls. An argument that its tool requires is not one."""
    result = cleaned(message, drops_nulls=True)
    for number, call in enumerate(message.get("tool_calls", [])):
        function = function_of(call)
        if isinstance(arguments := function.get("arguments"), dict):
            called = [tool for tool in tools if function_of(tool).get("name") == function.get("name")]
            required = [name for tool in called for name in _parameters(tool, "required", list)]
            kept = {
                name: cleaned(value, drops_nulls=True)
                for name, value in arguments.items()
                if value is not None or name in required
            }
            result["tool_calls"][number] = with_arguments(result["tool_calls"][number], kept)
    return result
