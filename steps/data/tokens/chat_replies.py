"""Turn a conversation into texts in which each reply stands as the model will have to write it.

A reply is what the template prints for it when it is the last message. Many templates print it otherwise once further
messages follow, for example without its reasoning. Such a reply gets a text of its own, which ends with it.
"""

import contextlib
import itertools
import re
from typing import Any, NamedTuple

from executor import InputError
from steps.data.tokens.chat import Conversation
from steps.data.tokens.chat_omissions import require_context, require_reply
from steps.data.tokens.tool_calls import PROBE_TOOLS, ArgumentForm
from steps.formats.tokens.chat_template import (
    PLACEHOLDER,
    PROBE,
    ChatTemplate,
    Message,
    RefusedByTemplate,
    without_marks,
)
from steps.formats.tokens.template_sandbox import CLOSE, OPEN

# If each reply needs all the messages before it rendered again, the work grows with the square of the length.
MOST_MESSAGES_RENDERED_APART = 1_000
MOST_CHARACTERS_RENDERED_APART = 2**27
_FEW_MESSAGES = 32  # Up to this length, that way is also the quicker one.
_EMPTY_REASONING = re.compile(r"(<think>\s*</think>|<\|channel>thought\s*<channel\|>)\s*\Z")


class Rendered(NamedTuple):
    text: str
    replies: list[tuple[int, int]]  # The ranges of characters that are scored, in order.

    @property
    def end(self) -> int:
        return self.replies[-1][1]


class ReplyFinder:
    """Finds replies in what one template prints. `needs_tools` is for a template that is only ever given some."""

    def __init__(self, template: ChatTemplate, *, needs_tools: bool = False) -> None:
        self._template, tools = template, PROBE_TOOLS if needs_tools else None
        self._has_blocks = bool(re.search(r"{%[-+]?\s*generation\s*[-+]?%}", template.source))
        self._stop, self._after_stop = template.ending(tools)
        prompt = template.render(PROBE[:1], tools=tools, add_generation_prompt=True)
        unprompted = template.render(PROBE[:1], tools=tools)
        self._has_generation_prompt = prompt != unprompted
        # How a prompt ends, and what the template prints from there to the text of a plain reply.
        self._end_of_prompt = prompt.removeprefix(unprompted) if self._has_generation_prompt else prompt
        self._end_of_prompt = self._end_of_prompt.rpartition(PROBE[0]["content"])[2].strip()
        before = template.render(PROBE, tools=tools).partition(PLACEHOLDER)[0]
        self._lead_in = before.removeprefix(prompt.rstrip()) if before.startswith(prompt.rstrip()) else ""
        self._special_tokens = tuple(template.files.special_tokens)
        self._eos = template.files.named_tokens.get("eos_token", "")
        self._arguments = ArgumentForm(template)

    def texts(self, conversation: Conversation) -> list[Rendered]:
        if not (turns := conversation.scored):
            return []
        messages, tools = list(map(self._arguments.convert, conversation.messages)), conversation.tools
        whole = self._template.render(messages, tools=tools)
        texts = None
        if len(messages) > _FEW_MESSAGES:
            with contextlib.suppress(_NotInPlace):
                texts = [self._in_one_text(messages, tools, set(turns), whole)]
        texts = texts or self._reply_by_reply(messages, tools, turns, whole)
        require_context(self._template, messages[: turns[-1]], tools)
        return texts

    def _reply_by_reply(self, messages: list[Message], tools: Any, turns: list[int], whole: str) -> list[Rendered]:
        if turns[-1] >= MOST_MESSAGES_RENDERED_APART and len(turns) > _FEW_MESSAGES:
            raise InputError(
                f"the chat template rewrites earlier messages, and then the limit is {MOST_MESSAGES_RENDERED_APART:,} "
                f"messages in a conversation, not {len(messages):,}; split it with map_step"
            )
        texts, characters = [Rendered(whole, [])], 0
        for turn in reversed(turns):
            reply = self._last_reply(messages[: turn + 1], tools)
            _require_whole(reply, messages, turn)
            needed = reply.text[: reply.end]
            if home := next((each for each in texts if each.text.startswith(needed)), None):
                home.replies[:0] = reply.replies
                continue
            texts.append(reply)
            if (characters := characters + len(reply.text)) > MOST_CHARACTERS_RENDERED_APART:
                raise InputError(
                    "the chat template rewrites earlier messages, so each reply needs a text of its own, and together "
                    f"they pass the limit of {MOST_CHARACTERS_RENDERED_APART:,} characters; split the conversation"
                )
        return sorted((each for each in texts if each.replies), key=lambda each: each.end)

    def _in_one_text(self, messages: list[Message], tools: Any, scored: set[int], whole: str) -> Rendered:
        """Find the replies in linear time, or raise `_NotInPlace`.

        Each reply is rendered after only the opening messages and those from the previous reply on. What these short
        texts add, one after the other, must be the whole text, which shows that the template rewrites nothing.
        """
        turns = [turn for turn, message in enumerate(messages) if message["role"] == "assistant"]
        opening, replies, position = messages[: turns[0]], list[tuple[int, int]](), 0
        for previous, turn in zip([None, *turns], turns, strict=False):
            try:
                known = ""
                if previous is not None:
                    earlier = self._last_reply([*opening, messages[previous]], tools)
                    known = earlier.text[: earlier.end]
                reply = self._last_reply(opening + messages[turn if previous is None else previous : turn + 1], tools)
            except RefusedByTemplate:
                raise _NotInPlace from None
            if not (reply.text.startswith(known) and whole.startswith(reply.text[len(known) : reply.end], position)):
                raise _NotInPlace
            shift = position - len(known)
            if turn in scored:
                _require_whole(reply, messages, turn)
                replies += [(start + shift, end + shift) for start, end in reply.replies]
            position = reply.end + shift
        return Rendered(whole, replies)

    def _last_reply(self, messages: list[Message], tools: Any) -> Rendered:
        marked, marked_prompt = self._template.render_marked(messages, tools=tools), None
        try:
            marked_prompt = self._template.render_marked(messages[:-1], tools=tools, add_generation_prompt=True)
        except RefusedByTemplate:
            if len(messages) > 1:  # Few templates take an empty conversation.
                raise
        printed, prompt = without_marks(marked), marked_prompt and without_marks(marked_prompt)
        text, start = self._as_served(printed, prompt, messages, tools)
        if not self._has_blocks:
            return Rendered(text, [(start, self._end_of_reply(text, start))])
        # The template's generation blocks say what is scored, and the stop token is scored in any case.
        blocks = _blocks(marked)[(marked_prompt or "").count(OPEN) :]
        if text != printed:
            shift = len(text) - len(printed)
            blocks = [(max(first + shift, start), last + shift) for first, last in blocks]
        if not (blocks := [(first, last) for first, last in blocks if first < last]):
            raise RefusedByTemplate(
                "the chat template prints a reply outside its {% generation %} blocks, so it would not be trained on; "
                'put it in one, or give the message "weight": 0'
            )
        end = max(blocks[-1][1], self._end_of_reply(text, blocks[0][0]))
        return Rendered(text, [*blocks[:-1], (blocks[-1][0], end)])

    def _as_served(self, text: str, prompt: str | None, messages: list[Message], tools: Any) -> tuple[str, int]:
        """Return the prompt that the model will be given followed by the last reply, and where that reply starts."""
        if prompt is not None and self._has_generation_prompt:
            if text.startswith(prompt):
                return text, len(prompt)
            # The model may be served with its reasoning switched off or on, unless the record says which.
            is_stated = "enable_thinking" in self._template.options
            for thinks in (False, True) if "enable_thinking" in self._template.source and not is_stated else ():
                other = self._template.render(
                    messages[:-1], tools=tools, add_generation_prompt=True, enable_thinking=thinks
                )
                if text.startswith(other):
                    return text, len(other)
            if text.startswith(prompt.rstrip()):
                return text, _common_length(prompt, text)
            if (empty := _EMPTY_REASONING.search(prompt)) and text.startswith(prompt[: empty.start()]):
                if not text.startswith(empty[0].split()[0].partition("</")[0], empty.start()):
                    return prompt + text[empty.start() :], len(prompt)
                if is_stated:
                    raise RefusedByTemplate(
                        "a reply has reasoning, which the record's enable_thinking rules out, so the model would not "
                        "be trained as it is served; set it to true, or remove the reasoning"
                    )
                return text, empty.start()  # The reply has reasoning of its own.
        before = self._template.render([*messages[:-1], PROBE[1]], tools=tools).partition(PLACEHOLDER)[0]
        start = _common_length(before, text)
        if prompt is None or text.startswith(prompt.rstrip()):
            return text, start
        # A reply changes the messages before it: gpt-oss's template then leaves out the reasoning of their tool calls.
        _, ending, lead_in = text[:start].rpartition(self._end_of_prompt or OPEN)
        if ending and prompt.rstrip().endswith(ending) and self._lead_in.startswith(lead_in):
            served = prompt.rstrip() + text[start - len(lead_in) :]
            if not self._has_generation_prompt:
                return served, len(prompt.rstrip()) + len(lead_in)
            return served, _common_length(prompt, served)
        # Without a generation prompt, a template may end every text with a token of its own.
        if not self._has_generation_prompt and text.startswith(prompt.rstrip().removesuffix(self._eos).rstrip()):
            return text, start
        same = max(_common_length(prompt, text) - 20, 0)
        raise RefusedByTemplate(
            f"the chat template asks for a reply with {prompt[same:]!r:.80}, but prints it as {text[same:]!r:.80}, so "
            "the model would not be trained as it is served; give each reply the reasoning that the prompt opens, "
            "and use a template that prints it, as in Chat(template=...)"
        )

    def _end_of_reply(self, text: str, start: int) -> int:
        """Return the position after the stop token. A tool call may have another one than a plain reply."""
        for body in (text.removesuffix(self._after_stop), text.rstrip()):
            if len(body) > start and body.endswith(self._special_tokens):
                return len(body)
        if (found := text.rfind(self._stop, start)) < 0:
            raise RefusedByTemplate(
                f"the chat template puts no special token after the reply {text[start:]!r:.80}, so the model would "
                "never stop; add {{ eos_token }} there"
            )
        return found + len(self._stop)


class _NotInPlace(Exception):
    """Some reply does not stand in the whole conversation as it does at the end of one."""


def _common_length(one: str, other: str) -> int:
    if other.startswith(one):
        return len(one)
    return next((at for at, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), len(other))


def _blocks(marked: str) -> list[tuple[int, int]]:
    """Return where the generation blocks are in the text without its marks."""
    bounds = list(itertools.accumulate(map(len, re.split(f"{OPEN}|{CLOSE}", marked))))
    return list(zip(bounds[::2], bounds[1::2], strict=False))


def _require_whole(reply: Rendered, messages: list[Message], turn: int) -> None:
    require_reply(messages[turn], turn, "".join(reply.text[start:end] for start, end in reply.replies))
