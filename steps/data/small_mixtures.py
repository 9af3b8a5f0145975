"""Mixtures for small experiments, made from the text that comes with Python or from a user's own text."""

from typing import Any

from executor import ExecutorStep, InputError
from steps.config.mixture import Component, Mixture, Portion
from steps.data.python_text import python_text_step
from steps.data.tokens.tokenize import tokenize_step
from steps.data.tokens.tokenizer_steps import bpe_step, characters_step

_TRAINING_SHARE = 0.95


def python_mixture(vocab_size: int, *, characters: bool = False) -> Mixture:
    """Mix the standard library's code and docstrings, with a tokenizer trained on them. This needs no network."""
    text, weights, learn = python_text_step(), {"code": 0.7, "docs": 0.3}, characters_step if characters else bpe_step
    stem = "python-characters" if characters else "python"
    tokenizer = learn(f"tokenizer/{stem}", [text / kind / "train.jsonl" for kind in weights], vocab_size=vocab_size)

    def tokens(kind: str, split: str) -> ExecutorStep:
        name = f"tokens/{stem}-{kind}-{split.replace('_', '-')}"
        return tokenize_step(name, text / kind / f"{split}.jsonl", tokenizer=tokenizer)

    return Mixture(
        components={kind: Component(tokens=tokens(kind, "train"), weight=weight) for kind, weight in weights.items()},
        validation={kind: tokens(kind, "held_out") for kind in weights},
    )


def text_mixture(
    source: Any,
    vocab_size: int | None = None,
    *,
    characters: bool = False,
    tokenizer: Any = None,
    begin_token: bool = False,
) -> Mixture:
    """Make a mixture of one source, with its last 5% of tokens held out.

    Pass either a `tokenizer`, or a `vocab_size` to train a tokenizer on the source. `begin_token` is passed to
    `tokenize_step`, and a run whose starting weights expect that token is refused without it.
    """
    if (vocab_size is None) == (tokenizer is None):
        raise InputError("text_mixture takes either a vocab_size, to train a tokenizer, or a tokenizer; pass one")
    stem, learn = ("text-characters", characters_step) if characters else ("text", bpe_step)
    if vocab_size is not None:
        tokenizer = learn(f"tokenizer/{stem}", source, vocab_size=vocab_size)
    tokens = tokenize_step(f"tokens/{stem}", source, tokenizer=tokenizer, begin_token=begin_token)
    return Mixture(
        components={"text": Component(tokens=Portion(tokens, end=_TRAINING_SHARE))},
        validation={"text": Portion(tokens, start=_TRAINING_SHARE)},
    )
