"""The files of a token cache, in which one stream of ids holds documents that each end with a separator.

cache.json        format, type of an id, separator, counts, and the stretches of the .bin files in order
*.bin             ids, little-endian
token_bytes.bin   for each id, how many bytes of text it stands for, as uint16
tokenizer*.json   the tokenizer that made it
"""

import json
import os
from typing import Any

from infra import InputError
from infra.errors import require_format
from infra.storage import store_for

FORMAT = 1
TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json")


def dtype_for(vocab_size: int) -> str:
    return "<u2" if vocab_size <= 2**16 else "<u4"


def read_about(folder: str) -> dict[str, Any] | None:
    if os.path.isfile(folder):
        raise InputError(f"{folder} is a file, and no token cache; pass a step made by tokenize_step")
    if (data := store_for(folder).read(f"{folder}/cache.json")) is None:
        return None
    about = json.loads(data)
    require_format(folder, about["format"], FORMAT)
    return about


def check_vocabulary(folder: str, ids: int, vocab_size: int) -> None:
    if ids > vocab_size:
        raise InputError(f"{folder} has {ids:,} token ids, and the model {vocab_size:,}; raise vocab_size")
