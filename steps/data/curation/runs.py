"""Hash the runs of words in a text so that a run says about as much in every script.

Where a script has no spaces, each character is a part of a word. A run of N words is then the shortest one whose
parts add up to N.
"""

import re
import unicodedata
import zlib

import numpy as np

from steps.data.curation.scripts import UNSPACED, UNSPACED_SCRIPTS, WORD
from steps.data.curation.words import MARKS, word_hashes, words_in

_SHARES = {
    chr(code): script.share
    for script in UNSPACED_SCRIPTS
    for first, last in script.ranges
    for code in range(first, last + 1)
    if unicodedata.category(chr(code))[0] != "P"
}
_LETTER = rf"[^\W{UNSPACED}]"
_UNIT = re.compile(rf"([{UNSPACED}])|({_LETTER}+(?:(?![{UNSPACED}])[{MARKS}]{_LETTER}*)*)")
# Markdown's underscores close or open a phrase. Those inside a name, and those that stand for a blank, stay.
_EMPHASIS = re.compile(rf"""_(?<=[^\s_]_)_?(?!{_LETTER})|_(?<!{_LETTER}_)_?(?=[^\W_]|["'“‘(\[*])""")
_MULTIPLIER = 0x9E3779B97F4A7C15
_INVERSE = pow(_MULTIPLIER, -1, 2**64)


class Runs:
    """The runs of one text. Running sums give the hash of any of them at once."""

    def __init__(self, text: str) -> None:
        text = _EMPHASIS.sub("", text.replace("\N{SOFT HYPHEN}", "").replace("\N{WORD JOINER}", ""))
        if text.isascii():
            hashes = word_hashes(words_in(text))
            shares = np.full(len(hashes), WORD)
        else:
            found = _UNIT.findall(unicodedata.normalize("NFKC", text).casefold())
            units = [word or character for character, word in found if word or character in _SHARES]
            hashes = np.fromiter((zlib.crc32(unit.encode()) for unit in units), np.uint64)
            shares = np.fromiter((_SHARES.get(unit, WORD) for unit in units), np.int64)
        self._lengths = np.concatenate([[0], np.cumsum(shares)])
        self._sums = np.concatenate([np.zeros(1, np.uint64), np.cumsum(hashes * _powers(_MULTIPLIER, len(hashes)))])
        self._scales = _powers(_INVERSE, len(hashes))

    @property
    def words(self) -> int:
        return int(self._lengths[-1]) // WORD

    def hashes(self, words: int) -> np.ndarray:
        """Return a 64-bit hash for each run of so many words, in order."""
        ends = np.searchsorted(self._lengths, self._lengths[:-1] + words * WORD)
        count = np.searchsorted(ends, len(self._lengths))
        hashes: np.ndarray = (self._sums[ends[:count]] - self._sums[:count]) * self._scales[:count]
        return hashes


def _powers(base: int, count: int) -> np.ndarray:
    return np.cumprod(np.full(count, base, np.uint64))
