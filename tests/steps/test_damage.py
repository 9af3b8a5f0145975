"""Flipped bits in outputs and token caches are found by `verify`, and never trained on."""

import json
import random
from pathlib import Path

import pytest

from executor.records import outputs
from executor.records.state import update_state
from infra import InputError
from infra.storage import store_for
from steps.formats.tokens.token_reader import TokenCache
from tests.support.corpus import documents, packed, write_tokenizer
from tests.support.project import slow_in_buckets


def flip(url, position):
    data = bytearray(store_for(url).read(url))
    data[position] ^= 1
    store_for(url).write(url, bytes(data))


@pytest.fixture
def cache(anywhere):
    write_tokenizer(anywhere.folder / "tokenizer")
    (anywhere.folder / "a.jsonl").write_bytes(packed("a.jsonl", documents(1000)))
    anywhere.write("import steps; executor_main([steps.tokenize_step('tokens', 'a.jsonl', tokenizer='tokenizer')])")
    return anywhere.run()["tokens"]["output_path"]


@slow_in_buckets
def test_a_flipped_bit_anywhere_in_the_ids_stops_the_read_that_covers_it(anywhere, cache):
    whole, rng = TokenCache(cache), random.Random(0)
    ids, (url,) = whole.read(0, len(whole)), whole.urls
    assert len(ids) > 3 * 2**13
    for token in (0, len(ids) - 1, *rng.sample(range(len(ids)), 10)):
        start = max(token - rng.randrange(9000), 0)
        assert whole.read(start, token + 1).tolist() == ids[start : token + 1].tolist()
        flip(url, 2 * token)
        with pytest.raises(InputError, match="does not match its checksums"):
            whole.read(start, token + 1)
        flip(url, 2 * token)


@slow_in_buckets
def test_verify_finds_it_also_in_a_cache_too_large_for_the_steps_own_checksums(anywhere, cache):
    (url,) = TokenCache(cache).urls
    anywhere.stepstone("verify")
    flip(url, 999)
    assert anywhere.stepstone("verify", status=1)["tokens"]["problems"] == [
        f"{Path(url).name} does not match its checksum"
    ]
    update_state(cache, lambda state: state.result.checksums.clear() or state)
    assert anywhere.stepstone("verify", status=1)["tokens"]["problems"] == [
        f"{Path(url).name} does not match its checksums"
    ]


@slow_in_buckets
def test_the_small_files_of_a_cache_are_checked_when_read(cache):
    flip(f"{cache}/token_bytes.bin", 9)
    with pytest.raises(InputError, match=r"token_bytes\.bin does not match"):
        TokenCache(cache).token_bytes  # noqa: B018
    about = json.loads(store_for(cache).read(f"{cache}/cache.json"))
    store_for(cache).write(f"{cache}/cache.json", json.dumps(about | {"separator": 1}).encode())
    with pytest.raises(InputError, match=r"cache\.json does not match"):
        TokenCache(cache)


def test_both_stores_give_the_standard_checksum_and_large_outputs_are_left_out(prefix, monkeypatch):
    store_for(prefix).write(f"{prefix}/digits", b"123456789")
    store_for(prefix).write(f"{prefix}/large", b"0123456789")
    monkeypatch.setattr(outputs, "MOST_CHECKSUMMED_BYTES", 12)
    assert outputs.checksums_of(prefix, outputs.own_files(prefix)) == {"digits": "e3069283"}  # CRC-32C's check value.
