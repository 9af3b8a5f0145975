"""Continue texts and answer messages with a model. Everything that generates text, but the harness, does it here."""

import hashlib
import json
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, NamedTuple

from infra import InputError
from steps.config.sampling import Sampling
from steps.formats.huggingface.model_settings import stop_ids
from steps.formats.text_encoding import TextEncoder
from steps.formats.tokens.chat_template import ChatTemplate, chat_template_of

if TYPE_CHECKING:
    from steps.core.inference.sampling import Sample, Sampler

Prompt = str | Sequence[Mapping[str, Any]]  # A text to continue, or messages to reply to.


class Encoded(NamedTuple):
    ids: list[int]
    is_chat: bool


class Written(NamedTuple):
    text: str  # It has neither the stop token nor the stop text.
    tokens: int  # The stop token does not count.
    sample: "Sample"


class Keys:
    """Gives each sample the key of its random numbers. The samples of one prompt get different keys."""

    def __init__(self, seed: int) -> None:
        self._seed, self._earlier = seed, Counter[bytes]()

    def next_for(self, ids: Sequence[int]) -> int:
        digest = hashlib.blake2b(json.dumps([self._seed, ids]).encode(), digest_size=12).digest()
        self._earlier[digest] += 1
        return int.from_bytes(hashlib.blake2b(digest + self._earlier[digest].to_bytes(8), digest_size=8).digest())


class Writer:
    """The text side of generation for the model in `folder`. It loads neither JAX nor the weights."""

    def __init__(self, folder: str, encoder: TextEncoder) -> None:
        self.encoder, self._stop_ids = encoder, stop_ids(folder, encoder.files.separator)

    def encode(self, prompt: Prompt) -> Encoded:
        if isinstance(prompt, str):
            ids = self.encoder.encode_document(prompt)
        else:
            ids = self._template.prompt_ids([dict(message) for message in prompt])
        if not ids:
            raise InputError("the prompt is empty; give it some text to continue")
        return Encoded(ids, not isinstance(prompt, str))

    def write(
        self,
        sampler: "Sampler",
        prompts: Sequence[Encoded],
        sampling: Sampling,
        keys: Keys | None = None,
        progress: Callable[[int], None] = lambda done: None,
    ) -> list[Written]:
        """Return one text for each prompt. Pass the same `keys` to calls that are parts of one job."""
        from steps.core.inference.sampling import Request

        if (largest := max(sampling.stop_tokens, default=0)) >= sampler.vocab_size:
            raise InputError(
                f"stop_tokens has {largest:,}, and the model's ids end at {sampler.vocab_size - 1:,}; "
                "give ids of its own tokenizer, or texts as stop="
            )
        keys, stop_tokens = keys or Keys(sampling.seed), {*sampling.stop_tokens, *self._stop_ids}
        replies = {tuple(prompt.ids) for prompt in prompts if prompt.is_chat}

        def ends_with_stop_token(sample: "Sample") -> bool:
            last = sample.ids[-1]
            return last in stop_tokens or bool(
                replies and last == self._template.stop and tuple(sample.prompt) in replies
            )

        has_stop_text = partial(ends_with_any, self.encoder, sampling.stop)
        samples = sampler.sample(
            [Request(prompt.ids, keys.next_for(prompt.ids)) for prompt in prompts],
            sampling,
            ends=lambda sample: ends_with_stop_token(sample) or has_stop_text(sample),
            progress=progress,
        )
        return [self._written(each, each.ids[: -ends_with_stop_token(each) or None], sampling) for each in samples]

    def _written(self, sample: "Sample", ids: list[int], sampling: Sampling) -> Written:
        text = self.encoder.decode_after(sample.prompt, ids)
        ends = [found for stop in sampling.stop if (found := text.find(stop)) >= 0]
        return Written(text[: min(ends, default=len(text))], len(ids), sample)

    @cached_property
    def _template(self) -> ChatTemplate:
        return chat_template_of(self.encoder.files)


def ends_with_any(encoder: TextEncoder, stops: Sequence[str], sample: "Sample") -> bool:
    """Whether the newest token completes one of the `stops`, which may also spell a special token."""
    if not stops:
        return False
    first = max(len(sample.ids) - max(len(stop.encode()) for stop in stops), 0)
    before, ids = [*sample.prompt[-8:], *sample.ids[max(first - 8, 0) : first]], sample.ids[first:]
    texts = encoder.decode_after(before, ids, with_special=True), encoder.decode_after(before, ids)
    return any(stop in text for stop in stops for text in texts)


def as_prompt(given: Any, *, chat: bool) -> Prompt:
    """Check a prompt. With `chat`, a text is taken for a user's message."""
    if isinstance(given, str):
        text = given.encode(errors="replace").decode()  # A tokenizer refuses half surrogate pairs.
        return [{"role": "user", "content": text}] if chat else text
    if not isinstance(given, list | tuple) or not given or not all(isinstance(each, Mapping) for each in given):
        raise InputError(f"a prompt is a text, or a list of messages with a role and a content, not {given!r:.80}")
    return given
