"""Short ways to generate from a model on its mesh."""

import numpy as np

from steps import Sampling
from steps.core.inference.sampling import Request, Sampler


def greedy(model, prompt, tokens):
    return Sampler(model).sample([Request(prompt)], Sampling(tokens=tokens, temperature=0))[0].ids


def logits_after(decoder, texts, count):
    """The logits after each of the last `count` tokens of each text that the decoder has a slot for."""
    texts = texts[: decoder.slots]
    texts, found = texts + [[]] * (decoder.slots - len(texts)), []
    decoder.admit({slot: text[: len(text) - count + 1] for slot, text in enumerate(texts) if text})
    for left in reversed(range(count)):
        found.append(np.asarray(decoder.next_logits([text[: len(text) - left] for text in texts])))
    return np.stack(found, axis=1)[: sum(map(bool, texts))]
