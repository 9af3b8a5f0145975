"""Find the documents that share a key with an earlier one, over all shards and in bounded memory.

1. Each shard sends the keys of its documents to buckets, by the keys' first byte.
2. Each group of buckets finds its repeated keys, and sends the numbers of those documents to their shards.
3. Each shard reads its numbers, and drops those documents.
"""

import itertools
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np

from steps.data.curation import exchange
from steps.data.curation.passes import Curation, Shard

KEY_BYTES = 16
_BUCKETS = 256
_MOST_KEYS = 2**18  # How many different keys a worker holds at once.
_DOCUMENTS_AT_ONCE = 1024
_ENTRY = np.dtype([("key", f"S{KEY_BYTES}"), ("shard", "<u4"), ("document", "<u4")])
_DOCUMENT = np.dtype("<u4")

KeysOf = Callable[[str], list[bytes]]


def find_repeats(curation: Curation, make_keys_of: Callable[[], KeysOf], stage: str) -> Callable[[Shard], np.ndarray]:
    """Make the first two passes. Return a function that says which of a shard's documents are repeats.

    `stage` names the first pass.
    """
    folder, shards = curation.map.folder, len(curation.shards)

    def are_whole(names: list[str], sizes: dict[str, int], groups: int, dtype: np.dtype) -> bool:
        return all(
            exchange.is_whole(f"{folder}/{name}", sizes.get(f"progress/{name}"), groups, dtype) for name in names
        )

    def has_keys(result: dict[str, Any], sizes: dict[str, int]) -> bool:
        return are_whole(result["files"], sizes, _BUCKETS, _ENTRY)

    sent = curation.map.run(stage, partial(_send_keys, make_keys_of, folder), curation.shards, has_keys)
    curation.etags += [etag for each in sent for etag in each["etags"]]
    keys, key_files = sum(each["keys"] for each in sent), [name for each in sent for name in each["files"]]
    jobs = min(keys // (4 * _MOST_KEYS) + 1, _BUCKETS)
    buckets = [range(_BUCKETS * job // jobs, _BUCKETS * (job + 1) // jobs) for job in range(jobs)]
    spills = keys // jobs // _MOST_KEYS + 1
    send = partial(_send_repeats, folder, key_files, spills, shards)
    found = curation.map.run("repeats", send, buckets, partial(are_whole, groups=shards, dtype=_DOCUMENT))
    documents = np.array([each["documents"] for each in sent])
    return partial(_receive_repeats, folder, list(itertools.chain(*found)), documents)


def _send_keys(make_keys_of: Callable[[], KeysOf], folder: str, shard: Shard) -> dict[str, Any]:
    keys_of, sender = make_keys_of(), exchange.Sender(f"{folder}/keys-{shard.number:05d}", _BUCKETS)
    keyed = ((n, keys_of(file.text_of(record, shard.text_field))) for file, record, n in shard.records())
    documents = keys = 0
    while batch := list(itertools.islice(keyed, _DOCUMENTS_AT_ONCE)):
        entries = np.array([(key, shard.number, number) for number, own in batch for key in own], _ENTRY)
        sender.send(entries, _key_words(entries)[:, 0] % _BUCKETS)
        documents, keys = documents + len(batch), keys + len(entries)
    return {"files": sender.close(), "documents": documents, "keys": keys, "etags": shard.etags}


def _send_repeats(folder: str, key_files: list[str], spills: int, shards: int, buckets: range) -> list[str]:
    sender = exchange.Sender(f"{folder}/repeats-{buckets.start:03d}", shards)
    for chunks in _spilled(exchange.receive(folder, key_files, _BUCKETS, buckets, _ENTRY), spills):
        seen = np.zeros(0, _ENTRY["key"])
        for entries in chunks:  # The entries of one key come in the order of the source.
            known = len(seen)
            seen, firsts = np.unique(np.concatenate([seen, entries["key"]]), return_index=True)
            repeats = np.delete(entries, firsts[firsts >= known] - known)
            sender.send(repeats["document"].copy(), repeats["shard"].copy())
    return sender.close()


def _spilled(received: Iterable[np.ndarray], spills: int) -> Iterator[Iterator[np.ndarray]]:
    """Divide the entries by key among files on this machine's disk, and yield the chunks of each file."""
    with tempfile.TemporaryDirectory() as scratch:
        for entries in received:
            places = _key_words(entries)[:, 1] % spills
            for place in np.unique(places):
                with open(f"{scratch}/{place}", "ab") as file:
                    file.write(entries[places == place].tobytes())
        for name in sorted(os.listdir(scratch)):
            yield _chunks_of(f"{scratch}/{name}")


def _chunks_of(path: str) -> Iterator[np.ndarray]:
    with open(path, "rb") as file:
        while data := file.read(exchange.BUFFER_ENTRIES * _ENTRY.itemsize):
            yield np.frombuffer(data, _ENTRY)


def _receive_repeats(folder: str, files: list[str], documents: np.ndarray, shard: Shard) -> np.ndarray:
    is_repeat, own = np.zeros(documents[shard.number], bool), range(shard.number, shard.number + 1)
    for numbers in exchange.receive(folder, files, len(documents), own, _DOCUMENT):
        is_repeat[numbers] = True
    return is_repeat


def _key_words(entries: np.ndarray) -> np.ndarray:
    return entries["key"].copy().view("<u4").reshape(len(entries), -1)
