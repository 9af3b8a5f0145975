"""Give a template the arguments of tool calls in the form that it takes: an object, or the JSON text of one."""

import json
from functools import cached_property
from typing import Any

from executor import InputError
from steps.data.sources.records import without_surrogates
from steps.formats.tokens.chat_template import PROBE, ChatTemplate, Message, RefusedByTemplate

DEEPEST_NESTING = 100  # The limit on the levels of lists and objects in a message or a tool.
_ARGUMENTS = {"place": "Oslo"}
_PARAMETERS = {"type": "object", "properties": {"place": {"type": "string", "description": "Where"}}, "required": []}
PROBE_TOOLS = [{"type": "function", "function": {"name": "look", "description": "Look", "parameters": _PARAMETERS}}]


class ArgumentForm:
    """OpenAI's files hold arguments as JSON text, which a template that expects an object would quote once more."""

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template

    def convert(self, message: Message) -> Message:
        if "tool_calls" not in message:
            return message
        return message | {"tool_calls": [self._converted(call) for call in message["tool_calls"]]}

    def _converted(self, call: dict[str, Any]) -> dict[str, Any]:
        arguments = function_of(call).get("arguments")
        if isinstance(arguments, str) and self._form is dict:
            return with_arguments(call, parsed(arguments.strip() or "{}", "a tool call's arguments", dict))
        if isinstance(arguments, dict) and self._form is str:
            return with_arguments(call, json.dumps(arguments, ensure_ascii=False, default=str))
        return call

    @cached_property
    def _form(self) -> type | None:
        """The only form that the template prints well, or None if the arguments can stay as they are."""
        as_object, as_text = self._printed(_ARGUMENTS), self._printed(json.dumps(_ARGUMENTS))
        if as_object == as_text:
            return None
        if as_object is None or repr(_ARGUMENTS) in as_object:
            return str if as_text and json.dumps(_ARGUMENTS) in as_text else None
        return dict

    def _printed(self, arguments: Any) -> str | None:
        function = {"name": "look", "arguments": arguments}
        call = {"id": "call00001", "type": "function", "function": function, **function}
        try:
            text = self._template.render([PROBE[0], PROBE[1] | {"tool_calls": [call]}], tools=PROBE_TOOLS)
        except RefusedByTemplate:
            return None
        return text if _ARGUMENTS["place"] in text else None


def function_of(given: dict[str, Any]) -> dict[str, Any]:
    """Return the part of a tool, or of a call, that has its name. Some files leave out the wrapper around that part."""
    return given["function"] if isinstance(given.get("function"), dict) else given


def with_arguments(call: dict[str, Any], arguments: Any) -> dict[str, Any]:
    function = function_of(call) | {"arguments": arguments}
    return function if function_of(call) is call else call | {"function": function}


def parsed(text: str, what: str, kind: type) -> Any:
    """Read a field that holds JSON as text."""
    try:
        value = json.loads(text)
    except RecursionError:
        raise _too_deep() from None
    except ValueError:
        value = text
    if value is not None and not isinstance(value, kind):
        shape = "an object" if kind is dict else "a list"
        raise InputError(f"{what} must be {shape}, or its JSON, not {text!r:.80}; fix the record")
    return cleaned(value)


def cleaned(value: Any, *, drops_nulls: bool = False, depth: int = 0) -> Any:
    """Return a copy that UTF-8 can encode, and refuse one that nests too deeply."""
    if depth > DEEPEST_NESTING:
        raise _too_deep()
    if isinstance(value, dict):
        return {
            without_surrogates(key): cleaned(item, drops_nulls=drops_nulls, depth=depth + 1)
            for key, item in value.items()
            if item is not None or not drops_nulls
        }
    if isinstance(value, list):
        return [cleaned(item, drops_nulls=drops_nulls, depth=depth + 1) for item in value]
    return without_surrogates(value) if isinstance(value, str) else value


def _too_deep() -> InputError:
    return InputError(f"the conversation nests deeper than the limit of {DEEPEST_NESTING} levels; flatten that field")
