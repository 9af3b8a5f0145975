"""Train on a Megatron `.bin`/`.idx` pair in place, without copying its tokens."""

import os
import re
from dataclasses import dataclass, replace
from typing import Any

from executor import IdentityConfig, InputError, added_field, current_attempt, runtime_field, this_output_path
from infra import open_file
from infra.errors import require_int
from infra.storage import store_for
from infra.storage.schemes import BUCKET_SCHEMES, is_in_bucket, is_remote
from steps.config.mixture import MegatronPair
from steps.data.sources.names import recorded_name
from steps.data.sources.pins import Pin
from steps.data.sources.source import as_input, require_revision
from steps.data.sources.streams import open_bytes
from steps.data.tokens.tokenizer_steps import as_tokenizer
from steps.formats.tokens.cache_description import CacheDescription, Stretch, Vocabulary, write_description
from steps.formats.tokens.megatron_index import MegatronIndex
from steps.formats.tokens.tokenizer_files import copy_tokenizer, require_tokenizer
from steps.shipped import shipped_step

_SCAN_TOKENS = 2**24


@dataclass(frozen=True)
class PairConfig(IdentityConfig):
    bin: Any
    idx: Any
    tokenizer: Any
    separator: int | None
    revision: str | None
    output_path: str = runtime_field(default=this_output_path())
    stated_separator: int | None = added_field(None)


def megatron_tokens(
    name: str,
    path: Any,
    *,
    tokenizer: Any = None,
    null_vocab_size: int | None = None,
    separator: int | None = None,
    revision: str | None = None,
    **options: Any,
) -> MegatronPair:
    """Use `path.bin` and `path.idx` as the tokens of a `Component` or a validation set.

    A step called `name` checks the two files once. Pass the `tokenizer` that made them. For Megatron's NullTokenizer,
    pass its `null_vocab_size` instead. That number ends a document or, in data made since April 2026, the one below it;
    the step sees which. `separator` names any other id that ends a document.
    """
    path = pair_stem(path)
    if (tokenizer is None) == (null_vocab_size is None):
        raise InputError(f"say what the ids in {path}.bin mean, with either tokenizer= or null_vocab_size=")
    if tokenizer is None:
        require_int("null_vocab_size", null_vocab_size)
    if separator is not None:
        require_int("separator", separator, minimum=0)
    if is_remote(path) and not is_in_bucket(path):
        raise InputError(
            f"a Megatron pair is read from a disk or from {BUCKET_SCHEMES}, not from {path}; copy it there"
        )
    if is_remote(path):
        require_revision(path, revision)
    files = as_input(f"{path}.bin"), as_input(f"{path}.idx")
    config = PairConfig(
        *files, tokenizer and as_tokenizer(tokenizer), null_vocab_size, revision, stated_separator=separator
    )
    return MegatronPair(shipped_step(name, _check, config, options), *files)


def pair_stem(path: Any) -> str:
    return re.sub(r"\.(bin|idx)$", "", os.fspath(path))


def last_token(path: str) -> int | None:
    """Return the id with which a local pair ends. Planning does not look into buckets."""
    if is_remote(path):
        return None
    index, url = MegatronIndex(f"{path}.idx"), f"{path}.bin"
    return int.from_bytes(
        store_for(url).read_range(url, (index.tokens - 1) * index.width, index.tokens * index.width), "little"
    )


def _check(config: PairConfig) -> None:
    import numpy as np

    index, store, separators = MegatronIndex(config.idx), store_for(config.bin), 0
    with open_file(config.bin, "rb") as file:
        if (size := file.seek(0, os.SEEK_END)) != index.tokens * index.width:
            fault = "is truncated" if size < index.tokens * index.width else "is too long"
            raise InputError(f"{config.bin} {fault} for its index of {index.tokens:,} tokens; copy both again")
    if config.revision and is_remote(config.bin):
        for url in (config.bin, config.idx):
            open_bytes(url, Pin(recorded_name(url), config.revision))[0].close()

    def read(start: int, end: int) -> np.ndarray:
        return np.frombuffer(store.read_range(config.bin, start * index.width, end * index.width), index.dtype)

    last, highest, ends_like_last = int(read(index.tokens - 1, index.tokens)[0]), 0, 0
    if config.separator is None:
        tokenizer = require_tokenizer(config.tokenizer)
        # Megatron's tokenizer wrappers differ in the special tokens that they put around a document.
        begin = tokenizer.leading_ids
        if begin and tuple(read(0, len(begin))) != begin:
            begin = ()
        vocabulary = copy_tokenizer(tokenizer, config.output_path, begin)
        if tokenizer.tokens.get(last) in tokenizer.added_tokens:
            vocabulary = replace(vocabulary, separator=last)
    else:
        vocabulary = Vocabulary(config.separator + 1, config.separator, None)
    if config.stated_separator is not None:
        vocabulary = replace(vocabulary, separator=config.stated_separator)
    for start in range(0, index.tokens, _SCAN_TOKENS):
        end = min(start + _SCAN_TOKENS, index.tokens)
        ids = read(start, end)
        if len(bad := np.flatnonzero((ids < 0) | (ids >= vocabulary.size))):
            raise InputError(
                f"{config.bin}, document {index.sequence_at(start + int(bad[0])) + 1:,}: token {ids[bad[0]]} is beyond "
                f"the vocabulary of {vocabulary.size:,}; use the tokenizer that made it, or raise vocab_size"
            )
        separators += int(np.count_nonzero(ids == vocabulary.separator))
        highest = max(highest, int(ids.max()))
        ends_like_last += int(np.count_nonzero(ids == last))
        current_attempt().progress(end, index.tokens, "tokens")
    if config.stated_separator is None and highest == last == (config.separator or 0) - 1:
        vocabulary, separators = Vocabulary(last + 1, last, None), ends_like_last
    if separators < index.sequences / 2:
        print(
            f"note: few documents in {config.bin} end with token {vocabulary.separator}, which marks their boundaries"
        )
    stretches = [Stretch(None, index.tokens)]
    description = CacheDescription(vocabulary, index.dtype, index.sequences, stretches, has_separators=separators > 0)
    write_description(config.output_path, description)
