"""Made-up documents, in each format that a source can have."""

import bz2
import gzip
import io
import json
import lzma
import random

import pyarrow
import pyarrow.parquet
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from steps.formats.tokens.token_reader import TokenCache

WORDS = ["the", "river", "stone", "über", "walker", "crosses", "dry", "猫", "step", "by", "42", "x = 1\n", "end.\n\n"]
_PACKERS = {"gz": gzip.compress, "bz2": bz2.compress, "xz": lzma.compress}
_PACKERS |= dict.fromkeys(("zst", "zstd"), lambda data: pyarrow.compress(data, "zstd", asbytes=True))


def documents(count, seed=0, words=30):
    rng = random.Random(seed)
    return [
        f"file{seed} doc{n} " + " ".join(rng.choices(WORDS, k=rng.randint(1, words))) + " fin" for n in range(count)
    ]


def packed(name, texts, field="text"):
    """The bytes of a file called `name`."""
    if name.lower().endswith(".parquet"):
        pyarrow.parquet.write_table(pyarrow.table({field: texts}), buffer := io.BytesIO(), row_group_size=50)
        return buffer.getvalue()
    lines = "".join(json.dumps({"id": 1, field: text}, ensure_ascii=False) + "\n" for text in texts).encode()
    return _PACKERS.get(name.lower().rpartition(".")[2], bytes)(lines)


def tokenizer_files():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=320, special_tokens=["<end>"], initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(documents(50), trainer)
    return {"tokenizer.json": tokenizer.to_str().encode(), "tokenizer_config.json": b'{"eos_token": "<end>"}'}


def write_tokenizer(folder):
    folder.mkdir()
    for name, data in tokenizer_files().items():
        (folder / name).write_bytes(data)
    return Tokenizer.from_file(str(folder / "tokenizer.json"))


def ids_in(step):
    cache = TokenCache(step["output_path"])
    return cache.read(0, len(cache)).tolist()


def expected_ids(tokenizer, texts):
    return [token for encoded in tokenizer.encode_batch(texts) for token in (*encoded.ids, 0)]
