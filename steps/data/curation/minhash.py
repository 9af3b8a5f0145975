"""The keys of a text's MinHash bands."""

import numpy as np
from datasketch import MinHash

from steps.data.curation.words import ngram_hashes, word_hashes, words_in

_NGRAMS_AT_ONCE = 4096


class Bands:
    def __init__(self, ngram: int, bands: int, rows: int) -> None:
        self._ngram, self._shape = ngram, (bands, rows)
        self._factors, self._offsets = MinHash(bands * rows, seed=1, scheme="affine32").permutations

    def of(self, text: str) -> list[bytes]:
        """Return each band's minima, followed by the run of words that gave the first of them.

        A run is hashed to 32 bits, and in a short text all the minima come from the same few runs. So the minima alone
        would make unrelated texts equal, among millions.
        """
        if not (words := words_in(text)):
            return []
        length, rows = min(self._ngram, len(words)), self._shape[1]
        hashes = _mixed((ngram_hashes(word_hashes(words), length) >> 32).astype(np.uint32))
        minima = np.full(len(self._factors), 2**32 - 1, np.uint32)
        starts = np.zeros(self._shape[0], np.int64)
        for start in range(0, len(hashes), _NGRAMS_AT_ONCE):
            permuted = hashes[start : start + _NGRAMS_AT_ONCE, None] * self._factors + self._offsets
            least = permuted.min(axis=0)
            starts = np.where(least[::rows] < minima[::rows], start + permuted[:, ::rows].argmin(axis=0), starts)
            minima = np.minimum(minima, least)
        bands = zip(minima.reshape(self._shape), starts.tolist(), strict=True)
        return [band.tobytes() + b" ".join(words[start : start + length]) for band, start in bands]


def _mixed(hashes: np.ndarray) -> np.ndarray:
    """Apply MurmurHash3's finalizer, as datasketch does before it permutes."""
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
        hashes = (hashes ^ (hashes >> shift)) * np.uint32(factor)
    return hashes
