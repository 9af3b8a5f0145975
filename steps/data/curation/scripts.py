"""The scripts that are written without spaces, and how much of a word a character of each is."""

from typing import NamedTuple

WORD = 15  # Shares are counted in fifteenths of a word.


class Script(NamedTuple):
    share: int
    ranges: list[tuple[int, int]]  # The first and last code points of its Unicode blocks.


# The shares are rough: 13 words are 22 Chinese characters, 39 kana or 65 Thai letters and signs.
UNSPACED_SCRIPTS = [
    Script(9, [(0x3400, 0x9FFF), (0xF900, 0xFAFF), (0x20000, 0x323AF)]),  # Chinese characters.
    Script(5, [(0x3040, 0x30FF)]),  # Hiragana and katakana.
    Script(3, [(0x0E00, 0x0EFF), (0x1000, 0x109F), (0x1780, 0x17FF)]),  # Thai and Lao, Burmese, and Khmer.
]
UNSPACED = "".join(f"{chr(first)}-{chr(last)}" for script in UNSPACED_SCRIPTS for first, last in script.ranges)
