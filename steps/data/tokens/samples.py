"""How records are read as samples, each with its advantage."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from executor import InputError
from steps.data.sources.records import Record
from steps.data.tokens.chat import Chat
from steps.formats.text_encoding import TextEncoder

DRAWN_FIELD = "drawn"


@dataclass(frozen=True, kw_only=True)
class Samples(Chat):
    """The `format` of a `tokenize_step` whose records each have an advantage, for the objective `Advantages`.

    A record of `generate_step` is taken as the ids that were drawn. Any other is a conversation, as for `Chat`.

    Attributes:
        advantage: The field with the number that weighs a record's replies.
    """

    advantage: str = "advantage"

    holds = "samples"


class Drawn(NamedTuple):
    """How a sample came about. Its text, tokenized again, may give other ids."""

    tokenizer: str  # The tokenizer's digest.
    temperature: float
    prompt_ids: list[int]
    ids: list[int]  # With the stop token, if there was one.
    logprobs: list[float]  # At the temperature, before top-k and top-p.


def advantage_in(record: Record, format: Samples) -> float:
    value = record.get(format.advantage)
    if isinstance(value, bool) or not isinstance(value, int | float) or not math.isfinite(value):
        raise InputError(
            f"a sample has a number in the field {format.advantage!r}, not {value!r:.40}; "
            "add it with reward_step, or name yours, as in Samples(advantage='score')"
        )
    return value


def drawn_in(record: Record, encoder: TextEncoder) -> Drawn:
    remedy = f"remove the field {DRAWN_FIELD!r} with map_step to train on the text"
    try:
        drawn = Drawn(**record[DRAWN_FIELD])
        is_sound = drawn.prompt_ids and len(drawn.ids) == len(drawn.logprobs) > 0
        text = encoder.decode_after(drawn.prompt_ids, drawn.ids)
    except (TypeError, OverflowError):
        is_sound = False
    if not is_sound:
        raise InputError(f"{DRAWN_FIELD!r} is not as generate_step wrote it; {remedy}")
    if drawn.tokenizer != encoder.files.digest:
        raise InputError(f"the sample's ids are those of another tokenizer; pass tokenizer=the_model, or {remedy}")
    if not text.startswith(str(record.get("completion", ""))):
        raise InputError(f"the completion is no longer the text of the ids that were drawn; {remedy}")
    return drawn
