"""Caches of conversations, written from their ids."""

from pathlib import Path

import numpy as np

from infra.checksums import checksum
from steps.formats.tokens.cache_description import CacheDescription, Stretch, Vocabulary, write_description
from steps.formats.tokens.conversations import pack_marks


def random_conversations(lengths):
    rng = np.random.default_rng(0)
    return [rng.integers(0, 33, length) for length in lengths]


def write_conversations(folder, conversations, too_long="cut", files=1, holds=None):
    """The second half of each conversation is its reply."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    stretches = []
    for number in range(files):
        own = [each for at, each in enumerate(conversations) if at // (2 if holds else 1) % files == number]
        is_scored = np.concatenate([np.arange(len(each)) >= len(each) // 2 for each in own])
        marks = pack_marks(np.cumsum([len(each) for each in own]), is_scored)
        Path(folder, f"{number}.bin").write_bytes(np.concatenate(own).astype("<u2").tobytes())
        Path(folder, f"{number}.bin.marks").write_bytes(marks)
        stretches.append(Stretch(f"{number}.bin", len(is_scored), marks=checksum(marks)))
    Path(folder, "token_bytes.bin").write_bytes(np.ones(33, "<u2").tobytes())
    vocabulary = Vocabulary(33, 0, "test")
    write_description(
        str(folder), CacheDescription(vocabulary, "<u2", len(conversations), stretches, too_long=too_long, holds=holds)
    )
    return str(folder)
