"""Find and store a model's chat templates, and turn conversations into ids with them, as transformers does."""

import copy
import re
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from infra import InputError
from infra.errors import require_format
from infra.storage import store_for
from infra.text import decode_text
from steps.formats.tokens.template_sandbox import CLOSE, OPEN, Sandbox, TemplateFailure, TemplateLimit, check_syntax
from steps.formats.tokens.tokenizer_files import TokenizerFiles, read_json, write_json

if TYPE_CHECKING:
    from tokenizers import Encoding, Tokenizer

FORMAT = 1
CHAT_FILE, TEMPLATE_FILE = "chat.json", "chat_template.jinja"
TOOL_TEMPLATE_FILE = "additional_chat_templates/tool_use.jinja"
TEMPLATE_FILES = {"default": TEMPLATE_FILE, "tool_use": TOOL_TEMPLATE_FILE}
INITIAL_MODEL = "initial_model"  # The folder in which a run keeps the small files of the model that it started from.
TEMPLATE_PLACES = (
    CHAT_FILE,
    *(folder + name for folder in ("", f"{INITIAL_MODEL}/") for name in TEMPLATE_FILES.values()),
)

Message = dict[str, Any]
PLACEHOLDER = "\U0010fffdreply\U0010fffd"
PROBE: list[Message] = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": PLACEHOLDER}]
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")


class RefusedByTemplate(InputError):
    """A template raised an error for these messages, and may well take others."""


@dataclass(frozen=True)
class ChatFormat:
    """The content of `chat.json`, which a token cache of conversations has, and a run that was trained on one."""

    template: str
    stop: int  # The id that ends a reply.
    tool_template: str | None = None  # The template named "tool_use", for conversations that have tools.

    @property
    def templates(self) -> dict[str, str]:
        return {"default": self.template} | ({"tool_use": self.tool_template} if self.tool_template else {})

    @property
    def setting(self) -> str | list[dict[str, str]]:
        """The value of `chat_template` in a tokenizer_config.json."""
        listed = [{"name": name, "template": text} for name, text in self.templates.items()]
        return listed if self.tool_template else self.template


def read_chat_format(folder: str) -> ChatFormat | None:
    if (stored := read_json(url := f"{folder}/{CHAT_FILE}")) is None:
        return None
    require_format(url, stored["format"], FORMAT)
    return ChatFormat(stored["template"], stored["stop"], stored.get("tool_template"))


def write_chat_format(folder: str, chat: ChatFormat) -> None:
    given = {key: value for key, value in vars(chat).items() if value is not None}
    write_json(f"{folder}/{CHAT_FILE}", {"format": FORMAT, **given})


def find_templates(files: TokenizerFiles) -> dict[str, str]:
    """Return the templates of the run, model or tokenizer that `files` came from, by their names."""
    if chat := read_chat_format(files.folder):
        return chat.templates
    for folder in (files.folder, f"{files.folder}/{INITIAL_MODEL}"):
        stored = {name: store_for(folder).read(f"{folder}/{file}") for name, file in TEMPLATE_FILES.items()}
        if any(stored.values()):
            return {
                name: decode_text(data, f"{folder}/{TEMPLATE_FILES[name]}") for name, data in stored.items() if data
            }
    given = files.settings.get("chat_template") or {}
    if isinstance(given, list) and all(isinstance(each, dict) for each in given):
        given = {each.get("name"): each.get("template") for each in given}
    named = given if isinstance(given, dict) else {"default": given}
    if not all(isinstance(text, str) for text in named.values()):
        raise InputError(
            f"the chat_template in {files.folder} must be a text, or a list of objects with a name and a template; "
            "save the tokenizer again"
        )
    return named


def find_template(files: TokenizerFiles) -> str | None:
    """Return the template for conversations that have no tools."""
    return find_templates(files).get("default")


def check_template(template: str) -> None:
    """Refuse a template that is no Jinja, without running any of it."""
    try:
        check_syntax(template)
    except TemplateFailure as error:
        raise InputError(f"the chat template {error}; fix it") from None


def reasoning_of(message: Message) -> Any:
    return next((message[key] for key in REASONING_KEYS if message.get(key) is not None), None)


def without_marks(text: str) -> str:
    return text.replace(OPEN, "").replace(CLOSE, "")


class ChatTemplate:
    """A template with its tokenizer. As in transformers, text that spells a special token becomes that token."""

    def __init__(self, files: TokenizerFiles, template: str) -> None:
        check_template(template)
        self.files, self.source, self._sandbox = files, template, Sandbox(template)
        spellings = map(re.escape, sorted(files.special_tokens, key=len, reverse=True))
        self.special = re.compile("|".join(spellings) or "(?!)")
        self.options: dict[str, Any] = {}

    def with_options(self, options: dict[str, Any]) -> "ChatTemplate":
        """Return this template with values for its own variables, such as `enable_thinking`."""
        for name in options:
            if name in ("messages", "tools", "add_generation_prompt") or name not in re.findall(r"\w+", self.source):
                raise InputError(
                    f"the chat template does not take {name!r} from chat_template_kwargs; use a template that does, "
                    "as in Chat(template=...), or remove the key with map_step"
                )
        changed = copy.copy(self)
        changed.options = options
        return changed

    @cached_property
    def stop(self) -> int:
        """The special token after a reply, which is how the model learns to end one."""
        return self.files.ids[self.ending()[0]]

    @property
    def begin(self) -> tuple[int, ...]:
        """The tokenizer's begin token, if the template uses it."""
        leading = self.files.leading_ids
        return leading if tuple(self.encode([self.render(PROBE)])[0].ids[: len(leading)]) == leading else ()

    def ending(self, tools: Any = None) -> tuple[str, str]:
        """Return the token that ends a plain reply, and the text that the template prints after that token."""
        after = self.render(PROBE, tools=tools).partition(PLACEHOLDER)[2]
        if not (found := self.special.search(after)):
            raise InputError(
                "the chat template puts no special token after a reply, so the model would never stop; "
                "add {{ eos_token }} there"
            )
        # One token may close the answer and the next one the turn. That differs from a token that closes the text.
        eos = self.files.named_tokens.get("eos_token", found[0])
        if found[0] != eos and after.startswith(eos, found.end()):
            continued = self.render([*PROBE, PROBE[0]], tools=tools).partition(PLACEHOLDER)[2]
            if continued.startswith(after[: found.end()] + eos):
                return eos, after[found.end() + len(eos) :]
        return found[0], after[found.end() :]

    def prompt_ids(self, messages: list[Message]) -> list[int]:
        """Return the ids after which the model begins its reply."""
        return self.encode([self.render(messages, add_generation_prompt=True)])[0].ids

    def encode(self, texts: list[str]) -> list["Encoding"]:
        return self._tokenizer.encode_batch(texts, add_special_tokens=False)

    def render(self, messages: list[Message], **given: Any) -> str:
        return without_marks(self.render_marked(messages, **given))

    def render_marked(self, messages: list[Message], **given: Any) -> str:
        """Return the text with `OPEN` and `CLOSE` around each `{% generation %}` block."""
        variables = {"tools": None, "documents": None, "add_generation_prompt": False, **self.files.named_tokens}
        if isinstance(messages, list):
            messages = [_as_transformers_gives(each) if isinstance(each, dict) else each for each in messages]
        try:
            return self._sandbox.render(variables | self.options | given | {"messages": messages})
        except TemplateFailure as error:
            kind = InputError if isinstance(error, TemplateLimit) else RefusedByTemplate
            raise kind(f"the chat template {error}; fix the conversation or the template") from None

    @cached_property
    def _tokenizer(self) -> "Tokenizer":
        tokenizer = self.files.load()
        tokenizer.add_special_tokens(sorted(self.files.special_tokens - self.files.added_tokens.keys()))
        return tokenizer


def chat_template_of(files: TokenizerFiles) -> ChatTemplate:
    if not (source := find_template(files)):
        raise InputError(
            f"the model in {files.folder} has no chat template; ask it in plain text (drop --chat or chat=True)"
        )
    return ChatTemplate(files, source)


def _as_transformers_gives(message: Message) -> Message:
    """Drop a message's null keys, and give its reasoning the names that templates read."""
    message = {key: value for key, value in message.items() if value is not None}
    if (reasoning := reasoning_of(message)) is not None:
        message.setdefault("thinking", reasoning)
        message["reasoning_content"] = reasoning
    return message
