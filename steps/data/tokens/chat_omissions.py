"""Refuse a conversation of which the template leaves something out."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from executor import InputError
from steps.data.tokens.tool_calls import function_of
from steps.formats.tokens.chat_template import ChatTemplate, Message, RefusedByTemplate, reasoning_of

_TAG = re.compile(r"</?\|?\w+\|?>|\[/?THINK\]")  # A template may replace the tags around reasoning with its own.
_LEADING_REASONING = re.compile(r"\A\s*<think>.*?</think>", re.DOTALL)
_REMEDY = "use a template that prints it, as in Chat(template=...), or change the records with map_step"


def require_reply(message: Message, turn: int, printed: str) -> None:
    """Check that all that the assistant wrote in `message` is in `printed`, which is the text to be scored."""
    answer = _LEADING_REASONING.sub("", message["content"]).strip()
    if "</think>" in answer and answer not in printed:
        raise InputError(
            f"the chat template takes a </think> in the text of message {turn + 1} ({answer!r:.60}) for the end of its "
            'reasoning, and rewrites it; give the reasoning as "reasoning_content", which is "" if there is none'
        )
    calls = [function_of(call) for call in message.get("tool_calls", [])]
    parts = {
        "reasoning": list(_leaves(reasoning_of(message))),
        "reasoning or text" if "</think>" in message["content"] else "text": [message["content"]],
        "tool call": [leaf for call in calls for leaf in _leaves([call.get("name"), call.get("arguments")])],
    }
    for kind, texts in parts.items():
        for text in texts:
            if not _has_words(printed, text):
                raise _left_out(f"the {kind} of message {turn + 1} ({text!r:.60})")
    for name, times in Counter(str(call["name"]) for call in calls if call.get("name")).items():
        if printed.count(name) < times:
            raise _left_out(f"a call of {name!r} in message {turn + 1}")


def require_context(template: ChatTemplate, messages: list[Message], tools: Any) -> None:
    """Check that the prompt for the last reply shows the tools, and each message that is not the assistant's."""
    # A short text may occur elsewhere by chance, so each message gets a label.
    turns = [turn for turn, each in enumerate(messages) if each["role"] != "assistant" and each["content"].strip()]
    if not turns and not (tools and messages):
        return
    labelled = list(messages)
    for turn in turns:
        labelled[turn] = messages[turn] | {"content": f"{messages[turn]['content']}@@{turn}@@"}
    try:
        text = template.render(labelled, tools=tools, add_generation_prompt=True)
        shown = set(re.findall(r"@@(\d+)(?=@@)", text))
        missing = [turn for turn in turns if str(turn) not in shown]
    except RefusedByTemplate:  # The template looks into the messages, and does not take the labels.
        text = template.render(messages, tools=tools, add_generation_prompt=True)
        missing = [turn for turn in turns if not _has_words(text, messages[turn]["content"])]
    if missing:
        raise _left_out(f"message {missing[0] + 1}, which has the role {messages[missing[0]]['role']!r}")
    for tool in tools or []:
        if isinstance(name := function_of(tool).get("name"), str) and not _has_words(text, name):
            raise _left_out(f"{name!r}, which is one of the record's tools")


def _left_out(what: str) -> InputError:
    return InputError(f"the chat template leaves out {what}, so it would not be trained on; {_REMEDY}")


def _leaves(value: Any) -> Iterator[str]:
    """Yield the keys, texts and whole numbers in `value`. Templates spell the other values in ways of their own."""
    if isinstance(value, dict):
        yield from _leaves([*value, *value.values()])
    elif isinstance(value, list):
        for item in value:
            yield from _leaves(item)
    elif type(value) in (str, int):
        yield str(value)


def _has_words(printed: str, text: str) -> bool:
    """Whether the words of `text` occur in `printed` in their order. Spaces, quotes and escapes may differ."""
    if text.strip() in printed or json.dumps(text)[1:-1] in printed:
        return True
    position = 0
    for word in re.findall(r"\w+", _TAG.sub(" ", text)):
        if (position := printed.find(word, position)) < 0:
            return False
        position += len(word)
    return True
