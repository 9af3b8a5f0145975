"""How records are read as pairs of a chosen and a rejected reply."""

from dataclasses import dataclass

from executor import InputError
from steps.data.sources.json_records import wrapping_of
from steps.data.sources.records import Record
from steps.data.tokens.chat import Chat, ChatOptions, Conversation, conversation_in, messages_in
from steps.formats.tokens.chat_template import Message


@dataclass(frozen=True, kw_only=True)
class Preferences(ChatOptions):
    """The `format` of a `tokenize_step` whose records are pairs of replies, for an objective such as `Dpo`.

    Attributes:
        prompt, chosen, rejected: The fields of a record. Each holds a text, or a list of messages. The messages with
            which both sides begin belong to the prompt, so a record that has those needs no `prompt`.
        template: As for `Chat`.
        too_long: As for `Chat`. The two sides of a pair, each with its prompt, share one sequence.
    """

    chosen: str = "chosen"
    rejected: str = "rejected"

    holds = "pairs"

    @property
    def record_fields(self) -> tuple[str, ...]:
        return self.prompt, self.chosen, self.rejected


def pair_in(record: Record, format: Preferences, *, is_parquet: bool) -> list[Conversation]:
    """Return the chosen and the rejected conversation."""
    if any(record.get(name) is None for name in (format.chosen, format.rejected)):
        raise InputError(
            wrapping_of(record, format.chosen, format.prompt)
            or f"a pair has the fields {format.chosen!r} and {format.rejected!r}, and this has "
            f"{', '.join(name for name, value in record.items() if value is not None)}; "
            "name yours, as in Preferences(chosen='good', rejected='bad')"
        )
    chosen, rejected = (messages_in(record, name, "assistant") for name in (format.chosen, format.rejected))
    stated = messages_in(record, format.prompt, "user") if record.get(format.prompt) else []
    shared = next((n for n, (a, b) in enumerate(zip(chosen, rejected, strict=False)) if a != b), None)
    shared = max(min(len(chosen), len(rejected)) - 1, 0) if shared is None else shared
    if not (prompt := _joined(stated, chosen[:shared])):
        raise InputError(
            f"a pair needs a prompt, in the field {format.prompt!r} or as the first messages of both sides; "
            "name yours, as in Preferences(prompt='question')"
        )
    if any(not side[shared:] or side[shared]["role"] != "assistant" for side in (chosen, rejected)):
        raise InputError("the two sides of a pair must first differ in a reply of the assistant; fix the record")
    others = {name: value for name, value in record.items() if name not in (*format.record_fields, "messages")}
    return [
        conversation_in(others | {"prompt": prompt, "completion": side[shared:]}, Chat(), is_parquet=is_parquet)
        for side in (chosen, rejected)
    ]


def _joined(stated: list[Message], shared: list[Message]) -> list[Message]:
    """Many data sets repeat the prompt, or its end, among the messages with which both sides begin."""
    ours, theirs = list(map(_said, stated)), list(map(_said, shared))
    if all(message in theirs for message in ours):
        return shared
    kept = next(count for count in range(len(ours) + 1) if ours[count:] == theirs[: len(ours) - count])
    if kept == len(ours) and shared and ours[-1][0] == theirs[0][0] == "user":
        raise InputError(
            f"the prompt ends with {ours[-1][1]!r:.40}, and both sides begin with another message of the user, "
            f"{theirs[0][1]!r:.40}; keep one, with map_step"
        )
    return stated[:kept] + shared


def _said(message: Message) -> tuple[str, str]:
    return message["role"], message["content"].strip()
