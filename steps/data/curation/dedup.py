"""A step that keeps only the first of each set of equal or similar documents."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from executor import ExecutorStep, InputError
from infra.errors import require_choice, require_int
from steps.data.curation.config import CurationConfig, curation_step
from steps.data.curation.passes import Dropped, Judge, Shard
from steps.data.sources.documents import Documents
from steps.data.sources.records import Record
from steps.data.sources.source import as_corpus

_MINHASH_DEFAULTS = {"ngram": 5, "bands": 14, "rows": 8}  # FineWeb's (Penedo et al., arXiv 2406.17557).


@dataclass(frozen=True, kw_only=True)
class DedupConfig(CurationConfig):
    method: str
    ngram: int
    bands: int
    rows: int

    def check_config(self) -> None:
        super().check_config()
        require_choice("method", self.method, ["exact", "minhash"])
        for name, default in _MINHASH_DEFAULTS.items():
            require_int(name, getattr(self, name))
            if self.method == "exact" and getattr(self, name) != default:
                raise InputError(f'{name} would do nothing with method="exact"; drop it, or use method="minhash"')


def dedup_step(
    name: str,
    source: Any,
    method: str = "exact",
    *,
    ngram: int = _MINHASH_DEFAULTS["ngram"],
    bands: int = _MINHASH_DEFAULTS["bands"],
    rows: int = _MINHASH_DEFAULTS["rows"],
    workers: int | None = None,
    **options: Any,
) -> ExecutorStep:
    """Make a step that drops each document which repeats an earlier one, anywhere in the source.

    With "exact", the texts must be equal. With "minhash", two texts whose sets of `ngram` consecutive words have the
    Jaccard similarity J count as repeats with the probability 1 - (1 - J^rows)^bands.
    """
    config = DedupConfig(source=as_corpus(source), method=method, ngram=ngram, bands=bands, rows=rows, workers=workers)
    return curation_step(name, _dedup, config, options)


def _dedup(config: DedupConfig) -> None:
    from steps.data.curation.repeats import find_repeats

    curation, is_exact = config.open(), config.method == "exact"
    make_keys_of = partial(_keys_function, config.method, config.ngram, config.bands, config.rows)
    # An attempt with an earlier release may have left keys of MinHash, which would match none of ours.
    repeats_in = find_repeats(curation, make_keys_of, "keys" if is_exact else "bands")
    dropped = Dropped("duplicate" if is_exact else "near duplicate")

    def judge_of(shard: Shard) -> Judge:
        is_repeat = repeats_in(shard)

        def judge(documents: Documents, record: Record, number: int) -> Record | Dropped:
            if number >= len(is_repeat):
                raise InputError(f"{documents.url} changed while it was read; run this again with --force")
            return dropped if is_repeat[number] else record

        return judge

    curation.write(judge_of)


def _keys_function(method: str, ngram: int, bands: int, rows: int) -> Callable[[str], list[bytes]]:
    """Return a function that gives a text's keys. Texts that share any key are repeats."""
    from steps.data.curation.repeats import KEY_BYTES

    def key(data: bytes, band: int = 0) -> bytes:
        return hashlib.blake2b(data, digest_size=KEY_BYTES, salt=band.to_bytes(4)).digest()

    if method == "exact":
        return lambda text: [key(text.encode())]

    from steps.data.curation.minhash import Bands

    bands_of = Bands(ngram, bands, rows).of
    return lambda text: [key(data, band) for band, data in enumerate(bands_of(text), 1)] or [key(text.encode())]
