"""Hash the runs of words in a text, whatever their case and the punctuation between them."""

import re
import unicodedata
import zlib

import numpy as np

_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"  # In Thai, Japanese and Chinese, each character is a word.
# The vowel signs of Hindi and similar scripts belong to their words, but `\w` leaves them out.
MARKS = "".join(each for each in map(chr, range(0x300, 0x2000)) if unicodedata.category(each) in ("Mn", "Mc"))
_LETTER = rf"[^\W{_UNSPACED}]"
_WORD = re.compile(rf"[{_UNSPACED}]|{_LETTER}+(?:[{MARKS}]+{_LETTER}*)*")
_ASCII_TO_WORDS = bytes(ord(each.lower()) if _WORD.match(each) else 32 for each in map(chr, range(128))).ljust(256)
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


def words_in(text: str) -> list[bytes]:
    if text.isascii():  # This gives the same words several times as fast.
        return text.encode().translate(_ASCII_TO_WORDS).split()
    return " ".join(_WORD.findall(unicodedata.normalize("NFKC", text).casefold())).encode().split()


def word_hashes(words: list[bytes]) -> np.ndarray:
    return np.fromiter(map(zlib.crc32, words), np.uint64)


def ngram_hashes(words: np.ndarray, length: int) -> np.ndarray:
    """Return a 64-bit hash for each run of `length` words."""
    hashes = np.full(max(len(words) - length + 1, 0), length, np.uint64)
    for offset in range(length):
        hashes += words[offset : offset + len(hashes)]
        hashes *= _MULTIPLIER
    return hashes
